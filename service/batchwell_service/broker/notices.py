"""What gateways and workers tell each other of versions and reloads: names and fingerprints."""

import msgspec


class Ask(msgspec.Struct):
    """Asks a deployment to reload. Whoever has a version or the file in common belongs to it."""

    token: str
    file: str  # a fingerprint of the pipelines file
    versions: dict[str, list[str]]  # by pipeline, as they were before
    # If the asker scans for all: the version that it has published, or None while it scans.
    found: dict[str, str | None] = {}


class Start(msgspec.Struct, array_like=True):
    """One rank's beginning."""

    version: str
    rank: int
    time: float  # in a notice, counted from when it was posted, since clocks need not agree
    refusal: str | None = None


class Notice(msgspec.Struct):
    """Every gateway keeps one up, and so does a worker that has asked for a reload."""

    id: str
    file: list[str] = []  # fingerprints of the pipelines file's path and of its content
    # By pipeline: all that are open, those meant for new loaders, and those that loaders use.
    versions: dict[str, list[str]] = {}
    offered: dict[str, list[str]] = {}
    used: dict[str, list[str]] = {}
    ask: Ask | None = None  # the last one
    awaited: list[str] = []  # the tokens of reloads whose answers someone is waiting for
    starts: dict[str, dict[str, Start]] = {}  # by job and trainer


class Outcome(msgspec.Struct):
    pipeline: str
    change: str  # see `listing.Change`; or "waiting", for a version that no worker has
    version: str | None = None
    rows: int | None = None
    rows_before: int | None = None
    detail: str | None = None  # the error, or the scan's progress
    ended: list[str] = []  # versions that could not be kept


class Answer(msgspec.Struct):
    """How far one gateway or worker has come with a reload."""

    id: str
    role: str
    tokens: list[str]
    is_done: bool
    error: str | None  # why its file could not be read
    outcomes: list[Outcome]


def have_one_in_common(ours: dict[str, list[str]], theirs: dict[str, list[str]]) -> bool:
    return any(not set(ours[name]).isdisjoint(theirs[name]) for name in ours.keys() & theirs.keys())
