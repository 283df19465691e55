"""Time and peak memory of indexing a folder of many small files, and of starting again."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.harness.image_sets import image_entry, jpeg
from tests.harness.processes import BATCHWELL, environment
from tests.harness.toy import write_pipelines

_LINKS_A_FILE = 50_000  # file systems allow about 65,000
_CAPTION = "a small picture of smooth colours, with a caption about as long as most are"


def fill(root: Path, files: int, classes: int, captions: str, picture: bytes = b"") -> None:
    """Hard links, so that a million files take little time and room."""
    root.mkdir(parents=True)
    contents = {"jpg": picture or jpeg()} | (
        {"txt": _CAPTION.encode()} if captions == "txt" else {}
    )
    for number in range(classes):
        (root / f"class_{number:04d}").mkdir()
    with contextlib.ExitStack() as stack:
        if captions == "jsonl":
            metadata = stack.enter_context((root / "metadata.jsonl").open("w"))
        for number in range(files):
            stem = (f"class_{number % classes:04d}/" if classes else "") + f"photo_{number:08d}"
            for suffix, content in contents.items():
                original = f"{root}/.{number // _LINKS_A_FILE}.{suffix}"
                if number % _LINKS_A_FILE == 0:
                    Path(original).write_bytes(content)
                os.link(original, f"{root}/{stem}.{suffix}")
            if captions == "jsonl":
                print(json.dumps({"file_name": f"{stem}.jpg", "text": _CAPTION}), file=metadata)


def check(file: Path, title: str) -> None:
    started = time.perf_counter()
    command = [*BATCHWELL, "check", file, "--cache-dir", file.parent / "cache"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment())
    report = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"batchwell check failed:\n{report}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    seconds, rows = time.perf_counter() - started, report.split()[1]
    cpu = usage.ru_utime + usage.ru_stime
    print(
        f"{title:14} {seconds:6.1f} s ({cpu:.1f} s of CPU), peak {megabytes:4.0f} MB, {rows} rows",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--classes", type=int, default=0, help="0: one flat folder, the worst case")
    parser.add_argument("--captions", choices=["none", "txt", "jsonl"], default="none")
    parser.add_argument("--folder", type=Path, help="keep the files here; filled if it is absent")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.folder or Path(scratch, "images")).absolute()
        if not root.exists():
            fill(root, arguments.files, arguments.classes, arguments.captions)
        file = write_pipelines(scratch, many=image_entry("folder", str(root)))
        check(file, "first start")
        check(file, "second start")
        with tempfile.NamedTemporaryFile(dir=root, suffix=".jpg", buffering=0) as added:
            added.write(jpeg(1))
            check(file, "one file added")


if __name__ == "__main__":
    main()
