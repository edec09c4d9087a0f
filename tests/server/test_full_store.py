"""A store that one table nearly fills can still be read in any form, by many at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensorhold as th
from tensorhold._common.system import parallel
from tensorhold._transport.tcp_exchange import TcpExchange
from tests import needs, oracle
from tests.oracle import assert_close, assert_same_bits, sample
from tests.servers import eventually, nothing_is_pinned

MIB = 1 << 20
SHAPE = (3, 5, 301, 499)  # one image is larger than a piece
QUOTA = 24 * MIB

on_the_host = pytest.mark.parametrize("small_server", ["cpu"], indirect=True)  # where no device would differ


@pytest.fixture(scope="module", params=needs.DEVICES)
def small_server(request):
    with th.embedded(device=needs.device(request.param), memory=QUOTA) as store:
        yield store.address


@pytest.fixture
def store(small_server, transport):
    with th.connect(small_server, transport=transport) as store:
        yield store
        store.delete_many(list(store))
        eventually(lambda: nothing_is_pinned(store))


def before_each_copy(monkeypatch, action):
    """Runs it in the midst of a download: the server has answered, and the client has yet to take the bytes."""

    def preceded(copy):
        return lambda *arguments: (action(), copy(*arguments))[1]

    for owner, name in (parallel, "copy"), (parallel, "copy_bytes"), (TcpExchange, "receive_raw"):
        monkeypatch.setattr(owner, name, preceded(getattr(owner, name)))


def fill_up(store):
    for name, device in store.info().devices.items():
        store.create(f"ballast/{name}", device.limit - device.used, "uint8", device=name)


@pytest.mark.parametrize("stored_as", ["NCHW", "NCHW4c"])
def test_every_form_of_a_tensor_comes_in_pieces(store, stored_as):
    values = sample(SHAPE, "int16")
    tensor = store.put("t", values, layout="NCHW", store_as=stored_as)
    fill_up(store)
    rows = np.array([[2, 0], [-1, 2]])
    for index in np.s_[1:], np.s_[::-1, 1:, None, ::-1], np.s_[rows, ::2], np.s_[1]:
        assert_same_bits(tensor[index], values[index])
    assert_same_bits(store.get("t"), values)
    for layout in "NHWC", "WCNH", "NCHW8c", "HWCN2n":
        wanted = oracle.stored(values.astype("float32"), "NCHW", layout)
        assert_same_bits(tensor.copy_to_host(layout=layout, dtype="float32"), wanted)
        assert_same_bits(tensor.diff.copy_to_host(layout=layout, dtype="float32"), np.zeros_like(wanted))
    storage = oracle.stored(values, "NCHW", stored_as)
    assert_same_bits(tensor.view(copy=True), storage)
    for copy in None, True:
        assert_same_bits(tensor.diff.view(copy=copy), np.zeros_like(storage))


def test_a_batch_converts_in_pieces_that_straddle_its_tensors(store, tmp_path):
    arrays = {str(n): sample((n * 70_001,), "float32" if n % 2 else "int8", seed=n) for n in range(8)}
    store.put_many(arrays, prefix="b/")
    store["b/2"].reorder_(device="cpu")
    fill_up(store)
    store.save(tmp_path / "b.safetensors", prefix="b/", dtype="float64")
    for name, array in load_file(tmp_path / "b.safetensors").items():
        assert_same_bits(array, arrays[name].astype(array.dtype))
    for name, array in store.get_many("b/", dtype="float32").items():
        assert_same_bits(array, arrays[name].astype("float32"))


def test_a_result_far_larger_than_quota_and_overdraft_takes_little_memory(store, monkeypatch):
    values, seen = sample((1000, 1000), "uint8"), []
    tensor, rows = store.put("t", values), np.arange(100_000) * 7 % 1000

    def look():
        if not seen:
            seen.append(sum(device.pinned for device in store.info().devices.values()))

    before_each_copy(monkeypatch, look)
    assert np.array_equal(tensor[rows], values[rows])
    assert 0 < seen[0] <= 16 * MIB


@on_the_host
def test_a_read_in_pieces_sees_one_version(store, monkeypatch):
    values = sample((1000, 1000), "uint8")
    tensor, rows = store.put("t", values), np.arange(60_000) % 1000

    def overwrite():
        monkeypatch.undo()
        tensor.fill_(0)

    before_each_copy(monkeypatch, overwrite)
    assert np.array_equal(tensor[rows], values[rows])
    assert not tensor.max()


@pytest.mark.parametrize("transport", ["local"])
def test_large_reductions_come_in_pieces(store):
    values = sample((5, 2, 60_001), "int8")
    tensor = store.put("t", values, layout="NCW", store_as="NCW4n")
    long = store.put("long", wide := sample((3, 2, 1_500_001), "uint8"))
    fill_up(store)
    assert_same_bits(long.sum(1), oracle.reduce(wide, "sum", 1))
    assert_same_bits(long.argmax(0), oracle.reduce(wide, "argmax", 0))
    stats = tensor.stats("C")
    for op in "min", "max", "mean", "std":
        assert_close(getattr(stats, op), oracle.reduce(values, op, 1), 128)


@on_the_host
@pytest.mark.parametrize("shape", [(4, 1, 70_000), (0, 3, 2)])
def test_an_unwritten_diff_reduces_as_zeros_do(store, shape):
    diff, zeros = store.create("t", shape).diff, np.zeros(shape, "float32")
    for op in oracle.OPS:
        assert_same_bits(getattr(diff, op)(1), oracle.reduce(zeros, op, 1))
    assert diff.prod() == zeros.prod()
    assert np.isnan(diff.var(1, ddof=3)).all()


def test_an_unwritten_diff_takes_no_memory_and_a_table_shrinks_in_place(device):
    with th.embedded(device=device, memory="128MiB") as store:
        table = store.create("t", (128, 2, MIB // 4), "uint8", layout="NCW4c")
        table[:, 1, 7] = np.arange(128)
        assert (table.diff.sum(), table.diff[1:].any()) == (0, False)
        table.resize_((100, 2, MIB // 4))
        assert store.info().devices[device].used == 100 * MIB
        table.resize_((5, 2, MIB // 4))
        table.add_(1, index=0)
        store.create("rest", 123 * MIB, "uint8")
        assert table[:, 1, 7].tolist() == [1, 1, 2, 3, 4]


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 2, 5000), (3, 2, 5), (0, 2, 5)])
def test_a_blocked_table_keeps_its_leading_elements_in_any_smaller_shape(host_store, shape):
    values = sample((2, 3, 5000), "uint8")
    cut = host_store.put("t", values, layout="NCW", store_as="NCW4c").resize_(shape)
    assert_same_bits(cut.copy_to_host(), np.resize(values, shape))


@on_the_host
def test_readers_that_exhaust_the_overdraft_wait_their_turn(store, monkeypatch):
    values = sample((2, 1_200_000), "uint8")
    tensor, go, reading = store.put("t", values), threading.Event(), set()
    many = store.put("many", np.zeros((1, 8 * MIB), "uint8"))
    fill_up(store)

    def stall():
        reading.add(threading.get_ident())
        assert go.wait(60)

    before_each_copy(monkeypatch, stall)
    with ThreadPoolExecutor(10) as threads:  # each takes 8 MiB of the 64
        first = [threads.submit(lambda: not many.sum(0).any()) for _ in range(7)]
        eventually(lambda: len(reading) == 7)
        late = [threads.submit(lambda: np.array_equal(tensor.sum(0), values.sum(0))) for _ in range(3)]
        threading.Timer(0.2, go.set).start()  # it passes however long this is: the wait only makes a refusal likely
        assert all(future.result() for future in first + late)


@on_the_host
def test_a_write_waits_for_a_read_of_the_value_that_it_replaced(store, monkeypatch):
    old, new = sample((20 * MIB,), "uint8"), sample((20 * MIB,), "uint8", seed=1)
    store.put("t", old)
    paused, go = threading.Event(), threading.Event()

    def pause_once():
        if not paused.is_set():
            paused.set()
            assert go.wait(60)

    before_each_copy(monkeypatch, pause_once)
    with ThreadPoolExecutor(2) as threads:
        read = threads.submit(store.get, "t")
        assert paused.wait(60)
        store.delete("t")
        written = threads.submit(store.put, "t", new)
        threading.Timer(0.2, go.set).start()  # it passes however long this is: the wait only makes a refusal likely
        assert np.array_equal(written.result(), new)
        assert np.array_equal(read.result(), old)


def test_an_unwritten_diff_of_a_type_with_no_zero_converts_as_its_bytes_do(host_store):
    scales = host_store.put("scales", [0.5, 4.0], dtype="float8_e8m0fnu")
    assert scales.diff.copy_to_host(dtype="float64").tolist() == [2.0**-127] * 2
