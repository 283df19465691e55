"""Reads a stream of frames as a stream of batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from batchwell.wire.errors import Unavailable, WireError, error_from_code
from batchwell.wire.frames import Buffer, Frame, Kind, parse_frame, unpack_map
from batchwell.wire.messages import StepHeader
from batchwell.wire.text import one_line

Heard = Callable[[str | None, int, bool], None]
_Content = Iterator[tuple[Frame, dict[Any, Any]]]  # a step's frame comes with its fields


def read_steps(
    raw_frames: Iterable[Buffer], heard: Heard
) -> Iterator[tuple[StepHeader, Iterator[memoryview]]]:
    """Yields each step with its payloads, which must be used up before the next is asked for.

    `heard` is called for every frame, with the reason if the gateway says that it is waiting, the
    seconds for which it may now stay quiet, and whether it says that it is stuck.
    """
    frames = _content(raw_frames, heard)
    for frame, told in frames:
        if frame.kind != Kind.STEP:
            raise WireError("a data frame came without its step")
        fields = StepHeader._field_defaults | told
        if not all(isinstance(fields.get(name), int) for name in StepHeader._fields):
            raise WireError("a step header lacks a field")
        header = StepHeader(*(fields[name] for name in StepHeader._fields))
        yield header, _payloads(frames, header)


def _content(raw_frames: Iterable[Buffer], heard: Heard) -> _Content:
    quiet = 0
    for raw in raw_frames:
        frame = parse_frame(raw)
        if frame.kind == Kind.ERROR:
            fields = unpack_map(frame.payload)
            raise error_from_code(str(fields.get("code")), str(fields.get("message")))
        reason, fields = None, {}
        if frame.kind in (Kind.STEP, Kind.WAITING):
            fields = unpack_map(frame.payload)
            quiet = told if isinstance(told := fields.get("quiet"), int) else 0
            reason = one_line(str(fields.get("reason"))) if frame.kind == Kind.WAITING else None
        heard(reason, quiet, bool(fields.get("stuck")))
        # Other kinds are skipped, so that a later gateway can add some.
        if frame.kind in (Kind.STEP, Kind.DATA):
            yield frame, fields
    raise Unavailable("the gateway ended the stream")


def _payloads(frames: _Content, header: StepHeader) -> Iterator[memoryview]:
    for number in range(header.frames):
        frame, _ = next(frames)
        expected = (Kind.DATA, number, header.frames, header.tag)
        if (frame.kind, frame.number, frame.total, frame.tag) != expected:
            raise WireError(f"frame {number} of step {header.step} is missing or out of order")
        yield frame.payload
