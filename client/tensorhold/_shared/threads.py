"""Starting a thread where Ctrl-C may come."""

import _thread
import threading
from collections.abc import Callable
from queue import SimpleQueue


def start_daemon(name: str, target: Callable[[], object]) -> None:
    """Raises RuntimeError if the system has no more threads.

    An interrupt within `Thread.start` can leave a lock held that the new thread needs, so a bare thread calls it.
    """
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
