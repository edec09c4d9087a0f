"""Runs operations on an asyncio event loop."""

import asyncio
import contextvars
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from time import monotonic
from typing import Any

from tensorhold._common.protocol.framing import FramedConnection
from tensorhold._common.system.threads import start_daemon
from tensorhold._drivers import effects
from tensorhold._drivers.effects import Latch, Operation, Result

_MOST_THREADS = 32  # for offloaded work. Waiting for the server's answer takes no thread

# Not the loop's own executor, where a few slow transfers would hold up the program's name lookups.
_threads = cache(partial(ThreadPoolExecutor, _MOST_THREADS, "tensorhold-offload"))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)


async def run(operation: Operation[Result]) -> Result:
    """Carry out the operation's effects until it returns or suspends."""
    try:
        effect = operation.send(None)
        while (kind := type(effect)) is not effects.Suspend:
            try:
                outcome = await _HANDLERS[kind](effect)
            except BaseException as error:
                effect = operation.throw(error)
            else:
                effect = operation.send(outcome)
        return effect.value  # type: ignore[no-any-return]
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except BaseException:
        effect = outcome = None  # a cancelled task keeps this frame, which must not keep arrays or sockets alive
        operation.close()
        raise


@asynccontextmanager
async def entered(operation: Operation[None]) -> AsyncIterator[Any]:
    """Run the block of an `async with` where the operation suspends. If the block fails, it goes no further."""
    try:
        yield await run(operation)
        await run(operation)
    finally:
        operation.close()


async def _await_data(effect: effects.Readable) -> None:
    """Poll briefly, once per iteration of the loop. For a quick answer that is cheaper than registering the socket."""
    connection = effect.connection
    until = connection.begin_wait()
    while True:
        await asyncio.sleep(0)  # always once, or a series of quick calls would starve other tasks
        if connection.has_data():
            return None
        if monotonic() >= until:
            loop = asyncio.get_running_loop()
            return await _await_socket(connection, loop.add_reader, loop.remove_reader)
        os.sched_yield()


async def _await_room(effect: effects.Writable) -> None:
    loop = asyncio.get_running_loop()
    await _await_socket(effect.connection, loop.add_writer, loop.remove_writer)


async def _await_socket(
    connection: FramedConnection, add: Callable[..., object], remove: Callable[[int], object]
) -> None:
    fd, ready = connection.socket.fileno(), asyncio.get_running_loop().create_future()
    add(fd, _settle, ready, True)
    try:
        if not await _within(connection.deadline - monotonic(), ready):
            raise BlockingIOError("the deadline has passed")
    finally:
        remove(fd)


async def _await_latch(effect: effects.LatchSet) -> bool:
    loop = asyncio.get_running_loop()
    latch, ready = effect.latch, loop.create_future()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_settle, ready, True)

    latch.wakers.append(wake)
    try:
        return latch.is_set or await _within(math.inf if effect.timeout is None else effect.timeout, ready)
    finally:
        latch.wakers.remove(wake)


async def _within(seconds: float, ready: asyncio.Future[bool]) -> bool:
    """The future's result, or False if the time runs out first."""
    if seconds == math.inf:
        return await ready
    timer = ready.get_loop().call_later(seconds, _settle, ready, False)
    try:
        return await ready
    finally:
        timer.cancel()


def _settle(future: asyncio.Future[bool], outcome: bool) -> None:
    if not future.done():
        future.set_result(outcome)


async def _offload(effect: effects.Offload[Result]) -> Result:
    context, cancellation, ended = contextvars.copy_context(), Latch(), Latch()
    context.run(effects.CANCELLATION.set, cancellation)
    future = _threads().submit(context.run, effect.work)
    future.add_done_callback(lambda _: ended.set())
    try:
        await _await_latch(effects.LatchSet(ended))
        return future.result()
    except asyncio.CancelledError:
        future.cancel()  # in case it has not begun
        cancellation.set()
        if effect.stop:
            effect.stop()
        while not ended.is_set:
            with suppress(asyncio.CancelledError):
                await _await_latch(effects.LatchSet(ended))
        raise
    finally:
        del future  # its error's traceback refers to this frame, and that cycle would delay freeing arrays


async def _detach(effect: effects.Detached[Result]) -> Result:
    """On a daemon thread, since it may still be waiting when the program ends."""
    future: Future[Result] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(effect.work())
            except Exception as error:
                future.set_exception(error)

    start_daemon("tensorhold detached", work)
    return await asyncio.wrap_future(future)


_HANDLERS: dict[type, Callable[[Any], Awaitable[Any]]] = {
    effects.Sleep: lambda effect: asyncio.sleep(effect.seconds),
    effects.Readable: _await_data,
    effects.Writable: _await_room,
    effects.Offload: _offload,
    effects.Detached: _detach,
    effects.CanBlock: lambda _: asyncio.sleep(0, result=False),
    effects.GiveWay: lambda _: asyncio.sleep(0),
    effects.LatchSet: _await_latch,
}
