"""GPU: kernels with the call to the server, transfers and attaching."""

import gc
import importlib
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler

import numpy as np

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.compute import reduce, reorder
from benchmarks.compute.place import EMULATED, GPU
from benchmarks.data import GIB, MIB, all_same, noise, resnet50, same, size, stamp
from benchmarks.processes import talking_to
from benchmarks.rows import OURS, Figures, Row, Skip, Target, peer_of
from benchmarks.timing import Side, Timed

_PINNED, _TORCH = "pinned cudaMemcpy", "torch.multiprocessing"
_TRANSFER_BYTES = 8 * MIB if EMULATED else GIB


def rows(bench: Bench) -> Iterator[Row]:
    for row in _rows(bench):
        row = row._replace(measure=partial(_then_free, row.measure))
        yield row._replace(measure=partial(_rehearse, row)) if EMULATED else row


def _rows(bench: Bench) -> Iterator[Row]:
    for way, upwards in (("host to GPU", True), ("GPU to host", False)):
        transfer = partial(_transfer, bench, upwards=upwards)
        yield Row(f"{way} {size(_TRANSFER_BYTES)}", transfer, [Target((_PINNED,), 0.8)])
    yield Row("attach ResNet-50 on the GPU", partial(_attach, bench), [Target((_TORCH,), 2)])
    for family in (reorder, reduce):
        for case in family.QUICK_CASES if bench.quick else family.CASES:
            first, *others = case.shape
            yield (case._replace(shape=(max(first // 128, 1), *others)) if EMULATED else case).row(bench, GPU)


def _rehearse(row: Row) -> Figures:
    """Every side that the emulator can run must give the right result. Its times mean nothing, so they are dropped."""
    ran = set(map(peer_of, row.measure()))
    if failed := {peer for target in row.targets for peer in target.peers} - ran - {"PyTorch", _TORCH}:
        raise RuntimeError(f"{' and '.join(sorted(failed))} gave no right result")
    raise Skip("rehearsed: right, but an emulator gives no figure")


def _then_free(measure: Callable[[], Figures]) -> Figures:
    """The peers' pools would keep memory that the server needs for the next row."""
    pool = GPU.xp.get_default_memory_pool()
    try:
        return measure()
    finally:
        gc.collect()
        pool.free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


def _transfer(bench: Bench, *, upwards: bool) -> Figures:
    """Ours is from and to ordinary memory, as a user's arrays are."""
    on_gpu, array = GPU.xp.empty(_TRANSFER_BYTES, np.uint8), noise((_TRANSFER_BYTES,))
    pinned = importlib.import_module("cupyx").empty_pinned(_TRANSFER_BYTES, np.uint8)
    store, out = bench.store(device=GPU.device), np.ones_like(array)
    pinned[:] = array
    on_gpu.set(pinned)
    GPU.finish()
    store.put("x", array)
    if upwards:
        ours = Side(
            partial(store.put, "x", array), lambda t: same(t.copy_to_host(out=out), array), partial(stamp, array)
        )
        floor = Side(
            lambda: (on_gpu.set(pinned), GPU.finish()),
            lambda _: same(on_gpu.get(out=out), pinned),
            partial(stamp, pinned),
        )
    else:
        ours = Side(partial(store.get, "x", out=out), lambda _: same(out, array), partial(stamp, out))
        floor = Side(partial(on_gpu.get, out=pinned), lambda _: same(pinned, array), partial(stamp, pinned))
    return bench.race({OURS: ours, _PINNED: floor})


def _attach(bench: Bench) -> Figures:
    """Another process, its CUDA context made, turns what it was sent into the model's arrays: torch's, if it can."""
    torch, weights, store = GPU.torch(bench), resnet50(), bench.store(device=GPU.device)
    store.put_many(weights, prefix="model/")
    pipe = bench.for_row(talking_to(_attach_when_asked, store, "torch" if torch else "cupy"))

    def side(message: Callable[[], bytes | None]) -> Side:
        def run() -> Timed:
            pipe.send(message())
            return Timed(*pipe.recv())

        return Side(run, partial(all_same, expected=weights))

    sides = {OURS: side(lambda: None)}
    if torch:
        importlib.import_module("torch.multiprocessing")  # teaches ForkingPickler to share CUDA tensors
        tensors = {name: torch.from_numpy(array).cuda() for name, array in weights.items()}
        sides[_TORCH] = side(lambda: bytes(ForkingPickler.dumps(tensors)))
    return bench.race(sides)


def _attach_when_asked(pipe: Connection, store: th.Store, kind: str) -> None:
    if kind == "torch":
        importlib.import_module("torch").zeros(1, device="cuda")
    GPU.finish()
    while True:
        pickled, start = pipe.recv(), time.perf_counter()
        arrays = pickle.loads(pickled) if pickled else store.view_many("model/", kind)
        GPU.finish()
        seconds = time.perf_counter() - start
        on_host = {name: x.cpu().numpy() if kind == "torch" else x.get() for name, x in arrays.items()}
        del arrays  # so that the next attach maps them anew
        pipe.send((seconds, on_host))
