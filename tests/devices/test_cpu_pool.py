"""The pool of threads that kernels and copies share."""

import os
import threading

import pytest

from tensorhold._common.system import parallel

pytestmark = pytest.mark.skipif(parallel.CORES < 2, reason="needs two cores")


def on_two_threads(work):
    """`work` is told whether its thread is the caller's."""
    caller, both = threading.current_thread(), threading.Barrier(2, timeout=10)
    parallel.run(lambda _: (both.wait(), work(threading.current_thread() is caller)), range(2))


def test_no_thread_of_the_users_process_is_tied_to_a_core():
    cores, allowed = {}, os.sched_getaffinity(0)
    on_two_threads(lambda is_caller: cores.setdefault(is_caller, os.sched_getaffinity(0)))
    assert cores == {True: allowed, False: allowed}


def test_a_helpers_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        on_two_threads(lambda is_caller: 1 / is_caller)


def test_a_busy_pool_delays_nobody():
    busy, release, done = threading.Barrier(parallel.CORES + 1, timeout=10), threading.Event(), []
    hog = threading.Thread(target=parallel.run, args=(lambda _: (busy.wait(), release.wait()), range(parallel.CORES)))
    hog.start()
    try:
        busy.wait()
        parallel.run(done.append, range(5))
    finally:
        release.set()
        hog.join()
    assert done == list(range(5))
