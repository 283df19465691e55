"""One small batch for the page: a single task, with no stream and no look-ahead."""

import asyncio
import base64
import contextlib
import dataclasses
import itertools
import random
import time
from collections.abc import AsyncIterator
from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array, Envelope, Tensor
from batchwell.wire.decode import decode_batch, map_leaves
from batchwell.wire.errors import Unavailable, error_from_code
from batchwell.wire.frames import Buffer, parse_frame
from batchwell.wire.messages import Request
from batchwell_service.broker.task import Failure, Manifest
from batchwell_service.data.plan import Grouping
from batchwell_service.gateway.faults import fault_of
from batchwell_service.gateway.requests import resolve
from batchwell_service.gateway.schedule import Schedule
from batchwell_service.gateway.tickets import POLL_SECONDS, Ticket, Tickets
from batchwell_service.pipeline import Pipeline, Variant
from batchwell_service.preview.panels import leaves, pictures

_SAMPLES, _CANDIDATES = 8, 512
_SIDE, _MAX_PANELS, _MAX_FIELDS, _MAX_CHARACTERS = 256, 16, 64, 500
_SECONDS = 30
_FAULT_SECONDS = 3  # the roster lags behind a worker's start, and a second attempt may succeed


@contextlib.asynccontextmanager
async def deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_SECONDS):
            yield
    except TimeoutError:
        raise Unavailable(
            f"the workers made no preview in {_SECONDS} s: they are busy, or its samples are slow"
        ) from None


def schedule(pipeline: Pipeline, seed: int) -> Schedule:
    """Over a few random rows, since putting a whole epoch in order may take seconds."""
    name, split = pipeline.name, pipeline.spec.entry.main_split
    rows = _candidates(_variant(pipeline), seed)
    request = Request(name, _SAMPLES, shuffle=True, seed=seed, split=split, subset_rows=rows)
    _, variant, plan, _ = resolve(request, {name: pipeline}, is_preview=True)
    sampling = plan.sampling and dataclasses.replace(plan.sampling, size=None)
    # A small group is shown as it is, where an epoch might merge or drop it.
    plan = dataclasses.replace(plan, sampling=sampling, grouping=Grouping())
    return Schedule(request, pipeline, variant, plan)


async def fetch(schedule: Schedule, pipeline: Pipeline, tickets: Tickets) -> list[Buffer]:
    _, task = await schedule.next()
    ticket = tickets.hold(task, 0, pipeline=None)
    try:
        manifest = await _made(ticket, pipeline, tickets)
        frames: list[Buffer] = []
        while len(frames) < manifest.frames:
            if not (more := await tickets.broker.read(task, manifest, len(frames))):
                tickets.report_lost(ticket, manifest)
                raise Unavailable("the broker lost the preview; try again")
            frames += more
        return frames
    finally:
        tickets.let_go(ticket)


def draw(pipeline: Pipeline, frames: list[Buffer]) -> dict[str, Any]:
    variant, (envelope, raw) = _variant(pipeline), _decoded(frames, normalize=False)
    drawn = pictures(raw, pipeline.meta(variant))
    fields = list(leaves(_decoded(frames, normalize=True)[1]))  # as a loader gives them
    bucket = None
    if (groups := variant.selection.groups) is not None:
        used = _groups_in_use(groups)
        bucket = {"number": used.index(groups[envelope.rows[0]]) + 1, "count": len(used)}
    return {
        "samples": [
            {
                "row": row,
                "name": _shortened(variant.row_name(row)),
                "panels": [
                    {"title": _shortened(title), "image": _data_url(panel)}
                    for title, panel in itertools.islice(panels.items(), _MAX_PANELS)
                ],
                "more_panels": max(len(panels) - _MAX_PANELS, 0),
            }
            for row, panels in zip(envelope.rows, drawn, strict=False)
        ],
        "fields": [
            {"name": name, "value": _shortened(_summary(leaf))}
            for name, leaf in fields[:_MAX_FIELDS]
        ],
        "more_fields": max(len(fields) - _MAX_FIELDS, 0),
        "bucket": bucket,
        "bad": [bad._asdict() for bad in envelope.bad],
    }


def _variant(pipeline: Pipeline) -> Variant:
    return pipeline.variant_for({}, pipeline.spec.entry.main_split)


def _groups_in_use(groups: Array) -> list[int]:
    return [int(group) for group in np.flatnonzero(np.bincount(groups))]


def _candidates(variant: Variant, seed: int) -> tuple[int, ...]:
    """Seeds take the groups in turn, since the largest would nearly always fill a batch first."""
    rows: Array | range = range(len(variant))
    if (groups := variant.selection.groups) is not None:
        used = _groups_in_use(groups)
        rows = np.flatnonzero(groups == used[seed % len(used)])
    places = random.Random(seed).sample(range(len(rows)), min(len(rows), _CANDIDATES))
    return tuple(sorted(int(rows[place]) for place in places))


async def _made(ticket: Ticket, pipeline: Pipeline, tickets: Tickets) -> Manifest:
    variant, sound_at = _variant(pipeline), time.monotonic()
    while not isinstance(state := ticket.state, Manifest):
        if isinstance(state, Failure):
            raise error_from_code(state.code, state.message)
        if not (fault := fault_of(ticket, tickets, pipeline, variant)):
            sound_at = time.monotonic()
        elif time.monotonic() - sound_at > _FAULT_SECONDS:
            raise Unavailable(fault.reason)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await ticket.settled.wait()
    return state


def _decoded(frames: list[Buffer], normalize: bool) -> tuple[Envelope, Any]:
    payloads = (parse_frame(frame).payload for frame in frames)
    envelope = decode_batch(payloads, len(frames), normalize)
    tree = map_leaves(envelope.tree, lambda leaf: leaf.data if isinstance(leaf, Tensor) else leaf)
    return envelope, tree


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]}… [{len(text) - _MAX_CHARACTERS:,} more characters]"


def _summary(leaf: Any) -> str:
    return f"{leaf.dtype} {leaf.shape}" if isinstance(leaf, np.ndarray) else repr(leaf)


def _data_url(panel: Array) -> str:
    scale = _SIDE / max(panel.shape[:2])
    height, width = (max(round(side * scale), 1) for side in panel.shape[:2])
    jpeg = cv2.imencode(".jpg", cv2.resize(panel, (width, height), interpolation=cv2.INTER_AREA))[1]
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()
