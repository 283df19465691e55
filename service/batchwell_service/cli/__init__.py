"""The commands. Each imports its heavy parts itself, so that --help and mistakes are quick."""

import os
import sys
from typing import Annotated

import typer

from batchwell import Error, __version__
from batchwell_service.app.logs import report_failure, set_up_logging
from batchwell_service.cli import bench, check, demo, index, preview, reload, serve, status, vocab

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    serve.serve,
    serve.worker,
    check.check,
    index.index,
    preview.preview,
    status.status,
    reload.reload,
    bench.bench,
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
    is_service = context.invoked_subcommand in ("serve", "worker") and "--help" not in sys.argv
    set_up_logging((is_service and os.environ.get("BATCHWELL_LOG_FORMAT")) or "plain")


def run() -> None:
    try:
        sys.exit(app(prog_name="batchwell", standalone_mode=False))
    except Error as error:
        report_failure(str(error))
        sys.exit(1)
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        # A usage error. Its class has moved between typer's releases.
        if not hasattr(error, "format_message"):
            raise
        report_failure(f"{error.format_message()} See --help.")
        sys.exit(2)
