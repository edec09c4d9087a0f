"""Starting a thread where Ctrl-C may come."""

import _thread
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue


def start_daemon(name: str, target: Callable[[], object]) -> None:
    """Raises RuntimeError if the system has no more threads.

    An interrupt within `Thread.start` can leave a lock held that the new thread needs, so a bare thread calls it.
    """
    if sys.is_finalizing():  # the thread would never run, and the wait for it would never end
        raise RuntimeError("cannot start a thread while the interpreter exits")
    failure: SimpleQueue[RuntimeError | None] = SimpleQueue()

    def start() -> None:
        try:
            threading.Thread(target=target, name=name, daemon=True).start()
        except RuntimeError as error:
            failure.put(error)
        else:
            failure.put(None)

    _thread.start_new_thread(start, ())
    if error := failure.get():
        raise error
