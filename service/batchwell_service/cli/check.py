"""`batchwell check`."""

import traceback
from typing import TYPE_CHECKING, Annotated

import typer

from batchwell.wire.errors import Error
from batchwell_service.app.logs import report_failure
from batchwell_service.cli import flags
from batchwell_service.cli.tables import say

if TYPE_CHECKING:
    from batchwell_service.pipeline import Pipeline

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
            opened = Pipeline.open(blueprint, flags.cache_folder(cache_dir))
            _report(opened, batch_size, world_size)
            _try_samples(opened)
        except Error as error:
            report_failure(str(error))
            usable = False
    raise typer.Exit(0 if usable else 1)


def _report(pipeline: "Pipeline", batch_size: int, world_size: int) -> None:
    from batchwell.wire.messages import Request
    from batchwell_service.gateway.requests import resolve

    request = Request(pipeline.name, batch_size, world_size=world_size)
    described = resolve(request, {pipeline.name: pipeline}).description()
    say(
        f"{pipeline.name}: {described.rows} rows from {len(pipeline.source)} items; "
        f"{described.steps} steps an epoch at batch size {batch_size}, world size {world_size}"
    )
    for reason, count in pipeline.default.selection.left_out.items():
        say(f"  left out: {count} {reason}")
    for line in pipeline.default.recipe.report(batch_size, world_size):
        say(f"  {line}")
    for notice in pipeline.notices():
        say(f"  notice: {notice}")
    if not described.steps:
        raise Error(f"pipeline {pipeline.name!r} fills no batch; lower --batch-size")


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
