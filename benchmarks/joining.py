"""A new machine joins: the time until it is ready, and how much of the data it reads. Linux only.

Each start has an empty cache folder, and sees the data under a path of its own. The later half see
a copy, whose files have other times.
"""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from batchwell import Loader
from benchmarks.indexing import fill
from benchmarks.measure import cpu_seconds
from tests.harness.image_sets import encoded, image_entry, tar_bytes
from tests.harness.processes import Fleet, run_batchwell
from tests.harness.proxy import Proxy
from tests.harness.storage import BUCKET, Seaweed, use_endpoint
from tests.harness.toy import write_pipelines


def photo(kilobytes: int) -> bytes:
    """Noise, which takes about 0.75 bytes a pixel."""
    side = int((kilobytes * 1000 / 0.75) ** 0.5)
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    return encoded(Image.fromarray(pixels), "JPEG", quality=85)


def bytes_read(pid: int) -> int:
    """From files, by a process and its children: the index and Python's own modules too."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return sum(each.io_counters().read_chars for each in family)


def run(
    scratch: Path, file: Path, store: str, total: int, starts: int, counter: Proxy | None
) -> None:
    """`total` is the data's size. A counter sees the data and the index, and nothing else."""

    def share(count: int) -> str:
        return f"read {count / 1e6:,.1f} MB, {count / total:.3%} of {total / 1e9:.2f} GB"

    def mounted(name: str, is_copy: bool = False) -> dict[str, str]:
        (scratch / name).symlink_to(scratch / ("copy" if is_copy else "data"))
        return {"DATA": str(scratch / name), "BATCHWELL_CACHE_DIR": str(scratch / f"{name}.cache")}

    started, before = time.perf_counter(), sum(os.times()[2:4])
    done = run_batchwell("index", file, "--index-store", store, **mounted("first"))
    assert not done.returncode, done.stderr
    seconds, cpu = time.perf_counter() - started, sum(os.times()[2:4]) - before
    read = f", {share(counter.replied)}" if counter else ""
    print(f"index: {seconds:.1f} s ({cpu:.1f} s of CPU){read}; {done.stdout.strip()}", flush=True)
    for number in range(starts if counter else 2 * starts):
        is_copy = number >= starts
        with Fleet(scratch / "logs") as fleet:
            url, variables = fleet.redis().url, mounted(f"machine{number}", is_copy)
            before, started = counter.replied if counter else 0, time.perf_counter()
            flags = ("--index-store", store)
            gateway = fleet.gateway(file, url, 2, *flags, wait=False, **variables)
            while "ready at" not in gateway.log and gateway.popen.poll() is None:
                time.sleep(0.01)
            seconds, cpu = time.perf_counter() - started, cpu_seconds(gateway.ready().pid, True)
            count = counter.replied - before if counter else bytes_read(gateway.pid)
            assert "takes the index" in gateway.log and is_copy == ("a copy" in gateway.log)
            with Loader(gateway.grpc, "it", 32) as loader:
                assert next(iter(loader))["valid"].all()
                batch = time.perf_counter() - started
            print(
                f"join{' with a copy' * is_copy}: ready in {seconds:.1f} s ({cpu:.1f} s of CPU), "
                f"first batch at {batch:.1f} s, {share(count)}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--kilobytes", type=int, default=110, help="of a picture")
    parser.add_argument("--shards", type=int, help="as so many tar files in SeaweedFS")
    parser.add_argument("--folder", type=Path, help="keep the files here; filled if it is absent")
    parser.add_argument("--captions", choices=["none", "txt", "jsonl"], default="none")
    parser.add_argument("--starts", type=int, default=3)
    arguments, counter = parser.parse_args(), None
    picture = photo(arguments.kilobytes)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        scratch = Path(name)
        if arguments.shards:
            stack.callback((server := Seaweed(scratch / "seaweed")).kill)
            counter = stack.enter_context(Proxy(server.ready().port))
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            use_endpoint(patch, f"http://127.0.0.1:{counter.port}")
            shard = tar_bytes(
                {f"{n}.jpg": picture for n in range(arguments.files // arguments.shards)}
            )
            for number in range(arguments.shards):
                path = server.upload("shards", {f"{number}.tar": shard})
            entry, store = image_entry("tar", path), f"s3://{BUCKET}/indexes"
        else:
            root = (arguments.folder or scratch / "images").absolute()
            for link, folder in (("data", root), ("copy", root.with_name(f"{root.name}.copy"))):
                if not folder.exists():
                    fill(folder, arguments.files, 1000, arguments.captions, picture)
                (scratch / link).symlink_to(folder)
            entry, store = image_entry("folder", "${DATA}"), str(scratch / "store")
        file, total = write_pipelines(scratch, it=entry), len(picture) * arguments.files
        run(scratch, file, store, total, arguments.starts, counter)


if __name__ == "__main__":
    main()
