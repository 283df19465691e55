"""The commands. Each imports its heavy parts itself, so that --help and mistakes are quick."""

import logging
import sys
from typing import Annotated

import typer

from batchwell import Error, __version__
from batchwell_service.cli import check, demo, preview, serve, status, vocab

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    serve.serve,
    serve.worker,
    check.check,
    preview.preview,
    status.status,
    vocab.vocab,
    demo.demo,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Makes training batches on CPU machines and streams them to GPU trainers."""
    if version or not context.invoked_subcommand:
        typer.echo(f"batchwell {__version__}" if version else context.get_help())
        raise typer.Exit


def run() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    for name, level in (("batchwell", logging.INFO), ("uvicorn", logging.ERROR)):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(level)
    try:
        sys.exit(app(prog_name="batchwell", standalone_mode=False))
    except Error as error:
        sys.exit(f"error: {error}")
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        # A usage error. Its class has moved between typer's releases.
        if not hasattr(error, "format_message"):
            raise
        print(f"error: {error.format_message()} See --help.", file=sys.stderr)
        sys.exit(2)
