"""`batchwell index`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchwell.wire.errors import Error, InvalidInput
from batchwell_service.app.logs import report_failure
from batchwell_service.cli import flags
from batchwell_service.cli.tables import say

if TYPE_CHECKING:
    from batchwell_service.pipeline.config import PipelineSpec


def index(
    file: flags.File,
    pipeline: Annotated[str | None, typer.Argument(help="Default: all of them.")] = None,
    index_store: flags.IndexStore = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Scan the data once for all machines. Exits with 1 if a pipeline fails."""
    from batchwell_service.pipeline.config import SCAN, read_entries, read_pipelines

    store, is_sound = flags.store_address(index_store), True
    for spec in read_pipelines(file, pipeline) if pipeline else read_entries(file).values():
        try:
            if isinstance(spec, Error):
                raise spec
            say(_index(spec.with_store(store, SCAN), flags.cache_folder(cache_dir)))
        except Error as error:
            report_failure(str(error))
            is_sound = False
    raise typer.Exit(0 if is_sound else 1)


def _index(spec: "PipelineSpec", cache_dir: Path) -> str:
    from batchwell_service.pipeline import Blueprint, Pipeline

    began, blueprint = time.time(), Blueprint(spec)

    def scanned() -> tuple[Pipeline, str]:
        opened = Pipeline.open(blueprint, cache_dir, has_workers=False)
        return opened, f"{spec.name}: {len(opened.default):,} rows, version {opened.version}"

    if not spec.store:
        return f"{scanned()[1]}, in the cache folder; add --index-store to share it"
    with blueprint.sharing(cache_dir) as sharing:
        sharing.refuse_data_folder()
        opened, line = scanned()
        try:
            sharing.publish(opened.version, opened.indexes, began)
        except OSError as error:
            raise InvalidInput(
                f"the index of {spec.name!r} was not published: {error}; --index-store must be a "
                "folder or a bucket that this machine may write to"
            ) from None
        return f"{line}, " + ("published" if sharing.has_indexes else "which each machine makes")
