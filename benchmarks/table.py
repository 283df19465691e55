"""Batchwell beside the originals and the other loaders, in turns on the same cores."""

import argparse
import collections
import functools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import simplejpeg

from batchwell_service.base.machine import usable_cores
from batchwell_service.data.imaging.decode import open_plain_jpeg, warm_up_decoding
from benchmarks import frames, peers
from benchmarks.chain import chain_rate
from benchmarks.measure import Rate, coco_folder
from benchmarks.workloads import from_own_workers, in_local_mode, through_redis, write_workload

REMOTE, LOCAL, CACHED = "Redis + gRPC", "local mode", "Redis + gRPC, cached"
OWN = "own workers + gRPC"
UINT8, FASTEST = "Redis + gRPC, `normalize=False`", "the fastest peer"
CHAINS = {"a bare chain, cached samples": True, "a bare chain, ready-made batches": False}
ORIGINAL, SERVICE = peers.NAMES["original"], peers.NAMES["tfservice"]
GOALS = {
    "pose": {
        REMOTE: {ORIGINAL: 7},
        OWN: {ORIGINAL: 7},
        LOCAL: {ORIGINAL: 8},
        CACHED: {ORIGINAL: 11},
        UINT8: {},
    },
    "photos": {REMOTE: {FASTEST: 1.4, SERVICE: 2.3}, LOCAL: {FASTEST: 1.7}, CACHED: {FASTEST: 6}},
    "imagenet": {REMOTE: {FASTEST: 1}, OWN: {FASTEST: 1.25}, LOCAL: {FASTEST: 1.4}},
    "heavy": {REMOTE: {"timm": 2.4}},
    "views": {REMOTE: {"torchvision": 5}},
    "boxes": {REMOTE: {"torchvision": 1.5}, LOCAL: {"torchvision": 2.5}},
    "bucket": {REMOTE: {ORIGINAL: 5}},
}
_TRAINERS_SHARE = 60
_COLUMNS = ("workload", "loader", "samples/s", "range", "CPU ms a sample", "ratio (goal)")


class Entrant(NamedTuple):
    workload: str
    name: str
    run: Callable[[], Rate]


def ours(scratch: Path, coco: Path, workload: str, path: str, seconds: float) -> Rate:
    file = write_workload(scratch, coco, workload, "4GB" if path == CACHED else None)
    if path in CHAINS:
        return chain_rate(file, CHAINS[path], seconds)
    if path == OWN:
        return from_own_workers(file, workload, seconds)
    if path == LOCAL:
        return in_local_mode(file, workload, seconds)
    return through_redis(file, workload, seconds, normalize=path != UINT8)


def as_a_new_trainer(*arguments: Any) -> Rate:
    """In a process of its own, so that no run inherits another's heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(ours, *arguments).result()


def entrants(scratch: Path, coco: Path, arguments: argparse.Namespace) -> list[Entrant]:
    found, script, seconds = [], arguments.peers, arguments.seconds
    installed = [peer for peer in peers.NAMES if script and peers.is_installed(peer)]
    if missing := [name for peer, name in peers.NAMES.items() if peer not in installed]:
        print(f"Not installed, and so left out: {', '.join(missing)}\n")
    for workload in (each for each in GOALS if each in arguments.only):
        for peer in installed:
            if workload in peers.WORKLOADS.get(peer, ["photos"]):
                run = functools.partial(peers.peer_rate, script, peer, workload, coco, seconds)
                found.append(Entrant(workload, peers.NAMES[peer], run))
        for path in (*GOALS[workload], *(CHAINS if workload == "photos" else ())):
            run = functools.partial(as_a_new_trainer, scratch, coco, workload, path, seconds)
            found.append(Entrant(workload, path, run))
    return [each for each in found if not any(word in each.name for word in arguments.without)]


def median(rates: list[Rate]) -> Rate:
    parts = rates[0].cpu_ms_per_sample
    return Rate(
        statistics.median(rate.samples_per_second for rate in rates),
        {name: statistics.median(r.cpu_ms_per_sample[name] for r in rates) for name in parts},
    )


def against(ratio: float, goal: float, what: str) -> str:
    return f"**{ratio:.2f}x** {what} ({goal:g}{'' if ratio >= goal else ', missed'})"


def ratios(workload: str, name: str, medians: dict[str, Rate]) -> str:
    others = {
        key: rate.samples_per_second for key, rate in medians.items() if key in peers.NAMES.values()
    }
    if rivals := [rate for key, rate in others.items() if key != ORIGINAL]:
        others[FASTEST] = max(rivals)
    if name == UINT8 and ORIGINAL in medians:
        share = (
            medians[ORIGINAL].cpu_ms_per_sample["all"] / medians[name].cpu_ms_per_sample["trainer"]
        )
        goal = f" (1/{_TRAINERS_SHARE}{'' if share >= _TRAINERS_SHARE else ', missed'})"
        return f"trainer: **1/{share:.0f}** of the original's CPU{goal}"
    if name in CHAINS and FASTEST in others:
        return f"{medians[name].samples_per_second / others[FASTEST]:.2f}x {FASTEST}"
    return "; ".join(
        against(medians[name].samples_per_second / others[other], goal, other)
        for other, goal in GOALS[workload].get(name, {}).items()
        if other in others
    )


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def print_workload(workload: str, rates: dict[str, list[Rate]]) -> None:
    medians = {name: median(each) for name, each in rates.items()}
    for name, rate in medians.items():
        speeds, parts = [each.samples_per_second for each in rates[name]], rate.cpu_ms_per_sample
        cpu = f"{sum(parts.values()):.2f}"
        if len(parts) > 1:
            cpu += f" = {' + '.join(f'{part} {ms:.2f}' for part, ms in parts.items())}"
        print_row(
            workload,
            f"Batchwell, {name}" if name in GOALS[workload] else name,
            f"{rate.samples_per_second:.0f}",
            f"{min(speeds):.0f}-{max(speeds):.0f}",
            cpu,
            ratios(workload, name, medians),
        )


def decoding_ms(coco: Path) -> dict[str, float]:
    """For whole photos on one core, with the others idle. Only plain JPEGs count."""
    files = (
        file.read_bytes() for file in sorted((coco / "images").iterdir())[:500] if file.is_file()
    )
    photos = [data for data in files if open_plain_jpeg(data)]
    warm_up_decoding()
    decoders = {
        "libjpeg-turbo": lambda data: simplejpeg.decode_jpeg(data, "BGR"),
        "Batchwell's decoder": lambda data: open_plain_jpeg(data).whole(),
    }
    times = {}
    for name, decode in decoders.items() if photos else ():
        started = time.process_time()
        for data in photos:
            decode(data)
        times[name] = 1000 * (time.process_time() - started) / len(photos)
    return times


def parse_arguments() -> argparse.Namespace:
    parts = [*GOALS, "frames"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--without", nargs="+", default=[], help="parts of loaders' names")
    parser.add_argument("--data", type=Path, help="images/ and annotations/person_keypoints.json")
    parser.add_argument("--peers", type=Path, default=peers.default_script(), help="a peers.py")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    if data := arguments.data:
        if not (data / "images").is_dir():
            parser.error(f"--data: {data} has no folder images/")
        if not (data / "annotations/person_keypoints.json").exists():
            print(
                "no annotations/person_keypoints.json, so pose and boxes are left out",
                file=sys.stderr,
            )
            arguments.only = [part for part in arguments.only if part not in ("pose", "boxes")]
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rates: dict = collections.defaultdict(lambda: collections.defaultdict(list))
    floors, streams = collections.defaultdict(list), collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        coco = coco_folder(scratch, arguments.data)
        field = entrants(scratch, coco, arguments)
        for number in range(1, arguments.rounds + 1):
            for workload, who, run in field if number % 2 else reversed(field):
                rates[workload][who].append(rate := run())
                print(
                    f"round {number}: {workload}, {who}: {rate.samples_per_second:.0f}",
                    file=sys.stderr,
                )
            for who, ms in decoding_ms(coco).items():
                floors[who].append(ms)
            if "frames" in arguments.only:
                for who, speed in frames.megabytes_a_second(scratch, arguments.seconds).items():
                    streams[who].append(speed)
    print_row(*_COLUMNS)
    print_row(*["---"] * len(_COLUMNS))
    for workload, its_rates in rates.items():
        print_workload(workload, its_rates)
    for who, speeds in streams.items():
        speed, bare = statistics.median(speeds), statistics.median(streams[frames.BARE])
        ratio = against(speed / bare, 0.5, "the bare stream") if who == frames.OURS else ""
        print_row(
            "frames", who, f"{speed:.0f} MB/s", f"{min(speeds):.0f}-{max(speeds):.0f}", "", ratio
        )
    for who, times in floors.items():
        ms = statistics.median(times)
        print_row(
            "decoding whole photos", who, f"{1000 * usable_cores() / ms:.0f}", "", f"{ms:.2f}", ""
        )


if __name__ == "__main__":
    main()
