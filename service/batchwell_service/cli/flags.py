"""Flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from batchwell_service.pipeline import Blueprint


def flag(name: str, meaning: str, *short: str, **settings: Any) -> Any:
    """Every flag is also the variable BATCHWELL_<FLAG>."""
    variable = "BATCHWELL_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", *short, help=meaning, envvar=variable, **settings)


FILE_HELP = "A pipelines file, or the module:function that makes a dataset"
File = Annotated[Path, typer.Argument(metavar="FILE", help=f"{FILE_HELP}.")]
Workers = Annotated[int | None, flag("workers", "Worker processes. Default: one per core.", min=0)]
CacheDir = Annotated[
    Path | None, flag("cache-dir", "Where indexes are kept. Default: ~/.cache/batchwell.")
]
IndexStore = Annotated[
    str | None,
    flag(
        "index-store", "A folder or a URL where all machines share indexes.", metavar="DIR_OR_URL"
    ),
]
Token = Annotated[str | None, flag("token", "The gateway's bearer token.")]
LogFormat = Annotated[str, flag("log-format", "plain, or json for one object a line.")]
BatchSize = Annotated[int, flag("batch-size", "Samples in one rank's batch.", min=1)]


def blueprints(file: Path, only: str | None = None) -> list["Blueprint"]:
    from batchwell_service.pipeline import Blueprint
    from batchwell_service.pipeline.config import read_pipelines

    return [Blueprint(spec) for spec in read_pipelines(file, only)]


def cache_folder(chosen: Path | None) -> Path:
    from batchwell_service.data.index_cache import default_cache_dir

    return chosen or default_cache_dir()


def store_address(chosen: str | None) -> str | None:
    """Checked, and absolute if it is a folder."""
    from batchwell_service.data.index_store import store_location

    if not chosen:
        return None
    return str(location) if isinstance(location := store_location(chosen), Path) else location.root
