"""Groups captions of like length, and counts the padding that this saves."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.plan import Plan

_STEPS_COUNTED = 2000


def length_groups(lengths: Array, count: int) -> Array | None:
    """At most `count` groups of about equal size. Captions of one length stay together."""
    if count == 1:
        return None
    ordered = np.sort(lengths)
    longest_of_each = np.unique(ordered[np.arange(1, count + 1) * (len(ordered) - 1) // count])
    return np.searchsorted(longest_of_each, lengths)


def padding(lengths: Array, groups: Array | None, batch_size: int, world_size: int) -> float:
    """Padding tokens for each caption, over the start of a shuffled epoch."""
    epoch = Plan(len(lengths), groups, True, 0, batch_size * world_size, False).epoch(0)
    padded = captions = position = 0
    while (step := epoch.step_at(position)) and step.number < _STEPS_COUNTED:
        batch = lengths[step.share(0, world_size, batch_size)[0]]
        padded += int((batch.max() - batch).sum())
        captions, position = captions + len(batch), step.end
    return padded / captions
