"""Start-up time and memory."""

import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import psutil

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import GIB, KIB, MIB, Array, noise, same, size
from benchmarks.peers import Transport
from benchmarks.peers.ours import Ours
from benchmarks.processes import private_bytes, worker
from benchmarks.rows import LIMIT, OURS, WITHIN_LIMIT, Figures, Row, Target
from benchmarks.timing import Side, Timed, WrongResult
from benchmarks.transfers import round_trip


def rows(bench: Bench) -> Iterator[Row]:
    yield Row("import tensorhold", partial(_import, bench), [Target(("import numpy and grpc",), 1 / 1.3)])
    yield Row("embedded() is ready", partial(_start, bench), [WITHIN_LIMIT])
    nbytes, count = (512 * MIB, 20_000) if bench.quick else (3 * GIB, 100_000)
    for transport in ("local", "tcp", "grpc"):
        name = f"extra memory to put and get {size(nbytes)}, {transport}"
        yield Row(name, partial(_transfer, bench, transport, nbytes), [WITHIN_LIMIT], "B")
    yield Row(f"memory for each of {count:,} tensors", partial(_overhead, bench, count), [WITHIN_LIMIT], "B")
    # "No slower", to within the noise between two servers.
    yield Row(f"put and get among {count:,} tensors", partial(_crowded, bench, count), [Target(("among 100",), 0.9)])


def _import(bench: Bench) -> Figures:
    def side(modules: str) -> Side:
        code = f"from time import perf_counter as now; start = now(); import {modules}; print(now() - start)"

        def run() -> Timed:
            done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
            return Timed(float(done.stdout), done.stderr)

        return Side(run, lambda complaints: not complaints)

    return bench.race({OURS: side("tensorhold"), "import numpy and grpc": side("numpy, grpc")}, rounds=7)


def _start(bench: Bench) -> Figures:
    def serves(store: th.Store) -> bool:
        with store:
            return bool(store.put("x", [1, 2]).sum() == 3)

    return bench.race({OURS: Side(th.embedded, serves)}) | {LIMIT: 1}


def _transfer(bench: Bench, transport: Transport, nbytes: int) -> Figures:
    """The greater of the two sides' peaks. Both processes are new, so neither has freed memory to hide it in."""
    store, server = bench.new_server(transport)
    with worker() as pool:
        client_bytes, server_bytes = pool.submit(_transfer_peaks, store, server.pid, nbytes).result()
    return {OURS: max(client_bytes, server_bytes), "client": client_bytes, "server": server_bytes, LIMIT: 64 * MIB}


def _transfer_peaks(store: th.Store, server_pid: int, nbytes: int) -> list[int]:
    array, out = noise((nbytes,)), np.ones(nbytes, np.uint8)
    len(store)  # connects
    processes = psutil.Process(), psutil.Process(server_pid)

    def memory() -> Array:
        return np.array([(private_bytes(process), process.memory_info().shared) for process in processes])

    before = peaks = memory()
    with ThreadPoolExecutor() as thread:
        transfer = thread.submit(lambda: store.put("x", array).copy_to_host(out=out))
        while wait([transfer], 0.002).not_done:
            peaks = np.maximum(peaks, memory())
    if not same(transfer.result(), array):
        raise WrongResult("the tensor came back changed")
    return [int(private + max(shared - nbytes, 0)) for private, shared in peaks - before]


def _filled(bench: Bench, count: int) -> tuple[th.Store, int]:
    """A new store of so many small tensors, and the memory that they take beyond their data."""
    store, server = bench.new_server()
    arrays, before = {f"block{i}.weight": noise((64,), "float32") for i in range(100)}, private_bytes(server)
    for batch in range(count // len(arrays)):
        store.put_many(arrays, prefix=f"model{batch}/")
    if len(store) != count:
        raise WrongResult(f"the store holds {len(store)} tensors")
    return store, private_bytes(server) - before + store.info().devices["cpu"].used - 256 * count


def _overhead(bench: Bench, count: int) -> Figures:
    return {OURS: _filled(bench, count)[1] / count, LIMIT: 2 * KIB}


def _crowded(bench: Bench, count: int) -> Figures:
    stores = {OURS: _filled(bench, count)[0], "among 100": _filled(bench, 100)[0]}
    return bench.race({label: round_trip(Ours(store), noise((KIB,))) for label, store in stores.items()})
