"""A client that interrupts each kind of call at every point where Python can run a signal handler, one at a time.

python -m tests.client.interrupter ADDRESS TRANSPORT CALL
"""

import _thread
import gc
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import tensorhold as th
from tensorhold._common.system.finalizers import step
from tensorhold._transport import framed
from tests.servers import eventually, nothing_is_pinned

ARRAY = np.arange(280_000)  # over one message, and over one huge page


def edit(store):
    with store["t"].edit() as array:
        array[:] = ARRAY


def watch(store):
    with store.watch("t") as commits:
        store.put("t", ARRAY[:1])
        next(commits)


CALLS = {
    "small": lambda store: (store.put("t", ARRAY[:9]), store.get("t"), store.view("t")),
    "get": lambda store: store.get("t"),
    "view": lambda store: store.view("t"),
    "put": lambda store: store.put("t", ARRAY),
    "edit": edit,
    "watch": watch,
    "nameless": lambda store: store["t"].reshape((-1, 2)).shape,
    "connect": lambda store: th.connect(store.address, transport=store.transport).close(),
}


def interrupt(call, point):
    """Returns the KeyboardInterrupt, or None if the call has fewer points."""
    points, armed = itertools.count(), True

    def handler(*_):
        if armed and next(points) == point:
            raise KeyboardInterrupt
        if armed:
            (_,) = step(_thread.interrupt_main)  # after a plain call, the next signal would be handled in here

    signal.signal(signal.SIGINT, handler)
    try:
        _thread.interrupt_main()
        call()
        armed = False
    except KeyboardInterrupt as error:
        return error
    # Python reports and drops an interrupt within a callback, such as that of a WeakSet.
    return KeyboardInterrupt() if next(points) > point else None


def holdings():
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().count("memfd:tensorhold")
    return {"descriptors": psutil.Process().num_fds(), "mappings": mappings, "threads": threading.active_count()}


def main(address, transport, name):
    framed.SPIN_SECONDS = 0  # polling would number the points differently in each run, and some would be missed
    sys.unraisablehook = lambda report: report.exc_type is KeyboardInterrupt or sys.__unraisablehook__(report)
    with th.connect(address, transport="local") as witness, ThreadPoolExecutor(1) as other_thread:

        def works(store):
            other_thread.submit(store.put, "t", ARRAY).result(20)
            np.testing.assert_array_equal(store.get("t"), ARRAY)

        with th.connect(address, transport=transport) as store:  # threads and descriptors that stay are made once
            works(store)
            CALLS[name](store)
        before, tracebacks = holdings(), []
        with th.connect(address, transport=transport, timeout=20) as store:
            works(store)
            for point in itertools.count():
                if not (error := interrupt(lambda: CALLS[name](store), point)):
                    break
                if name in ("get", "put"):  # as a notebook keeps one. The others' may rightly hold a view or a handle
                    tracebacks.append(error)
                other_thread.submit(store.info).result(20)
            works(store)
            store.delete("t")
            gc.collect()
            eventually(lambda: nothing_is_pinned(store) and not witness.info().devices["cpu"].used)
        try:
            eventually(lambda: all(count <= before[kind] for kind, count in holdings().items()))
        except AssertionError:
            sys.exit(f"before: {before}; after: {holdings()}")
    print(point)


if __name__ == "__main__":
    main(*sys.argv[1:])
