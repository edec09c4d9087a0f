"""A trainer that puts and publishes, workers that wait for a view, and a reader of a table that is spread out."""

import time
from collections.abc import Sequence

import numpy as np

import tensorhold as th
from benchmarks.cluster.broadcast import SHAPE, TENSORS, Rank, digest
from benchmarks.data import Array, prime, same
from benchmarks.timing import WrongResult

TABLE_SHAPE = (100_000, 1024)  # of float32
ROWS_READ = 50_000


class Ours(Rank):
    """The setting is the prefix. The first release of a prefix has no base, so it travels whole."""

    def __init__(self, rank: int, ips: Sequence[str]) -> None:
        super().__init__(rank, ips)
        self._store = th.connect()
        self._names = [f"layers.{number}.weight" for number in range(TENSORS)]
        self._tensors = dict(zip(self._names, self.weights.view("bfloat16").reshape(-1, *SHAPE), strict=True))
        self._seen = 0

    def follow(self, prefix: str) -> None:
        self._store.follow(prefix)

    def transfer(self, prefix: str) -> None:
        if self.rank == 0:
            self._store.put_many(self._tensors, prefix=prefix, replace=True)
            self._store.publish(prefix)
        else:
            self._tensors = self._store.view_many(prefix, newer_than=self._seen, timeout=60)
            self._seen = self._tensors.version

    def digest(self) -> str:
        return digest(self._tensors[name] for name in self._names)

    def drop(self, prefix: str) -> None:
        if self.rank == 0:
            self._store.unpublish(prefix)
        else:
            self._store.unfollow(prefix)
        self._store.delete_many([name for name in self._store if name.startswith(prefix)])


def _table() -> Array:
    return np.random.default_rng(0).random(TABLE_SHAPE, np.float32)


class Table:
    def __init__(self) -> None:
        self._store, self._table = th.connect(), _table()

    def publish(self, prefix: str, part: int, parts: int) -> None:
        start, stop = (len(self._table) * each // parts for each in (part, part + 1))
        shard = th.Shard(self._table[start:stop], offset=(start, 0), shape=TABLE_SHAPE)
        self._store.publish_part(prefix, {"table": shard}, tag="only", part=part, parts=parts)

    def seconds_to_read(self, prefix: str) -> float:
        rows = np.random.default_rng().permutation(len(self._table))[:ROWS_READ]
        prime(2 * self._table.nbytes)
        start = time.monotonic()
        with self._store.open_release(prefix) as release:
            found = release["table"][rows]
        seconds = time.monotonic() - start
        if not same(found, self._table[rows]):
            raise WrongResult("these are not the table's rows")
        return seconds
