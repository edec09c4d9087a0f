"""Runs operations on the calling thread."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from tensorhold._drivers import effects
from tensorhold._drivers.effects import Operation, Result


def run(operation: Operation[Result]) -> Result:
    """Carry out the operation's effects until it returns or suspends."""
    try:
        effect = operation.send(None)
        while (kind := type(effect)) is not effects.Suspend:
            try:
                outcome = _HANDLERS[kind](effect)
            except BaseException as error:
                effect = operation.throw(error)
            else:
                effect = operation.send(outcome)
        return effect.value  # type: ignore[no-any-return]
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except BaseException:
        # Ctrl-C may have come while the operation was paused, so close it. A notebook keeps the last traceback, and
        # this frame must not keep arrays or sockets alive through it.
        effect = outcome = None
        operation.close()
        raise


async def offload_operation(nbytes: float, operation: Operation[Result], stop: Callable[[], None]) -> Result:
    """As `effects.offload`, for an operation that moves that many bytes. On another thread, this driver runs it."""
    if nbytes <= effects.INLINE_BYTES:
        return await operation
    with closing(operation):  # in case it is cancelled before it begins
        return await effects.Offload(partial(run, operation), stop)


@contextmanager
def entered(operation: Operation[None]) -> Iterator[Any]:
    """Run the block of a `with` where the operation suspends. If the block fails, the operation goes no further."""
    try:
        yield run(operation)
        run(operation)
    finally:
        operation.close()


def _await_latch(effect: effects.LatchSet) -> bool:
    latch, timeout = effect.latch, effect.timeout
    woken: SimpleQueue[None] = SimpleQueue()
    latch.wakers.append(wake := partial(woken.put, None))
    try:
        if not latch.is_set:
            woken.get(timeout=None if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
    except Empty:
        return False
    finally:
        latch.wakers.remove(wake)
    return True


_HANDLERS: dict[type, Callable[[Any], Any]] = {
    effects.Sleep: lambda effect: time.sleep(effect.seconds),
    effects.Readable: lambda effect: effect.connection.await_data(),
    effects.Writable: lambda effect: effect.connection.await_room(),
    effects.Offload: lambda effect: effect.work(),
    effects.Detached: lambda effect: effect.work(),
    effects.CanBlock: lambda _: True,
    effects.GiveWay: lambda _: None,
    effects.LatchSet: _await_latch,
}
