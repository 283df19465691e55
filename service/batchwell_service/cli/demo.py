"""`batchwell demo`."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from batchwell import Error, Loader
from batchwell.wire.errors import InvalidInput
from batchwell_service.cli import flags
from batchwell_service.cli.flags import flag

_PREVIEW_SAMPLES = 8


def demo(
    file: Annotated[
        Path | None, typer.Argument(help=f"{flags.FILE_HELP}. Default: generated data.")
    ] = None,
    pipeline: Annotated[str | None, typer.Argument(help="Default: the file's first.")] = None,
    output: Annotated[Path, flag("output", "The preview to write.", "-o")] = Path(
        "batchwell-preview.png"
    ),
    batches: Annotated[int, flag("batches", "Batches to stream.", min=1)] = 40,
    batch_size: flags.BatchSize = 32,
    workers: flags.Workers = None,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Serve a pipeline, stream it over gRPC, print the rate and write a preview."""
    from batchwell_service.cli.figures import write_figure_set
    from batchwell_service.preview.contact_sheet import check_output, write_contact_sheet

    check_output(output)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the server is stopped too
    with tempfile.TemporaryDirectory(prefix="batchwell-demo-") as scratch:
        if file is None:
            typer.echo("Drawing a small COCO-format set of figures")
            file, cache_dir = write_figure_set(Path(scratch, "data")), Path(scratch, "cache")
        spec = flags.blueprints(file, pipeline)[0].spec
        name, split = spec.name, spec.entry.main_split or None
        typer.echo(f"Starting `batchwell serve {file}` with the embedded broker")
        with _server(file, flags.cache_folder(cache_dir), workers) as address:
            with Loader(
                address, name, batch_size, split=split, shard=False, with_info=True
            ) as loader:
                _stream(loader, f"{name} from {address}", batches)
            with Loader(
                address, name, _PREVIEW_SAMPLES, split=split, shard=False, normalize=False
            ) as loader:
                try:
                    write_contact_sheet(loader.peek(), loader.meta, output)
                    typer.echo(f"Wrote {output.absolute()}")
                except InvalidInput as error:
                    typer.echo(f"No preview: {error}")


def _stream(loader: Loader, title: str, batches: int) -> None:
    from rich.markup import escape
    from rich.progress import Progress

    stream = (batch for _epoch in itertools.count() for batch in loader)
    (first, _), samples, started = next(stream), 0, time.perf_counter()
    with Progress() as progress:
        for _ in progress.track(range(batches), description=escape(title)):
            samples += len(next(stream)[1].index)
    rate = samples / (time.perf_counter() - started)
    for key, value in first.items() if isinstance(first, dict) else ():
        kind = f"{value.dtype} {value.shape}" if hasattr(value, "dtype") else type(value).__name__
        typer.echo(f"  {key:<14}{kind}")
    typer.echo(f"Streamed {samples} samples at {rate:.0f} samples/s")


@contextlib.contextmanager
def _server(file: Path, cache_dir: Path, workers: int | None) -> Iterator[str]:
    command = [sys.executable, "-P", "-m", "batchwell_service", "serve", str(file)]
    command += ["--grpc-port=0", "--http-port=0", "--host=127.0.0.1", "--redis="]
    command += [f"--cache-dir={cache_dir}", *([f"--workers={workers}"] if workers else [])]
    # A real gateway's certificate would not name 127.0.0.1, and this one's log is read below.
    variables = os.environ | {"BATCHWELL_TLS_CERT": "", "BATCHWELL_TLS_KEY": ""}
    variables["BATCHWELL_LOG_FORMAT"] = "plain"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as server:
        assert server.stderr
        try:
            yield _await_address(server.stderr)
        finally:
            server.terminate()


def _await_address(log: Iterator[str]) -> str:
    for line in log:
        if line.startswith("error: "):
            raise Error("".join([line.removeprefix("error: "), *log]).strip())
        sys.stderr.write(line)
        if ready := re.search(r"ready at (grpcs?://\S+)", line):
            threading.Thread(target=_relay, args=(log,), daemon=True).start()
            return ready[1]
    raise Error("the server ended before it was ready; see its log above")


def _relay(log: Iterator[str]) -> None:
    with contextlib.suppress(ValueError):  # the pipe has been closed
        sys.stderr.writelines(log)
