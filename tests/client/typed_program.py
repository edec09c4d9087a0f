"""Never run. It passes strict mypy only if each client's methods have their real types."""

from typing import assert_type

import tensorhold as th


def blocking(store: th.Store) -> None:
    tensor = assert_type(store.put("t", [1], layout="N"), th.Tensor)
    assert_type(store["t"].reorder("N").add_(1).diff, th.Tensor)
    assert_type(store.view_many("m/", "torch"), th.Snapshot)
    assert_type(store.exists("t"), bool)
    assert_type(store.kernel("", "f", [])(tensor, global_size=1), th.Event)
    assert_type(next(store.watch()), th.Commit)
    assert_type(th.torch.attach_model(store, "m/", None), int)
    tensor += 1
    assert_type(tensor.stats(), th.Stats)
    store.put("t", [1], colour="red")  # type: ignore[call-arg]
    tensor.reshape_((1,), layout=3)  # type: ignore[arg-type]


async def asynchronous() -> None:
    async with await th.aio.connect() as store:
        tensor = assert_type(await store.put("t", [1], layout="N"), th.aio.Tensor)
        assert_type(await (await (await store["t"]).reorder("N")).diff.add_(1), th.aio.Tensor)
        assert_type(await store.view_many("m/", "torch"), th.Snapshot)
        event = assert_type(await (await store.kernel("", "f", []))(tensor, global_size=1), th.aio.Event)
        assert_type(await event.elapsed, float)
        assert_type(await th.torch.put_model(store, "m/", None), int)
        async for commit in store.watch():
            assert_type(commit, th.Commit)
        await store.put("t", [1], colour="red")  # type: ignore[call-arg]
        store.delete("t")  # type: ignore[unused-coroutine]
