"""How much host memory the server may use."""

import os
from contextlib import suppress
from pathlib import Path

from tensorhold._shared.libc import PAGE


def usable_memory() -> int:
    """A quota that leaves room for the server itself, within the machine and every enclosing cgroup."""
    limits = [os.sysconf("SC_PHYS_PAGES") * PAGE]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            root = Path("/sys/fs/cgroup", controllers)
            for folder in (Path(group), *Path(group).parents):
                file = root / folder.relative_to("/") / ("memory.limit_in_bytes" if controllers else "memory.max")
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    limits.append(int(file.read_text()))
    total, own_needs = min(limits), 384 << 20
    return max((total - own_needs) * 3 // 4, total // 8)
