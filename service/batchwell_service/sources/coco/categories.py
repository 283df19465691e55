"""Chooses a COCO file's categories with keypoints, and reads their skeleton."""

import itertools
from pathlib import Path
from typing import Any

from batchwell.wire.errors import InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.base.spelling import composed
from batchwell_service.data.poses import joint_names
from batchwell_service.data.poses.skeleton import (
    Skeleton,
    SkeletonOptions,
    make_skeleton,
    refuse_reordering,
)
from batchwell_service.sources.coco.annotation_file import Category, CocoFile, plain_id
from batchwell_service.sources.coco.keypoints import count_joints


def choose_categories(coco: CocoFile, wanted: str | None, path: Path) -> list[Category]:
    """They must agree on their joints. An empty list stands for all annotations."""
    if wanted is None:
        ids = coco.annotations.category_ids
        used = set(map(plain_id, set(ids)))
        named = [each for each in coco.categories if each.keypoints]
        chosen = [each for each in named if plain_id(each.id) in used]
        if not chosen:  # Datumaro, for one, writes keypoints under categories that name none
            used = set(map(plain_id, itertools.compress(ids, coco.annotations.has_keypoints)))
            chosen = [each for each in coco.categories if plain_id(each.id) in used] or named
    else:
        chosen = [each for each in coco.categories if composed(str(each.name)) == composed(wanted)]
        # Roboflow gives a parent category, without joints, the name of its child.
        chosen = [each for each in chosen if each.keypoints] or chosen
        if not chosen:
            names = [str(each.name) for each in coco.categories]
            raise InvalidInput(f"{path} has no category {wanted!r}; {suggest(wanted, names)}")
    if len({tuple(map(str, each.keypoints or ())) for each in chosen}) > 1:
        listed = ", ".join(repr(each.name) for each in chosen[:10])
        raise InvalidInput(
            f"{path} has categories with different joints ({listed}); "
            "choose one with the option 'category'"
        )
    return chosen


def read_skeleton(
    coco: CocoFile, chosen: list[Category], options: SkeletonOptions, wholebody: bool, path: Path
) -> Skeleton:
    own = [str(name) for name in (chosen[0].keypoints if chosen else None) or ()]
    refuse_reordering(options, own, path)
    notices = []
    if not own and not options.joints:
        ids = {plain_id(each.id) for each in chosen}
        theirs = enumerate(coco.annotations.category_ids)
        among = (number for number, each in theirs if not ids or plain_id(each) in ids)
        own = [str(number + 1) for number in range(count_joints(coco.annotations, among, path))]
        notices.append(f"the file names no joints, so they are 1 to {len(own)}; set 'joints'")
    joints = options.joints or own
    edges = next((each.skeleton for each in chosen if each.skeleton), None)
    limbs: list[list[int]] = []
    if edges and options.limbs is None and len(own) in (0, len(joints)):
        limbs = _read_limbs(edges, own or joints, notices)
    if wholebody:
        if joint_names.coco_places(joints) != list(range(len(joint_names.COCO_JOINTS))):
            raise InvalidInput(
                f"wholebody adds to COCO's 17 joints, and {path} has others; remove that option"
            )
        joints = joints + [name for part in joint_names.WHOLEBODY_PARTS.values() for name in part]
        limbs = limbs or [list(limb) for limb in joint_names.COCO_LIMBS]
        limbs += [[joints.index(name) for name in limb] for limb in joint_names.wholebody_limbs()]
    elif any(
        len(coco.annotations.points(at, "foot_kpts")) > 2
        for at in range(len(coco.annotations))[:1000]
    ):
        notices.append("the file has feet, face and hands too; set wholebody: true to use them")
    return make_skeleton(options, joints, limbs, notices=notices)


def _read_limbs(edges: Any, joints: list[str], notices: list[str]) -> list[list[int]]:
    """COCO counts joints from 1. Other tools count from 0, or write names."""
    try:
        if all(isinstance(end, str) and end in joints for edge in edges for end in edge):
            pairs = [[joints.index(a) + 1, joints.index(b) + 1] for a, b in edges]
        else:
            pairs = [[int(a), int(b)] for a, b in edges]
        first = 0 if any(0 in pair for pair in pairs) else 1
        wrong = [pair for pair in pairs if min(pair) < 0 or max(pair) - first >= len(joints)]
    except (TypeError, ValueError):
        wrong = [edges]
    if wrong:  # it was written for other joints, so its other limbs are no better
        notices.append(
            f"the category's skeleton does not fit its {len(joints)} joints (such as "
            f"{wrong[0]!r:.40}), so none of its limbs is used; set 'limbs'"
        )
        return []
    if first == 0:
        notices.append("the category's skeleton holds a 0, so it is read as counting from 0")
    return [[a - first, b - first] for a, b in pairs if a != b]
