"""`batchwell check`."""

import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from batchwell.wire.errors import Error
from batchwell_service.app.logs import report_failure
from batchwell_service.cli import flags
from batchwell_service.cli.tables import say

if TYPE_CHECKING:
    from batchwell_service.pipeline import Pipeline, Variant

_SAMPLES_TRIED = 8


def check(
    file: flags.File,
    pipeline: Annotated[str | None, typer.Argument(help="Default: all of them.")] = None,
    batch_size: flags.BatchSize = 32,
    world_size: Annotated[int, flags.flag("world-size", "The number of ranks.", min=1)] = 1,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Scan the data and report what would be served. Exits with 1 if a pipeline is unusable."""
    from batchwell_service.pipeline import Pipeline

    usable = True
    for blueprint in flags.blueprints(file, pipeline):
        try:
            opened = Pipeline.open(blueprint, flags.cache_folder(cache_dir), has_workers=False)
            for split in opened.spec.entry.splits or [""]:
                _report(opened, split, batch_size, world_size)
            for notice in opened.notices():
                say(f"  notice: {notice}")
            _try_samples(opened)
        except Error as error:
            report_failure(str(error))
            usable = False
    raise typer.Exit(0 if usable else 1)


def _report(pipeline: "Pipeline", split: str, batch_size: int, world_size: int) -> None:
    from batchwell.wire.messages import Request
    from batchwell_service.gateway.requests import resolve

    request = Request(pipeline.name, batch_size, world_size=world_size, split=split)
    _, variant, plan, _ = resolve(request, {pipeline.name: pipeline})
    steps = plan.step_count()
    drawn = f"{plan.samples} samples in " if plan.samples != len(plan) else ""
    title = f"{pipeline.name}, split {split}" if split else pipeline.name
    say(
        f"{title}: {len(plan)} rows from "
        f"{len(pipeline.source)} items; {drawn}{steps} steps an epoch at batch size {batch_size}, "
        f"world size {world_size}"
    )
    for reason, count in variant.selection.left_out.items():
        say(f"  left out: {count} {reason}")
    for line in (*_sources(pipeline, variant), *variant.report(batch_size, world_size)):
        say(f"  {line}")
    if not steps:
        raise Error(f"pipeline {pipeline.name!r} fills no batch; lower --batch-size")


def _sources(pipeline: "Pipeline", variant: "Variant") -> Iterator[str]:
    """The classes and captions of its rows; of a mix, for each source, with its share."""
    from batchwell_service.data.sampling import by_source

    items, shares = variant.selection.items, pipeline.source.epoch_shares()
    if pipeline.blueprint.source.name != "mix":
        yield from pipeline.census.lines(items)
        return
    weights = sum(share.weight or 0 for share in shares)
    for place, is_own in enumerate(by_source(items, shares)):
        own, share = items[is_own], shares[place]
        part = share.weight / weights if share.weight else len(own) / len(items)
        yield f"sources[{place}]: {len(own)} rows, {part:.1%} of an epoch"
        yield from (f"  {line}" for line in pipeline.census.lines(own))


def _try_samples(pipeline: "Pipeline") -> None:
    from batchwell.wire.errors import BadSample
    from batchwell_service.data.draws import sample_rng

    variant, made = pipeline.default, 0
    rows = range(0, len(variant), -(-len(variant) // _SAMPLES_TRIED))
    for row in rows:
        try:
            variant.maker.sample(row, sample_rng(0, 0, row))
            made += 1
        except (BadSample, OSError) as error:
            say(f"  bad sample: {variant.row_name(row)} ({error})")
        except Error:
            raise
        except Exception:
            details = traceback.format_exc()
            raise Error(f"pipeline {pipeline.name!r} fails at row {row}:\n{details}") from None
    say(f"  made {made} of {len(rows)} trial samples")
    if not made:
        raise Error(f"pipeline {pipeline.name!r} gave no sample; mend the files named above")
