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
from benchmarks.compute.place import GPU
from benchmarks.data import GIB, all_same, noise, resnet50, same, stamp
from benchmarks.processes import talking_to
from benchmarks.rows import OURS, Figures, Row, Skip, Target
from benchmarks.timing import Side, Timed

_PINNED, _TORCH = "pinned cudaMemcpy", "torch.multiprocessing"


def rows(bench: Bench) -> Iterator[Row]:
    yield Row("host to GPU 1 GiB", partial(_transfer, bench, upwards=True), [Target((_PINNED,), 0.8)])
    yield Row("GPU to host 1 GiB", partial(_transfer, bench, upwards=False), [Target((_PINNED,), 0.8)])
    yield Row("attach ResNet-50 on the GPU", partial(_attach, bench), [Target((_TORCH,), 2)])
    for family in (reorder, reduce):
        for case in family.QUICK_CASES if bench.quick else family.CASES:
            row = case.row(bench, GPU)
            yield row._replace(measure=partial(_then_free, row.measure))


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
    on_gpu, array = GPU.xp.empty(GIB, np.uint8), noise((GIB,))
    pinned = importlib.import_module("cupyx").empty_pinned(GIB, np.uint8)
    store, out = bench.store(device=GPU.device), np.ones_like(array)
    pinned[:] = array
    on_gpu.set(pinned)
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
    """Another process, its CUDA context made, turns what it was sent into the model's torch tensors."""
    GPU.finish()
    if not (torch := GPU.torch(bench)):
        raise Skip("needs a CUDA build of PyTorch")
    importlib.import_module("torch.multiprocessing")  # teaches ForkingPickler to share CUDA tensors
    weights, store = resnet50(), bench.store(device=GPU.device)
    store.put_many(weights, prefix="model/")
    tensors = {name: torch.from_numpy(array).cuda() for name, array in weights.items()}
    pipe = bench.for_row(talking_to(_attach_when_asked, store))

    def side(message: Callable[[], bytes | None]) -> Side:
        def run() -> Timed:
            pipe.send(message())
            return Timed(*pipe.recv())

        return Side(run, partial(all_same, expected=weights))

    return bench.race({OURS: side(lambda: None), _TORCH: side(lambda: bytes(ForkingPickler.dumps(tensors)))})


def _attach_when_asked(pipe: Connection, store: th.Store) -> None:
    torch = importlib.import_module("torch")
    torch.zeros(1, device="cuda")
    while True:
        pickled, start = pipe.recv(), time.perf_counter()
        tensors = pickle.loads(pickled) if pickled else store.view_many("model/", "torch")
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        del tensors  # so that the next attach maps them anew
        pipe.send((seconds, arrays))
