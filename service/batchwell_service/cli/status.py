"""`batchwell status`."""

import json
import operator
from typing import Annotated, Any

import typer

from batchwell import gateway_status
from batchwell_service.cli import flags
from batchwell_service.cli.tables import Column, percent, rate, say, table, work


def _plain(fields: str) -> dict[str, Column]:
    return {field.replace("_", " "): operator.itemgetter(field) for field in fields.split()}


def _version(pipeline: dict[str, Any]) -> str:
    """A gateway of an earlier release has none."""
    old = pipeline.get("old_versions")
    return (pipeline.get("version") or "-") + (f" (+{old} old)" if old else "")


_PIPELINES: dict[str, Column] = {
    **_plain("name"),
    "version": _version,
    "rows": lambda each: "-" if each["rows"] is None else each["rows"],
    **_plain("workers trainers"),
    "samples/s": lambda each: rate(each["samples_per_second"]),
    "MB/s": lambda each: f"{each['bytes_per_second'] / 1e6:,.1f}",
    **_plain("bad_samples"),
}
_WORKERS: dict[str, Column] = {
    **_plain("id version"),
    "processes": lambda each: len(each["pids"]),
    **_plain("busy batches restarts"),
    "serves": lambda each: ", ".join(each["serves"]) or "-",
}
_TRAINERS: dict[str, Column] = {
    "trainer": lambda each: f"#{each['number']} {each['name']}",
    **_plain("pipeline"),
    "rank": lambda each: f"{each['rank']} of {each['world_size']}",
    **_plain("batch_size epoch position"),
    "samples/s": lambda each: rate(each["samples_per_second"]),
    "waits": lambda each: percent(each["wait_share"]),
    "bound by": lambda each: each["verdict"]["bound"].replace("_", " "),
}


def status(
    url: Annotated[str, typer.Argument(metavar="URL", help="A gateway's gRPC or HTTP address.")],
    token: flags.Token = None,
    as_json: Annotated[bool, flags.flag("json", "Print JSON, as /v1/status does.")] = False,
) -> None:
    """Show a gateway's pipelines, workers and streams, and what sets each trainer's pace."""
    state = gateway_status(url, token)
    if as_json:
        typer.echo(json.dumps(state, indent=2))
    else:
        _show(state)


def _show(state: dict[str, Any]) -> None:
    broker = state["broker"]
    say(
        f"Batchwell {state['version']}, {broker['kind']} broker: "
        f"{state['held_bytes'] >> 20} of {state['budget_bytes'] >> 20} MiB held, "
        f"{state['backlog']} tasks unfinished, {sum(state['retries'].values())} retries"
    )
    if broker["problem"]:
        say(f"Problem: {broker['problem']}")
    table("Pipelines", state["pipelines"], _PIPELINES)
    for pipeline in state["pipelines"]:
        _show_standing(pipeline)
    table("Workers", state["workers"], _WORKERS)
    for worker in state["workers"]:
        for name, reason in worker["turned_away"].items():
            say(f"{worker['id']} is turned away from {name!r}: {reason}")
    table("Streams, by trainer", state["trainers"], _TRAINERS)
    _show_verdicts(state)


def _show_standing(pipeline: dict[str, Any]) -> None:
    name = pipeline["name"]
    if progress := pipeline.get("scanning"):
        say(f"{name} is being scanned: {progress}")
    if note := pipeline.get("note"):
        say(f"{name}: {note}")
    if error := pipeline.get("error"):
        first, *rest = error.split("\n")
        state = "keeps its version, since its reload failed" if pipeline["version"] else "is broken"
        say(f"{name} {state}: {first}")
        for line in rest:
            say(f"    {line}")


def _show_verdicts(state: dict[str, Any]) -> None:
    read = [pipeline for pipeline in state["pipelines"] if pipeline["trainers"]]
    for pipeline in read:
        typer.echo()
        say(f"{pipeline['name']}: {pipeline['verdict']['text']}")
        if pipeline["seconds_per_sample"]:
            say(f"  Workers are {percent(pipeline['busy_share'])} busy, and take {work(pipeline)}")
    if not read:
        typer.echo()
        say(state["verdict"]["text"])
