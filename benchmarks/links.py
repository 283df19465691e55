"""How often each byte crosses the network, with three machines as process groups on loopback."""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

from benchmarks.measure import BATCH_SIZE, fresh_seed, use_scratch_cache
from tests.harness.processes import Fleet, wait_until
from tests.harness.toy import toy_entry, write_pipelines
from tests.harness.watching import training

_MACHINES, _PROCESSES, _RANKS = 3, 2, 6
_SAMPLE_BYTES, _SAMPLE_SECONDS = 50_000, 0.005
_NONE = {"calls": 0, "usec": 0}
_BATCH_SECONDS = BATCH_SIZE * _SAMPLE_SECONDS


def counters(redis, gateways) -> list[float]:
    stats, cpu = redis.client.info("stats"), redis.client.info("cpu")
    counted = redis.client.info("commandstats")
    commands = [counted.get(f"cmdstat_{name}", _NONE) for name in ("eval", "xreadgroup")]
    return [
        sum(gateway.metric("sent_bytes_total") for gateway in gateways),
        sum(gateway.metric("batches_total") for gateway in gateways),
        stats["total_net_input_bytes"],
        stats["total_net_output_bytes"],
        cpu["used_cpu_sys"] + cpu["used_cpu_user"],
        sum(each["calls"] for each in commands),
        sum(each["usec"] for each in commands) / 1e6,
    ]


def rises(redis, gateways, seconds: float) -> list[float]:
    before = counters(redis, gateways)
    time.sleep(seconds)
    return [now - then for now, then in zip(counters(redis, gateways), before, strict=True)]


def described(cpu: float, calls: float, running: float, seconds: float) -> str:
    return (
        f"each second, Redis takes {1000 * cpu / seconds:.1f} ms of CPU, and runs "
        f"{calls / seconds:.0f} scripts and reads of queues in {1000 * running / seconds:.1f} ms"
    )


def run(title: str, redis, gateways, seconds: float, load: float | None) -> None:
    """`load` is the share of the workers' time that the trainers ask for, or None for all."""
    step = _BATCH_SECONDS * _RANKS / (_MACHINES * _PROCESSES) / load if load else 0.0
    job = {"seed": fresh_seed(), "world_size": _RANKS}
    with contextlib.ExitStack() as ranks:
        for rank in range(_RANKS):
            address = gateways[rank % len(gateways)].grpc
            ranks.enter_context(training(address, "toy", BATCH_SIZE, step, rank=rank, **job))
        time.sleep(6)
        sent, batches, into, out, *load_on_redis = rises(redis, gateways, seconds)
    print(
        f"{title}: {batches / seconds:.0f} batches/s; to trainers {sent / 1e6:.0f} MB, into Redis "
        f"{into / 1e6:.1f} MB, out of it {out / 1e6:.1f} MB: {1 + (into + out) / sent:.2f} "
        f"crossings; {described(*load_on_redis, seconds)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    seconds = parser.parse_args().seconds
    for own in (_PROCESSES, 0):
        with tempfile.TemporaryDirectory() as scratch, Fleet(scratch) as fleet:
            use_scratch_cache(Path(scratch))
            entry = toy_entry(100_000, size=_SAMPLE_BYTES, sleep=_SAMPLE_SECONDS)
            file, redis = write_pipelines(scratch, toy=entry), fleet.redis()
            gateways = [fleet.gateway(file, redis.url, own) for _ in range(_MACHINES)]
            for _ in range(0 if own else _MACHINES):
                fleet.worker(file, redis.url, _PROCESSES)
            wait_until(lambda it=gateways[0]: it.metric("workers") == _MACHINES * _PROCESSES)
            if not own:
                run("separate workers, all busy", redis, gateways, seconds, None)
                continue
            print("no trainer:", described(*rises(redis, gateways, seconds)[4:], seconds))
            run("own workers, 75% busy", redis, gateways, seconds, 0.75)
            run("own workers, all busy", redis, gateways, seconds, None)
            run("own workers, all ranks on one machine", redis, gateways[:1], seconds, None)


if __name__ == "__main__":
    main()
