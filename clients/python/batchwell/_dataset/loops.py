"""Tells whether code runs inside the `for` loop that an iterator feeds.

Nothing else shows whether an open iterator is the one that trains, or one that was given up.
"""

import dis
import functools
import inspect
import itertools
import os
import sys
import traceback
import weakref
from types import CodeType, FrameType

_OWN_FOLDER = os.path.dirname(__file__)


class Loop:
    """What is known of the code that takes one iterator's batches."""

    def __init__(self, iterator: object) -> None:
        self.iterator = weakref.ref(iterator)
        self._callers: set[tuple[int, int]] = set()
        self._calls: list[tuple[CodeType, int]] = []  # that asked, each with its offset
        self.began_inside: Loop | None = None
        self.has_been_saved = False

    def note(self, caller: FrameType | None) -> None:
        """Each caller counts, since a `for` may follow a first `next`."""
        if caller and (site := (id(caller.f_code), caller.f_lasti)) not in self._callers:
            self._callers.add(site)
            self._calls += _calls_up_from(caller)

    @property
    def is_a_for(self) -> bool:
        return any(_body_of_loop_at(*call) for call in self._calls)

    @property
    def is_still_asking(self) -> bool:
        """Whether the call that asked has yet to return, as when `next(iter(loader))` ends."""
        now = [call for call in _calls_up_from(sys._getframe()) if not _is_passing(call[0])]
        return bool(now) and all(
            call in self._calls and not _body_of_loop_at(*call) for call in now
        )

    @property
    def is_running(self) -> bool:
        """Whether this thread is in the loop's body."""
        return self.iterator() is not None and any(
            now in _body_of_loop_at(code, then)
            for code, now in _calls_up_from(sys._getframe())
            for asking, then in self._calls
            if asking is code and then != now
        )


def _is_passing(code: CodeType) -> bool:
    """Such as a finalizer, or a generator that is being closed."""
    is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
    return is_generator or code.co_filename.startswith((_OWN_FOLDER, weakref.__file__))


def _calls_up_from(innermost: FrameType) -> list[tuple[CodeType, int]]:
    return [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(innermost)]


@functools.lru_cache(256)
def _body_of_loop_at(code: CodeType, offset: int) -> frozenset[int]:
    """Its offsets, or none if no `for` takes its next item there."""
    bytecode = dis.Bytecode(code)
    steps = [each for each in bytecode if each.opname != "EXTENDED_ARG"]
    # A frame's offset may be that of an instruction's prefix, or of a cache after it.
    if code.co_code[offset] == dis.EXTENDED_ARG:
        offset = next(each.offset for each in steps if each.offset > offset)
    at = sum(each.offset <= offset for each in steps) - 1
    if steps[at].opname != "FOR_ITER":
        return frozenset()
    body = set(range(steps[at + 1].offset, steps[at].argval))
    if sys.version_info >= (3, 12):  # which moves exception handlers to the function's end
        guarded = {each.target: each.start for each in reversed(bytecode.exception_entries)}
        for start, end in itertools.pairwise([*sorted(guarded), len(code.co_code)]):
            if guarded[start] in body:
                body.update(range(start, end))
    return frozenset(body)
