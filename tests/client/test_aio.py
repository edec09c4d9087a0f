"""What only the asyncio client has. `pytest --asyncio` runs all of the other tests through its driver."""

import asyncio
import contextlib
import functools
import gc
import inspect
import itertools
import pickle
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest

import tensorhold as th
from tensorhold._api import embedded
from tensorhold._drivers import aio, effects
from tests import needs
from tests.servers import Server, eventually, free_port, nothing_is_pinned, python, scrape

ARRAY = np.arange(280_000)  # over one message, and too large to copy on the loop


def on_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


def connect_like(store):
    return th.aio.connect(store.address, transport=store.transport)


def until(condition):
    return asyncio.to_thread(eventually, condition)


@pytest.mark.parametrize("name", th.aio.__all__)
def test_everything_has_the_blocking_clients_name_and_arguments(name):
    def members(thing):
        if inspect.isfunction(thing):
            return inspect.signature(thing).parameters
        public = {name: getattr(thing, name) for name in dir(thing) if not name.startswith("_")}
        return {name: callable(each) and inspect.signature(each).parameters for name, each in public.items()}

    assert members(getattr(th.aio, name)) == members(getattr(th, name)) != {}


def test_the_blocking_client_does_not_import_asyncio(server_on):
    with python("th.connect(sys.argv[1]).info(); print('asyncio' in sys.modules)", server_on("cpu")) as program:
        assert program.stdout.read() == "False\n"


@on_a_loop
async def test_the_forms_that_differ_from_the_blocking_clients(store, tmp_path):
    batch = np.arange(48, dtype=np.float32).reshape(2, 2, 4, 3)
    async with await connect_like(store) as client:
        assert (client.transport, await client.exists("t")) == (store.transport, False)
        tensor = await client.put("t", batch, layout="NHWC")
        assert (await (await tensor.reorder("NCHW")).mean(axis="NHW")).tolist() == batch.mean((0, 1, 2)).tolist()
        np.testing.assert_array_equal(await (await client["t"])[[1, 0]], batch[[1, 0]])
        async with tensor.edit() as array:
            array += 1
        await tensor.at.assign_((0, 2, 0, 1), -5)
        await (await (await tensor.mul_(batch)).sub_(2)).div_(4)
        await tensor.diff.fill_(3)
        expected = batch + 1
        expected[0, 0, 1, 2] = -5
        np.testing.assert_array_equal(store.get("t"), (expected * batch - 2) / 4)
        assert (await tensor.at[0, 0, 0, 0], await tensor.diff.item(0)) == (-0.5, 3)
        await client.save(tmp_path / "t.npy", name="t")
        assert await client.load(tmp_path / "t.npy", name="u") == ["u"]
    with pytest.raises(th.FailedPreconditionError, match="closed"):
        await client.info()


@on_a_loop
async def test_syntax_that_cannot_await_is_refused_with_the_method_to_use(local_store):
    async with await connect_like(local_store) as store:
        t = await store.put("t", [1, 2])
        forms = {
            "'t' in store": "exists", "store['t'] = 1": "put", "del store['t']": "delete", "list(store)": "list",
            "t[0] = 1": "assign_", "t += 1": "add_", "t -= 1": "sub_", "t *= 2": "mul_", "t /= 2": "div_",
            "t == 1": "copy_to_host", "t != 1": "copy_to_host", "np.asarray(t)": "copy_to_host",
            "list(t)": "copy_to_host", "bool(t)": "item", "float(t)": "item", "t.at[0, 0, 0] = 1": "assign_",
        }  # fmt: skip
        for form, method in forms.items():
            with pytest.raises(TypeError, match=f"await .*{method}"):
                exec(form, {"np": np, "store": store, "t": t})
        assert (bool(store), t in [None, t], local_store.get("t").tolist()) == (True, True, [1, 2])


@on_a_loop
async def test_a_watch_misses_no_later_write_however_it_is_begun(host_store):
    async with await connect_like(host_store) as store:
        bare, awaited = store.watch("m/"), await store.watch("m/")
        async with store.watch("m/") as entered:
            expected = th.Commit((await store.put("m/a", 1)).version, ["m/a"], [])
            assert [await anext(watch) for watch in (bare, awaited, entered)] == [expected] * 3
        assert [commit async for commit in entered] == []

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(bare), 0.02)
        version = host_store.put("m/b", 2).version
        assert (await anext(bare)).version == (await anext(awaited)).version == version
        endings = [asyncio.ensure_future(anext(watch, "ended")) for watch in (bare, awaited)]
        await asyncio.sleep(0.02)
        await bare.close()
        assert await endings[0] == "ended"
    assert await endings[1] == "ended"


@on_a_loop
async def test_tasks_that_read_one_watch_share_its_commits(host_store):
    async with await connect_like(host_store) as store, store.watch() as commits:
        readers = asyncio.gather(*[anext(commits) for _ in range(3)])
        versions = [(await store.put("t", number)).version for number in range(3)]
        assert [commit.version for commit in await asyncio.wait_for(readers, 20)] == versions


@on_a_loop
async def test_tensors_of_either_client_are_operands_of_the_other(host_store):
    async with await connect_like(host_store) as store, await th.aio.embedded(device="cpu") as elsewhere:
        far = await elsewhere.put("far", np.ones((2, 3)), layout="HW")
        near = await store.put("near", host_store.put("t", far))
        await near.add_(far)
        assert (near.layout, host_store.get("near").tolist()) == ("HW", [[2] * 3] * 2)


def test_a_store_passes_from_loop_to_loop_and_through_pickle(host_store):
    store = asyncio.run(connect_like(host_store))
    tensor = asyncio.run(store.put("t", [1]))
    asyncio.run(tensor.add_(1))
    assert asyncio.run(pickle.loads(pickle.dumps(tensor)).item()) == 2
    asyncio.run(store.close())


def test_a_store_survives_fork(host_store):
    program = """
        import asyncio
        store = asyncio.run(th.aio.connect(sys.argv[1], transport=sys.argv[2], timeout=20))
        tensor = asyncio.run(store.put("t", np.ones(300_000)))
        asyncio.run(tensor.sum())
        if not os.fork():
            asyncio.run(tensor.add_(np.ones(300_000)))
            asyncio.run(tensor.sum())
            os._exit(0)
        print(os.wait()[1], asyncio.run(tensor.max()))
    """
    with python(program, host_store.address, host_store.transport) as parent:
        assert parent.stdout.read() == "0 2.0\n"


@pytest.mark.slow
@on_a_loop
async def test_a_thousand_waits_take_no_threads_and_cancelling_them_reaches_the_server(transport):
    def open_calls():
        return sum(count for key, count in scrape(port).items() if key[0] == "tensorhold_open_calls")

    with Server("--metrics", port := free_port()) as server:
        async with await th.aio.connect(server.address, transport=transport) as store:
            threads = psutil.Process().num_threads()
            kinds = [
                store.wait,
                functools.partial(store.view_many, newer_than=0),
                lambda name: anext(store.watch(name)),
            ]
            waits = [asyncio.ensure_future(kinds[n % 3]("go" if n < 30 else "never")) for n in range(1000)]
            await until(lambda: open_calls() == 1000)
            assert psutil.Process().num_threads() < threads + 20
            version = (await store.put("go", 1)).version
            assert {result.version for result in await asyncio.gather(*waits[:30])} == {version}
            for wait in waits:
                wait.cancel()
            await until(lambda: not open_calls())


def test_a_program_with_waits_under_way_exits(host_store):
    program = """
        import asyncio
        async def main():
            store = await th.aio.connect(sys.argv[1], transport=sys.argv[2])
            waits = [asyncio.ensure_future(each) for each in (store.wait("never"), anext(store.watch()))]
            await asyncio.sleep(0.1)
        asyncio.run(main())
    """
    with python(program, host_store.address, host_store.transport, stderr=subprocess.STDOUT) as waiter:
        assert (waiter.communicate(timeout=60)[0], waiter.returncode) == ("", 0)


@on_a_loop
async def test_a_series_of_calls_lets_other_tasks_run(local_store):
    async with await connect_like(local_store) as store:
        for _ in range(100):
            other = asyncio.create_task(asyncio.Event().wait())
            other.cancel()
            await store.info()
            assert other.done()


@pytest.mark.parametrize("call", ["list", "view_many"])
@on_a_loop
async def test_a_large_batch_lets_other_tasks_run_between_its_tensors(host_store, call, monkeypatch):
    host_store.put_many({str(number): np.ones(1) for number in range(100)})
    pauses = []
    monkeypatch.setattr(effects, "_SLICE_SECONDS", -1)
    give_way = aio._HANDLERS[effects.GiveWay]
    monkeypatch.setitem(aio._HANDLERS, effects.GiveWay, lambda effect: pauses.append(effect) or give_way(effect))
    async with await connect_like(host_store) as store:
        assert len(await getattr(store, call)("")) == 100 <= len(pauses)


@on_a_loop
async def test_files_are_read_and_written_off_the_loop(host_store, tmp_path):
    threads = set()
    host_store.put("t", ARRAY)
    async with await connect_like(host_store) as store:
        for transfer in (store.save, store.load):
            await transfer(tmp_path / "t.npy", name="t", progress=lambda *_: threads.add(threading.current_thread()))
    assert threads
    assert threading.current_thread() not in threads


async def _edit(store, path):
    async with (await store["t"]).edit() as array:
        array[:] = ARRAY
        await asyncio.sleep(0)


async def _watch(store, path):
    async with store.watch("t") as commits:
        await store.put("t", ARRAY)
        await anext(commits)


async def _nameless(store, path):
    await (await store["t"]).reshape((-1, 2))


async def _connect(store, path):
    await (await connect_like(store)).close()


CALLS = {
    "put": lambda store, path: store.put("t", ARRAY),
    "get": lambda store, path: store.get("t"),
    "view": lambda store, path: store.view("t"),
    "load": lambda store, path: store.load(path, name="t"),
    "save": lambda store, path: store.save(path, name="t"),
    **{call.__name__[1:]: call for call in (_edit, _watch, _nameless, _connect)},
}


class CancelledAt:
    """Cancels its own task just as a coroutine reaches its n-th await."""

    def __init__(self, coroutine, point):
        self.steps, self.point = coroutine.__await__(), point

    def __await__(self):
        advance = functools.partial(self.steps.send, None)
        for number in itertools.count():
            try:
                awaited = advance()
            except StopIteration:
                return
            if number == self.point:
                asyncio.current_task().cancel()
            try:
                advance = functools.partial(self.steps.send, (yield awaited))
            except asyncio.CancelledError as error:
                advance = functools.partial(self.steps.throw, error)


@pytest.mark.parametrize("call", CALLS)
@on_a_loop
async def test_cancelling_at_any_await_breaks_and_leaks_nothing(host_store, call, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorhold._transport.framed.SPIN_SECONDS", 0)  # polling would add awaits that are all alike
    np.save(path := tmp_path / "t.npy", ARRAY)
    host_store.put("t", ARRAY)
    async with await connect_like(host_store) as store:
        for point in itertools.count():
            task = asyncio.ensure_future(CancelledAt(CALLS[call](store, path), point))
            await asyncio.wait([task])
            np.testing.assert_array_equal(await store.get("t"), ARRAY)
            np.testing.assert_array_equal(np.load(path), ARRAY)
            if not task.cancelled():
                break
        task.result()
        assert (point > 0, list(tmp_path.iterdir())) == (True, [path])
        await store.delete("t")
        gc.collect()
        await until(lambda: nothing_is_pinned(host_store) and not host_store.info().devices["cpu"].used)


@on_a_loop
async def test_a_store_is_closed_though_its_task_is_cancelled_at_every_await(transport):
    anyio, others = needs.module("anyio"), psutil.Process().children()
    with anyio.CancelScope() as scope:
        async with await th.aio.embedded(device="cpu", transport=transport) as store:
            nameless = await (await store.put("t", [1, 2])).reshape((2, 1))
            (server,) = set(psutil.Process().children()) - set(others)
            scope.cancel()
            await store.wait("never")
    await until(lambda: not server.is_running())
    with pytest.raises(th.FailedPreconditionError, match="closed"):
        await nameless.sum()


@on_a_loop
async def test_cancelling_the_start_of_an_embedded_server_stops_it_without_waiting_for_it():
    others = set(embedded._servers)
    starting = asyncio.create_task(th.aio.embedded(device="cpu"))
    await asyncio.sleep(0)
    (process,) = embedded._servers - others
    starting.cancel()
    await asyncio.wait([starting])
    assert (starting.cancelled(), process.returncode) == (True, -signal.SIGTERM)


@on_a_loop
async def test_a_cancelled_edit_writes_nothing(host_store):
    async with await connect_like(host_store) as store:
        tensor = await store.put("t", [1, 2])
        with pytest.raises(TimeoutError):  # noqa: PT012
            async with tensor.edit() as array, asyncio.timeout(0):
                array[:] = 7
                await asyncio.Event().wait()
        assert (host_store.get("t").tolist(), array.flags.writeable) == ([1, 2], False)


@on_a_loop
async def test_a_cancelled_read_has_stopped_writing_to_out(host_store):
    host_store.put("t", np.ones(64 << 20, np.uint8))
    out = np.zeros(64 << 20, np.uint8)
    async with await connect_like(host_store) as store:
        task = asyncio.create_task(store.get("t", out=out))
        while not out[0] and not out[len(out) // 2]:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        out[::4096] = 0
        await asyncio.sleep(0.1)
        assert not out[::4096].any()


@on_a_loop
async def test_the_server_lets_go_of_a_large_read_whenever_it_is_cancelled(host_store):
    out = np.zeros(64 << 20, np.uint8)
    host_store.put("t", out)
    async with await connect_like(host_store) as store:
        for milliseconds in range(30):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(store.get("t", out=out), milliseconds / 2000)
        await store.delete("t")
        await until(lambda: nothing_is_pinned(host_store))


@pytest.mark.slow
@on_a_loop
async def test_a_cancelled_upload_to_a_frozen_server_ends_at_once(transport):
    with Server() as server:
        async with await th.aio.connect(server.address, transport=transport) as store:
            await store.put("t", ARRAY)
            server.freeze()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(store.put("t", np.zeros(64 << 20, np.uint8)), 0.1)
            server.thaw()
            np.testing.assert_array_equal(await store.get("t"), ARRAY)


@pytest.mark.slow
@on_a_loop
async def test_kernels_are_compiled_launched_and_waited_for(transport):
    needs.device("opencl:0")
    source = "__kernel void twice(__global float* x) { x[get_global_id(0)] *= 2; }"
    async with await th.aio.embedded(device="cpu", allow_kernels=True, transport=transport) as store:
        twice = await store.kernel(source, "twice", [th.InOut("float32")])
        tensor = await store.put("t", np.ones(4, np.float32))
        first = await twice(tensor, global_size=4)
        second = await twice(tensor, global_size=4, after=first)
        assert (await store.get("t")).tolist() == [4] * 4
        assert (second.done(), await second.elapsed > 0, await first.wait()) == (True, True, None)
