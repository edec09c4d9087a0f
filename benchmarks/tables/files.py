"""Files: restoring and loading, from a warm page cache."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from safetensors.numpy import load_file, save_file

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import GIB, MIB, all_same, noise, prime, resnet50, size
from benchmarks.rows import OURS, Figures, Row, Target
from benchmarks.timing import Side
from benchmarks.transfers import Batch

_TARGETS = [Target(("safetensors",), 0.8)]


def rows(bench: Bench) -> Iterator[Row]:
    nbytes = 256 * MIB if bench.quick else 4 * GIB
    yield Row(f"restore {size(nbytes)}, with the server's start", lambda: _restore(bench, _layers(nbytes)), _TARGETS)
    yield Row("load ResNet-50", lambda: _load(bench, resnet50()), _TARGETS)
    yield Row("load 320 MiB in 20 tensors", lambda: _load(bench, _layers(320 * MIB)), _TARGETS)


def _layers(nbytes: int) -> Batch:
    return {f"layer{i}": noise((2048, 2048), "float32") for i in range(nbytes // (16 * MIB))}


def _nbytes(arrays: Batch) -> int:
    return sum(array.nbytes for array in arrays.values())


def _prime(arrays: Batch) -> None:
    prime(_nbytes(arrays) + 256 * MIB)


def _written(bench: Bench, arrays: Batch) -> Path:
    save_file(dict(arrays), path := bench.folder() / "model.safetensors")
    return path


def _holds(store: th.Store, arrays: Batch) -> bool:
    with store:
        return all_same(store.view_many(""), arrays)


def _restore(bench: Bench, arrays: Batch) -> Figures:
    start = partial(th.embedded, device="cpu", data_dir=bench.folder())
    with start() as store:
        store.put_many(arrays)
    sides = {
        OURS: Side(start, partial(_holds, arrays=arrays), partial(_prime, arrays)),
        "safetensors": _loading(_written(bench, arrays), arrays),
    }
    return bench.race(sides, rounds=2)


def _load(bench: Bench, arrays: Batch) -> Figures:
    """Into a new server, and under a new prefix each time, so that our memory is as fresh as the peer's."""
    path, (store, _) = _written(bench, arrays), bench.new_server()
    prefixes = (f"{i}/" for i in itertools.count())

    def load() -> str:
        store.load(path, prefix=(prefix := next(prefixes)))
        return prefix

    ours = Side(load, lambda prefix: all_same(store.view_many(prefix), arrays), partial(_prime, arrays))
    return bench.race({OURS: ours, "safetensors": _loading(path, arrays)}, rounds=3 if bench.quick else 5)


def _loading(path: Path, arrays: Batch) -> Side:
    return Side(partial(load_file, path), partial(all_same, expected=arrays), partial(_prime, arrays))
