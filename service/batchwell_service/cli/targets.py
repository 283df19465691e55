"""What the commands that read from a pipelines file or a gateway share."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from batchwell import Loader, gateway_status
from batchwell.wire.addresses import parse_target
from batchwell.wire.errors import InvalidInput
from batchwell_service.cli.flags import FILE_HELP, flag

Target = Annotated[
    str, typer.Argument(metavar="FILE_OR_URL", help=f"{FILE_HELP}, or a gateway's address.")
]
Pipeline = Annotated[str | None, typer.Argument(help="Default: the only one.")]
Options = Annotated[str, flag("options", "Overrides in JSON: '{\"augment\": false}'.")]
Split = Annotated[str | None, flag("split", "One of the pipeline's splits, if it has them.")]


def parse_options(options: str) -> Any:
    try:
        return json.loads(options)
    except ValueError:
        raise InvalidInput("--options is not JSON; write it like '{\"augment\": false}'") from None


def prepare(target: str, token: str | None, cache_dir: Path | None) -> Path | None:
    """Returns the target's file, if it is one."""
    if cache_dir:
        os.environ["BATCHWELL_CACHE_DIR"] = str(cache_dir)
    if "://" not in (address := parse_target(target)[0]):
        return Path(address)
    gateway_status(address, token)  # a trainer would wait; a person won't
    return None


def open_loader(target: str, pipeline: str | None, batch_size: int, **settings: Any) -> Loader:
    """For looking at a pipeline: all of it, whatever the rank, and bad samples too."""
    return Loader(target, pipeline, batch_size, shard=False, with_info=True, max_bad=1, **settings)
