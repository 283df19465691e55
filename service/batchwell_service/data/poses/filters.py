"""Which of a set's people a recipe uses."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput
from batchwell_service.base.findings import examples
from batchwell_service.data.poses.people import People, Poses

_PEOPLE_SAMPLED = 1000


class Filtered(NamedTuple):
    is_counted: Array
    dropped: dict[str, int]  # how many each filter removes
    notices: list[str]  # with examples of them


def filter_people(
    poses: Poses, name_of: Callable[[int], str], min_keypoints: int, min_area: float | None
) -> Filtered:
    people = poses.people
    for objection in poses.objections:
        raise InvalidInput(objection)
    _require_keypoints(people)
    filters = {
        "crowd regions (iscrowd)": people.is_crowd,
        f"people with under {min_keypoints} keypoints (min_keypoints)": people.labelled
        < min_keypoints,
    }
    if min_area is not None:
        too_small = f"people with an area of at most {min_area:g} (min_area)"
        filters[too_small] = people.areas <= min_area

    def describe(number: int) -> str:
        item = int(np.searchsorted(people.starts, number, "right")) - 1
        return f"annotation {people.ids[number]} of {name_of(item)!r}"

    is_counted, dropped, notices = np.ones(len(people.areas), bool), {}, []
    for reason, fails in filters.items():
        if len(removed := np.flatnonzero(is_counted & fails)):
            dropped[reason] = len(removed)
            notices.append(f"among the {reason} that are left out: {examples(removed, describe)}")
        is_counted &= ~fails
    if not is_counted.any():
        # A later filter that would remove them all too is named at once.
        causes = dropped | {reason: len(fails) for reason, fails in filters.items() if fails.all()}
        reasons = " and ".join(f"{count} {reason}" for reason, count in causes.items())
        advice = (
            "set iscrowd to 0 for single people" if people.is_crowd.all() else "lower that option"
        )
        raise InvalidInput(f"the filters leave no person: they remove {reasons}; {advice}")
    return Filtered(is_counted, dropped, notices)


def _require_keypoints(people: People) -> None:
    if not people.labelled.any():
        lack = "labelled keypoints" if len(people.labelled) else "annotations"
        raise InvalidInput(
            f"the source has no {lack}, so it cannot train a pose model; "
            "point it at a keypoints export"
        )
    some = people.keypoints[np.flatnonzero(people.labelled)[:_PEOPLE_SAMPLED], :, :2]
    positive = some[some > 0]
    # Not the maximum: a few joints lie just past the photo's edge.
    if (positive % 1).any() and np.percentile(positive, 95) <= 1:
        raise InvalidInput(
            "nearly all keypoints lie between 0 and 1, so they are shares of the photo; "
            "multiply them by its width and height to give pixels"
        )
