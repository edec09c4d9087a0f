"""When launches run, and who hears of their errors."""

import gc
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold as th
from tests.servers import python
from tests.user_kernels.twins import OPENCL, SIGNATURES, twin


@pytest.fixture
def add(host_store):
    """`add(x, y)` launches `y += x`."""
    saxpy = twin(host_store, "saxpy")
    return lambda x, y, **options: saxpy(x, y, 1, 8, global_size=8, **options)


@pytest.fixture
def x(host_store):
    return host_store.put("x", np.ones(8, "float32"))


@pytest.fixture
def y(host_store):
    return host_store.create("y", 8)


@pytest.fixture
def gone(host_store):
    """A handle whose launch fails on the server."""
    handle = host_store.create("gone", 8)
    host_store.delete("gone")
    return handle


def test_a_call_returns_its_event_at_once(host_store, gated, y):
    event = gated(host_store, y)
    with pytest.raises(th.DeadlineError, match="did not end"):
        event.wait(0.01)
    assert (event.done(), repr(event)) == (False, "Event('await_gate', pending)")
    gated.open()
    assert y[0] == 1
    assert event.done()


def test_launches_of_one_store_run_in_the_order_issued(host_store, add, x, y):
    for _ in range(10):
        add(x, y)
        add(y, x)
    assert (y[0], x[0]) == (6765, 10946)  # Fibonacci's


def test_after_orders_launches_across_stores(host_store, gated, add, x, y):
    with th.connect(host_store.address) as other:
        slow = gated(other, other["x"])
        later = add(x, y, after=slow)
        with pytest.raises(th.DeadlineError):
            later.wait(0.05)
        gated.open()
    assert y[:2].tolist() == [2, 1]


def test_a_slow_kernel_holds_up_no_reader_and_no_other_clients_launch(host_store, gated, add, x, y):
    with th.connect(host_store.address) as other:
        slow = gated(other, other["x"])
        add(x, y).wait()
        assert (x[0], y[0], slow.done()) == (1, 1, False)
        gated.open()


def test_a_failure_passes_down_the_chain_and_no_further(add, x, y, gone):
    first = add(gone, y)
    second = add(x, y, after=[first])
    third = add(x, y, after=[second])
    add(x, y).wait()
    with pytest.raises(th.KernelError, match=r"after a launch that failed: .*no tensor named 'gone'"):
        third.wait()
    assert y[0] == 1
    for _ in range(2):
        with pytest.raises(th.NotFoundError, match="cannot launch 'saxpy'"):
            first.wait()


def test_the_next_call_raises_an_error_that_nobody_waited_for_once(add, x, y, gone):
    failed = add(gone, y)
    add(x, y, after=failed)
    with pytest.raises(th.NotFoundError, match="gone"):
        y.sum()
    assert y.sum() == 0
    add(x, y, after=failed)
    with pytest.raises(th.KernelError, match="after a launch that failed"):
        y.sum()
    assert y.sum() == 0


def test_close_finishes_launches_and_warns_of_an_unseen_error(host_store, transport, x, y, gone):
    store = th.connect(host_store.address, transport=transport)
    saxpy = twin(store, "saxpy")
    nameless = store["x"].reorder(scale=5)
    saxpy(gone, y, 1, 8, global_size=8)
    for _ in range(5):
        saxpy(nameless, y, 1, 8, global_size=8)
    with pytest.warns(RuntimeWarning, match="no tensor named 'gone'"):
        store.close()
    assert y[0] == 25
    with pytest.raises(th.FailedPreconditionError, match="closed"):
        saxpy(x, y, 1, 8, global_size=8)


def test_a_nameless_argument_lasts_until_its_launch_ends(host_store, gated, add, x, y):
    nameless = x.reorder(scale=5)
    gated(host_store, y)
    event = add(nameless, y)
    del nameless
    gc.collect()
    gated.open()
    assert y[:2].tolist() == [6, 5]
    assert event.done()
    assert host_store.info().devices["cpu"].held == sum(host_store[name].nbytes for name in host_store)


def test_threads_share_a_kernel_and_lose_no_update(add, x, y):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: add(x, y).wait(), range(40)))
    assert y[0] == 40


def test_a_kernel_describes_itself_and_survives_pickling(host_store, x, y):
    kernel = pickle.loads(pickle.dumps(twin(host_store, "saxpy")))
    assert (kernel.name, kernel.source, list(kernel.signature)) == ("saxpy", OPENCL, SIGNATURES["saxpy"])
    kernel(x, y, 3, 8, global_size=8).wait()
    assert y[0] == 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_sees_earlier_launches_and_makes_its_own(add, x, y):
    def child():
        earlier.wait()
        add(y, y)  # which its exit waits for

    earlier = add(x, y)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, y[0]) == (0, 2)


def test_the_interpreter_finishes_its_launches_before_it_exits(host_store, transport, x, y):
    code = """
        import atexit
        from tests.user_kernels.twins import twin
        store = th.connect(sys.argv[1], transport=sys.argv[2])
        saxpy, x, y = twin(store, "saxpy"), store["x"].reorder(scale=2), store["y"]
        for _ in range(50):
            saxpy(x, y, 1, 8, global_size=8)
        atexit.register(saxpy, y, y, 1, 8, global_size=8)
    """
    with python(code, host_store.address, transport) as program:
        assert program.wait() == 0
    assert y[0] == 200
