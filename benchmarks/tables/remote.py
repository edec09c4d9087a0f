"""Over a network: loopback, through the data port unless a row says gRPC."""

import itertools
import random
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import GIB, KIB, MIB, noise, size
from benchmarks.many_clients import many_clients
from benchmarks.peers import Client
from benchmarks.peers.ours import Ours
from benchmarks.rows import OURS, Figures, Row, Skip, Target
from benchmarks.transfers import BatchSides, getting, getting_many, putting, putting_many, transfer_row

_VERBS = ("put", "get")
_CERTIFICATE = (
    "openssl req -x509 -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench"
    " -addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate"
)


def rows(bench: Bench) -> Iterator[Row]:
    chance = random.Random(bench.seed)

    def drawn(*bounds: int) -> list[int]:
        """A size between each pair of bounds, so that another seed shows sizes that nothing was tuned to."""
        return [round(low * (high / low) ** chance.random()) for low, high in itertools.pairwise(bounds)]

    middling = drawn(64 * KIB, 256 * KIB, MIB, 3 * MIB, 8 * MIB)
    large = drawn(16 * MIB, 48 * MIB, 128 * MIB, 384 * MIB, GIB)[: 2 if bench.quick else None]
    for nbytes, verb in itertools.product([KIB, *middling, *large], _VERBS):
        yield transfer_row(bench, f"{verb} {size(nbytes)}", verb, "tcp", (nbytes,))
    for nbytes, verb in itertools.product([KIB, *large[:3:2]], _VERBS):
        measure = partial(_with_tls, bench, verb, nbytes)
        yield Row(f"{verb} {size(nbytes)} with TLS", measure, [Target(("Flight",), 2 if nbytes == KIB else 1.2)])
    for verb, sides in (("put_many", putting_many), ("get_many", getting_many)):
        yield Row(f"{verb} 1,000 × 4 KiB", partial(_batch, bench, sides), [Target(("Redis",), 1.5)])
    yield Row("16 clients × 50 puts and gets of 1 KiB", partial(_many_clients, bench), [Target(("Flight",), 2)])
    for nbytes, verb in itertools.product([KIB, middling[1], *large[:3:2]], _VERBS):
        yield transfer_row(bench, f"{verb} {size(nbytes)} over gRPC", verb, "grpc", (nbytes,))


def _with_tls(bench: Bench, verb: str, nbytes: int) -> Figures:
    if not shutil.which("openssl"):
        raise Skip("no openssl on PATH")
    subprocess.run(_CERTIFICATE.split(), cwd=(folder := bench.folder()), check=True, capture_output=True)
    certificate, key = folder / "certificate", folder / "key"
    server = bench.for_row(th.embedded(device="cpu", tls_cert=certificate, tls_key=key))
    store = bench.for_row(th.connect(server.address, tls=certificate, transport="tcp"))
    clients: dict[str, Client] = {OURS: Ours(store)}
    if flight := bench.optional("benchmarks.peers.flight"):
        clients |= bench.for_row(flight.started("tcp", (certificate.read_bytes(), key.read_bytes())))
    return bench.race((putting if verb == "put" else getting)(clients, noise((nbytes,))))


def _batch(bench: Bench, sides: BatchSides) -> Figures:
    clients = bench.clients("tcp", "redis")
    if pipeline := clients.get("Redis"):
        from benchmarks.peers.redis import RedisMset

        clients["Redis MSET/MGET"] = RedisMset(pipeline.url)
    return bench.race(sides(clients, {str(i): noise((KIB,), "float32") for i in range(1000)}))


def _many_clients(bench: Bench) -> Figures:
    clients = list(bench.clients("tcp", "flight").items())[:2]  # at this size, Flight's settings do not differ
    return bench.race({label: many_clients(bench, client, 16) for label, client in clients})
