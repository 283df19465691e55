"""`batchwell preview`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwell._errors import InvalidInput
from batchwell_service.cli import flags
from batchwell_service.cli.flags import flag


def preview(
    target: Annotated[
        str, typer.Argument(metavar="FILE_OR_URL", help="A pipelines file or a gateway's address.")
    ],
    pipeline: Annotated[str, typer.Argument(metavar="PIPELINE")],
    output: Annotated[Path, flag("output", "The picture to write.", "-o")] = Path("preview.png"),
    batch_size: Annotated[int, flag("batch-size", "Samples to show.", min=1, max=256)] = 8,
    seed: Annotated[int, flag("seed", "Chooses the samples and their augmentation.", min=0)] = 0,
    options: Annotated[str, flag("options", "Overrides in JSON: '{\"augment\": false}'.")] = "{}",
    timeout: Annotated[float, flag("timeout", "Seconds to wait for the batch.")] = 60,
    token: flags.Token = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Write a contact sheet of one batch, with its targets drawn over the images."""
    from batchwell import Loader
    from batchwell._transport import parse_target, remote_transport
    from batchwell_service.contact_sheet import check_output, write_contact_sheet

    check_output(output)
    try:
        overrides = json.loads(options)
    except ValueError:
        raise InvalidInput("--options is not JSON; write it like '{\"augment\": false}'") from None
    if "://" in (address := parse_target(target)[0]):
        remote_transport(address, token).status(patience=5)  # a trainer would wait; a person won't
    if cache_dir:
        os.environ["BATCHWELL_CACHE_DIR"] = str(cache_dir)
    with Loader(
        target,
        pipeline,
        batch_size,
        seed=seed,
        options=overrides,
        shard=False,
        normalize=False,
        max_bad=1,
        timeout=timeout,
        token=token,
        workers=1,
    ) as loader:
        write_contact_sheet(loader.peek(), loader.meta, output)
    if "://" not in address:
        for line in _report(Path(address), pipeline, overrides or {}, batch_size):
            typer.echo(line)
    typer.echo(f"wrote {output}")


def _report(file: Path, pipeline: str, overrides: dict[str, Any], batch_size: int) -> list[str]:
    from batchwell_service.recipes import Recipe

    (blueprint,) = flags.blueprints(file, pipeline)
    if blueprint.recipe_type.report is Recipe.report:
        return []  # spares opening the data again
    return blueprint.open(flags.cache_folder(None)).variant(overrides).recipe.report(batch_size, 1)
