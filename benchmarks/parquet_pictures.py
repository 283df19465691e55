"""Photos inside Parquet beside the same photos in a folder: bytes fetched, memory, disk and rate.

Bytes are counted by a web server on the same cores, from the start until the end of one epoch.
"""

import argparse
import mmap
import os
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchwell import Loader
from benchmarks.measure import BATCH_SIZE, coco_folder, fresh_seed, measure
from benchmarks.tables import peak_megabytes
from tests.harness.processes import Fleet
from tests.harness.storage import WebServer
from tests.harness.tables import hugging_face
from tests.harness.toy import write_pipelines

RECIPE = {"type": "image", "size": 224, "crop": "random_resized"}
_PAGE = 1024  # the rows that pyarrow puts into a page, however large they are


class CountingServer(WebServer):
    def __init__(self) -> None:
        super().__init__()
        self.has_tags, self.sent, self.refusal = False, 0, self._count
        self._lock = threading.Lock()

    def _count(self, headers: dict) -> None:
        first, _, last = headers.get("Range", "bytes=0--1").removeprefix("bytes=").partition("-")
        with self._lock:
            self.sent += int(last) + 1 - int(first)


def write_set(folder: Path, photos: list[bytes], count: int, group: int) -> int:
    """With pyarrow's defaults. A number after each photo's end keeps it from sharing equal ones."""

    def page(numbers: range) -> pa.Table:
        pictures = [photos[n % len(photos)] + b"%d" % n for n in numbers]
        return hugging_face(pictures, names=[f"{n}.jpg" for n in numbers])

    folder.mkdir()
    for part, start in enumerate(range(0, count, per_file := max(group, 2000))):
        numbers = range(start, min(start + per_file, count))
        pages = (page(numbers[at : at + _PAGE]) for at in range(0, len(numbers), _PAGE))
        pq.write_table(pa.concat_tables(pages), folder / f"{part}.parquet", row_group_size=group)
    return sum(file.stat().st_size for file in folder.iterdir())


def one_epoch(fleet: Fleet, server: "CountingServer", source: dict, size: int, title: str) -> None:
    shutil.rmtree(cache := Path(os.environ["BATCHWELL_CACHE_DIR"]), ignore_errors=True)
    server.sent, started, disk = 0, time.perf_counter(), 0
    gateway = fleet.gateway(
        write_pipelines(fleet.folder, p={"source": source, "recipe": RECIPE}), workers=2
    )
    ready = time.perf_counter() - started
    with Loader(gateway.grpc, "p", BATCH_SIZE, seed=fresh_seed()) as loader:
        for step, _ in enumerate(loader):
            disk = disk if step % 16 else max(disk, _held(cache))
        fetched, seconds = server.sent, time.perf_counter() - started - ready
        peaks = [
            peak_megabytes(pid) for pid in (gateway.pid, *(each.pid for each in gateway.children()))
        ]
        rate = len(loader.dataset) / seconds
    gateway.kill()
    print(
        f"  {title:22} fetched {fetched / size:.2f} of the files' bytes; ready after {ready:.0f} "
        f"s, then {rate:.0f} samples/s; {disk / 1e6:.0f} MB on disk; peak {max(peaks):.0f} MB in "
        "a process",
        flush=True,
    )


def _held(cache: Path) -> int:
    try:
        return sum(512 * file.stat().st_blocks for file in cache.glob("unpacked/*/*"))
    except FileNotFoundError:
        return 0


def compare_rates(fleet: Fleet, sources: dict[str, dict], seconds: float, rounds: int) -> None:
    """They take short turns on one service, since the machine's speed drifts."""
    entries = {name: {"source": source, "recipe": RECIPE} for name, source in sources.items()}
    gateway, rates = fleet.gateway(write_pipelines(fleet.folder, **entries), workers=2), {}
    for name in [*sources] * rounds:
        with Loader(gateway.grpc, name, BATCH_SIZE, seed=fresh_seed()) as loader:
            rate = measure(loader.forever(), seconds, {}, warm_up=0.5).samples_per_second
        rates.setdefault(name, []).append(rate)
    gateway.kill()
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(own, rates["folder"], strict=True)]
        print(
            f"  {name:22} {statistics.median(own):.0f} samples/s, {statistics.median(ratios):.2f} "
            f"of the folder's ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sets", nargs="+", default=["100x10000", "10000x40000"], help="GROUPxROWS"
    )
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as name,
        Fleet(Path(name, "logs")) as fleet,
        CountingServer() as server,
    ):
        scratch = Path(name)
        files = sorted((coco_folder(scratch) / "images").iterdir())
        photos, sources = [file.read_bytes() for file in files], {}
        sources["folder"] = {"type": "folder", "path": str(files[0].parent)}
        for each in arguments.sets:
            group, count = map(int, each.split("x"))
            size = write_set(scratch / each, photos, count, group)
            print(f"{count:,} photos in row groups of {group:,}: {size / 1e6:.0f} MB")
            for file in (parts := list((scratch / each).iterdir())):
                with file.open("rb") as opened:
                    server.files[f"{each}/{file.name}"] = mmap.mmap(
                        opened.fileno(), 0, access=mmap.ACCESS_READ
                    )
            remote = {
                "type": "table",
                "path": f"{server.url}/{each}/{{0..{len(parts) - 1}}}.parquet",
            }
            one_epoch(fleet, server, remote, size, "all on disk")
            limit = max(size // 4, int(3.1 * size * group / count))
            one_epoch(
                fleet, server, remote | {"max_disk": limit}, size, f"max_disk {limit / 1e6:.0f}MB"
            )
            sources[f"groups of {group}"] = {"type": "table", "path": str(scratch / each)}
        print("From a local disk")
        compare_rates(fleet, sources, arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
