"""Turns a stream's request into its tasks, in order."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from batchwell.wire.messages import Request
from batchwell_service.broker.task import Task
from batchwell_service.data.plan import Epoch, Plan, Step
from batchwell_service.pipeline import Pipeline, Variant

_QUICK = 1 << 16  # so many samples are put in order before a stream's look-ahead has run out
_Part = tuple[int, range]  # an epoch's number, and a stretch of it


class Planned(NamedTuple):
    step: Step
    task: Task


def _on_a_thread(plan: Plan, number: int, stretch: range) -> Awaitable[Epoch]:
    return asyncio.to_thread(plan.epoch, number, stretch)


class Schedule:
    """A stream's steps without end, epoch after epoch."""

    def __init__(
        self,
        request: Request,
        pipeline: Pipeline,
        variant: Variant,
        plan: Plan,
        order_epoch: Callable[[Plan, int, range], Awaitable[Epoch]] = _on_a_thread,
    ) -> None:
        self.pipeline, self.queue = pipeline.name, pipeline.queue
        self.kind = (variant.output_fingerprint, request.batch_size)
        self._request, self._variant, self._plan = request, variant, plan
        self._order_epoch = order_epoch
        self._current: tuple[_Part, Epoch] | None = None
        self._ahead: tuple[_Part, asyncio.Future[Epoch]] | None = None
        self._next = (request.epoch, request.position)

    async def next(self) -> Planned:
        while True:
            number, position = self._next
            stretch = self._plan.stretch_at(position)
            step = (await self._ordered((number, stretch))).step_at(position)
            self._next = (number + 1, 0) if step is None or step.last else (number, step.end)
            if step:
                if self._plan.samples > _QUICK and 2 * step.end >= stretch.start + stretch.stop:
                    self._order_ahead(number, stretch)
                return Planned(step, self._task(step))

    async def _ordered(self, part: _Part) -> Epoch:
        if not self._current or self._current[0] != part:
            ahead, self._ahead, self._current = self._ahead, None, None
            ordering = ahead[1] if ahead and ahead[0] == part else self._order(part)
            self._current = part, await ordering
        return self._current[1]

    def _order_ahead(self, number: int, stretch: range) -> None:
        """Begins on what follows this stretch, so that the stream need not wait for it."""
        if self._ahead:
            return
        plan = self._plan
        # drop_last may cut off all that is left.
        goes_on = plan.samples - stretch.stop >= (plan.global_batch_size if plan.drop_last else 1)
        part = (number + (not goes_on), plan.stretch_at(stretch.stop if goes_on else 0))
        self._ahead = part, self._order(part)

    def _order(self, part: _Part) -> asyncio.Future[Epoch]:
        ordering = asyncio.ensure_future(self._order_epoch(self._plan, *part))
        # The stream may have ended by the time that it fails.
        ordering.add_done_callback(lambda it: it.cancelled() or it.exception())
        return ordering

    def _task(self, step: Step) -> Task:
        request = self._request
        share = step.share(request.rank, request.world_size, request.batch_size)
        rows, draws, valid = (array.tolist() for array in share)
        return Task(
            self.queue,
            self._variant.overrides,
            request.seed,
            step.epoch,
            rows,
            draws,
            valid,
            step.group_of(request.rank),
            request.batch_size,
        )
