"""Time and peak memory of serving a Parquet table of many rows, and of choosing among them."""

import argparse
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchwell import Loader
from benchmarks.measure import use_scratch_cache
from tests.harness.image_sets import png
from tests.harness.processes import Fleet
from tests.harness.toy import write_pipelines

_FILES = 10
_CAPTION = "a small picture of smooth colours, about as long as most, number"


def write_rows(folder: Path, rows: int, with_pictures: bool) -> None:
    """Half of the files go to a/, and half to b/."""
    rng, count = np.random.default_rng(0), rows // _FILES
    for part in range(_FILES):
        numbers = pa.array(np.arange(part * count, (part + 1) * count)).cast(pa.string())
        columns = {
            "key": pc.binary_join_element_wise("photo", numbers, "_"),
            "label": pa.array([f"class {n}" for n in range(1000)]).take(
                rng.integers(0, 1000, count)
            ),
            "score": rng.random(count, np.float32),
            "site": rng.integers(0, 100_000, count),
            "caption": pc.binary_join_element_wise(_CAPTION, numbers, " "),
        }
        if with_pictures:
            pictures = pa.array([png(n, 4, 4) for n in range(100)]).take(np.arange(count) % 100)
            columns["image"] = pa.StructArray.from_arrays(
                [pictures, columns.pop("key")], ["bytes", "path"]
            )
        (file := folder / "ab"[part % 2] / f"part-{part}.parquet").parent.mkdir(exist_ok=True)
        pq.write_table(pa.table(columns), file, row_group_size=100_000, use_dictionary=["label"])


def start(fleet: Fleet, entry: dict, title: str, **settings: str) -> None:
    started = time.perf_counter()
    gateway = fleet.gateway(write_pipelines(fleet.folder, it=entry), workers=1, wait=False)
    gateway.await_log(r"has \d+ rows")
    scanned = time.perf_counter() - started
    gateway.ready()
    ready = time.perf_counter() - started
    with Loader(gateway.grpc, "it", 32, **settings) as loader:
        next(iter(loader))
    first = time.perf_counter() - started
    peaks = [peak_megabytes(each) for each in (gateway.pid, gateway.children()[0].pid)]
    gateway.kill()
    print(
        f"  {title:28} rows known {scanned:5.1f} s, ready {ready:5.1f} s, first batch "
        f"{first:5.1f} s; peak {peaks[0]:4.0f} MB in the gateway, {peaks[1]:4.0f} MB in the worker",
        flush=True,
    )


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1.024e-3


def run(rows: int, with_pictures: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch, Fleet(Path(scratch, "logs")) as fleet:
        use_scratch_cache(Path(scratch))
        (folder := Path(scratch, "set")).mkdir()
        write_rows(folder, rows, with_pictures)
        size = sum(file.stat().st_size for file in folder.rglob("*.parquet"))
        print(f"{rows:,} rows{' with pictures' * with_pictures}, {size / 1e6:.0f} MB of Parquet")
        recipe = {"recipe": {"type": "image", "size": 4}} if with_pictures else {}
        whole = {"source": {"type": "table", "path": str(folder)}, **recipe}
        start(fleet, whole, "first start")
        start(fleet, whole, "second start")
        halves = [
            {"type": "table", "path": str(folder / n), "weight": w} for n, w in (("a", 7), ("b", 3))
        ]
        mixed = {"source": {"type": "mix", "sources": halves}, **recipe}
        start(fleet, mixed, "a mix's first start")
        mixed |= {
            "where": "score >= 0.2 AND class <> 'class 7'",
            "splits": {"train": 0.9, "val": 0.1},
        }
        start(fleet, mixed, "with a new filter and split", split="train")
        start(fleet, mixed, "the same again", split="train")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--pictures", action="store_true", help="a PNG of 4 x 4 in every row")
    arguments = parser.parse_args()
    for rows in arguments.rows:
        run(rows, arguments.pictures)


if __name__ == "__main__":
    main()
