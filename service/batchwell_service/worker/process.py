"""A worker process: takes jobs from its supervisor's socket, one at a time."""

import contextlib
import json
import os
import signal
import socket
import threading
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from batchwell.wire.encode import encode_batch
from batchwell.wire.errors import BadSample, Changed, Error
from batchwell.wire.frames import Buffer, Parts, count_and_size, data_frames
from batchwell.wire.text import printable
from batchwell_service.base.gathering import write_all
from batchwell_service.base.processes import is_ready, join_parent, pack, receive
from batchwell_service.broker.base import BrokerFull
from batchwell_service.broker.task import Failure, Manifest, Result
from batchwell_service.data.cache import PictureCache
from batchwell_service.data.index import Index
from batchwell_service.data.reader import Reader
from batchwell_service.data.storage.ahead import ReadAhead
from batchwell_service.pipeline import Blueprint, Pipeline
from batchwell_service.usercode.edits import EditWatch
from batchwell_service.worker.activity import Activity
from batchwell_service.worker.batch import BatchMaker
from batchwell_service.worker.hints import rows_after
from batchwell_service.worker.messages import Job, Served, Setup
from batchwell_service.worker.siblings import OpenSiblings

if TYPE_CHECKING:
    from batchwell_service.broker.redis.upload import Uploader


class Worker:
    def __init__(self, setup: Setup) -> None:
        self._last_queue = ""
        self._activity = Activity(setup.activity_descriptor)
        self._hints = socket.socket(fileno=setup.hint_descriptor)
        self._ahead = ReadAhead()
        self._pipelines = {served.queue: _open(served, self._ahead) for served in setup.pipelines}
        self._siblings = {
            queue: OpenSiblings(each, self._activity, self._ahead)
            for queue, each in self._pipelines.items()
        }
        self._edits = {
            queue: EditWatch(each.blueprint.code_files()) for queue, each in self._pipelines.items()
        }
        for pipeline in self._pipelines.values():
            with contextlib.suppress(Changed):  # its tasks will fail of it, and no others
                pipeline.default.maker.warm_up()
        self._uploader: Uploader | None = None
        if setup.redis_url:
            from batchwell_service.broker.redis import upload

            self._uploader = upload.Uploader(setup.redis_url)

    def run(self, job: Job, descriptors: list[int]) -> Result:
        try:
            return self._make(job, descriptors)
        except Error as error:
            code: Any = "full" if isinstance(error, BrokerFull) else error.code
            return Failure(job.attempt, code, printable(str(error)))
        except Exception:
            details = printable(traceback.format_exc())
            return Failure(job.attempt, "failed", f"a batch failed in a worker:\n{details}")
        finally:
            self._activity.leave_sample()

    def _make(self, job: Job, descriptors: list[int]) -> Manifest:
        task = job.task
        pipeline = self._pipelines[task.queue]
        if sibling := job.sibling:
            pipeline = self._siblings[task.queue].get(sibling, descriptors[-sibling.index_count :])
        variant = pipeline.variant(json.loads(task.overrides))
        if task.queue != self._last_queue:  # not every source begins a batch with `expect`
            self._ahead.expect([])
            self._last_queue = task.queue

        def follow_hint() -> None:
            if self._ahead.is_in_use and (rows := rows_after(self._hints, task)):
                with self._ahead.extending():
                    variant.maker.read_ahead(rows)

        (reader := pipeline.reader).begin_batch()
        condemned = {(row, draw): reason for row, draw, reason in job.condemned}
        maker = BatchMaker(variant, task, self._activity, condemned, follow_hint)
        if job.probe:
            with contextlib.suppress(BadSample):
                maker.sample(*job.probe)
            return Manifest(job.attempt, 0, 0)
        try:
            envelope = maker.batch()
        finally:
            self._edits[task.queue].refuse_if_edited()
        with reader.stages["encode"]:
            pieces = encode_batch(envelope)

        def frames() -> Iterator[Parts]:
            for frame in data_frames(pieces, task.tag):
                yield frame
                self._activity.beat()

        with reader.stages["store"]:
            if self._uploader:
                self._uploader.link.learn_nodes(job.cluster_nodes)
                self._uploader.put(task, job.attempt, frames)
            else:
                _write(descriptors[0], frames())
        count, size = count_and_size(pieces)
        return Manifest(
            job.attempt,
            count,
            size,
            len(envelope.bad),
            maker.digests,
            reader.seconds(),
            reader.cache.hits,
            reader.cache.misses,
            self._ahead.is_in_use,
        )


def _open(served: Served, ahead: ReadAhead) -> Pipeline:
    blueprint = Blueprint.afresh(served.spec)
    indexes = [Index(os.fdopen(number, "rb")) for number in served.index_descriptors]
    pipeline = Pipeline(blueprint, indexes, reader=Reader(ahead))
    if pipeline.queue != served.queue:
        raise Error(f"the code of {pipeline.name!r} has changed since the start; restart Batchwell")
    source = pipeline.source
    pipeline.reader.cache = PictureCache(served.cache_descriptor, len(source), source.item_version)
    return pipeline


def _write(descriptor: int, frames: Iterator[Parts]) -> None:
    at = 0

    def append(parts: list[Buffer]) -> int:
        nonlocal at
        at += (written := os.pwritev(descriptor, parts, at))
        return written

    try:
        for frame in frames:
            write_all(frame, append)
    except OSError as error:
        raise BrokerFull(f"a worker cannot store a batch in shared memory: {error}") from None


def _serve(channel: socket.socket, draining: threading.Event) -> None:
    try:
        worker = Worker(receive(channel, Setup)[0])
    except Exception as error:
        details = str(error) if isinstance(error, Error) else traceback.format_exc()
        channel.sendall(pack(Failure("", "failed", printable(details))))
        return
    channel.sendall(pack(Manifest("", 0, 0)))
    while not draining.is_set():
        if is_ready(channel, 0.25):
            job, descriptors = receive(channel, Job)
            result = worker.run(job, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            channel.sendall(pack(result))


def main() -> None:
    draining = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: draining.set())
    with contextlib.suppress(ConnectionError), join_parent() as channel:
        _serve(channel, draining)


if __name__ == "__main__":
    main()
