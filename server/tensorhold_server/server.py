"""Puts the parts together, and takes them down in order."""

import gc
import logging
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from tensorhold._common.errors import FailedPreconditionError, UnavailableError
from tensorhold._common.protocol import discovery
from tensorhold._common.sizes import format_size
from tensorhold_server.auth.certificates import Certificates
from tensorhold_server.auth.tokens import Tokens
from tensorhold_server.devices import open_devices
from tensorhold_server.devices.base import DeviceLostError
from tensorhold_server.memory import Allocator
from tensorhold_server.persistence import persisted
from tensorhold_server.process import heap, stopping
from tensorhold_server.service import Serve, ServerState, redo, serve
from tensorhold_server.settings import SECRET_VARIABLES, TOKEN_VARIABLE, Settings
from tensorhold_server.store.lifetimes import Lifetimes
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.watches import Watches
from tensorhold_server.transports.access import Port, permitted_port
from tensorhold_server.transports.discovery import kept_token, published
from tensorhold_server.transports.grpc import GrpcListener
from tensorhold_server.transports.shared_loop import SharedEventLoop
from tensorhold_server.transports.tcp import TcpListener
from tensorhold_server.transports.unix import LocalListener
from tensorhold_server.user_kernels.workers import WorkerPool

if TYPE_CHECKING:
    from tensorhold_server.metrics import Metrics

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5.0
_GIL_SECONDS = 5e-4  # the GIL's switch interval. A small call beside a large batch waits this long several times


class Running(NamedTuple):
    store: ServerState
    address: str


@contextmanager
def running(settings: Settings) -> Iterator[Running]:
    """Serve for as long as the block lasts. A start or a stop that fails raises TensorholdError."""
    try:
        with ExitStack() as stack:
            yield _start(settings, stack)
    except OSError as error:
        if error.filename is None:
            raise
        raise FailedPreconditionError(f"cannot use {error.filename}: {error.strerror}") from error
    except DeviceLostError as error:
        stopping.fail(str(error))
    if stopping.failure:
        kept = ". Start it again to restore what is on disk" if settings.data_dir else ""
        raise UnavailableError(f"stopped, since {stopping.failure}{kept}")


def _start(settings: Settings, stack: ExitStack) -> Running:
    """Start each part in turn. Each pushes its own shutdown onto the stack, so they stop in reverse order."""
    _tune_process()
    asked = permitted_port(settings.listen, settings)
    metrics_port = permitted_port(settings.metrics, settings) if settings.metrics else None
    certificates = None
    if settings.tls_cert and settings.tls_key:
        certificates = Certificates(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    folder = discovery.runtime_dir(create=True)

    memory = Allocator(open_devices(settings.devices), settings.memory)
    registry = Registry(memory)
    disk = None
    if settings.data_dir:
        background = settings.sync == "background"
        disk = stack.enter_context(persisted(settings.data_dir, registry, redo, background, settings.restore_to))
    store = ServerState(settings, memory, registry, Watches(registry), Lifetimes(registry, settings.lease), disk)
    if settings.allow_kernels:
        store.workers = WorkerPool(settings.kernel_timeout)
        stack.callback(store.workers.close)
    metrics = _metrics(store, metrics_port, certificates, stack) if metrics_port else None
    serve_call: Serve = metrics.serve if metrics else serve

    remote = GrpcListener(store, asked, certificates.server_credentials() if certificates else None)
    stack.callback(remote.stop, _GRACE_SECONDS)
    own = remote.port.from_this_host()
    stem = discovery.stem(*own)
    socket = settings.socket or folder / f"{stem}.sock"
    store.socket = str(socket)
    local = LocalListener(socket, settings.socket_mode)
    stack.callback(local.stop, _GRACE_SECONDS)
    tcp = None
    if not settings.no_data_port:
        tcp = TcpListener(asked._replace(number=settings.data_port), settings.lease, certificates)
        store.data_port = tcp.describe
        stack.callback(tcp.stop, _GRACE_SECONDS)
    stack.callback(store.watches.close)
    if settings.cluster:
        from tensorhold_server.cluster.member import ClusterMember

        store.cluster = ClusterMember(settings, registry, disk, store.instance, remote.port.number, certificates)
        store.cluster.join()  # before any call is served, so that what it followed is read-only by then

    token_file = settings.data_dir / "token" if settings.data_dir else folder / f"{stem}.token"
    made_token = None if settings.token or settings.no_auth else kept_token(token_file)
    # Otherwise the port is random, and no later server would use the token.
    lasting = bool(asked.number or settings.data_dir)
    if made_token and not lasting:
        token_file.unlink()
    if lasting:
        store.tokens = Tokens(
            settings.data_dir / "tokens.json" if settings.data_dir else folder / f"{stem}.tokens.json"
        )
    discovery_file = folder / f"{stem}.card"
    stack.enter_context(published(discovery_file, discovery.DiscoveryFile(str(own), store.socket, made_token)))

    gc.freeze()  # A full garbage collection would otherwise walk every module, and stall every call meanwhile
    local.start(store, serve_call, shared_loop := SharedEventLoop())
    if tcp:
        tcp.start(store, serve_call, shared_loop)
        stack.callback(tcp.refuse_new_calls)
    remote.start(serve_call, settings.token or made_token, metrics.count_refusal if metrics else None)
    stack.callback(remote.refuse_new_calls)
    if store.cluster:
        stack.callback(store.cluster.leave)
    _announce(store, remote.port, str(token_file if lasting else discovery_file))
    return Running(store, str(own))


def _metrics(store: ServerState, port: Port, certificates: Certificates | None, stack: ExitStack) -> "Metrics":
    from tensorhold_server.metrics import Metrics

    metrics = Metrics(store)
    log.info("metrics", extra={"url": stack.enter_context(metrics.exported(port, certificates))})
    return metrics


def _announce(store: ServerState, port: Port, made_token_file: str) -> None:
    settings = store.settings
    for place, (name, pool) in enumerate(store.memory.pools.items()):
        quota = format_size(store.memory.usage(pool).limit)
        fields = {"device": name, "hardware": pool.device.description, "quota": quota, "default": place == 0}
        log.info("using a device", extra=fields)
    if settings.no_auth and not (port.is_loopback or settings.tls_client_ca):
        log.warning("anyone who can reach %s can read and change every tensor (--no-auth)", port)
    if settings.socket_mode & 0o077 and not settings.socket:
        log.warning("--socket-mode lets nobody else in while the socket is in a private folder: give --socket too")
    log.info(
        "serving",
        extra={
            "address": str(port),
            "data_port": store.data_port(False, None).port if store.data_port else "none",
            "tls": "mutual" if settings.tls_client_ca else "on" if settings.tls_cert else "off",
            "socket": store.socket,
            "data_dir": settings.data_dir or "none",
            "sync": settings.sync if settings.data_dir else "never",
            "token_in": "none" if settings.no_auth else f"${TOKEN_VARIABLE}" if settings.token else made_token_file,
            "tensors": len(store.registry),
        },
    )


def _tune_process() -> None:
    for variable in SECRET_VARIABLES.values():  # so that no child process inherits them
        os.environ.pop(variable, None)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(_GIL_SECONDS)
    heap.tune()
