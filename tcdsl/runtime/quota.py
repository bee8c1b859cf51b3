"""The CPU quota of this process's control groups, which `docker --cpus` sets. export/quota.ll has the same rules.

quota_cores()   ->   2 under a quota of 1.5 CPUs, or None without one
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tcdsl.arith.integers import ceil_div

PROCESS = "/proc/self"
USUAL_MOUNT = "/sys/fs/cgroup"


def quota_cores() -> int | None:
    """The least quota of its groups and those around them, rounded up."""
    return min(filter(None, map(_group_cores, _groups())), default=None)


def _groups() -> Iterator[Path]:
    for line in _read(Path(PROCESS, "cgroup")).split("\n"):
        match line.split(":", 2):
            case [_, "", path]:
                yield from _hierarchy(PurePosixPath(path), "cgroup2", USUAL_MOUNT)
            case [_, controllers, path] if "cpu" in controllers.split(","):
                yield from _hierarchy(PurePosixPath(path), "cgroup", f"{USUAL_MOUNT}/cpu")


def _hierarchy(path: PurePosixPath, file_system: str, usual: str) -> Iterator[Path]:
    """The folders of a group and its ancestors. A mount shows the groups from its `root` down."""
    mounts = [["/", usual]]  # even if it is not listed, or is listed with escapes
    for line in _read(Path(PROCESS, "mountinfo")).split("\n"):
        if f" - {file_system} " in line and len(fields := line.split(" ")) > 4:
            mounts.append(fields[3:5])
    for root, mount in mounts:
        if path.is_relative_to(root):
            inner = path.relative_to(root)
            yield from (Path(mount, group) for group in (inner, *inner.parents))


def _group_cores(group: Path) -> int | None:
    words = " ".join(_read(group / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
    try:
        quota, period = map(int, words)
    except ValueError:  # "max", or no such files
        return None
    return ceil_div(quota, period) if quota > 0 and period > 0 else None


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
