"""Same host: the local socket, on the CPU."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import GIB, KIB, MIB, Array, noise, prime, resnet50, same, stamp, touch
from benchmarks.peers import Client
from benchmarks.processes import talking_to
from benchmarks.rows import OURS, Figures, Row, Target
from benchmarks.timing import Side, Timed
from benchmarks.transfers import Batch, copying, putting, putting_many, transfer_row

_SHARING = ("Ray", "Vineyard")


def rows(bench: Bench) -> Iterator[Row]:
    yield Row("put 256 MiB into fresh memory", partial(_put_fresh, bench), [Target(_SHARING, 2.5)])
    yield Row("put 1 KiB", partial(_put_small, bench), [Target(("Redis",), 1), Target(_SHARING, 5)])
    yield transfer_row(bench, "get 1 KiB", "get", "local", (KIB,))
    for mib in (16, 64, 256):
        yield transfer_row(bench, f"put {mib} MiB over a name", "put", "local", (mib * MIB,))
    yield Row("attach 256 MiB and touch", lambda: _attach(bench, {"x": noise((256 * MIB,))}), [Target(("Ray",), 8)])
    yield Row("put_many ResNet-50", partial(_put_model, bench), [Target(_SHARING, 3)])
    yield Row("view_many ResNet-50 and touch", lambda: _attach(bench, resnet50()), [Target(_SHARING, 3)])
    yield Row("commit to wake-up", partial(_wake_up, bench), [Target(("Redis",))])


def _put_fresh(bench: Bench) -> Figures:
    """It is the first row, so the servers are new, and nothing is deleted: no store has memory to reuse."""
    array, names = noise((256 * MIB,)), map(str, itertools.count())

    def side(client: Client) -> Side:
        def put() -> str:
            client.put(name := next(names), array)
            return name

        return Side(put, lambda name: same(client.get(name), array), partial(prime, GIB))

    sides = {label: side(client) for label, client in bench.clients("local", "ray", "vineyard").items()}
    return bench.race(sides | {"np.copyto": copying(array)}, rounds=2 if bench.quick else 5)


def _put_small(bench: Bench) -> Figures:
    return bench.race(putting(bench.clients("local", "redis", "ray", "vineyard", "bare_socket"), noise((KIB,))))


def _put_model(bench: Bench) -> Figures:
    weights = resnet50()
    floor = copying(noise((sum(array.nbytes for array in weights.values()),)))
    return bench.race(putting_many(bench.clients("local", "ray", "vineyard"), weights) | {"np.copyto": floor})


def _attach(bench: Bench, arrays: Batch) -> Figures:
    """Another process views a batch that it has not seen. Earlier ones are kept, so no page is mapped already."""

    def side(client: Client) -> Side:
        client.put("ready", noise((KIB,)))
        attach, prefixes = bench.for_row(client.reader()), []

        def publish() -> None:
            stamp(*arrays.values())
            prefixes.append(f"{len(prefixes)}/")
            client.put_many(prefixes[-1], arrays)

        return Side(lambda: Timed(*attach(prefixes[-1])), lambda total: total == touch(*arrays.values()), publish)

    clients = bench.clients("local", "ray", "vineyard")
    return bench.race({label: side(client) for label, client in clients.items()}, rounds=2 if bench.quick else 5)


def _wake_up(bench: Bench) -> Figures:
    """From the start of a put until a watcher in another process hears its name. Redis pipelines SET and PUBLISH."""
    array, names = noise((KIB,)), map(str, itertools.count())

    def side(publish: Callable[[str, Array], Any], listen: Callable[..., None], address: str) -> Side:
        pipe = bench.for_row(talking_to(listen, address))
        pipe.recv()

        def run() -> Timed:
            name, start = next(names), time.monotonic()
            publish(name, array)
            if not pipe.poll(10):
                raise TimeoutError("the watcher did not wake")
            woke, heard = pipe.recv()
            return Timed(woke - start, heard == name)

        return Side(run, bool, partial(time.sleep, 0.0005))  # for the watcher to fall asleep again

    store, redis = bench.store(), bench.clients("local", "redis").get("Redis")
    sides = {OURS: side(store.put, _watch, store.address)}
    if redis:
        sides["Redis, pub/sub"] = side(redis.publish, _subscribe, redis.url)
    return bench.race(sides)


def _watch(pipe: Connection, address: str) -> None:
    commits = th.connect(address).watch()
    pipe.send("listening")
    for commit in commits:
        pipe.send((time.monotonic(), "".join(commit.changed)))


def _subscribe(pipe: Connection, url: str) -> None:
    from benchmarks.peers.redis import subscribe

    names = subscribe(url)
    pipe.send("listening")
    for name in names:
        pipe.send((time.monotonic(), name))
