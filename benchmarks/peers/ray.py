"""Ray's object store. It has no names, so the client keeps the references."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from tests.cluster import ray_nodes

os.environ.update(ray_nodes.OFFLINE)  # Ray reads some of these as it is imported

import ray

from benchmarks.data import GIB, Array
from benchmarks.isolation import only_loopback
from benchmarks.peers import Attach, Client, Transport, timed_touch
from benchmarks.rows import Skip


@ray.remote
class _Reader:
    def attach(self, references: list[Any]) -> tuple[float, int]:
        return timed_touch(lambda: ray.get(references[0]))


class Ray(Client):
    """A batch is one object, which is several times quicker than an object for each array."""

    def __init__(self) -> None:
        self._references: dict[str, Any] = {}

    def put(self, name: str, array: Any) -> None:
        self._references[name] = ray.put(array)

    def get(self, name: str) -> Any:
        return ray.get(self._references[name])

    def put_many(self, prefix: str, arrays: Mapping[str, Array]) -> None:
        self.put(prefix, arrays)

    def get_many(self, prefix: str) -> Mapping[str, Array]:
        return self.get(prefix)

    def clear(self) -> None:
        self._references.clear()

    @contextmanager
    def reader(self) -> Iterator[Attach]:
        actor = _Reader.remote()
        yield lambda prefix: ray.get(actor.attach.remote([self._references[prefix]]))
        ray.kill(actor)


@contextmanager
def started(transport: Transport) -> Iterator[dict[str, Client]]:
    if not only_loopback():
        raise Skip("it runs only in a network namespace with nothing but loopback, and `unshare --net` gave none")
    with (
        tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, ray_nodes.offline_environment(Path(folder), secrets.token_hex())),
    ):
        ray.init(
            "local",
            num_cpus=1,
            num_gpus=0,
            object_store_memory=3 * GIB,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            yield {"Ray": Ray()}
        finally:
            ray.shutdown()
