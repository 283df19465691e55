"""A worker process: takes jobs from its supervisor's socket, one at a time."""

import collections
import contextlib
import gc
import json
import os
import signal
import socket
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from batchwell.wire.batch import Envelope
from batchwell.wire.encode import encode_batch
from batchwell.wire.errors import BadSample, Changed, Error, Unavailable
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
from batchwell_service.usercode.edits import EditWatch, refuse_edited
from batchwell_service.worker.activity import Activity
from batchwell_service.worker.batch import BatchMaker
from batchwell_service.worker.hints import rows_after
from batchwell_service.worker.messages import Forget, Job, Opened, Order, Paused, Served, Setup
from batchwell_service.worker.siblings import OpenSiblings

if TYPE_CHECKING:
    from batchwell_service.broker.redis.upload import Uploader


@dataclass
class _Work:
    """A batch in the making, and what its stretches have cost so far."""

    reader: Reader
    maker: BatchMaker
    stretches: Iterator[Envelope | None]
    take_up_reads: Callable[[], None] = lambda: None
    seconds: collections.Counter[str] = field(default_factory=collections.Counter)
    cache_hits: int = 0
    cache_misses: int = 0

    def count_stretch(self) -> None:
        reader = self.reader
        self.seconds.update(reader.seconds())
        self.cache_hits += reader.cache.hits
        self.cache_misses += reader.cache.misses


class Worker:
    def __init__(self, setup: Setup) -> None:
        self._last_queue = ""
        self._activity = Activity(setup.activity_descriptor)
        self._hints = socket.socket(fileno=setup.hint_descriptor)
        self._ahead = ReadAhead()
        self._pipelines: dict[str, Pipeline] = {}
        self._siblings: dict[str, OpenSiblings] = {}
        self._edits: dict[str, EditWatch] = {}
        self.paused: dict[str, _Work] = {}  # by attempt
        self.refusals: dict[str, Failure] = {}
        for place, served in enumerate(setup.pipelines):
            self._activity.enter_sample(place, 0)
            try:
                self._open(served)
            except Exception as error:
                self.refusals[served.queue] = _failure("", error, "opening the pipeline failed")
        self._activity.leave_sample()
        self._uploader: Uploader | None = None
        if setup.redis_url:
            from batchwell_service.broker.redis import link, upload

            self._uploader = upload.Uploader(link.RedisLink(setup.redis_url))

    def run(self, job: Job, descriptors: list[int]) -> Result | Paused:
        try:
            return self._make(job, descriptors)
        except Exception as error:
            return _failure(job.attempt, error, "a batch failed in a worker")
        finally:
            self._activity.leave_sample()

    def forget(self, names: list[str]) -> None:
        for name in names:
            self.paused.pop(name, None)
            self._siblings.pop(name, None)
            if self._pipelines.pop(name, None):
                gc.collect()  # its index and its cache may be large

    def _open(self, served: Served) -> None:
        indexes = [Index(os.fdopen(number, "rb")) for number in served.index_descriptors]
        refuse_edited(served.code_files)
        pipeline = Pipeline(Blueprint.afresh(served.spec), indexes, reader=Reader(self._ahead))
        if pipeline.queue != served.queue:
            raise Changed(f"the code of {pipeline.name!r} has changed since it was loaded")
        source, memory = pipeline.source, served.cache_descriptor
        pipeline.reader.cache = PictureCache(memory, len(source), source.item_version)
        if memory is not None:
            weakref.finalize(pipeline, os.close, memory)
        self._edits[served.queue] = EditWatch(served.code_files)
        pipeline.default.maker.warm_up()
        self._pipelines[served.queue] = pipeline
        self._siblings[served.queue] = OpenSiblings(pipeline, self._activity, self._ahead)

    def _begin(self, job: Job, pipeline: Pipeline) -> _Work:
        task = job.task
        variant = pipeline.variant(json.loads(task.overrides))
        if task.queue != self._last_queue:  # not every source begins a batch with `expect`
            self._ahead.expect([])

        def follow_hint() -> None:
            if self._ahead.is_in_use and (rows := rows_after(self._hints, task)):
                with self._ahead.extending():
                    variant.maker.read_ahead(rows)

        condemned = {(row, draw): reason for row, draw, reason in job.condemned}
        maker = BatchMaker(variant, task, self._activity, condemned, follow_hint)
        return _Work(pipeline.reader, maker, maker.stretches())

    def _make(self, job: Job, descriptors: list[int]) -> Manifest | Paused:
        task, work = job.task, self.paused.pop(job.attempt, None)
        if not (pipeline := self._pipelines.get(task.queue)):
            raise Unavailable("a worker process no longer has this version")
        if not work and (sibling := job.sibling):
            pipeline = self._siblings[task.queue].get(sibling, descriptors[-sibling.index_count :])
        work = work or self._begin(job, pipeline)
        self._last_queue = task.queue
        work.take_up_reads()
        (reader := work.reader).begin_batch()
        if job.probe:
            with contextlib.suppress(BadSample):
                work.maker.sample(*job.probe)
            return Manifest(job.attempt, 0, 0)
        try:
            envelope = next(work.stretches)
        finally:
            self._edits[task.queue].refuse_if_edited()
        if not envelope:
            work.count_stretch()
            work.take_up_reads, self.paused[job.attempt] = self._ahead.set_aside(), work
            return Paused(work.maker.made)
        with reader.stages["encode"]:
            pieces = encode_batch(envelope)

        def frames() -> Iterator[Parts]:
            for frame in data_frames(pieces, task.tag):
                yield frame
                self._activity.beat()

        with reader.stages["store"]:
            if self._uploader and not job.has_file:
                self._uploader.link.learn_nodes(job.cluster_nodes)
                self._uploader.put(task, job.attempt, frames)
            else:
                _write(descriptors[0], frames())
        work.count_stretch()
        return Manifest(
            job.attempt,
            *count_and_size(pieces),
            len(envelope.bad),
            work.maker.digests,
            dict(work.seconds),
            work.cache_hits,
            work.cache_misses,
            self._ahead.is_in_use,
        )


def _failure(attempt: str, error: Exception, title: str) -> Failure:
    if isinstance(error, Error):
        code: Any = "full" if isinstance(error, BrokerFull) else error.code
        return Failure(attempt, code, printable(str(error)))
    return Failure(attempt, "failed", f"{title}:\n{printable(traceback.format_exc())}")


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
    worker = Worker(receive(channel, Setup)[0])
    channel.sendall(pack(Opened(worker.refusals)))
    while worker.paused or not draining.is_set():
        if is_ready(channel, 0.25):
            order, descriptors = receive(channel, Order)
            if isinstance(order, Forget):
                worker.forget(order.names)
                continue
            reply = worker.run(order, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            channel.sendall(pack(reply))


def main() -> None:
    draining = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: draining.set())
    with contextlib.suppress(ConnectionError), join_parent() as channel:
        _serve(channel, draining)


if __name__ == "__main__":
    main()
