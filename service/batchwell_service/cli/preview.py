"""`batchwell preview`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchwell_service.cli import flags, targets
from batchwell_service.cli.flags import flag


def preview(
    target: targets.Target,
    pipeline: targets.Pipeline = None,
    output: Annotated[Path, flag("output", "The picture to write.", "-o")] = Path("preview.png"),
    batch_size: Annotated[int, flag("batch-size", "Samples to show.", min=1, max=256)] = 8,
    seed: Annotated[int, flag("seed", "Chooses the samples and their augmentation.", min=0)] = 0,
    split: targets.Split = None,
    options: targets.Options = "{}",
    timeout: Annotated[float, flag("timeout", "Seconds to wait for the batch.")] = 60,
    token: flags.Token = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Write a contact sheet of one batch, with its targets drawn over the images."""
    from batchwell_service.preview.contact_sheet import check_output, write_contact_sheet

    check_output(output)
    overrides = targets.parse_options(options)
    file = targets.prepare(target, token, cache_dir)
    with targets.open_loader(
        target,
        pipeline,
        batch_size,
        seed=seed,
        split=split,
        options=overrides,
        normalize=False,
        timeout=timeout,
        token=token,
        workers=1,
    ) as loader:
        batch, info = loader.peek()
        write_contact_sheet(batch, loader.meta, output, info.index)
    if file:
        for line in _report(file, pipeline or "", overrides or {}, split or "", batch_size):
            typer.echo(line)
    typer.echo(f"wrote {output}")


def _report(
    file: Path, pipeline: str, overrides: dict[str, Any], split: str, batch_size: int
) -> list[str]:
    from batchwell_service.pipeline import Pipeline
    from batchwell_service.recipes import Recipe

    (blueprint,) = flags.blueprints(file, pipeline)
    if blueprint.recipe_type.report is Recipe.report:
        return []  # spares opening the data again
    opened = Pipeline.open(blueprint, flags.cache_folder(None))
    opened, overrides = opened.under(overrides, seconds=None)
    return opened.variant_for(overrides, split).report(batch_size, 1)
