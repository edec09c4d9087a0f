"""No cliffs: small calls beside heavy ones, ten times the load, and no load at all."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import GIB, KIB, MIB, noise, numbers, same, size
from benchmarks.many_clients import many_clients
from benchmarks.peers import Transport
from benchmarks.peers.ours import Ours
from benchmarks.processes import private_bytes, server_cpu_over, wait_for_servers, worker
from benchmarks.rows import ABOUT, LIMIT, OURS, WITHIN_LIMIT, Figures, Row, Target
from benchmarks.timing import Side, WrongResult, sample
from benchmarks.transfers import getting, putting_many, round_trip

_TENFOLD = "ten times a tenth"
Load = Callable[[th.Tensor], None]


def rows(bench: Bench) -> Iterator[Row]:
    nbytes = 256 * MIB if bench.quick else GIB
    for transport in ("local", "tcp", "grpc"):
        for what, load, load_bytes in (
            (f"a {size(nbytes)} transfer", _transfer, nbytes),
            (f"a {size(nbytes)} reduction", _reduce, nbytes),
            ("a first compile", _compile, 64 * MIB),
        ):
            measure = partial(_beside, bench, transport, load, load_bytes)
            yield Row(f"p99 of a small get beside {what}, {transport}", measure, [WITHIN_LIMIT])
    for what, tenth, work in (
        ("{:,} tensors", 1000, _tensors),
        ("{:,} MiB", 100, _mebibytes),
        ("{} clients", 3, _clients),
    ):
        name, targets = what.format(10 * tenth), [Target((_TENFOLD,), ABOUT)]
        yield Row(f"time for {name}", partial(_tenfold_time, bench, work, tenth), targets)
        yield Row(f"server's memory for {name}", partial(_tenfold_memory, bench, work, tenth), targets, "B")
    yield Row("CPU of an idle server", partial(_idle, bench), [WITHIN_LIMIT], "core")


def _transfer(tensor: th.Tensor) -> None:
    tensor.copy_from_host(tensor.copy_to_host())


def _reduce(tensor: th.Tensor) -> None:
    tensor.reduce("max", 0, into="result")


def _compile(tensor: th.Tensor) -> None:
    tensor.reorder(axes=(1, 0)).reduce("max", 1, into="result")


def _keep_up(load: Load, tensor: th.Tensor, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        load(tensor)


def _beside(bench: Bench, transport: Transport, load: Load, nbytes: int) -> Figures:
    """Another process keeps the load up, while this one makes a call each millisecond."""
    if load is _compile:
        bench.for_row(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(bench.folder())))
    store, _ = bench.new_server(transport)
    array, small = numbers((nbytes // 4096, 1024)), getting({OURS: Ours(store)}, noise((KIB,)))[OURS]
    tensor, times = store.put("large", array), []
    with worker() as pool:
        pool.submit(len, store).result()
        loaded = pool.submit(_keep_up, load, tensor, 1.5 if bench.quick else 2.5)
        while not loaded.done():
            times.append(sample(small))
            time.sleep(0.001)
        loaded.result()
    if not (same(store.get("large"), array) if load is _transfer else same(store.get("result"), array.max(0))):
        raise WrongResult("the load's result is not the expected one")
    return {OURS: float(np.percentile(times, 99)), "slowest": max(times), "median": np.median(times), LIMIT: 0.01}


def _tensors(bench: Bench, store: th.Store, count: int) -> Side:
    return putting_many({OURS: Ours(store)}, {str(i): noise((KIB,)) for i in range(count)})[OURS]


def _mebibytes(bench: Bench, store: th.Store, count: int) -> Side:
    return round_trip(Ours(store), noise((count * MIB,)))


def _clients(bench: Bench, store: th.Store, count: int) -> Side:
    return many_clients(bench, Ours(store), count)


def _tenfold_time(bench: Bench, work: Callable[..., Side], tenth: int) -> Figures:
    counts = {OURS: 10 * tenth, _TENFOLD: tenth}
    figures = bench.race({label: work(bench, bench.new_server()[0], count) for label, count in counts.items()})
    return figures | {_TENFOLD: 10 * figures[_TENFOLD]}


def _tenfold_memory(bench: Bench, work: Callable[..., Side], tenth: int) -> Figures:
    def growth(count: int) -> int:
        store, server = bench.new_server()
        before = private_bytes(server)
        sample(work(bench, store, count))
        return private_bytes(server) - before + store.info().devices["cpu"].used

    return {OURS: growth(10 * tenth), _TENFOLD: 10 * growth(tenth)}


def _idle(bench: Bench) -> Figures:
    """With a tensor that will expire, a view of it, and a watcher at each transport."""
    bench.stop_servers()
    store, _ = bench.new_server()
    view = store.put("x", noise((MIB,)), ttl=600).view()
    for transport in ("local", "tcp", "grpc"):
        bench.for_row(bench.for_row(th.connect(store.address, transport=transport)).watch())
    wait_for_servers()
    seconds = 2 if bench.quick else 5
    least = 1 / os.sysconf("SC_CLK_TCK") / seconds
    busy = max(server_cpu_over(seconds), least)
    bench.note(f"idle CPU is counted in clock ticks, so it never reads below {least:.1%}")
    if not same(store.get("x"), view):
        raise WrongResult("the tensor changed")
    return {OURS: busy, LIMIT: 0.01}
