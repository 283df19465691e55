"""Moves the rows that fill no batch of their own bucket into a neighbour's.

The rows that fit the neighbour best are the ones that move. So the shuffle has no say, and every
epoch has the same number of steps. Checkpoints rest on the outcome: it must never change.
"""

import heapq
from collections import Counter

import numpy as np

from batchwell.wire.batch import Array
from batchwell_service.data.shuffle import stable_order
from batchwell_service.recipes.buckets.options import BucketsOptions
from batchwell_service.recipes.buckets.sizes import cropped_share, is_enlarged

_MAX_AREA_RATIO = 2  # between neighbours, so that no picture changes its density
# Bounds on the search, which keep planning quick for any number of rows and buckets.
_NEIGHBOURS_TRIED, _SPARE_ROWS_TRIED = 32, 256
_FORBIDDEN = 65535  # costs are crops in 16 bits, which numpy sorts in linear time

_Moves = dict[int, int]  # row -> its new bucket


class Merger:
    def __init__(
        self, sizes: Array, buckets: Array, shapes: Array, batch: int, options: BucketsOptions
    ) -> None:
        """`sizes` and `buckets` have a line for each row; `batch` rows fill a batch."""
        self._sizes, self._buckets, self._shapes = sizes, buckets.copy(), shapes
        self._batch, self._max_crop, self._upscale = batch, options.max_crop, options.upscale
        self._areas = shapes.prod(1)
        self._counts = np.bincount(buckets, minlength=len(shapes))
        members = np.split(stable_order(buckets), np.cumsum(self._counts)[:-1])
        self._members = [rows[: batch + _SPARE_ROWS_TRIED] for rows in members]

    def merged(self) -> Array:
        """Each row's bucket. The smallest leftovers go first, since they take the fewest moves."""
        waiting = [(self._left(bucket), bucket) for bucket in range(len(self._shapes))]
        heapq.heapify(waiting)
        while waiting:
            expected, bucket = heapq.heappop(waiting)
            if not (left := self._left(bucket)):
                continue
            if left != expected:
                heapq.heappush(waiting, (left, bucket))
                continue
            has_room = self._counts % self._batch > 0
            moves = self._into_free_places(bucket, has_room)
            if self._strands_rows(bucket, moves):
                moves = self._into_free_places(bucket, has_room & (self._counts >= self._batch))
            self._apply(bucket, moves)
            if 0 < self._counts[bucket] < self._batch:
                moves = self._into_a_full_bucket(bucket)
                self._apply(bucket, moves)
                for host in set(moves.values()):
                    heapq.heappush(waiting, (self._left(host), host))
        return self._buckets

    def _left(self, bucket: int) -> int:
        return int(self._counts[bucket]) % self._batch

    def _strands_rows(self, bucket: int, moves: _Moves) -> bool:
        """Whether rows would leave a bucket that fills a batch for one that still doesn't."""
        arrivals = Counter(moves.values()).items()
        return bool(self._counts[bucket] >= self._batch) and any(
            self._counts[host] + count < self._batch for host, count in arrivals
        )

    def _into_free_places(self, bucket: int, is_eligible: Array) -> _Moves:
        """Moves that empty this bucket's last batch, or else those that complete another's."""
        hosts, costs = self._costs(bucket, is_eligible)
        free = {host: self._batch - self._left(host) for host in hosts.tolist()}
        moves: _Moves = {}
        left, room = self._left(bucket), sum(free.values())
        # No more than `left` rows move, so each host's best `left` are enough to look at.
        best = np.argsort(costs, axis=0, kind="stable")[:left]
        costs = np.take_along_axis(costs, best, 0)
        cheapest = np.argsort(costs, axis=None, kind="stable")[: (costs < _FORBIDDEN).sum()]
        rows, offers = self._members[bucket][best.flat[cheapest]], hosts[cheapest % best.shape[1]]
        for row, host in zip(rows.tolist(), offers.tolist(), strict=True):
            if free[host] and row not in moves:
                moves[row] = host
                free[host] -= 1
                if len(moves) in (left, room):
                    return moves
        return {row: host for row, host in moves.items() if not free[host]}

    def _into_a_full_bucket(self, bucket: int) -> _Moves:
        """Saves no step, but where leftovers are dropped it spares these rows a padded one."""
        hosts, costs = self._costs(bucket, self._counts >= self._batch)
        worst = costs.max(0)
        if (worst == _FORBIDDEN).all():
            return {}
        return dict.fromkeys(self._members[bucket].tolist(), int(hosts[worst.argmin()]))

    def _costs(self, bucket: int, is_eligible: Array) -> tuple[Array, Array]:
        """The nearest eligible buckets, and the cost of moving each member to each of them."""
        area, areas = self._areas[bucket], self._areas
        is_near = (areas <= area * _MAX_AREA_RATIO) & (area <= areas * _MAX_AREA_RATIO)
        hosts = np.flatnonzero(is_eligible & is_near)
        hosts = hosts[hosts != bucket]
        sizes = self._sizes[self._members[bucket]]
        if not self._upscale:
            hosts = hosts[~is_enlarged(sizes.max(0), self._shapes[hosts])]
        if len(hosts) > _NEIGHBOURS_TRIED:
            distances = cropped_share(self._shapes[bucket], self._shapes[hosts])
            hosts = hosts[np.argsort(distances, kind="stable")[:_NEIGHBOURS_TRIED]]
        crops = cropped_share(sizes[:, None], self._shapes[hosts])
        costs = (crops * (_FORBIDDEN - 1)).astype(np.uint16)
        costs[crops > self._max_crop + 1e-9] = _FORBIDDEN
        if not self._upscale:
            costs[is_enlarged(sizes[:, None], self._shapes[hosts])] = _FORBIDDEN
        return hosts, costs

    def _apply(self, bucket: int, moves: _Moves) -> None:
        if not moves:
            return
        rows, hosts = np.array(list(moves)), np.array(list(moves.values()))
        self._buckets[rows] = hosts
        self._counts[bucket] -= len(rows)
        members = self._members[bucket]
        self._members[bucket] = members[self._buckets[members] == bucket]
        for host, count in Counter(moves.values()).items():
            self._counts[host] += count
            self._members[host] = np.concatenate((self._members[host], rows[hosts == host]))
