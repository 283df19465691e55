"""`batchwell reload`."""

import collections
import secrets
import time
from typing import Annotated, Any

import typer

from batchwell import gateway_reload
from batchwell.wire.errors import Unavailable
from batchwell_service.cli import flags
from batchwell_service.cli.tables import say

_POLL_SECONDS, _SECONDS_BETWEEN_LINES = 0.25, 2.0
_PATIENCE_SECONDS = 15.0  # with a gateway that has answered before
_SECONDS_FOR_THE_SILENT = 30.0  # after all others have finished
_SECONDS_FOR_WORKERS = 3.0  # until a gateway has heard that they serve the new version


def reload(
    url: Annotated[str, typer.Argument(metavar="URL", help="A gateway's gRPC or HTTP address.")],
    token: flags.Token = None,
) -> None:
    """Have every gateway and worker read its pipelines file and the data again."""
    report = _follow(url, token)
    lines: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    versions: dict[str, set[str]] = collections.defaultdict(set)
    is_sound = True
    for answer in report["answers"]:
        member = f"{answer['role']} {answer['id']}"
        if answer["error"]:
            lines["", f"nothing was reloaded: {answer['error']}"].append(member)
        for outcome in answer["outcomes"]:
            lines[outcome["pipeline"], _told(outcome)].append(member)
            versions[outcome["pipeline"]].add(outcome["version"])
        is_sound &= not answer["error"] and not _having(answer, "failed", "waiting")
    for (_, line), members in sorted(lines.items()):
        is_everywhere = len(members) == len(report["answers"])
        others = f" and {len(members) - 3} more" * (len(members) > 3)
        say(line if is_everywhere else f"{line} [on {', '.join(members[:3])}{others}]")
    for name in (name for name, found in versions.items() if len(found) > 1):
        say(f"{name}: the versions differ; give all the same file and data, and reload again")
        is_sound = False
    for member in report["silent"]:
        say(f"{member} did not answer; see its log, and restart it")
        is_sound = False
    roles = collections.Counter(answer["role"] for answer in report["answers"])
    counted = " and ".join(f"{n} {role}{'s' * (n > 1)}" for role, n in sorted(roles.items()))
    say(f"{counted} answered")
    raise typer.Exit(0 if is_sound else 1)


def _follow(url: str, token: str | None) -> Any:
    name, shown = secrets.token_hex(8), ""
    report, heard = gateway_reload(url, name, token), time.monotonic()
    undone = shown_at = at_work = heard
    while True:
        now = time.monotonic()
        undone = undone if report["is_done"] else now
        is_waiting = any(_having(answer, "waiting") for answer in report["answers"])
        if report["is_done"] and (not is_waiting or now - undone > _SECONDS_FOR_WORKERS):
            return report
        if not (report["silent"] and all(answer["is_done"] for answer in report["answers"])):
            at_work = now
        elif now - at_work > _SECONDS_FOR_THE_SILENT:
            return report
        if now - shown_at > _SECONDS_BETWEEN_LINES and (line := _progress(report)) != shown:
            say(shown := line)
            shown_at = now
        time.sleep(_POLL_SECONDS)
        try:
            report, heard = gateway_reload(url, name, token), time.monotonic()
        except Unavailable:
            if time.monotonic() - heard > _PATIENCE_SECONDS:
                raise


def _having(answer: Any, *changes: str) -> list[Any]:
    return [outcome for outcome in answer["outcomes"] if outcome["change"] in changes]


def _progress(report: Any) -> str:
    scans: dict[str, str | None] = {}
    for outcome in (each for answer in report["answers"] for each in _having(answer, "scanning")):
        scans[outcome["pipeline"]] = scans.get(outcome["pipeline"]) or outcome["detail"]
    if scans:
        return "scanning " + ", ".join(f"{n} ({how})" if how else n for n, how in scans.items())
    if report["silent"]:
        return f"waiting for {', '.join(report['silent'][:3])}"
    return "starting worker processes"


def _told(outcome: Any) -> str:
    name, change, version = outcome["pipeline"], outcome["change"], outcome["version"]
    if change == "failed":
        state = f"stays at version {version}" if version else "is not served"
        return f"{name}: failed, and {state}: {outcome['detail']}"
    if change == "waiting":
        return f"{name}: {outcome['detail']}"
    if change == "removed":
        return f"{name}: removed; running loaders go on"
    rows, before = outcome["rows"], outcome["rows_before"]
    count = f"{rows:,} rows" + (f" (before {before:,})" if before not in (None, rows) else "")
    ended = "; its code was edited, so running streams end" * bool(outcome["ended"])
    return f"{name}: {change}, {count}, version {version}{ended}"
