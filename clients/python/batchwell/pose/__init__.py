"""Turns a pose model's outputs back into keypoints in the photo, and into COCO results.

Keypoints are float32: x, y and a score. They are (B, K, 3) for the `topdown` recipe, and
(B, P, K, 3) for `openpose`. Arguments may be arrays or torch tensors.
"""

from collections.abc import Mapping
from typing import Any

from batchwell.pose._bottomup import Limits, decode_people
from batchwell.pose._results import coco_results, to_photo, write_results
from batchwell.pose._topdown import decode_person, guess_missing
from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput

__all__ = ["coco_results", "decode", "guess_missing", "to_photo", "write_results"]


def decode(
    outputs: Mapping[str, Any],
    meta: Mapping[str, Any],
    *,
    min_joint_score: float = 0.1,
    min_limb_score: float = 0.2,
    max_people: int = 30,
) -> Array:
    """Keypoints in the input's pixels. A joint that is not found is (0, 0, 0).

    `outputs` is a batch, or a model's outputs under the same keys; `meta` is `loader.meta`.
    For `topdown` it has `heatmaps`, or `simcc_x` and `simcc_y`.

    For `openpose` it has `heatmaps` and `pafs`. Each sample gets `max_people` people, the best
    first, padded with zeros. A peak must be over `min_joint_score`, and the field along a limb
    over `min_limb_score`. These three arguments don't concern `topdown`.
    """
    if meta["recipe"] == "openpose":
        return decode_people(outputs, meta, Limits(min_joint_score, min_limb_score, max_people))
    if meta["recipe"] != "topdown" or meta["options"]["target"] == "none":
        raise InvalidInput(
            "decode needs an openpose pipeline, or a topdown one with target msra, udp or simcc"
        )
    return decode_person(outputs, meta)
