"""Workers that take their tasks from a gateway in the same process."""

from collections.abc import Sequence

from batchwell_service.broker.embedded import EmbeddedBroker
from batchwell_service.pipeline import Pipeline
from batchwell_service.worker.pool import Pool
from batchwell_service.worker.runner import Runner


def embedded_broker(pipelines: Sequence[Pipeline], workers: int) -> EmbeddedBroker:
    return EmbeddedBroker(Runner(Pool(pipelines, workers, redis_url=None)), workers)
