"""Groups one sample's peaks into people. Lengths are in cells.

Limbs are scored by their part affinity fields and taken from the best down, as in Cao et al.'s
OpenPose. Then pieces that no field could have linked are joined by their distance.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchwell.wire.batch import Array

_POINTS_ON_A_LIMB = 10
_DOUBT = 0.5  # points of no field that each mean includes, so that a cell barely met counts little
_SHORT = 1.5  # a limb up to this long may lie between cells, where no field shows it
_LEAST_REACH = 3.0  # pieces this near are joined, however small they are
_REACH_IN_DIAGONALS = 2.0  # of the larger piece

Limbs = Sequence[Sequence[int]]


@dataclass(eq=False)
class _Piece:
    """A person, or a part of one."""

    peaks: dict[int, int]  # by joint


class _Pieces:
    """Every peak starts as a piece of its own. Peaks are numbered through all joints."""

    def __init__(self, peaks: list[Array]) -> None:
        self.peaks = np.concatenate(peaks)
        self.joints: list[int] = [joint for joint, found in enumerate(peaks) for _ in found]
        self.of = [_Piece({joint: peak}) for peak, joint in enumerate(self.joints)]

    def can_join(self, a: int, b: int) -> bool:
        """Nobody has a joint twice."""
        return self.of[a].peaks.keys().isdisjoint(self.of[b].peaks)

    def join(self, a: int, b: int) -> None:
        kept, other = self.of[a], self.of[b]
        kept.peaks |= other.peaks
        for peak in other.peaks.values():
            self.of[peak] = kept

    def distance(self, a: int, b: int) -> float:
        return float(np.hypot(*(self.peaks[a, :2] - self.peaks[b, :2])))

    def diagonal(self, peak: int) -> float:
        return float(np.hypot(*np.ptp(self.peaks[list(self.of[peak].peaks.values()), :2], axis=0)))


def group(peaks: list[Array], fields: Array, limbs: Limbs, min_limb_score: float) -> Array:
    """(P, K, 3), by falling sum of scores, from each joint's (N, 3) peaks and (2L, H, W) fields."""
    pieces = _Pieces(peaks)
    for a, b in _limbs_by_score(peaks, fields, limbs, min_limb_score):
        if pieces.can_join(a, b):
            pieces.join(a, b)
    _join_by_distance(pieces, peaks, limbs)
    distinct = dict.fromkeys(pieces.of)
    people = np.zeros((len(distinct), len(peaks), 3))
    for person, piece in zip(people, distinct, strict=True):
        person[list(piece.peaks)] = pieces.peaks[list(piece.peaks.values())]
    return people[np.argsort(-people[..., 2].sum(axis=1), kind="stable")]


def _limbs_by_score(
    peaks: list[Array], fields: Array, limbs: Limbs, least: float
) -> list[tuple[int, int]]:
    firsts = np.cumsum([0, *map(len, peaks)]).tolist()
    found = []
    for number, (start, end) in enumerate(limbs):
        if len(peaks[start]) and len(peaks[end]):
            field = fields[2 * number : 2 * number + 2]
            scores = _affinities(peaks[start][:, :2], peaks[end][:, :2], field)
            for a, b in np.argwhere(scores > least).tolist():
                found.append((-float(scores[a, b]), firsts[start] + a, firsts[end] + b))
    return [(a, b) for _, a, b in sorted(found)]


def _affinities(starts: Array, ends: Array, field: Array) -> Array:
    """(starts, ends): the field's mean component along each line, sampled bilinearly.

    Cells beyond the line's ends are left out, since a true limb's field is 0 there too.
    """
    origin = starts[:, None, None]
    line = ends[None, :, None] - origin
    length = np.linalg.norm(line, axis=3)
    ux, uy = np.moveaxis(line / length[..., None].clip(1e-9), 3, 0)
    shares = (np.arange(_POINTS_ON_A_LIMB) + 0.5) / _POINTS_ON_A_LIMB
    x, y = np.moveaxis(origin + line * shares[:, None], 3, 0)
    rows, columns = field.shape[1:]
    total, weights = np.zeros(x.shape), np.zeros(x.shape)
    for column, row in itertools.product((x // 1, x // 1 + 1), (y // 1, y // 1 + 1)):
        along = (column - origin[..., 0]) * ux + (row - origin[..., 1]) * uy
        is_used = (along >= 0) & (along <= length)
        is_used &= (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
        weight = (1 - np.abs(x - column)) * (1 - np.abs(y - row)) * is_used
        fx, fy = field[
            :, row.clip(0, rows - 1).astype(int), column.clip(0, columns - 1).astype(int)
        ]
        total += weight * (fx * ux + fy * uy)
        weights += weight
    scores: Array = total.sum(axis=2) / (weights.sum(axis=2) + _DOUBT)
    return scores


def _join_by_distance(pieces: _Pieces, peaks: list[Array], limbs: Limbs) -> None:
    """Joins, nearest first, pieces between which a field has nothing to say.

    They are parted by a short limb, by a joint that was not found, or by the skeleton itself.
    """
    branches = _branches(len(peaks), limbs)
    for gap, a, b in _neighbours(pieces, peaks):
        if not pieces.can_join(a, b):
            continue
        ours, theirs = pieces.of[a].peaks, pieces.of[b].peaks
        if any(
            pieces.distance(one[start], other[end]) > _SHORT
            for start, end in limbs
            for one, other in ((ours, theirs), (theirs, ours))
            if start in one and end in other
        ):
            continue  # that limb's field would have shown it
        if (
            gap <= _LEAST_REACH
            or {branches[joint] for joint in ours}.isdisjoint(branches[joint] for joint in theirs)
            or gap <= _REACH_IN_DIAGONALS * max(pieces.diagonal(a), pieces.diagonal(b))
        ):
            pieces.join(a, b)


def _neighbours(pieces: _Pieces, peaks: list[Array]) -> list[tuple[float, int, int]]:
    """Each peak with the nearest of each joint that its piece lacks, by rising distance."""
    pairs: list[tuple[float, int, int]] = []
    first = 0
    for joint, found in enumerate(peaks):
        lacking = [peak for peak, piece in enumerate(pieces.of) if joint not in piece.peaks]
        if len(found) and lacking:
            gaps = np.linalg.norm(pieces.peaks[lacking, None, :2] - found[:, :2], axis=2)
            nearest = first + gaps.argmin(axis=1)
            pairs += zip(gaps.min(axis=1).tolist(), lacking, nearest.tolist(), strict=True)
        first += len(found)
    return sorted(pairs)


def _branches(joints: int, limbs: Limbs) -> list[int]:
    """A number for each joint, which is the same for those that a chain of limbs connects."""
    branches = list(range(joints))
    for start, end in limbs:
        branches = [branches[start] if each == branches[end] else each for each in branches]
    return branches
