"""`batchwell status`."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from batchwell._errors import InvalidInput
from batchwell_service.cli import flags


def status(
    url: Annotated[str, typer.Argument(metavar="URL", help="A gateway's gRPC or HTTP address.")],
    token: flags.Token = None,
    as_json: Annotated[bool, flags.flag("json", "Print JSON, as /v1/status does.")] = False,
) -> None:
    """Show a gateway's pipelines, workers and streams."""
    from batchwell._transport import parse_target, remote_transport

    address = parse_target(url)[0]
    if "://" not in address:
        raise InvalidInput(f"{url!r} is not an address; write it like http://127.0.0.1:8080")
    state = remote_transport(address, token).status(patience=5)
    if as_json:
        typer.echo(json.dumps(state, indent=2))
    else:
        _show(state)


def _show(state: dict[str, Any]) -> None:
    broker = state["broker"]
    typer.echo(
        f"Batchwell {state['version']}, {broker['kind']} broker: "
        f"{state['held_bytes'] >> 20} of {state['budget_bytes'] >> 20} MiB held, "
        f"{state['backlog']} tasks unfinished"
    )
    if broker["problem"]:
        typer.echo(f"Problem: {broker['problem']}")
    workers = [
        {**worker, "processes": len(worker["pids"]), "serves": ", ".join(worker["serves"]) or "-"}
        for worker in state["workers"]
    ]
    _table("Pipelines", state["pipelines"], "name rows workers")
    _table("Workers", workers, "id version processes busy batches restarts serves")
    for worker in workers:
        for name, reason in worker["turned_away"].items():
            typer.echo(f"{worker['id']} is turned away from {name!r}: {reason}")
    _table("Streams", state["streams"], "pipeline rank world_size batch_size epoch position")


def _table(title: str, rows: Iterable[dict[str, Any]], columns: str) -> None:
    import rich
    from rich.table import Column, Table
    from rich.text import Text

    names = columns.split()
    table = Table(*(Column(name.replace("_", " "), overflow="fold") for name in names), box=None)
    for row in rows:
        table.add_row(*(Text(str(row[name])) for name in names))  # Text is never read as markup
    typer.echo(f"\n{title}" if table.rows else f"\n{title}: none")
    if table.rows:
        rich.print(table)
