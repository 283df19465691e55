"""Injects random faults under two trainers, and checks every batch against an undisturbed run."""

import argparse
import collections
import contextlib
import ctypes
import json
import random
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from batchwell import Loader
from benchmarks.measure import coco_folder, fresh_seed
from tests.harness.batches import coco_entry, digest, undisturbed
from tests.harness.processes import Fleet, Process, wait_until
from tests.harness.proxy import Proxy
from tests.harness.toy import write_pipelines

BATCH_SIZE, RANKS, EPOCHS = 8, 2, 6
GOAL_SECONDS, EXPLAINED_WAITS = 10, 4


class Fault(NamedTuple):
    name: str
    start: float
    end: float
    memory: dict[str, float]  # just after it


class Trainer(threading.Thread):
    """Goes round the same few epochs, so that the undisturbed run can be made beforehand."""

    def __init__(self, file: Path, addresses: list[str], rank: int, seed: int) -> None:
        super().__init__(daemon=True)
        place = {"rank": rank, "world_size": RANKS, "seed": seed}
        self._expected = list(map(digest, undisturbed(file, "pose", BATCH_SIZE, EPOCHS, **place)))
        self._make_loader = lambda: Loader(addresses, "pose", BATCH_SIZE, timeout=120, **place)
        self.matched = 0
        self.long_waits: list[tuple[float, float]] = []  # its seconds, and when it began
        self.failure: BaseException | None = None
        self.pause = 0.0
        self.restart, self.stop = threading.Event(), threading.Event()

    def run(self) -> None:
        try:
            state = None
            while not self.stop.is_set():
                with self._make_loader() as loader:
                    if state:
                        loader.load_state_dict(state)
                    self._train(loader)
                    state = loader.state_dict()
        except BaseException as error:
            self.failure = error

    def _train(self, loader: Loader) -> None:
        self.restart.clear()
        while True:
            if self.matched % len(self._expected) == 0:
                loader.set_epoch(0)
            asked = time.monotonic()
            for batch in loader:
                if (waited := time.monotonic() - asked) > 1:
                    self.long_waits.append((waited, asked))
                if digest(batch) != self._expected[self.matched % len(self._expected)]:
                    raise AssertionError(f"batch {self.matched} differs")
                self.matched += 1
                pause, self.pause = self.pause, 0.0
                if self.stop.wait(pause) or self.restart.is_set():
                    return
                asked = time.monotonic()


class Chaos:
    """Two gateways with a worker process each, and a worker beside them.

    The first gateway is never restarted, so that a leak in it would show.
    """

    def __init__(self, fleet: Fleet, file: Path, proxies: contextlib.ExitStack, seed: int) -> None:
        self.random, self.file = random.Random(seed), file
        self.redis = fleet.redis()
        self.worker = fleet.worker(file, self.redis.url)
        budget = ("--budget", "64MiB")
        self.gateways = [fleet.gateway(file, self.redis.url, 1, *budget) for _ in range(2)]
        self.machines = [*self.gateways, self.worker]
        routes = [(kind, gateway) for kind in ("grpc", "http") for gateway in self.gateways]
        self.proxies = [proxies.enter_context(Proxy(getattr(g, f"{k}_port"))) for k, g in routes]
        addresses = [
            f"{k}://127.0.0.1:{p.port}" for (k, _), p in zip(routes, self.proxies, strict=True)
        ]
        self.trainers = [Trainer(file, addresses, rank, seed) for rank in range(RANKS)]

    def faults(self) -> dict[str, Callable[[], object]]:
        choose, mortal_worker, mortal_gateway = self.random.choice, self.worker, self.gateways[1]
        return {
            "kill a worker process": lambda: self._signal_process(signal.SIGKILL),
            "freeze a worker process": lambda: self._signal_process(signal.SIGSTOP),
            "kill a worker": lambda: self._replace(mortal_worker, signal.SIGKILL),
            "drain a worker": lambda: self._replace(mortal_worker, signal.SIGTERM),
            "freeze a worker": lambda: self._freeze(self.worker),
            "slow a machine's processes": lambda: self._slow(choose(self.machines)),
            "flush Redis": lambda: self.redis.client.flushall(),
            "kill Redis": self.redis.restart,
            "freeze Redis": lambda: self._freeze(self.redis),
            "fill Redis": self._fill_redis,
            "kill a gateway": lambda: self._replace(mortal_gateway, signal.SIGKILL),
            "freeze a gateway": lambda: self._freeze(choose(self.gateways)),
            "cut a connection": lambda: self._strike("cut"),
            "silence a connection": lambda: self._strike("silence"),
            "damage a frame": lambda: self._strike("damage"),
            "reload": self._reload,
            "add a photo and reload": self._add_photo,
            "reload a broken edit": self._break_file,
            "pause a trainer": lambda: setattr(
                choose(self.trainers), "pause", choose([1, 3, 3, 35])
            ),
            "resume a trainer from its state": lambda: choose(self.trainers).restart.set(),
        }

    def memory(self) -> dict[str, float]:
        """Resident MB. Shared pages hold the libraries, and batches within the gateway's budget."""
        gateway, trainers = psutil.Process(self.gateways[0].pid), psutil.Process()
        found = {}
        for name, process in (("gateway", gateway), ("trainers", trainers)):
            memory = process.memory_info()
            found[name] = memory.rss / 1e6
            found[f"{name}, not shared"] = (memory.rss - memory.shared) / 1e6
        return found | {"gateway's descriptors": gateway.num_fds()}

    def quiet_memory(self) -> dict[str, float]:
        """Medians over a few seconds."""
        readings = []
        for _ in range(20):
            time.sleep(0.2)
            readings.append(self.memory())
            readings[-1]["Redis"] = self.redis.client.info("memory")["used_memory"] / 1e6
            with contextlib.suppress(psutil.NoSuchProcess):
                child = wait_until(self.gateways[0].children)[0]
                readings[-1]["worker process"] = child.memory_info().rss / 1e6
        return medians(readings)

    def _reload(self) -> None:
        self.random.choice(self.machines).ready().popen.send_signal(signal.SIGHUP)

    def _add_photo(self) -> None:
        """A copy of the first, with its people."""
        file = self.file.with_name("annotations") / "person_keypoints.json"
        coco = json.loads(file.read_text())
        photo, number = coco["images"][0], 10**9 + len(coco["annotations"])
        people = [each for each in coco["annotations"] if each["image_id"] == photo["id"]]
        images = self.file.with_name("images")
        shutil.copy(images / photo["file_name"], images / f"{number}.jpg")
        coco["images"].append(photo | {"id": number, "file_name": f"{number}.jpg"})
        for place, person in enumerate(people):
            coco["annotations"].append(person | {"id": number + place, "image_id": number})
        file.with_suffix(".new").write_text(json.dumps(coco))
        file.with_suffix(".new").replace(file)
        self._reload()

    def _break_file(self) -> None:
        for process in self.machines:  # or it would refuse to start
            process.ready()
        whole = self.file.read_text()
        edits = [
            "pipelines: [",
            whole.replace("openpose", "openpoze"),
            whole.replace("/images", "/x"),
        ]
        self.file.write_text(self.random.choice(edits))
        self._reload()
        time.sleep(2)
        self.file.write_text(whole)

    def _signal_process(self, number: int) -> None:
        children = wait_until(lambda: [c for each in self.machines for c in each.children()])
        with contextlib.suppress(psutil.NoSuchProcess):
            self.random.choice(children).send_signal(number)

    def _replace(self, process: Process, number: int) -> None:
        process.signal_group(number)
        process.popen.wait()
        process.start()

    def _freeze(self, process: Process) -> None:
        process.signal_group(signal.SIGSTOP)
        time.sleep(self.random.uniform(0.5, 6))
        process.signal_group(signal.SIGCONT)

    def _slow(self, machine: Process) -> None:
        """They run for a twentieth of the time, while other faults go on."""
        children, until = machine.children(), time.monotonic() + self.random.uniform(3, 15)

        def throttle() -> None:
            while time.monotonic() < until:
                for number, seconds in ((signal.SIGSTOP, 0.095), (signal.SIGCONT, 0.005)):
                    for child in children:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            child.send_signal(number)
                    time.sleep(seconds)

        threading.Thread(target=throttle, daemon=True).start()

    def _fill_redis(self) -> None:
        self.redis.client.config_set("maxmemory", self.random.choice([1, 12 << 20]))
        time.sleep(self.random.uniform(1, 3))
        self.redis.client.config_set("maxmemory", 0)

    def _strike(self, fault: str) -> None:
        """Hits whichever connection next carries a batch."""
        offset = self.random.randrange(100_000, 3_000_000)
        for proxy in self.proxies:
            proxy.arm(fault, offset)
        wait_until(lambda: any(proxy.struck.is_set() for proxy in self.proxies), seconds=150)
        for proxy in self.proxies:
            proxy.arm(None)


def settle(trainers: list[Trainer], batches: int) -> None:
    goals = [trainer.matched + batches for trainer in trainers]
    pairs = list(zip(trainers, goals, strict=True))
    wait_until(lambda: all(t.failure or t.matched >= goal for t, goal in pairs), seconds=200)


def medians(readings: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for reading in readings for name in reading)
    return {name: statistics.median(it[name] for it in readings if name in it) for name in names}


def explain(trainer: Trainer, history: list[Fault]) -> str:
    """Its longest waits, each with the faults that lay in it or in the 4 s before."""
    lines = []
    for seconds, began in sorted(trainer.long_waits, reverse=True)[:EXPLAINED_WAITS]:
        faults = [
            f"{name} ({start - began:+.1f} to {end - began:+.1f})"
            for name, start, end, _ in history
            if began - 4 < end and start < began + seconds
        ]
        lines.append(f"  waited {seconds:.1f} s: {', '.join(faults)}")
    return "\n".join(lines)


def memory_table(before: dict[str, float], history: list[Fault], after: dict[str, float]) -> str:
    """Memory has levelled off if the last quarters are alike."""
    quarters = [history[n * len(history) // 4 : (n + 1) * len(history) // 4] for n in range(4)]
    columns = [before, *(medians([fault.memory for fault in it]) for it in quarters), after]
    titles = ["before", *(f"quarter {number}" for number in range(1, 5)), "after"]
    rows = [["median MB", *titles]]
    rows += [[name, *(f"{it[name]:.0f}" if name in it else "" for it in columns)] for name in after]
    return "\n".join(f"{name:24}" + "".join(f"{it:>11}" for it in cells) for name, *cells in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--faults", type=int, default=240)
    parser.add_argument("--at-most-minutes", type=float, default=float("inf"))
    parser.add_argument("--seed", type=int, default=fresh_seed())
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}")
    with tempfile.TemporaryDirectory() as scratch, Fleet(scratch) as fleet:
        own = Path(scratch, "growing")
        shutil.copytree(coco_folder(Path(scratch)), own, copy_function=shutil.copyfile)
        for folder in (own, own / "images", own / "annotations"):
            folder.chmod(0o755)
        file = write_pipelines(own, pose=coco_entry(own))
        chaos = Chaos(fleet, file, fleet, arguments.seed)
        trainers, faults, injected = chaos.trainers, chaos.faults(), collections.Counter[str]()
        for trainer in trainers:
            trainer.start()
        settle(trainers, 40)
        before, started = chaos.quiet_memory(), time.monotonic()
        history, end = list[Fault](), started + 60 * arguments.at_most_minutes
        while injected.total() < arguments.faults and not any(t.failure for t in trainers):
            name = chaos.random.choice(list(faults))
            if (began := time.monotonic()) > end:
                break
            faults[name]()
            injected[name] += 1
            history.append(Fault(name, began, time.monotonic(), chaos.memory()))
            due = started + 60 * arguments.minutes * injected.total() / arguments.faults
            time.sleep(max(0, due - time.monotonic()))
        elapsed = time.monotonic() - started
        settle(trainers, 40)
        after = chaos.quiet_memory()
        ctypes.CDLL(None).malloc_trim(0)
        trimmed = psutil.Process().memory_info().rss / 1e6
        for trainer in trainers:
            trainer.stop.set()
            trainer.join()
        crashes = [p.log for p in fleet.processes if "Traceback" in p.log]
    print(f"{injected.total()} faults in {elapsed:.0f} s: {dict(injected.most_common())}")
    for rank, trainer in enumerate(trainers):
        print(
            f"rank {rank}: {trainer.matched} batches as undisturbed, failure: "
            f"{trainer.failure!r}\n{explain(trainer, history)}"
        )
    waits = [seconds for trainer in trainers for seconds, _ in trainer.long_waits]
    counts = (f"{sum(it > over for it in waits)} over {over} s" for over in (1, 3, 5, 7))
    print(f"waits: {', '.join(counts)}; the longest {max(waits, default=0):.1f} s", end="")
    print(f", against a goal of under {GOAL_SECONDS} s")
    print(memory_table(before, history, after))
    print(f"trainers: {trimmed:.0f} MB once the allocator has given back what is free")
    print(*crashes, sep="\n")
    sys.exit(1 if crashes or any(trainer.failure for trainer in trainers) else 0)


if __name__ == "__main__":
    main()
