"""Turns a stream's request into its tasks, in order."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from batchwell.wire.messages import Request
from batchwell_service.broker.task import Task
from batchwell_service.data.plan import Epoch, Plan, Step
from batchwell_service.pipeline import Pipeline, Variant


class Planned(NamedTuple):
    step: Step
    task: Task


class Schedule:
    """A stream's steps without end, epoch after epoch."""

    def __init__(
        self,
        request: Request,
        pipeline: Pipeline,
        variant: Variant,
        plan: Plan,
        order_epoch: Callable[[Plan, int], Awaitable[Epoch]],
    ) -> None:
        self.pipeline, self.queue = pipeline.name, pipeline.queue
        self.kind = (variant.output_fingerprint, request.batch_size)
        self._request, self._variant, self._plan = request, variant, plan
        self._order_epoch = order_epoch
        self._epoch: Epoch | None = None
        self._next = (request.epoch, request.position)

    async def next(self) -> Planned:
        while True:
            number, position = self._next
            if self._epoch is None or self._epoch.number != number:
                self._epoch = await self._order_epoch(self._plan, number)
            step = self._epoch.step_at(position)
            self._next = (number + 1, 0) if step is None or step.last else (number, step.end)
            if step:
                return Planned(step, self._task(step))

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
