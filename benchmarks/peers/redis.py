"""Redis with hiredis. Shapes and dtypes stay in the client, which spares it their encoding."""

import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import hiredis  # noqa: F401  # without it, redis falls back to a slow parser
import numpy as np
import redis

from benchmarks.data import Array, Shape, raw
from benchmarks.peers import Client, Transport, daemon
from benchmarks.rows import Skip


@cache
def connect(url: str) -> redis.Redis:
    return redis.Redis.from_url(url, single_connection_client=True)


def subscribe(url: str) -> Iterator[str]:
    """The names published from now on."""
    channel = connect(url).pubsub()
    channel.subscribe("puts")
    channel.get_message(timeout=10)
    return (message["data"].decode() for message in channel.listen())


class Redis(Client):
    def __init__(self, url: str) -> None:
        self.url = url
        self._specs: dict[str, tuple[Shape, Any]] = {}
        self._batches: dict[str, list[str]] = {}

    def put(self, name: str, array: Array) -> None:
        connect(self.url).set(name, self._encode(name, array))

    def get(self, name: str) -> Array:
        return self._decode(name, connect(self.url).get(name))

    def put_many(self, prefix: str, arrays: Mapping[str, Array]) -> None:
        self._batches[prefix] = list(arrays)
        self._set_all({prefix + key: self._encode(prefix + key, array) for key, array in arrays.items()})

    def get_many(self, prefix: str) -> Mapping[str, Array]:
        keys = self._batches[prefix]
        values = self._get_all([prefix + key for key in keys])
        return {key: self._decode(prefix + key, value) for key, value in zip(keys, values, strict=True)}

    def publish(self, name: str, array: Array) -> None:
        connect(self.url).pipeline(transaction=False).set(name, raw(array).data).publish("puts", name).execute()

    def clear(self) -> None:
        connect(self.url).flushall()

    def _set_all(self, values: dict[str, Any]) -> None:
        pipeline = connect(self.url).pipeline(transaction=False)
        for name, value in values.items():
            pipeline.set(name, value)
        pipeline.execute()

    def _get_all(self, names: list[str]) -> Any:
        pipeline = connect(self.url).pipeline(transaction=False)
        for name in names:
            pipeline.get(name)
        return pipeline.execute()

    def _encode(self, name: str, array: Array) -> memoryview:
        self._specs[name] = array.shape, array.dtype
        return raw(array).data

    def _decode(self, name: str, value: Any) -> Array:
        return np.ndarray(*self._specs[name], value)


class RedisMset(Redis):
    """A batch as one MSET or MGET, in place of a pipeline."""

    def _set_all(self, values: dict[str, Any]) -> None:
        connect(self.url).mset(values)

    def _get_all(self, names: list[str]) -> Any:
        return connect(self.url).mget(names)


@contextmanager
def started(transport: Transport) -> Iterator[dict[str, Client]]:
    with _running(transport) as client:
        yield {"Redis": client}


@contextmanager
def _running(transport: Transport, *more: str | Path) -> Iterator[Client]:
    if not (program := shutil.which("redis-server")):
        raise Skip("no redis-server on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1] if transport != "local" else 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "socket")
        options = ["--bind", "127.0.0.1", "--port", str(port), "--unixsocket", path, "--dir", folder, "--save", ""]
        with daemon([program, *options, *more], path):
            yield Redis(f"redis://127.0.0.1:{port}" if port else f"unix://{path}")
    connect.cache_clear()


@contextmanager
def syncing(folder: Path) -> Iterator[Client]:
    """One that answers a write once it is synced to a log in that folder."""
    with _running("local", "--dir", folder, "--appendonly", "yes", "--appendfsync", "always") as client:
        yield client
