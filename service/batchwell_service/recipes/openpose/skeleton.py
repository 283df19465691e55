"""The recipe's joints: OpenPose's 18 for COCO's 17, and otherwise the source's own."""

import itertools

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.poses.joint_names import COCO_JOINTS, coco_places
from batchwell_service.data.poses.skeleton import Skeleton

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
_NECK = JOINTS.index("neck")
_SHOULDERS = [JOINTS.index(f"{side}_shoulder") for side in ("left", "right")]
_VISIBLE = 2


class Joints:
    def __init__(self, own: Skeleton) -> None:
        self.skeleton, self._places = own, None
        self.of_source = list(range(len(own.joints)))  # where each of its joints went
        if not own.has_given_limbs and (among_coco := coco_places(own.joints)):
            places = [JOINTS.index(COCO_JOINTS[at]) for at in among_coco]
            mirror = list(range(len(JOINTS)))
            for joint, twin in enumerate(own.mirror or ()):
                mirror[places[joint]] = places[twin]
            self._places, self.of_source = np.array(places), places
            self.skeleton = Skeleton(
                list(JOINTS), LIMBS.tolist(), own.mirror and mirror, own.notices
            )
        self.limbs = np.array(self.skeleton.limbs, np.int64).reshape(-1, 2)
        self.mirror = np.array(self.skeleton.mirror or (), np.int64)

    def poses(self, keypoints: Array) -> Array:
        """From the source's (P, K, 3). A neck lies between shoulders that are both labelled."""
        if self._places is None:
            return keypoints.astype(np.float64)
        poses = np.zeros((len(keypoints), len(JOINTS), 3))
        poses[:, self._places] = keypoints
        # Photos have few people, so plain numbers are quicker than arrays.
        for person, (a, b) in enumerate(poses[:, _SHOULDERS].tolist()):
            if a[2] and b[2]:
                poses[person, _NECK] = (a[0] + b[0]) / 2, (a[1] + b[1]) / 2, _VISIBLE
        return poses
