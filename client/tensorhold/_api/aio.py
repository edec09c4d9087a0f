"""The asyncio client: the shared operations, and a clear error for each part of Python's syntax that cannot await."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, Self

import tensorhold._files.loading  # now, so that no call stalls the loop to import them
import tensorhold._files.saving  # noqa: F401
from tensorhold._api.elements import AtOperations
from tensorhold._api.embedded import start_embedded
from tensorhold._api.releases import OpenReleaseOperations, ReleaseOperations, ShardedTensorOperations
from tensorhold._api.store import Address, StoreOperations, TransportName, open_connection
from tensorhold._api.tensor import TensorOperations
from tensorhold._api.watch import WatchOperations
from tensorhold._arrays.kinds import Kind
from tensorhold._calls import requests
from tensorhold._calls.handle import Handle
from tensorhold._calls.results import Commit
from tensorhold._drivers.aio import entered, run
from tensorhold._drivers.methods import Asynchronous
from tensorhold._transport import TransportInUse
from tensorhold._transport.connection import Connection
from tensorhold._user_kernels.events import EventOperations
from tensorhold._user_kernels.kernel import KernelOperations
from tensorhold.v1.store_pb2 import WatchRequest

_closing: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


async def connect(
    address: Address = None,
    *,
    token: str | None = None,
    tls: Any = None,
    timeout: float | None = None,
    transport: TransportName = "auto",
) -> "AsyncStore":
    """As `tensorhold.connect`."""
    return AsyncStore(await run(open_connection(address, token, tls, timeout, transport)))


async def embedded(*, transport: TransportName = "auto", timeout: float | None = None, **options: Any) -> "AsyncStore":
    """As `tensorhold.embedded`."""
    return AsyncStore(await run(start_embedded(transport, timeout, options)))


def _refused(form: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise TypeError(f"{form} cannot be awaited, so with tensorhold.aio write `await {instead}`")

    return refuse


class AsyncAt(AtOperations, Asynchronous):
    __setitem__ = _refused("`t.at[position] = value`", "t.at.assign_(position, value)")
    __iter__ = None


class AsyncTensor(TensorOperations["AsyncTensor"], Asynchronous):
    """As `tensorhold.Tensor`, with methods to await. `await t[index]` reads. Attributes need no `await`."""

    __slots__ = ()

    @property
    def diff(self) -> "AsyncTensor":
        """The gradient: a Tensor of the same spec and version, all zeros until it is written."""
        return self._diff()

    @property
    def at(self) -> AsyncAt:
        """One element: `await t.at[n, c, h, w]`, or `await t.at.assign_((n, c, h, w), value)`."""
        return AsyncAt(self)

    def edit(
        self, kind: Kind = "numpy", *, keep: bool = True, if_version: int | None = None
    ) -> AbstractAsyncContextManager[Any]:
        """`async with t.edit() as a:`, as `tensorhold.Tensor.edit`. If the block is cancelled, nothing is written."""
        return entered(self._editing(kind, keep, if_version))

    def __eq__(self, other: object) -> bool:
        """Tensors compare by identity, to work in lists and dicts. Comparing elements needs a call, so is refused."""
        if other is None or isinstance(other, Handle):
            return self is other
        return _refused("a comparison", "t.copy_to_host()")()

    __hash__ = object.__hash__
    __array__ = __iter__ = __contains__ = _refused("a use of it as an array", "t.copy_to_host()")
    __bool__ = __int__ = __float__ = _refused("a conversion to a number or a truth value", "t.item()")
    __setitem__ = _refused("`t[index] = values`", "t.assign_(index, values)")
    __iadd__, __isub__ = _refused("`t += x`", "t.add_(x)"), _refused("`t -= x`", "t.sub_(x)")
    __imul__, __itruediv__ = _refused("`t *= x`", "t.mul_(x)"), _refused("`t /= x`", "t.div_(x)")


class AsyncEvent(EventOperations, Asynchronous):
    """As `tensorhold.Event`. Cancelling a `wait` leaves the launch running, as a timeout does."""

    @property
    def elapsed(self) -> Coroutine[Any, Any, float]:
        """`await event.elapsed` gives the seconds that the kernel itself ran."""
        return run(self._seconds())


class AsyncKernel(KernelOperations[AsyncEvent], Asynchronous):
    """As `tensorhold.Kernel`. `await kernel(...)` starts a launch, and gives its Event."""

    _event_type = AsyncEvent


class AsyncWatch(WatchOperations, Asynchronous):
    """As `tensorhold.Watch`, for `async for`.

    It begins when it is awaited, entered or iterated, or else just before its Store's next call. So it never misses a
    later write of that Store's. If several tasks read it, each commit goes to one of them.
    """

    def __init__(self, connection: Connection, request: WatchRequest) -> None:
        super().__init__(connection, request)
        self._reading = asyncio.Lock()  # a stream takes one reader at a time
        connection.backlog[self._catch_up] = None

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Commit:
        async with self._reading:
            await run(self._catch_up())
            if (commit := await run(self._next())) is None:
                raise StopAsyncIteration
            return commit

    async def __aenter__(self) -> Self:
        await run(self._catch_up())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _catch_up(self) -> None:
        """Begin the watch, unless that has been done. Until then this is in the backlog, which each call runs first."""
        backlog = self._connection.backlog
        if self._catch_up in backlog and self._is_open():
            await self._connection.attempt(self._begin, repeatable=True)
        backlog.pop(self._catch_up, None)


class AsyncRelease(ReleaseOperations, Asynchronous):
    """As `tensorhold.Release`."""


class AsyncShardedTensor(ShardedTensorOperations, Asynchronous):
    """As `tensorhold.ShardedTensor`. `await t[index]` reads."""

    __array__ = __iter__ = _refused("a use of it as an array", "t[...]")


class AsyncOpenRelease(OpenReleaseOperations[AsyncShardedTensor], Asynchronous):
    """As `tensorhold.OpenRelease`, for `async with`."""

    _tensor_type = AsyncShardedTensor

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncStore(StoreOperations[AsyncTensor, AsyncKernel, AsyncRelease, AsyncOpenRelease], Asynchronous):
    """As `tensorhold.Store`, with methods to await. `await store[name]` gives a Tensor.

    Any number of tasks may use it at once, and any call may be cancelled. A cancelled write happens whole or not at
    all.
    """

    _tensor_type, _kernel_type = AsyncTensor, AsyncKernel
    _release_type, _open_release_type = AsyncRelease, AsyncOpenRelease

    @property
    def transport(self) -> TransportInUse:
        """Which was last in use: "local", "tcp" or "grpc". The string's `reason` says why."""
        return self._connection.transport_name

    def watch(self, prefix: str = "", *, since: int | None = None) -> AsyncWatch:
        """`async for commit in store.watch(prefix)`, from now or from after version `since`."""
        return AsyncWatch(self._connection, requests.watch(prefix, since))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Close in a separate task. Under anyio and Starlette, every await in a cancelled task is cancelled too."""
        _closing.add(task := asyncio.create_task(self.close()))
        task.add_done_callback(_closing.discard)
        await asyncio.shield(task)

    __contains__ = _refused("`name in store`", "store.exists(name)")
    __setitem__ = _refused("`store[name] = array`", "store.put(name, array)")
    __delitem__ = _refused("`del store[name]`", "store.delete(name)")
    __iter__ = __len__ = _refused("a use of it as a collection", "store.list()")
