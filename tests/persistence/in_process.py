"""A server without its process or its sockets, for tests that start thousands, or that choose when its threads run."""

import functools
import sys
from contextlib import closing, contextmanager
from typing import NamedTuple

import tensorhold as th
from tensorhold._common.protocol import wire
from tensorhold._transport import UPLOAD, Exchange, Transport
from tensorhold._transport.connection import Connection
from tensorhold._transport.dial import make_endpoint
from tensorhold_server import service
from tensorhold_server.devices import open_devices
from tensorhold_server.memory import Allocator
from tensorhold_server.persistence import CommitLog, persisted
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.restore import refusing, restore
from tensorhold_server.process import stopping
from tensorhold_server.settings import Settings
from tensorhold_server.store.lifetimes import Lifetimes
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.watches import Watches
from tensorhold_server.store.write_locks import InternalCaller
from tests.servers import nothing_is_pinned

# With these limits, a few KiB go through all that takes MiB in a real directory.
MINIATURE = {
    "ALONE_BYTES": 1024,
    "PACK_BYTES": 4096,
    "LEAST_LOAD": 64,
    "_TOLERATED_WASTE": 512,
    "RESERVE_BYTES": 4096,
    "_DELETE_BYTES": 1024,
    "_GROWTH_BYTES": 2048,
    "_SMALL_BYTES": 512,
    "_DEFLATE_FROM": 700,
}


def override(constants, assign=setattr):
    """Give constants of the persistence package other values, in every module that has imported them."""
    modules = [module for name, module in sys.modules.items() if name.startswith("tensorhold_server.persistence.")]
    for name, value in constants.items():
        holders = [module for module in modules if hasattr(module, name)]
        assert holders, f"there is no {name}"
        for module in holders:
            assign(module, name, value)


class ManualAlarm:
    """Its work runs only when a test calls `ring`."""

    work = {}  # noqa: RUF012 (of the latest alarm with each name)

    def __init__(self, name, work):
        self.work[name] = work

    def by(self, deadline):
        pass

    within = by

    @classmethod
    def ring(cls, name):
        cls.work[name]()


class Running(NamedTuple):
    store: th.Store
    disk: CommitLog


@contextmanager
def serving(folder, sync="always", memory=None):
    """Leaving the block is a clean stop, after which nothing may still hold memory."""
    with _registry(memory) as registry:
        with persisted(folder, registry, service.redo, sync == "background") as disk:
            yield Running(_client(registry, disk), disk)
        assert stopping.failure or nothing_is_pinned(_client(registry, None))


@contextmanager
def restored(folder, memory=None):
    """A store with what a restart would find. It leaves the directory as it is."""
    with _registry(memory) as registry:
        with refusing(folder), closing(Directory(folder)) as directory:
            restore(directory, registry, service.redo, None)
        yield _client(registry, None)


@functools.cache
def _memory(limit):
    return Allocator(open_devices(["cpu"]), limit)


@contextmanager
def _registry(limit):
    registry = Registry(_memory(limit))
    try:
        yield registry
    finally:
        stopping.failure = None
        registry.restore(dict.fromkeys(registry._values), registry.version + 1)


def _client(registry, disk):
    lifetimes = disk and Lifetimes(registry, 30)
    store = service.ServerState(Settings(), registry.memory, registry, Watches(registry), lifetimes, disk)
    connection = Connection(make_endpoint("localhost:1", None, None, None, "grpc"))

    async def dial(deadline):
        return _DirectTransport(store)

    connection._dial = dial
    return th.Store(connection)


class _DirectTransport(Transport):
    name = "direct"

    def __init__(self, store):
        self._store = store

    async def open(self, method, request, deadline, **_):
        return self._serve(method, [request])

    async def upload(self, payload, deadline, **_):
        return await self._serve(UPLOAD, wire.each(payload.messages())).receive()

    async def close(self):
        pass

    def abandon(self):
        pass

    def _serve(self, method, requests):
        responses = wire.each(service.serve(self._store, method, _DirectCall(requests)))
        return _DirectExchange([bytes(each) for each in responses])


class _DirectCall(InternalCaller, service.Call):
    lends = False

    def __init__(self, requests):
        InternalCaller.__init__(self)
        service.Call.__init__(self)
        self._requests = iter(requests)

    def receive(self):
        return next(self._requests, None)


class _DirectExchange(Exchange):
    def __init__(self, responses):
        self.fds, self._responses = [], iter(responses)

    async def receive(self):
        return next(self._responses, None)

    def __exit__(self, *_):
        pass

    interrupt = __exit__
