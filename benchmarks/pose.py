"""Pose samples per second through Redis and gRPC, beside the original loader, on the same cores."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.compare import compare
from benchmarks.measure import coco_folder
from tests.harness.batches import coco_entry
from tests.harness.toy import write_pipelines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        file = write_pipelines(scratch, pose=coco_entry(coco_folder(Path(scratch))))
        compare(file, "pose", "original", "pose", arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
