"""Vineyard, alone on its Unix socket. The client keeps the object ids, which spares it the name service."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import vineyard
from vineyard.deploy.utils import find_vineyardd_path

from benchmarks.data import Array
from benchmarks.peers import Client, Transport, daemon

_connect = cache(vineyard.connect)


class Vineyard(Client):
    def __init__(self, socket: str) -> None:
        self._socket = socket
        self._ids: dict[str, int] = {}
        self._keys: dict[str, list[str]] = {}
        self._replaced: list[int] = []

    def put(self, name: str, array: Any) -> None:
        if name in self._ids:
            self._replaced.append(self._ids[name])
        self._ids[name] = int(_connect(self._socket).put(array))

    def get(self, name: str) -> Any:
        self._free_replaced()  # here, so that a put is not charged for it
        return _connect(self._socket).get(vineyard.ObjectID(self._ids[name]))

    def put_many(self, prefix: str, arrays: Mapping[str, Array]) -> None:
        self._keys[prefix] = list(arrays)
        self.put(prefix, tuple(arrays.values()))

    def get_many(self, prefix: str) -> Mapping[str, Array]:
        return dict(zip(self._keys[prefix], self.get(prefix), strict=True))

    def clear(self) -> None:
        self._replaced += self._ids.values()
        self._ids.clear()
        self._free_replaced()

    def _free_replaced(self) -> None:
        while self._replaced:
            _connect(self._socket).delete(vineyard.ObjectID(self._replaced.pop()))


@contextmanager
def started(transport: Transport) -> Iterator[dict[str, Client]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "socket")
        with daemon([find_vineyardd_path(), "--socket", path, "--size", "3Gi", "--meta", "local", "--norpc"], path):
            yield {"Vineyard": Vineyard(str(path))}
    _connect.cache_clear()
