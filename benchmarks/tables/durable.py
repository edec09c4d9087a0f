"""Durable writes: `serve`'s defaults, on the same host."""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import GIB, KIB, MIB, Array, noise, prime, resnet50, same, size, stamp
from benchmarks.many_clients import many_clients
from benchmarks.peers import Client
from benchmarks.peers.ours import Ours
from benchmarks.rows import ABOUT, LIMIT, OURS, WITHIN_LIMIT, Figures, Row, Target
from benchmarks.timing import Side, WrongResult, sample
from benchmarks.transfers import getting, putting, putting_many

_REDIS, _FILE, _SMALL, _UNSAVED = "Redis always", "a synced file", "4 MiB table", "--no-persist"
_COLUMNS = 128


def rows(bench: Bench) -> Iterator[Row]:
    yield Row("put 1 KiB", partial(_put_small, bench), [Target((_REDIS,), 1)])
    yield Row("16 clients × 50 puts and gets of 1 KiB", partial(_many_clients, bench), [Target((_REDIS,))])
    for nbytes in (64 * MIB, 256 * MIB) if bench.quick else (64 * MIB, 256 * MIB, GIB):
        yield Row(f"put {size(nbytes)}", partial(_put_large, bench, nbytes), [Target((_FILE,), 1.2)])
    yield Row("put_many ResNet-50", partial(_put_model, bench), [Target((_FILE,))])
    nbytes = GIB if bench.quick else 4 * GIB
    yield Row(f"add_ on 4 rows of {size(nbytes)}", partial(_add_rows, bench, nbytes), [Target((_SMALL,), ABOUT)])
    yield Row("p99 of the same, through a checkpoint", partial(_through_checkpoint, bench, nbytes), [WITHIN_LIMIT])
    for name, work in (
        ("get 1 KiB", partial(_getting, nbytes=KIB)),
        ("view 64 MiB", _viewing),
        ("put 1 KiB with persist=False", partial(_putting_unsaved, nbytes=KIB)),
        ("put 64 MiB with persist=False", partial(_putting_unsaved, nbytes=64 * MIB)),
    ):
        yield Row(name, partial(_against_unsaved, bench, work), [Target((_UNSAVED,), 0.95)])
    for nbytes in (KIB, 64 * MIB):
        measure = partial(_against_unsaved, bench, partial(_putting, nbytes=nbytes), sync="background")
        yield Row(f"put {size(nbytes)} with --sync background", measure, [Target((_UNSAVED,))])


def _server(bench: Bench, **options: str) -> th.Store:
    """It is emptied before it stops, or it would first save what the row has left."""
    store = bench.for_row(th.embedded(device="cpu", data_dir=bench.folder(), **options))
    bench.after_row(Ours(store).clear)
    return store


def _with_redis(bench: Bench) -> dict[str, Client]:
    clients: dict[str, Client] = {OURS: Ours(_server(bench))}
    if (redis := bench.optional("benchmarks.peers.redis")) and shutil.which("redis-server"):
        clients[_REDIS] = bench.for_row(redis.syncing(bench.folder()))
    return clients


def _put_small(bench: Bench) -> Figures:
    return bench.race(putting(_with_redis(bench), noise((KIB,))))


def _many_clients(bench: Bench) -> Figures:
    return bench.race({label: many_clients(bench, client, 16) for label, client in _with_redis(bench).items()})


def _writing_file(bench: Bench, array: Array) -> Side:
    """A new file each time, as ours is. Deleting the last one is not timed."""
    path = bench.folder() / "file"

    def prepare() -> None:
        path.unlink(missing_ok=True)
        stamp(array)
        _settle(array.nbytes)

    def write() -> None:
        with path.open("xb", 0) as file:
            file.write(array.data)
            os.fsync(file.fileno())

    return Side(write, lambda _: same(np.fromfile(path, np.uint8), array), prepare)


def _settle(nbytes: int) -> None:
    """So that neither side pays for the other's deletes, or for memory that the virtual machine has taken back."""
    time.sleep(0.1)
    os.sync()
    prime(nbytes + 64 * MIB)


def _racing_a_file(bench: Bench, ours: Side, array: Array) -> Figures:
    prepare = lambda: (ours.prepare(), _settle(array.nbytes))  # noqa: E731
    return bench.race({OURS: ours._replace(prepare=prepare), _FILE: _writing_file(bench, array)})


def _put_large(bench: Bench, nbytes: int) -> Figures:
    array = noise((nbytes,))
    return _racing_a_file(bench, putting({OURS: Ours(_server(bench))}, array)[OURS], array)


def _put_model(bench: Bench) -> Figures:
    weights = resnet50()
    joined = noise((sum(array.nbytes for array in weights.values()),))
    return _racing_a_file(bench, putting_many({OURS: Ours(_server(bench))}, weights)[OURS], joined)


def _adding_rows(store: th.Store, nbytes: int) -> Side:
    table = store.create(f"table of {nbytes}", (nbytes // (4 * _COLUMNS), _COLUMNS)).fill_(1)
    rng, ones, index, before = np.random.default_rng(0), np.ones((4, _COLUMNS), np.float32), None, None

    def choose() -> None:
        nonlocal index, before
        index = rng.choice(len(table), 4, replace=False)
        before = table[index]

    return Side(lambda: table.add_(ones, index=index), lambda _: same(table[index], before + 1), choose)


def _add_rows(bench: Bench, nbytes: int) -> Figures:
    store = _server(bench)
    return bench.race({OURS: _adding_rows(store, nbytes), _SMALL: _adding_rows(store, 4 * MIB)})


def _through_checkpoint(bench: Bench, nbytes: int) -> Figures:
    """Large updates of another tensor fill the log until a checkpoint begins, which shows as a second log file."""
    store = _server(bench)
    folder, adding = Path(store.info().data_dir), _adding_rows(store, nbytes)
    other, addend = store.create("other", 16 * MIB, "uint8"), noise((16 * MIB,))

    def is_checkpointing() -> bool:
        return len(list(folder.glob("*.log"))) > 1

    for count in itertools.count():
        if is_checkpointing():
            break
        if count * addend.nbytes > 2 * nbytes:
            raise WrongResult("no checkpoint began")
        other.add_(addend)
    times, started = [], time.monotonic()
    while is_checkpointing():
        times += [sample(adding) for _ in range(10)]
    seconds = time.monotonic() - started
    if not any(file.stat().st_size > nbytes for file in folder.glob("*.safetensors")):
        raise WrongResult("the checkpoint did not hold the table")
    figures = {"slowest": max(times), "median": np.median(times), "the checkpoint": seconds}
    return {OURS: float(np.percentile(times, 99)), LIMIT: 0.01, **figures}


def _against_unsaved(bench: Bench, work: Callable[[th.Store], Side], **options: str) -> Figures:
    return bench.race({OURS: work(_server(bench, **options)), _UNSAVED: work(bench.new_server()[0])})


def _getting(store: th.Store, nbytes: int) -> Side:
    return getting({OURS: Ours(store)}, noise((nbytes,)))[OURS]


def _viewing(store: th.Store) -> Side:
    store.put("x", array := noise((64 * MIB,)))
    return Side(partial(store.view, "x"), lambda view: same(view[:: MIB // 4].copy(), array[:: MIB // 4].copy()))


def _putting(store: th.Store, nbytes: int) -> Side:
    return putting({OURS: Ours(store)}, noise((nbytes,)))[OURS]


def _putting_unsaved(store: th.Store, nbytes: int) -> Side:
    array = noise((nbytes,))
    put = partial(store.put, "x", array, persist=False)
    return Side(put, lambda _: same(store.get("x"), array), partial(stamp, array))
