"""Joins the annotated people of a mix's sources."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell_service.data.poses.people import People, Poses


class _Chain:
    """Lists of texts, one after another."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self._firsts = parts, [0, *itertools.accumulate(map(len, parts))]

    def __getitem__(self, number: int) -> str:
        at = bisect.bisect_right(self._firsts, number) - 1
        return str(self._parts[at][number - self._firsts[at]])


def joined_poses(each: Sequence[Poses]) -> Poses:
    first, tables = each[0], [poses.people for poses in each]
    firsts = np.cumsum([0, *(len(table.ids) for table in tables)])
    objections = [objection for poses in each for objection in poses.objections]
    for place, poses in enumerate(each):  # only a recipe that needs the keypoints minds
        if poses.skeleton.joints != first.skeleton.joints:
            objections.append(
                f"sources[0] and sources[{place}] have different joints; give them the same "
                "'joints'"
            )
            tables = [table._replace(keypoints=table.keypoints[:, :0]) for table in tables]
        if poses.detections:
            objections.append(
                f"a mix takes no 'detections'; give sources[{place}] a pipeline of its own"
            )
    shifted = [
        table._replace(starts=table.starts[:-1] + offset, owners=table.owners + offset)
        for table, offset in zip(tables, firsts, strict=False)
    ]
    people = People(*map(np.concatenate, zip(*shifted, strict=True)))
    keys: Any = None
    if any(poses.image_keys for poses in each):
        keys = _Chain([poses.image_keys or poses.image_ids for poses in each])
    outlines: Any = _Chain([poses.outlines or ["[]"] * len(poses.people.ids) for poses in each])
    image_ids = np.concatenate([poses.image_ids for poses in each])
    people = people._replace(starts=np.append(people.starts, firsts[-1]))
    return Poses(people, None, first.skeleton, objections, image_ids, keys, outlines)
