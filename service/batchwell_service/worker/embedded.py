"""Workers that take their tasks from a gateway in the same process."""

from batchwell_service.broker.embedded import EmbeddedBroker
from batchwell_service.pipeline.catalog import Catalog
from batchwell_service.worker.pool import Pool
from batchwell_service.worker.runner import Runner


def embedded_broker(catalog: Catalog, workers: int, is_in_trainer: bool = False) -> EmbeddedBroker:
    return EmbeddedBroker(Runner(Pool(catalog, workers, redis_url=None), is_in_trainer), workers)
