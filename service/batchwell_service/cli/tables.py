"""What the commands print. Nothing in it is read as markup or as a terminal's code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import typer

from batchwell.wire.text import one_line

Column = Callable[[Any], object]


def say(text: str) -> None:
    typer.echo(one_line(text))


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def rate(value: float) -> str:
    return f"{value:,.1f}" if 0 < value < 10 else f"{value:,.0f}"


def work(pipeline: Mapping[str, Any]) -> str:
    """Where a pipeline's workers spend their time."""
    stages = pipeline["seconds_per_sample"]
    total = sum(stages.values()) or 1e-12
    shares = ", ".join(f"{stage} {seconds / total:.0%}" for stage, seconds in stages.items())
    hits = pipeline["cache_hit_share"]
    cache = "" if hits is None else f"; cache hits {hits:.0%}"
    return f"{total * 1000:,.2f} ms a sample: {shares}{cache}"


def table(title: str, rows: Sequence[Any], columns: Mapping[str, Column]) -> None:
    """Never wrapped or cut, so that a row is a line for grep."""
    from rich.cells import cell_len

    typer.echo(f"\n{title}" if rows else f"\n{title}: none")
    lines = [list(columns)] if rows else []
    lines += [[one_line(str(cell(row))) for cell in columns.values()] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (c + " " * (width - cell_len(c)) for c, width in zip(line, widths, strict=True))
        typer.echo(f"  {'  '.join(cells)}".rstrip())
