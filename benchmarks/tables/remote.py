"""Remote: gRPC over loopback."""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.data import GIB, KIB, MIB, noise, size
from benchmarks.rows import Figures, Row, Target
from benchmarks.transfers import BatchSides, getting_many, putting_many, transfer_row


def rows(bench: Bench) -> Iterator[Row]:
    for nbytes in [KIB, 16 * MIB, 64 * MIB] if bench.quick else [KIB, 16 * MIB, 64 * MIB, 256 * MIB, GIB]:
        for verb in ("put", "get"):
            yield transfer_row(bench, f"{verb} {size(nbytes)}", verb, "grpc", (nbytes,))
    for verb, sides in (("put_many", putting_many), ("get_many", getting_many)):
        yield Row(f"{verb} 1,000 × 4 KiB", partial(_batch, bench, sides), [Target(("Redis",), 1)])


def _batch(bench: Bench, sides: BatchSides) -> Figures:
    clients = bench.clients("grpc", "redis")
    if pipeline := clients.get("Redis"):
        from benchmarks.peers.redis import RedisMset

        clients["Redis MSET/MGET"] = RedisMset(pipeline.url)
    return bench.race(sides(clients, {str(i): noise((KIB,), "float32") for i in range(1000)}))
