"""torch's DataLoader, with Batchwell's workers and checkpoints behind it."""

import copy
import functools
import operator
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch

from batchwell import _settings as settings
from batchwell._dataset import with_accelerate
from batchwell._dataset.course import Course, Pass
from batchwell._dataset.loops import Loop
from batchwell._dataset.snapshots import samplers_of
from batchwell._dataset.state import State
from batchwell.wire.errors import InvalidInput

T_co = TypeVar("T_co", covariant=True)
L = TypeVar("L", bound="DatasetLoader[Any]")


class _Reading:
    """A property that leaves a subclass free to use the name for an attribute of its own."""

    def __init__(self, path: str) -> None:
        self._read: Callable[[Any], int] = operator.attrgetter(path)

    def __get__(self, loader: Any, _: Any = None) -> Any:
        return self if loader is None else self._read(loader)


class DatasetLoader(torch.utils.data.DataLoader[T_co], Generic[T_co]):
    """As a subclass of torch's, it is split over ranks by whatever would split that one."""

    epoch = _Reading("_course.epoch")
    step = _Reading("_course.step")

    # Lightning reads the signature, to make the loader again with a sampler of its own.
    @functools.wraps(torch.utils.data.DataLoader.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if arguments and isinstance(arguments[0], str | os.PathLike):
            raise InvalidInput(
                f"{type(self).__name__} takes a dataset; for an address or a pipelines file, "
                "derive it from batchwell.torch.PipelineLoader"
            )
        super().__init__(*arguments, **keywords)
        self._course = Course(self)
        with_accelerate.stay_on_when_prepared(DatasetLoader)

    def __iter__(self) -> Any:
        return Batches(self)

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, and tells the samplers and the dataset if they take it."""
        self._course.choose_epoch(epoch := settings.whole_number("epoch", epoch, bits=62))
        for part in (*samplers_of(self).values(), self.dataset):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over so far, in JSON values."""
        return self._course.save(self)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Makes the next pass go on from `state`, and puts back the generators of its order."""
        self._course.load(self, State.parse(state), strict)

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """How much of its time this trainer has waited for batches, since the last reset."""
        return self._course.clock.stats(reset)

    def close(self) -> None:
        """Stops the workers, and waits until they have gone. A later pass starts others."""
        self._course.close()
        self._iterator = None

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self: L) -> L:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _course=copy.copy(self._course), _iterator=None)
        twin._course.clock = copy.copy(self._course.clock)
        return twin


class Batches:
    """The iterator of one pass."""

    def __init__(self, loader: DatasetLoader[Any]) -> None:
        self._loader, self._course = loader, loader._course
        self._pass: Pass | None = None
        self._loop = Loop(self)
        self._restores, self._has_ended = self._course.restores, False
        # After a checkpoint it waits, as Lightning sets the epoch only once it has the iterator.
        if not self._course.is_loaded:
            with self._course.clock.waiting():
                self._pass = self._course.begin(loader, self._loop)

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        course = self._course
        if self._has_ended:
            raise StopIteration
        with course.clock.waiting():
            if self._pass is None or (self._restores != course.restores and course.is_loaded):
                self._pass = None  # its workers end first
                self._pass = course.begin(self._loader, self._loop)
                self._restores = course.restores
            self._loop.note(sys._getframe().f_back)
            course.go_on(state := self._pass.state, self._loop)
            try:
                batch = self._pass.take()
            except StopIteration:
                self._has_ended = True
        if self._has_ended:
            self._pass = None  # only here, where no traceback holds it, is it dropped at once
            course.end_pass(state)
            raise StopIteration
        course.clock.count(self._pass.samples_taken)
        return batch
