"""Makes a task's batch. The result depends on the task alone."""

import dataclasses
import itertools
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from batchwell.wire.batch import MAX_BATCH_BYTES, BadRow, Envelope, Packed
from batchwell.wire.errors import BadSample, Error, InvalidInput, Unavailable
from batchwell_service.broker.task import Task
from batchwell_service.data.collation import order_of
from batchwell_service.data.draws import sample_rng
from batchwell_service.data.reader import ReadLog
from batchwell_service.pipeline import Variant
from batchwell_service.worker.activity import Activity

_RETRY_PAUSES = (0.05, 0.2)  # beyond these, the gateway retries the whole task
_MAX_STAND_INS_TRIED = 1000


@dataclasses.dataclass
class BatchMaker:
    variant: Variant
    task: Task
    activity: Activity
    # (row, draw) -> why it is bad, for samples that must not be tried again
    condemned: Mapping[tuple[int, int], str]
    after_sample: Callable[[], None] = lambda: None
    digests: list[tuple[int, str, int, int]] = dataclasses.field(default_factory=list)
    made: int = 0
    _unused_rngs: dict[int, np.random.Generator] = dataclasses.field(default_factory=dict)

    def batch(self) -> Envelope:
        """Without a pause."""
        return next(filter(None, self.stretches()))

    def stretches(self) -> Iterator[Envelope | None]:
        """Yields None wherever the supervisor asks for a pause, and then the batch."""
        task, samples, size = self.task, [], 0
        rows, valid, bad = list(task.rows), list(task.valid), []
        self.variant.maker.read_ahead(task.rows)
        # Made together: between samples, which flush the processor's caches, each costs thrice.
        self._unused_rngs = {draw: sample_rng(task.seed, task.epoch, draw) for draw in task.draws}
        for place, (row, draw) in enumerate(zip(task.rows, task.draws, strict=True)):
            if place and self.activity.should_pause:
                yield None
            try:
                sample = self.sample(row, draw)
            except BadSample as error:
                if valid[place]:
                    bad.append(BadRow(row, self.variant.row_name(row), str(error)))
                rows[place], sample = self._stand_in(row, draw, error)
                valid[place] = False
            samples.append(sample)
            self.made += 1
            self.after_sample()
            size += _nbytes(sample)
            if size > MAX_BATCH_BYTES or (place == 0 and size * len(rows) > 4 * MAX_BATCH_BYTES):
                raise InvalidInput("a batch is over the limit of 2 GiB; lower batch_size")
        self.activity.leave_sample()
        self.variant.source.verify_content()
        order = order_of(samples, self.variant.recipe.field_kinds)
        samples = [samples[place] for place in order]
        rows, valid = [rows[place] for place in order], [valid[place] for place in order]
        key = task.seed, task.epoch, task.draws[0]
        tree = self.variant.maker.batch(samples, np.array(rows, np.int64), np.array(valid), key)
        yield Envelope(rows, valid, bad, tree)

    def sample(self, row: int, draw: int) -> Any:
        if reason := self.condemned.get((row, draw)):
            raise BadSample(reason)
        maker, reader, task = self.variant.maker, self.variant.source.item_reader, self.task
        for pause in (*_RETRY_PAUSES, None):
            self.activity.enter_sample(row, draw)
            reader.log = log = ReadLog(self.activity.signal_reading)
            try:
                rng = self._unused_rngs.pop(draw, None) or sample_rng(task.seed, task.epoch, draw)
                sample = maker.sample(row, rng, task.group)
                with reader.stages["encode"]:
                    sample = maker.packed(sample)
                break
            except Error:
                raise
            except OSError as error:
                if pause is None:
                    name = self.variant.row_name(row)
                    raise Unavailable(f"a worker cannot read {name}: {error}") from None
                time.sleep(pause)
            except Exception:
                name, details = self.variant.row_name(row), traceback.format_exc()
                raise Error(f"row {row} ({name}) failed in a worker:\n{details}") from None
        self.digests.extend((row, *digest) for digest in log.digests)
        return sample

    def _stand_in(self, row: int, draw: int, cause: BadSample) -> tuple[int, Any]:
        tried = 0
        for other in itertools.islice(self._candidates(row), _MAX_STAND_INS_TRIED):
            try:
                return other, self.sample(other, draw)
            except BadSample:
                tried += 1
        raise Error(
            f"{self.variant.row_name(row)} is a bad sample ({cause}), and so are the {tried} rows "
            "that could stand in for it; check the source's paths and files"
        )

    def _candidates(self, row: int) -> Iterator[int]:
        """Its group's following rows. Failing those, any, which are made in the batch's shape."""
        groups = self.variant.selection.groups
        for is_own_group in (True, False):
            for other in itertools.chain(range(row + 1, len(self.variant)), range(row)):
                if (groups is None or groups[other] == groups[row]) == is_own_group:
                    yield other


def _nbytes(sample: Any) -> int:
    parts = sample.values() if isinstance(sample, dict) else sample
    if not isinstance(sample, (dict, list, tuple)) or isinstance(sample, Packed):
        return sample.nbytes if isinstance(sample, (np.ndarray, Packed)) else 0
    return sum([_nbytes(part) for part in parts if type(part) not in (str, int, float)])
