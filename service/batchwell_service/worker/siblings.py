"""A worker process's pipelines under the arguments that trainers have set."""

import gc
import os
import time

from batchwell_service.data.index import Index
from batchwell_service.data.reader import Reader
from batchwell_service.data.storage.ahead import ReadAhead
from batchwell_service.pipeline import Pipeline
from batchwell_service.pipeline.config import PipelineSpec
from batchwell_service.pipeline.siblings import MOST_SIBLINGS
from batchwell_service.worker.activity import Activity
from batchwell_service.worker.messages import Sibling

_IDLE_SECONDS = 60.0  # after which a dataset gives its memory to a new one


class OpenSiblings:
    def __init__(self, origin: Pipeline, activity: Activity, ahead: ReadAhead) -> None:
        self._origin, self._activity, self._ahead = origin, activity, ahead
        self._open: dict[str, tuple[Pipeline, float]] = {}  # the last used comes last

    def get(self, sibling: Sibling, index_descriptors: list[int]) -> Pipeline:
        known = self._open.pop(sibling.content, None)
        pipeline = known[0] if known else self._make(sibling, index_descriptors)
        self._open[sibling.content] = pipeline, time.monotonic()
        return pipeline

    def _make(self, sibling: Sibling, index_descriptors: list[int]) -> Pipeline:
        since = time.monotonic() - _IDLE_SECONDS
        recent = [key for key, (_, used) in self._open.items() if used > since]
        self._open = {key: self._open[key] for key in recent[1 - MOST_SIBLINGS :]}
        gc.collect()
        origin = self._origin
        blueprint = origin.blueprint.under(PipelineSpec.model_validate_json(sibling.spec))
        indexes = [Index(os.fdopen(os.dup(number), "rb")) for number in index_descriptors]
        pipeline = Pipeline(blueprint, indexes, reader=Reader(self._ahead), origin=origin)
        with self._activity.making_dataset():
            pipeline.default.maker.warm_up()
        return pipeline
