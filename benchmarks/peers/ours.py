"""tensorhold, with its default settings."""

from collections.abc import Mapping
from dataclasses import dataclass

import tensorhold as th
from benchmarks.data import Array
from benchmarks.peers import Client


@dataclass
class Ours(Client):
    store: th.Store

    def put(self, name: str, array: Array) -> th.Tensor:
        return self.store.put(name, array)

    def get(self, name: str) -> Array:
        return self.store.get(name)

    def put_many(self, prefix: str, arrays: Mapping[str, Array]) -> int:
        return self.store.put_many(arrays, prefix=prefix)

    def get_many(self, prefix: str) -> Mapping[str, Array]:
        return self.store.get_many(prefix)

    def view_many(self, prefix: str) -> Mapping[str, Array]:
        return self.store.view_many(prefix)

    def clear(self) -> None:
        if names := list(self.store):
            self.store.delete_many(names)
