"""The limits that Linux's control groups, of version 1 or 2, put on this process."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")


def cpu_quota(process: Path = _SELF) -> float:
    """How many cores' worth of time it may use. Infinite if there is no limit."""
    quotas = [math.inf]
    for group in _groups("cpu", process):
        match _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                quotas.append(quota / period)
    return min(quotas)


def memory_limit(process: Path = _SELF) -> float:
    """The bytes past which it is killed, or under `memory.high` slowed to a crawl. Infinite if there is no limit."""
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [limit for group in _groups("memory", process) for file in files for limit in _numbers(group, file)]
    return min(limits, default=math.inf)


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of its own group and of each one that encloses it, as far up as they are mounted."""
    for membership in _lines(process / "cgroup"):
        _, controllers, group = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):  # version 2 lists none
            continue
        for root, mount_point in _mounts(controller if controllers else None, process):
            if PurePosixPath(group).is_relative_to(root):  # a container may have only its own group mounted
                within = PurePosixPath(group).relative_to(root)
                yield from (Path(mount_point, each) for each in (within, *within.parents))


def _mounts(controller: str | None, process: Path) -> Iterator[tuple[str, str]]:
    """The root and the mount point of each mount of a version 1 controller, or with None of version 2."""
    for mount in _lines(process / "mountinfo"):
        fields = mount.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if (kind == "cgroup" and controller in options) or (kind == "cgroup2" and controller is None):
            yield _unescaped(fields[3]), _unescaped(fields[4])


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _numbers(group: Path, *files: str) -> list[int]:
    """There are none if a file is missing, or says "max"."""
    with suppress(ValueError):
        return [int(word) for file in files for line in _lines(group / file) for word in line.split()]
    return []


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes()).split("\n")[:-1]
    return []
