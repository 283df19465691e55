"""Says which source each sample of an epoch comes from. Checkpoints rest on the outcome."""

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.compiled import threaded_kernel


def take_turns(weights: list[int], luck: Array) -> Array:
    """A source for each uint32 in `luck`, so that all keep within one sample of their share.

    How often each comes does not depend on the luck. It breaks up the pattern, in which a rank
    would otherwise meet one source again and again.
    """
    heaviest_first = np.argsort([-weight for weight in weights], kind="stable")
    turns = np.empty(len(luck), np.uint8)
    ordered, end_at = np.array(weights, np.int64)[heaviest_first], np.empty(len(luck), np.uint32)
    taken = np.zeros_like(ordered)
    firsts = np.zeros_like(ordered)
    ends = -(-sum(weights) // ordered)
    _schedule(ordered, sum(weights), luck, taken, firsts, ends, turns, end_at)
    return heaviest_first.astype(np.uint8)[turns]


@threaded_kernel
def _schedule(
    weights: Array,
    total: int,
    luck: Array,
    taken: Array,
    firsts: Array,
    ends: Array,
    turns: Array,
    end_at: Array,
) -> None:
    """A source's next sample has a span of places. The one whose span ends first is next."""
    for place in range(len(turns)):
        best = -1
        for source in range(len(weights)):
            if firsts[source] <= place and (best < 0 or ends[source] < ends[best]):
                best = source
        # It may go ahead of those that can wait.
        at, goal = place, place - np.int64(luck[place]) % (place - firsts[best] + 1)
        while at > goal and end_at[at - 1] > at:
            turns[at], end_at[at] = turns[at - 1], end_at[at - 1]
            at -= 1
        turns[at], end_at[at] = best, min(ends[best], len(turns))
        taken[best] += 1
        firsts[best] = taken[best] * total // weights[best]
        ends[best] = ((taken[best] + 1) * total + weights[best] - 1) // weights[best]
