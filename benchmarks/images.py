"""Image samples per second through Redis and gRPC, beside another loader, on the same cores."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.compare import compare
from benchmarks.measure import coco_folder
from tests.harness.toy import write_pipelines

REPEATS = 200  # as the other loaders repeat the folder
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
WORKLOADS = {
    "bucket": ("original", {"type": "buckets", "density": [384 * 384], "crop": "random"}),
    "photos": ("tfservice", {"type": "image", "size": 256, **IMAGENET}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    peer, recipe = WORKLOADS[arguments.workload]
    with tempfile.TemporaryDirectory() as scratch:
        folder = {"path": str(coco_folder(Path(scratch)) / "images"), "repeats": REPEATS}
        source = {"type": "folder", "path": [folder]}
        file = write_pipelines(scratch, images={"source": source, "recipe": recipe})
        compare(file, "images", peer, arguments.workload, arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
