"""Counts what a scan derives or leaves out, and keeps examples for `batchwell check`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from batchwell.wire.batch import Array

_EXAMPLES = 3


def examples(numbers: Sequence[int] | Array, describe: Callable[[int], str]) -> str:
    return ", ".join(describe(int(number)) for number in numbers[:_EXAMPLES])


def finding(numbers: Sequence[int] | Array, what: str, describe: Callable[[int], str]) -> list[str]:
    """One notice about these things, or none if there are none."""
    if not len(numbers):
        return []
    return [f"{len(numbers)} {what} (such as {examples(numbers, describe)})"]


def findings(cases: Mapping[str, Array], describe: Callable[[int], str]) -> list[str]:
    """A notice for each case whose array of booleans holds any."""
    found = (finding(np.flatnonzero(applies), what, describe) for what, applies in cases.items())
    return [notice for notices in found for notice in notices]
