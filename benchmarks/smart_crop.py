"""The share of labelled keypoints that each kind of square crop keeps."""

import tempfile
from pathlib import Path

import numpy as np

from batchwell_service.data.draws import sample_rng
from batchwell_service.data.imaging.resize import covering
from benchmarks.measure import coco_folder
from tests.harness.batches import coco_entry, open_pipeline
from tests.harness.toy import write_pipelines

SIDE, EPOCHS = 384, 10
CROPS = {
    "center": ({"crop": "center"}, 1),
    "random": ({"crop": "random"}, EPOCHS),
    "smart, without jitter": ({"crop": "smart", "randomize_p": 0}, 1),
    "smart": ({"crop": "smart"}, EPOCHS),
}


def kept_share(pipeline, options: dict[str, object], epochs: int) -> tuple[float, int]:
    """The share, and how many keypoints there are."""
    recipe, people, kept = pipeline.variant(options).recipe, pipeline.source.poses.people, []
    for item in range(len(pipeline.source)):
        points = people.keypoints[people.starts[item] : people.starts[item + 1]].reshape(-1, 3)
        points = points[points[:, 2] > 0][:, 1::-1] + 0.5
        for epoch in range(epochs if len(points) else 0):
            sample = recipe.make(item, sample_rng(0, epoch, item))
            size = sample["original_size"]
            inside = points * covering(size, (SIDE, SIDE)) / size - sample["crop_top_left"]
            kept.extend(((inside >= 0) & (inside <= SIDE)).all(1))
    return float(np.mean(kept)), len(kept) // epochs


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        entry = coco_entry(coco_folder(Path(scratch)), type="buckets", buckets=[[SIDE, SIDE]])
        pipeline = open_pipeline(write_pipelines(scratch, square=entry), "square")
        for name, (options, epochs) in CROPS.items():
            share, count = kept_share(pipeline, options, epochs)
            print(f"{name:22} keeps {share:.1%} of {count} keypoints")


if __name__ == "__main__":
    main()
