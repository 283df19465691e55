"""`batchwell bench`."""

import itertools
import json
import math
import os
import time
import warnings
from typing import Annotated, Any

import typer

from batchwell import BadSampleWarning, Loader
from batchwell.wire.errors import InvalidInput
from batchwell_service.cli import flags, targets
from batchwell_service.cli.flags import flag
from batchwell_service.cli.tables import rate, say, work

_LEAST_SECONDS = 3.0  # a verdict needs a report or two
_LEAST_BATCHES = 3


def bench(
    target: targets.Target,
    pipeline: targets.Pipeline = None,
    batch_size: flags.BatchSize = 32,
    seconds: Annotated[
        float, flag("seconds", "How long to measure, after the first batch.", min=_LEAST_SECONDS)
    ] = 10,
    step_seconds: Annotated[
        float, flag("step-seconds", "Pause this long after each batch, as a trainer would.", min=0)
    ] = 0,
    workers: Annotated[
        int | None, flag("workers", "Worker processes, for a file. Default: one per core.", min=1)
    ] = None,
    seed: Annotated[
        int | None, flag("seed", "Default: a fresh one, so that no batch is ready-made.", min=0)
    ] = None,
    split: targets.Split = None,
    options: targets.Options = "{}",
    timeout: Annotated[float, flag("timeout", "Seconds to wait for a batch.")] = 60,
    token: flags.Token = None,
    cache_dir: flags.CacheDir = None,
    as_json: Annotated[bool, flag("json", "Print JSON.")] = False,
) -> None:
    """Measure a pipeline's rate, and say what limits it."""
    if not math.isfinite(seconds + step_seconds):
        raise InvalidInput("--seconds and --step-seconds must be finite numbers")
    overrides = targets.parse_options(options)
    targets.prepare(target, token, cache_dir)
    seed = int.from_bytes(os.urandom(4)) if seed is None else seed
    warnings.simplefilter("ignore", BadSampleWarning)  # they are counted instead
    with targets.open_loader(
        target,
        pipeline,
        batch_size,
        seed=seed,
        split=split,
        options=overrides,
        timeout=timeout,
        token=token,
        workers=workers,
    ) as loader:
        started, pipeline = time.monotonic(), str(loader.meta["pipeline"])
        result = {"pipeline": pipeline, "batch_size": batch_size, "seed": seed}
        result |= _measure(loader, pipeline, started, seconds, step_seconds)
    if as_json:
        typer.echo(json.dumps(result, indent=2))
    else:
        _show(result)


def _measure(
    loader: Loader, pipeline: str, started: float, seconds: float, step_seconds: float
) -> dict[str, Any]:
    batches = (info for _epoch in itertools.count() for _, info in loader)
    bad, first_batch_seconds = len(next(batches).bad), time.monotonic() - started
    loader.stats(reset=True)
    deadline, cpu_before, taken = time.monotonic() + seconds, time.process_time(), 0
    while time.monotonic() < deadline or taken < _LEAST_BATCHES:
        if step_seconds:
            time.sleep(step_seconds)
        bad, taken = bad + len(next(batches).bad), taken + 1
    stats, cpu_seconds = loader.stats(), time.process_time() - cpu_before
    return {
        **stats,
        "first_batch_seconds": first_batch_seconds,
        "bad_samples": bad,
        "client_cpu_seconds_per_sample": cpu_seconds / stats["samples"],
        **_gateways_view(loader, pipeline),
    }


def _gateways_view(loader: Loader, pipeline: str) -> dict[str, Any]:
    """Behind a load balancer, the gateway that answers may not have seen this trainer."""
    connection = loader._open_session().connection
    status = connection.status()
    served = next(each for each in status["pipelines"] if each["name"] == pipeline)
    own = next((each for each in status["trainers"] if each["id"] == connection.trainer), None)
    return {
        "workers": served["workers"],
        "other_trainers": served["trainers"] - bool(own),
        "bytes_per_second": own and own["bytes_per_second"],
        "seconds_per_sample": served["seconds_per_sample"],
        "cache_hit_share": served["cache_hit_share"],
        "verdict": own and own["verdict"],
    }


def _show(result: dict[str, Any]) -> None:
    say(
        f"{result['pipeline']}: {result['batches']:,} batches of {result['batch_size']} in "
        f"{result['seconds']:.1f} s, seed {result['seed']}, worker processes: {result['workers']}"
    )
    traffic = result["bytes_per_second"]
    lines = {
        "rate": f"{rate(result['samples_per_second'])} samples/s"
        + (f", {traffic / 1e6:,.1f} MB/s" if traffic else ""),
        "first batch": f"{result['first_batch_seconds']:.2f} s",
        "workers": result["seconds_per_sample"] and work(result),
        "client": f"{result['client_cpu_seconds_per_sample'] * 1000:.2f} ms of CPU a sample",
        "bad samples": result["bad_samples"],
        "shared with": result["other_trainers"] and f"{result['other_trainers']} other trainers",
    }
    for title, value in lines.items():
        if value:
            say(f"  {title:<13}{value}")
    verdict = result["verdict"]
    say(
        verdict["text"] if verdict else "No verdict: the gateway that was asked has no such stream."
    )
