"""Puts the parts together, and takes them down in order."""

import ctypes
import ipaddress
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tensorhold._shared import cards
from tensorhold._shared.errors import InvalidArgumentError, quote
from tensorhold_server.devices import open_devices
from tensorhold_server.doors.card import kept_token, published
from tensorhold_server.doors.grpc import GrpcDoor
from tensorhold_server.doors.local import LocalDoor
from tensorhold_server.lifetimes import Lifetimes
from tensorhold_server.memory import Memory
from tensorhold_server.persistence import persisted
from tensorhold_server.registry import Registry
from tensorhold_server.service import Store
from tensorhold_server.settings import Settings
from tensorhold_server.watches import Watches

_GRACE_SECONDS = 5.0


class Running(NamedTuple):
    store: Store
    address: str


@contextmanager
def running(settings: Settings) -> Iterator[Running]:
    _tune_process()
    host, port = cards.split_address(settings.listen)
    ip = _resolve(host)
    memory = Memory(open_devices(settings.devices), settings.memory)
    registry = Registry(memory)
    with ExitStack() as stack:
        saver = stack.enter_context(persisted(settings.data_dir, registry)) if settings.data_dir else None
        store = Store(settings, memory, registry, Watches(registry), Lifetimes(registry, settings.lease), saver)
        remote = GrpcDoor(store, ip, port)
        stack.callback(remote.stop, _GRACE_SECONDS)
        own_ip = "127.0.0.1" if ipaddress.ip_address(ip).is_unspecified else ip
        address = cards.join_address(own_ip, remote.port)
        folder, stem = cards.runtime_dir(create=True), cards.stem(own_ip, remote.port)

        socket = (settings.socket or folder / f"{stem}.sock").absolute()
        store.socket = str(socket)
        local = LocalDoor(store, socket, settings.socket_mode)
        stack.callback(local.stop, _GRACE_SECONDS)
        stack.callback(store.watches.close)

        made_token = None
        if settings.token is None and not settings.no_auth:
            token_file = settings.data_dir / "token" if settings.data_dir else folder / f"{stem}.token"
            made_token = kept_token(token_file)
            if not port and not settings.data_dir:  # no later server will be asked for at this address
                token_file.unlink()
        stack.enter_context(published(folder / f"{stem}.card", cards.Card(address, store.socket, made_token)))

        local.start()
        remote.start(None if settings.no_auth else settings.token or made_token)
        yield Running(store, address)


def _resolve(host: str) -> str:
    """One numeric address, by preference IPv4."""
    try:
        return min(cards.resolve(host), key=lambda ip: ":" in ip)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot listen on {quote(host)}: {error}") from None


def _tune_process() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # By default glibc maps and unmaps every chunk-sized block, which halves the speed of a transfer.
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 32 << 20)
    libc.mallopt(mmap_threshold, 16 << 20)
