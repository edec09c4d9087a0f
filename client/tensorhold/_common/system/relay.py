"""A thread that runs, on the main thread's behalf, libraries that an interrupt would damage. Chiefly that is grpcio.

grpcio's blocking calls take Python locks from within Cython. An exception from a signal handler, as Ctrl-C raises, can
leave those held for ever, and the call neither cancelled nor freed. Handlers run only on the main thread, so it hands
the work over and waits on a queue, which is safe to interrupt. Other threads call grpcio themselves.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from tensorhold._common.system.threads import NoThreadError, start_daemon

Result = TypeVar("Result")

_NAME = "tensorhold relay"
_SIGNAL_CHECK_SECONDS = 0.1  # Ctrl-C on Windows, and `_thread.interrupt_main` anywhere, do not wake a waiting thread


class _Relay:
    def __init__(self) -> None:
        self.jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.busy = False
        self._serving = threading.Lock()

    def start(self) -> None:
        if not self._serving.locked():
            start_daemon(_NAME, self._serve)

    def _serve(self) -> None:
        if self._serving.acquire(blocking=False):
            while True:
                self.jobs.get()()


_relay = cache(_Relay)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_relay.cache_clear)


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def call(job: Callable[[], Result]) -> Result:
    """Run `job` where no signal handler does. If the wait is interrupted, it runs on, and the caller must stop it."""
    if not on_main_thread() or sys.is_finalizing():  # by then, no other thread runs
        return job()
    relay = _relay()
    outcome: SimpleQueue[tuple[Result, BaseException | None]] = SimpleQueue()
    try:
        if relay.busy:  # with an interrupted job, or with the one that a signal handler's own call came in the midst of
            start_daemon(_NAME, partial(_run, job, outcome, None))
        else:
            relay.start()
            task = partial(_run, job, outcome, relay)
            relay.busy = True
            relay.jobs.put(task)
    except NoThreadError:  # a call at some risk is better than none
        return job()
    result, error = _await(outcome)
    if error:
        try:
            raise error
        finally:
            del error  # or it would be in a cycle with this frame
    return result


def poster() -> Callable[[Callable[[], object]], None]:
    """A C function, for a `Finalizer`, that has a job run later."""
    with suppress(NoThreadError):
        _relay().start()
    return _relay().jobs.put


def _await(outcome: SimpleQueue[Result]) -> Result:
    while True:
        try:
            return outcome.get(timeout=_SIGNAL_CHECK_SECONDS)
        except Empty:
            continue


def _run(job: Callable[[], object], outcome: SimpleQueue[Any], relay: _Relay | None) -> None:
    ending: tuple[object, BaseException | None]
    try:
        ending = job(), None
    except BaseException as error:
        ending = None, error
    if relay:
        relay.busy = False
    outcome.put(ending)
    del ending  # or an error would be in a cycle with this frame
