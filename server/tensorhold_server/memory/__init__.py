"""Slabs, quotas, pins, reuse and loans, once for every device."""

from tensorhold_server.memory.memory import Memory, Pins
from tensorhold_server.memory.pool import Buffer, Pool

__all__ = ["Buffer", "Memory", "Pins", "Pool"]
