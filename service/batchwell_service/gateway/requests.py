"""Checks a request, and turns it into a plan."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from batchwell.wire.batch import CODECS, Array
from batchwell.wire.errors import Changed, InvalidInput, NotFound
from batchwell.wire.messages import PROTOCOL, Description, Request
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.lazy_arrays import counting, taken
from batchwell_service.base.options import suggest
from batchwell_service.data.plan import Plan
from batchwell_service.pipeline import Pipeline, Variant
from batchwell_service.pipeline.config import only_pipeline

MAX_BATCH_SIZE = 65_536
MAX_WORLD_SIZE = 1 << 20
MAX_OPTIONS_CHARACTERS = 16_384
OPTIONS_ARE_TOO_LONG = f"options is over the limit of {MAX_OPTIONS_CHARACTERS} characters"
_RANGES = {
    "batch_size": (1, MAX_BATCH_SIZE),
    "world_size": (1, MAX_WORLD_SIZE),
    "seed": (0, 2**64 - 1),
    "epoch": (0, 2**62),
    "position": (0, 2**62),
    "subset_first": (0, 2**63),
    "limit": (0, 2**32 - 1),
}


class Resolved(NamedTuple):
    pipeline: Pipeline
    variant: Variant
    plan: Plan
    plan_fingerprint: str

    def description(self) -> Description:
        return Description(
            plan_fingerprint=self.plan_fingerprint,
            output_fingerprint=self.variant.output_fingerprint,
            rows=len(self.plan),
            steps=self.plan.step_count(),
            grouped=self.plan.groups is not None,
            meta=self.pipeline.meta(self.variant),
            checksums=self.pipeline.checksums,
            samples=self.plan.samples,
            version=self.pipeline.version,
        )

    def column_page(self, request: Request) -> bytes:
        items, rows = self.variant.selection.items, self.plan.rows
        items = taken(items, counting(rows) if isinstance(rows, int) else rows)
        return self.pipeline.census.page(request.column, items, request.position)


def resolve(
    request: Request, pipelines: Mapping[str, Pipeline], is_preview: bool = False
) -> Resolved:
    _check_limits(request)
    pipeline = pipelines.get(request.pipeline or only_pipeline(pipelines))
    if pipeline is None:
        name = request.pipeline[:100]
        raise NotFound(f"there is no pipeline {name!r}; {suggest(name, pipelines)}")
    pipeline, options = pipeline.under(request.options)
    variant = pipeline.variant_for(options, request.split)
    if request.output_fingerprint not in ("", variant.output_fingerprint):
        raise Changed(
            f"the pipeline {pipeline.name!r} has changed since this loader began: its data or "
            "options differ at this gateway. Restore them, or make a new loader"
        )
    rows = _subset(request, len(variant))
    has_subset = request.subset_rows or 0 < request.subset_first < len(variant)
    if (option := variant.recipe.joins_rows) and has_subset and not is_preview:
        raise InvalidInput(
            f"with {option!r}, a sample would show rows from outside the subset; choose the rows "
            f"with the pipeline's 'where' or 'splits', or pass options={{{option!r}: 0}}"
        )
    grouping = variant.selection.grouping
    plan = Plan(
        rows=rows,
        groups=variant.selection.groups,
        shuffle=request.shuffle,
        seed=request.seed,
        global_batch_size=request.batch_size * request.world_size,
        drop_last=request.drop_last,
        grouping=grouping,
        batches_per_step=1 if grouping.same_shape else request.world_size,
        first_epoch=request.epoch,
        sampling=variant.sampling,
    )
    # A checkpoint holds only the global batch size, which doesn't fix such an order.
    split = () if grouping.same_shape else (request.batch_size,)
    return Resolved(pipeline, variant, plan, fingerprint(variant.plan_fingerprint, rows, *split))


def resolve_in(request: Request, versions: Sequence[Pipeline]) -> Resolved:
    """In the first of a pipeline's versions that gives the bytes which the request names."""
    refusals = []
    for pipeline in versions:
        try:
            return resolve(
                dataclasses.replace(request, pipeline=pipeline.name), {pipeline.name: pipeline}
            )
        except (Changed, InvalidInput) as error:
            refusals.append(error)
    raise refusals[0]


def _check_limits(request: Request) -> None:
    if request.protocol != PROTOCOL:
        raise InvalidInput(
            f"the request has protocol {request.protocol} and this gateway speaks {PROTOCOL}; "
            f"set protocol to {PROTOCOL}, or upgrade the gateway"
        )
    if missing := set(CODECS) - set(request.codecs):
        raise InvalidInput(f"the request's codecs lack {', '.join(missing)}, which batches use")
    for name, (least, most) in _RANGES.items():
        if not least <= (value := getattr(request, name)) <= most:
            raise InvalidInput(f"{name} is {value}; it must be from {least} to {most}")
    if not 0 <= request.rank < request.world_size:
        raise InvalidInput(f"rank is {request.rank}; it must be below world_size")
    if len(repr(request.options)) > MAX_OPTIONS_CHARACTERS:
        raise InvalidInput(OPTIONS_ARE_TOO_LONG)


def _subset(request: Request, count: int) -> Array | int:
    if not request.subset_rows:
        if request.subset_first > count:
            raise InvalidInput(
                f"subset is {request.subset_first}, but the pipeline has {count} rows; lower it"
            )
        return request.subset_first or count
    if request.subset_first:
        raise InvalidInput("give subset_first or subset_rows, not both")
    rows = np.asarray(request.subset_rows, np.int64)
    for row in (rows.min(), rows.max()):
        if not 0 <= row < count:
            raise InvalidInput(f"subset names row {row}, but the rows are 0 to {count - 1}")
    return len(rows) if np.array_equal(rows, np.arange(len(rows))) else rows
