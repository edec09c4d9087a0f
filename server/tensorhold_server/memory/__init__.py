"""Slabs, quotas, pins, reuse, compaction and loans, once for every device."""

from tensorhold_server.memory.buffer import Buffer, Holders
from tensorhold_server.memory.memory import Memory
from tensorhold_server.memory.pins import Pins
from tensorhold_server.memory.pool import Pool

__all__ = ["Buffer", "Holders", "Memory", "Pins", "Pool"]
