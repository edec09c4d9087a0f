"""Slabs, quotas, references, reuse, compaction and loans, once for every device."""

from tensorhold_server.memory.allocator import Allocator
from tensorhold_server.memory.buffer import Buffer, Holders
from tensorhold_server.memory.pool import Pool
from tensorhold_server.memory.references import References

__all__ = ["Allocator", "Buffer", "Holders", "Pool", "References"]
