"""The asyncio client: small calls, and the longest stall of the event loop during large ones."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, get_args

import numpy as np
from safetensors.numpy import load_file, save_file

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import KIB, MIB, Array, all_same, noise, resnet50, same, size, stamp
from benchmarks.rows import LIMIT, OURS, WITHIN_LIMIT, Figures, Row, Target, peer_of
from benchmarks.timing import Side, Timed
from benchmarks.transfers import Batch
from tensorhold._api.store import TransportName

_TRANSPORTS = [name for name in get_args(TransportName) if name != "auto"]
_TASKS = 64
_CALLS = 2048  # in one timed run, over all of its tasks
_TICK_SECONDS = 0.001
_STALL_LIMIT_SECONDS = 0.01

Call = Callable[[], Awaitable[Any]]
Work = Callable[[th.aio.Store, th.Store], Side]  # its `run` is awaited; the blocking Store prepares and checks


def rows(bench: Bench) -> Iterator[Row]:
    def stall(name: str, work: Work, transport: str = "local") -> Row:
        return Row(f"stall: {name}", partial(_longest_stall, bench, work, transport), [WITHIN_LIMIT])

    for verb in ("put", "get"):
        yield Row(f"{verb} 1 KiB", partial(_small, bench, verb, 1), [Target(("Redis",), 1.5)])
    for verb in ("put", "get"):
        yield Row(f"{verb} 1 KiB, {_TASKS} tasks", partial(_small, bench, verb, _TASKS), [Target(("Redis",))])
    large = (64 if bench.quick else 512) * MIB
    for transport in _TRANSPORTS:
        yield stall(f"put {size(large)}, {transport}", partial(_put, large), transport)
        yield stall(f"get {size(large)}, {transport}", partial(_get, large), transport)
    for name, make in {"ResNet-50": resnet50, "10,000 tensors": _small_tensors}.items():
        yield stall(f"put_many {name}", partial(_put_many, make))
        yield stall(f"view_many {name}", partial(_view_many, make))
    yield stall(f"edit {size(large // 2)}", partial(_edit, large // 2))
    yield stall(f"load {size(large)}", partial(_load, bench, large))
    yield stall(f"save {size(large)}", partial(_save, bench, large))
    for transport in _TRANSPORTS:
        yield stall(f"connect, {transport}", _connect, transport)


def _connected(bench: Bench, store: th.Store) -> tuple[asyncio.Runner, th.aio.Store]:
    """A loop, and a connection to the same server, until the row ends."""
    loop = bench.for_row(asyncio.Runner())
    client = loop.run(th.aio.connect(store.address, transport=store.transport))
    bench.after_row(lambda: loop.run(client.close()))
    return loop, client


# Small calls


def _small(bench: Bench, verb: str, tasks: int) -> Figures:
    """The seconds for each call. The blocking clients set the value that is got, and check the one that is put."""
    array, blocking = noise((KIB,)), bench.clients("local", "redis")
    loop, store = _connected(bench, blocking[OURS].store)
    calls: dict[str, Call] = {OURS: partial(store.put, "x", array) if verb == "put" else partial(store.get, "x")}
    if "Redis" in blocking:
        calls |= _redis_calls(bench, loop, blocking["Redis"].url, verb, array, tasks)

    def side(label: str) -> Side:
        client = blocking[peer_of(label)]

        def prepare() -> None:
            client.put("x", array)
            if verb == "put":
                stamp(array)

        def check(last: Any) -> bool:
            return same(client.get("x") if verb == "put" else last, array)

        return Side(lambda: loop.run(_time_calls(calls[label], tasks)), check, prepare)

    return bench.race({label: side(label) for label in calls})


def _redis_calls(bench: Bench, loop: asyncio.Runner, url: str, verb: str, array: Array, tasks: int) -> dict[str, Call]:
    import redis.asyncio

    def call(**options: Any) -> Call:
        client = redis.asyncio.Redis.from_url(url, **options)
        bench.after_row(lambda: loop.run(client.aclose()))

        async def get() -> Array:
            return np.ndarray(array.shape, array.dtype, await client.get("x"))

        return partial(client.set, "x", array.data) if verb == "put" else get

    return {"Redis, one connection": call(single_connection_client=True), "Redis, pool": call(max_connections=tasks)}


async def _time_calls(call: Call, tasks: int) -> Timed:
    async def series() -> Any:
        for _ in range(_CALLS // tasks):
            result = await call()
        return result

    start = time.perf_counter()
    results = await asyncio.gather(*[series() for _ in range(tasks)])
    return Timed((time.perf_counter() - start) / _CALLS, results[-1])


# Stalls


def _longest_stall(bench: Bench, work: Work, transport: str) -> Figures:
    """The median, over the runs, of each run's longest."""
    loop, client = _connected(bench, store := bench.store(transport))
    side = work(client, store)
    figures = bench.race({OURS: side._replace(run=lambda: loop.run(_while_ticking(side.run)))})
    return figures | {LIMIT: _STALL_LIMIT_SECONDS}


async def _while_ticking(call: Call) -> Timed:
    """How late a task that sleeps for a tick at a time is woken, at worst, while the call runs."""

    async def tick() -> float:
        longest, running = 0.0, True
        while running:
            due = time.perf_counter() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            longest, running = max(longest, time.perf_counter() - due), not ended.is_set()
        return longest

    ended, ticker = asyncio.Event(), asyncio.create_task(tick())
    await asyncio.sleep(0)  # for the ticker to begin
    result = await call()
    ended.set()
    return Timed(await ticker, result)


def _small_tensors() -> Batch:
    return {str(number): row for number, row in enumerate(noise((10_000, KIB)))}


def _layers(nbytes: int) -> Batch:
    return {f"layer{number}": noise((16 * MIB,)) for number in range(nbytes // (16 * MIB))}


def _put(nbytes: int, client: th.aio.Store, store: th.Store) -> Side:
    array = noise((nbytes,))
    return Side(partial(client.put, "x", array), lambda _: same(store.view("x"), array), partial(stamp, array))


def _get(nbytes: int, client: th.aio.Store, store: th.Store) -> Side:
    store.put("x", array := noise((nbytes,)))
    return Side(partial(client.get, "x"), partial(same, expected=array))


def _put_many(make: Callable[[], Batch], client: th.aio.Store, store: th.Store) -> Side:
    arrays = make()
    change = partial(stamp, *arrays.values())
    return Side(partial(client.put_many, arrays), lambda _: all_same(store.view_many(""), arrays), change)


def _view_many(make: Callable[[], Batch], client: th.aio.Store, store: th.Store) -> Side:
    store.put_many(arrays := make())
    return Side(partial(client.view_many, ""), partial(all_same, expected=arrays))


def _edit(nbytes: int, client: th.aio.Store, store: th.Store) -> Side:
    async def edit() -> Array:
        async with (await client["x"]).edit() as editing:
            await asyncio.to_thread(editing.__iadd__, 1)  # every page is written, but by the user, off the loop
        return editing

    store.put("x", array := noise((nbytes,)))
    return Side(edit, lambda _: same(store.view("x"), array), partial(array.__iadd__, 1))


def _load(bench: Bench, nbytes: int, client: th.aio.Store, store: th.Store) -> Side:
    save_file(dict(arrays := _layers(nbytes)), path := bench.folder() / "model.safetensors")
    empty = partial(store.put_many, {}, prefix="model/", replace=True)
    return Side(
        partial(client.load, path, prefix="model/"), lambda _: all_same(store.view_many("model/"), arrays), empty
    )


def _save(bench: Bench, nbytes: int, client: th.aio.Store, store: th.Store) -> Side:
    store.put_many(arrays := _layers(nbytes))
    path = bench.folder() / "model.safetensors"
    return Side(partial(client.save, path), lambda _: all_same(load_file(path), arrays), partial(path.unlink, True))


def _connect(client: th.aio.Store, store: th.Store) -> Side:
    async def connect() -> str:
        async with await th.aio.connect(store.address, transport=client.transport) as another:
            return another.transport

    return Side(connect, lambda transport: transport == client.transport)
