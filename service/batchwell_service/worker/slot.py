"""One core's worth of work: it makes one batch at a time."""

from collections.abc import Iterable, Mapping

from batchwell_service.pipeline import Pipeline
from batchwell_service.worker.child import Child


class Slot:
    """It has one process, and for a while also those with versions that the newest lacks."""

    def __init__(self) -> None:
        self.children: list[Child] = []  # the newest first

    def child_for(self, queue: str) -> Child | None:
        return next((child for child in self.children if queue in child.pipelines), None)

    def has(self, pipeline: Pipeline) -> bool:
        """A version that was scanned again keeps its queue, but not its files' times."""
        child = self.child_for(pipeline.queue)
        return bool(child and child.pipelines[pipeline.queue] is pipeline)

    def add(self, child: Child, wanted: Mapping[str, Pipeline]) -> None:
        """A slow start may bring pipelines that have been replaced meanwhile."""
        outdated = [q for q, each in child.pipelines.items() if each is not wanted.get(q)]
        child.forget([q for q in outdated if q not in wanted or self.child_for(q)])
        self.children.insert(0, child)

    def needless(self, queues: Iterable[str]) -> list[Child]:
        needed = {self.child_for(queue) for queue in queues}
        return [child for child in self.children if child not in needed]
