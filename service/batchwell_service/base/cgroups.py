"""Reads the limits that Linux's control groups, of version 1 or 2, put on this process."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def cpu_quota() -> int | None:
    """In whole cores, rounded up."""
    quotas = []
    for group in _groups("cpu"):
        # No limit is "max" in version 2, and -1 in version 1.
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdecimal():
                quotas.append(-(-int(quota) // int(period)))
    return min(quotas, default=None)


def cpuset_size() -> int | None:
    """The cores of the whole group, of which this process may be bound to fewer."""
    for group in _groups("cpuset"):
        for cores in _words(group, "cpuset.cpus.effective", "cpuset.effective_cpus"):
            spans = (span.split("-") for span in cores.split(","))
            return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    return None


def memory_limit() -> int | None:
    limits = (
        int(limit)
        for group in _groups("memory")
        for limit in _words(group, "memory.max", "memory.limit_in_bytes")
        if limit.isdecimal()
    )
    return min(limits, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits hold too."""
    entries = (line.split(":", 2) for line in _text(_PROCESS / "cgroup").splitlines())
    paths = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    is_version_1 = controller in paths
    if not (path := paths.get(controller if is_version_1 else "")):
        return
    for line in _text(_PROCESS / "mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        root, top, kind, options = mount[3], mount[4], filesystem[0], filesystem[-1].split(",")
        if (kind == "cgroup" and controller in options) if is_version_1 else kind == "cgroup2":
            # A container may see only a part of the tree, and under another name.
            below = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from (top / each for each in (below, *below.parents))


def _words(group: Path, *names: str) -> list[str]:
    return [word for name in names for word in _text(group / name).split()]


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
