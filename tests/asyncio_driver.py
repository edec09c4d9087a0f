"""`pytest --asyncio` runs the same tests through the asyncio driver.

The blocking client's methods then hand each operation to an event loop on another thread, and wait for its result. So
all that `tensorhold.aio` does is tested, but for its thin classes, which test_aio.py covers.
"""

import asyncio
import contextlib
import functools
import os
import threading

from tensorhold._drivers import aio, blocking
from tensorhold._drivers.methods import Blocking

_THREAD = "event loop"


def pytest_addoption(parser):
    parser.addoption("--asyncio", action="store_true", help="drive the client's operations with asyncio")


def pytest_configure(config):
    if config.getoption("asyncio"):
        Blocking._run, Blocking._enter = staticmethod(_run), staticmethod(_enter)
        os.register_at_fork(after_in_child=_loop.cache_clear)


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()

    def serve():
        while True:
            with contextlib.suppress(KeyboardInterrupt):  # a test's own, which asyncio lets out of the loop as well
                loop.run_forever()

    threading.Thread(target=serve, name=_THREAD, daemon=True).start()
    return loop


def _run(operation):
    if threading.current_thread().name == _THREAD:  # NumPy is reading a Tensor, within an operation on another
        return blocking.run(operation)
    future = asyncio.run_coroutine_threadsafe(aio.run(operation), _loop())
    try:
        return future.result()
    finally:
        future.cancel()  # as an asyncio program does at Ctrl-C
        del future


@contextlib.contextmanager
def _enter(operation):
    with contextlib.closing(operation):
        yield _run(operation)
        _run(operation)
