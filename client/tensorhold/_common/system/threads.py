"""Starting a thread where Ctrl-C may come."""

import _thread
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

from tensorhold._common.system.finalizers import step


class NoThreadError(RuntimeError):
    """The system has no more threads, or the interpreter is exiting."""


def start_daemon(name: str, target: Callable[[], object]) -> None:
    """An interrupt within `Thread.start` can leave a lock held that the new thread needs, so a bare thread calls it."""
    if sys.is_finalizing():  # the thread would never run, and the wait for it would never end
        raise NoThreadError("cannot start a thread while the interpreter exits")
    failure: SimpleQueue[RuntimeError | None] = SimpleQueue()

    def start() -> None:
        try:
            threading.Thread(target=target, name=name, daemon=True).start()
        except RuntimeError as error:
            failure.put(error)
        else:
            failure.put(None)

    starting = step(_thread.start_new_thread, start, ())
    try:
        (_,) = starting  # no signal handler runs here, so the error is not one of theirs
    except RuntimeError as error:
        raise NoThreadError(error) from None
    if cause := failure.get():
        raise NoThreadError(cause)
