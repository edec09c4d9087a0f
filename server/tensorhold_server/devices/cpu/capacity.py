"""How much host memory the server may use."""

import os

from tensorhold._common.system import cgroups
from tensorhold._common.system.libc import PAGE


def usable_memory() -> int:
    """A quota that leaves room for the server itself, within the machine and every enclosing cgroup."""
    total, own_needs = int(min(os.sysconf("SC_PHYS_PAGES") * PAGE, cgroups.memory_limit())), 384 << 20
    return max((total - own_needs) * 3 // 4, total // 8)
