"""OpenPose's 18 joints, and how COCO's 17 become them."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from batchwell._errors import InvalidInput
from batchwell._wire.batch import Array

JOINTS = (
    "nose", "neck",
    "right_shoulder", "right_elbow", "right_wrist", "left_shoulder", "left_elbow", "left_wrist",
    "right_hip", "right_knee", "right_ankle", "left_hip", "left_knee", "left_ankle",
    "right_eye", "left_eye", "right_ear", "left_ear",
)  # fmt: skip
# In the order of the PAF channels. Each chain is a run of limbs.
_CHAINS = (
    ("neck", "right_hip", "right_knee", "right_ankle"),
    ("neck", "left_hip", "left_knee", "left_ankle"),
    ("neck", "right_shoulder", "right_elbow", "right_wrist"),
    ("right_shoulder", "right_ear"),
    ("neck", "left_shoulder", "left_elbow", "left_wrist"),
    ("left_shoulder", "left_ear"),
    ("neck", "nose", "right_eye"),
    ("nose", "left_eye"),
    ("right_eye", "right_ear"),
    ("left_eye", "left_ear"),
)
LIMBS = np.array(
    [
        (JOINTS.index(start), JOINTS.index(end))
        for chain in _CHAINS
        for start, end in itertools.pairwise(chain)
    ]
)
_OTHER_SIDE = {"left": "right", "right": "left"}
MIRRORED = np.array(
    [JOINTS.index(re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], name)) for name in JOINTS]
)
_NECK, _SHOULDERS = JOINTS.index("neck"), [JOINTS.index(f"{side}_shoulder") for side in _OTHER_SIDE]
_VISIBLE = 2


def places_of(names: Sequence[str]) -> Array:
    """Where each of the file's joints goes. They are matched by name, never by their count."""
    wanted = {name.replace("_", ""): place for place, name in enumerate(JOINTS) if place != _NECK}
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    if sorted(plain) != sorted(wanted):
        raise InvalidInput(
            f"the openpose recipe needs COCO's 17 joints, and the file has {len(names)}: "
            f"{', '.join(names[:24])}. If they are COCO's, give them COCO's names in the "
            "category's 'keypoints'"
        )
    return np.array([wanted[name] for name in plain])


def with_neck(keypoints: Array, places: Array) -> Array:
    """(P, 17, 3) in the file's order to (P, 18, 3). The neck lies between labelled shoulders."""
    poses = np.zeros((len(keypoints), len(JOINTS), 3))
    poses[:, places] = keypoints
    first, second = poses[:, _SHOULDERS[0]], poses[:, _SHOULDERS[1]]
    poses[:, _NECK] = (first + second) / 2
    poses[:, _NECK, 2] = _VISIBLE
    poses[(first[:, 2] == 0) | (second[:, 2] == 0), _NECK] = 0
    return poses
