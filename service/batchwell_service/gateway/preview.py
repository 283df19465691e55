"""One small batch for the page: a single task, with no stream and no look-ahead."""

import asyncio
import base64
import contextlib
import dataclasses
import itertools
import random
from collections.abc import AsyncIterator, Mapping
from typing import Any

import cv2
import numpy as np

from batchwell.wire.batch import Array, Tensor
from batchwell.wire.decode import decode_batch, map_leaves
from batchwell.wire.errors import Unavailable, error_from_code
from batchwell.wire.frames import Buffer, parse_frame
from batchwell.wire.messages import Request
from batchwell_service.broker.task import Failure, Manifest
from batchwell_service.data.plan import Plan
from batchwell_service.gateway.requests import resolve
from batchwell_service.gateway.schedule import Schedule
from batchwell_service.gateway.tickets import Tickets
from batchwell_service.gateway.workforce import why_no_workers
from batchwell_service.pipeline import Pipeline
from batchwell_service.preview.panels import leaves, pictures

_SAMPLES, _CANDIDATES = 8, 512
_SIDE, _MAX_PANELS, _MAX_FIELDS, _MAX_CHARACTERS = 256, 16, 64, 500
_SECONDS = 30


@contextlib.asynccontextmanager
async def deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_SECONDS):
            yield
    except TimeoutError:
        raise Unavailable(f"the workers made no preview in {_SECONDS} s; try again") from None


def schedule(pipelines: Mapping[str, Pipeline], name: str, seed: int) -> Schedule:
    """Over a few random rows, since putting a whole epoch in order may take seconds."""
    split = pipelines[name].spec.entry.main_split if name in pipelines else ""
    count = len(pipelines[name].variant_for({}, split)) if name in pipelines else 0
    rows = random.Random(seed).sample(range(count), min(count, _CANDIDATES))
    request = Request(
        name, _SAMPLES, shuffle=True, seed=seed, split=split, subset_rows=tuple(sorted(rows))
    )
    pipeline, variant, plan, _ = resolve(request, pipelines, is_preview=True)
    if plan.sampling:
        plan = dataclasses.replace(plan, sampling=dataclasses.replace(plan.sampling, size=None))
    return Schedule(request, pipeline, variant, plan, Plan.epoch)


async def fetch(schedule: Schedule, pipeline: Pipeline, tickets: Tickets) -> list[Buffer]:
    if reason := tickets.outage or why_no_workers(tickets.survey.workers, pipeline):
        raise Unavailable(reason)
    _, task = await schedule.next()
    ticket = tickets.hold(task, 0, pipeline=None)
    try:
        while not isinstance(manifest := ticket.state, Manifest):
            if isinstance(manifest, Failure):
                raise error_from_code(manifest.code, manifest.message)
            await ticket.settled.wait()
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
    payloads = (parse_frame(frame).payload for frame in frames)
    envelope = decode_batch(payloads, len(frames), normalize=False)
    batch = map_leaves(envelope.tree, lambda leaf: leaf.data if isinstance(leaf, Tensor) else leaf)
    drawn = pictures(batch, pipeline.meta(pipeline.default))
    return {
        "samples": [
            {
                "row": row,
                "panels": [
                    {"title": title[:_MAX_CHARACTERS], "image": _data_url(panel)}
                    for title, panel in itertools.islice(panels.items(), _MAX_PANELS)
                ],
            }
            for row, panels in zip(envelope.rows, drawn, strict=False)
        ],
        "fields": [
            {"name": name, "value": _summary(leaf)[:_MAX_CHARACTERS]}
            for name, leaf in itertools.islice(leaves(batch), _MAX_FIELDS)
        ],
        "bad": [bad._asdict() for bad in envelope.bad],
    }


def _summary(leaf: Any) -> str:
    return f"{leaf.dtype} {leaf.shape}" if isinstance(leaf, np.ndarray) else repr(leaf)


def _data_url(panel: Array) -> str:
    scale = _SIDE / max(panel.shape[:2])
    height, width = (max(round(side * scale), 1) for side in panel.shape[:2])
    jpeg = cv2.imencode(".jpg", cv2.resize(panel, (width, height), interpolation=cv2.INTER_AREA))[1]
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()
