"""Prometheus metrics. Labels are methods, transports, status codes, devices and the prefixes of releases."""

import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, cast

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorhold._common.errors import FailedPreconditionError, TensorholdError, status_of
from tensorhold._common.protocol import wire
from tensorhold.v1.store_pb2 import Stripes
from tensorhold_server.auth.certificates import Certificates
from tensorhold_server.process.peers import Peer
from tensorhold_server.service import Call, ServerState, serve
from tensorhold_server.transports.access import Port

if TYPE_CHECKING:
    from tensorhold_server.cluster.member import ClusterMember

_SECONDS = (2.5e-5, 1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)
_MEMORY = {
    "limit": "The device's quota.",
    "used": "What counts against the quota.",
    "held": "Held by names.",
    "mirrored": "Copies of other devices' tensors, made for views.",
    "pinned": "Transfers under way, and old values that are still viewed or being saved.",
    "reserved": "Taken from the system, gaps and freed memory included.",
}


class _Counted(Call):
    """Wraps a transport's call, to count the bytes that do not pass through `Metrics.serve`."""

    def __init__(self, call: Call, received: prometheus.Counter, sent: prometheus.Counter) -> None:
        super().__init__(call.token)
        self._call, self._received, self._sent, self.fds = call, received, sent, call.fds
        self.lends, self.carries_raw, self.gives_tickets = call.lends, call.carries_raw, call.gives_tickets

    def receive(self) -> wire.Bytes | None:
        if request := self._call.receive():
            self._received.inc(len(request))
        return request

    def sleep(self, timeout: float | None) -> None:
        self._call.sleep(timeout)

    def waker(self) -> Callable[[], None]:
        return self._call.waker()

    def check(self) -> None:
        self._call.check()

    def will_block(self) -> None:
        self._call.will_block()

    def peer(self) -> Peer:
        return self._call.peer()

    def pidfd(self) -> int | None:
        return self._call.pidfd()

    def reply_early(self, response: bytes, *, untimed: bool = False) -> None:
        self._call.reply_early(response, untimed=untimed)

    def send_raw(self, head: bytes, batches: Iterable[Iterable[wire.Bytes]]) -> None:
        self._sent.inc(len(head))
        self._call.send_raw(head, (_counting(batch, self._sent) for batch in batches))

    def receive_raw(self, targets: Iterable[memoryview]) -> None:
        self._call.receive_raw(targets := list(targets))
        self._received.inc(sum(map(len, targets)))

    def move_in_stripes(
        self, pieces: Sequence[memoryview], count: int, offer: Callable[[Stripes], bytes], *, sending: bool
    ) -> None:
        self._call.move_in_stripes(pieces, count, offer, sending=sending)
        (self._sent if sending else self._received).inc(sum(map(len, pieces)))

    def await_signal(self) -> None:
        self._call.await_signal()


def _counting(pieces: Iterable[wire.Bytes], counter: prometheus.Counter) -> list[wire.Bytes]:
    counter.inc(sum(map(len, listed := list(pieces))))
    return listed


class Metrics(Collector):
    def __init__(self, store: ServerState) -> None:
        self._store = store
        self._registry = registry = prometheus.CollectorRegistry()
        by_call = ("method", "door")
        self._calls = prometheus.Counter("tensorhold_calls", "Finished calls.", (*by_call, "code"), registry=registry)
        self._open = prometheus.Gauge("tensorhold_open_calls", "Calls under way.", by_call, registry=registry)
        self._seconds = prometheus.Histogram(
            "tensorhold_call_seconds", "From a call's start to its last response.", by_call, registry=registry,
            buckets=_SECONDS,
        )  # fmt: skip
        self._bytes = prometheus.Counter(
            "tensorhold_message_bytes", "Lent memory is not counted.", ("door", "direction"), registry=registry
        )
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def serve(self, store: ServerState, method: wire.Method, call: Call) -> wire.Stream:
        """`service.serve` with measurements. A server without `--metrics` does not go through this."""
        transport = call.transport
        sent = self._bytes.labels(transport, "out")
        call = _Counted(call, self._bytes.labels(transport, "in"), sent)
        code, start = "CANCELLED", time.perf_counter()
        try:
            with (
                self._open.labels(method.name, transport).track_inprogress(),
                closing(serve(store, method, call)) as each,
            ):
                while True:
                    sent.inc(len(response := next(each)))
                    yield response
        except StopIteration as end:
            code = "OK"
            sent.inc(len(end.value))
            last: bytes = end.value
            return last
        except TensorholdError as error:
            code = status_of(error)
            raise
        finally:
            self._calls.labels(method.name, transport, code).inc()
            self._seconds.labels(method.name, transport).observe(time.perf_counter() - start)

    def count_refusal(self, method: str, error: TensorholdError) -> None:
        self._calls.labels(method, "grpc", status_of(error)).inc()

    def collect(self) -> Iterator[Metric]:
        store = self._store
        usages = {name: store.memory.usage(pool) for name, pool in store.memory.pools.items()}
        for kind, meaning in _MEMORY.items():
            family = GaugeMetricFamily(f"tensorhold_memory_{kind}_bytes", meaning, labels=["device"])
            for device, usage in usages.items():
                family.add_metric([device], getattr(usage, kind))
            yield family
        yield GaugeMetricFamily("tensorhold_tensors", "Names in the store.", len(store.registry))
        if store.cluster:
            yield from _cluster_metrics(store.cluster)
        if disk := store.disk:
            yield GaugeMetricFamily("tensorhold_save_lag_seconds", "Oldest unsynced write's age.", disk.log.lag_seconds)
            yield CounterMetricFamily("tensorhold_save_failures", "Failed checkpoints and writes.", disk.failures)

    @contextmanager
    def exported(self, port: Port, certificates: Certificates | None) -> Iterator[str]:
        """Serve the metrics over HTTP, and yield their URL. Beyond loopback they use the gRPC port's TLS."""
        settings = self._store.settings
        files = (settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        cert, key, authority = (str(path) if path and not port.is_loopback else None for path in files)
        try:
            server, _ = prometheus.start_http_server(
                port.number, port.ip, self._registry, cert, key, authority, client_auth_required=bool(authority)
            )
        except OSError as error:
            raise FailedPreconditionError(f"cannot serve metrics on {port}: {error.strerror}") from None
        if cert and certificates:  # OpenSSL calls this in each handshake, which then takes that context's certificates
            context = cast(ssl.SSLSocket, server.socket).context
            context.sni_callback = lambda peer, *_: setattr(peer, "context", certificates.current().context)
        with server:
            yield f"{'https' if cert else 'http'}://{port._replace(number=server.server_port)}/metrics"
            server.shutdown()


def _cluster_metrics(member: "ClusterMember") -> Iterator[Metric]:
    state = member.membership.state
    yield GaugeMetricFamily("tensorhold_cluster_connected", "1 while etcd answers.", member.membership.connected)
    yield GaugeMetricFamily("tensorhold_cluster_hosts", "Live servers.", len(state.hosts))
    lag = GaugeMetricFamily("tensorhold_release_lag", "Releases that this server is behind.", labels=["prefix"])
    for follow in state.hosts[member.name].info.follows if member.name in state.hosts else ():
        lag.add_metric([follow.into], state.lag(follow))
    copies = GaugeMetricFamily("tensorhold_release_copies", "Of the part that has fewest.", labels=["prefix"])
    wanted = GaugeMetricFamily("tensorhold_release_copies_wanted", "Its `replicas`.", labels=["prefix"])
    for prefix, release in state.releases.items():
        copies.add_metric([prefix], min(len(state.holders(part.id)) for part in release.parts))
        wanted.add_metric([prefix], release.replicas)
    yield from (lag, copies, wanted)
