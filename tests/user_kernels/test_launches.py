"""What a launch computes, on every device and through every transport."""

import time

import numpy as np
import pytest

import tensorhold as th
from tests.user_kernels.twins import IN, LENT, OPENCL, OUT, SIGNATURES, twin


def numbers(*shape, seed=0):
    """Small integers, on which float32 arithmetic is exact."""
    return np.random.default_rng(seed).integers(-99, 99, shape).astype("float32")


@pytest.mark.parametrize("count", [1000, LENT], ids=["small", "with a slab of its own"])
def test_saxpy_matches_numpy(store, count, settled):
    a, b = numbers(count), numbers(count, seed=1)
    x, y = store.put("x", a), store.put("y", b)
    event = twin(store, "saxpy")(x, y, 2.0, x.size, global_size=x.size)
    event.wait()
    assert event.done()
    assert 0 < event.elapsed < 60
    np.testing.assert_array_equal(y, b + 2 * a)
    np.testing.assert_array_equal(x, a)
    settled(store)


@pytest.mark.parametrize("where", ["call", "signature"])
def test_a_stencil_with_local_memory_matches_numpy(store, where):
    image = numbers(37, 50)
    field, result, tile = store.put("field", image), store.put("result", image), th.Local(10 * 6 * 4)
    if where == "call":
        twin(store, "stencil")(field, result, *field.shape, tile, global_size=(56, 40), local_size=(8, 4))
    else:
        stencil = twin(store, "stencil", [IN, OUT, "int32", "int32", tile])
        stencil(field, result, *field.shape, global_size=(56, 40), local_size=(8, 4))
    p = np.pad(image, 1)
    np.testing.assert_array_equal(result, p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * image)


def test_a_chain_of_three_launches_matches_numpy(store):
    a, b, c = numbers(3, 1000)
    x, y, z = store.put("x", a), store.put("y", b), store.put("z", c)
    saxpy = twin(store, "saxpy")
    first = saxpy(x, y, 2, 1000, global_size=1000)
    second = saxpy(y, z, 3, 1000, global_size=1000, after=[first])
    saxpy(z, x, -1, 1000, global_size=1000, after=[first, second]).wait()
    assert x.version > z.version > y.version
    np.testing.assert_array_equal(x, a - (c + 3 * (b + 2 * a)))


def test_sizes_count_work_items_in_three_dimensions(store):
    out = store.create("out", (2, 3, 4), "int32")
    twin(store, "ids")(out, 3, 4, global_size=(4, 3, 2), local_size=(2, 1, 1))
    z, y, x = np.indices(out.shape)
    np.testing.assert_array_equal(out, 2000 + 100 * z + 10 * y + x)


def test_ids_run_from_the_offset_and_cuda_refuses_one(store, device):
    out, ids = store.put("out", np.ones((3, 4), "int32")), twin(store, "ids")
    sizes = {"global_size": (2, 1), "local_size": (1, 1), "offset": (1, 2)}
    if device.startswith("cuda"):
        with pytest.raises(th.InvalidArgumentError, match="CUDA has no offset"):
            ids(out, 3, 4, **sizes)
    else:
        ids(out, 3, 4, **sizes)
        assert out[...].tolist() == [[0] * 4, [0] * 4, [0, 1021, 1022, 0]]


def test_a_source_file_may_begin_with_a_byte_order_mark(local_store):
    x = local_store.put("x", np.ones(4, "float32"))
    local_store.kernel("\ufeff" + OPENCL, "saxpy", SIGNATURES["saxpy"])(x, x, 2, 4, global_size=4)
    assert x.sum() == 12


def test_a_global_size_of_zero_does_nothing(store):
    out = store.put("out", np.ones(4, "int32"))
    version = out.version
    assert twin(store, "ids")(out, 1, 4, global_size=(4, 0)).elapsed == 0
    assert (out[...].tolist(), out.version) == ([1] * 4, version)


def test_scalars_arrive_exactly(store):
    out = store.create("out", 10, "float64")
    values = [-128, True, np.int64(-300), 2**32 - 1, -(2**53), 2**63 + 2048, 3, np.array(0.1), 1 - 2j]
    twin(store, "scalars")(out, *values, global_size=1)
    assert out[...].tolist() == [*values[:-1], 1, -2]


def test_a_list_arrives_as_an_array_of_pointers(store):
    rows = numbers(300, 8)
    store.put_many({str(n): row for n, row in enumerate(rows)})
    parts, result = [store[str(n)] for n in range(300)], store.create("sum", 8)
    total = twin(store, "total")
    total([*parts, parts[0]], 301, result, global_size=8)
    total([], 0, result, global_size=8)
    np.testing.assert_array_equal(result, rows.sum(0) + rows[0])


def test_a_written_list_commits_at_one_version(store):
    parts = [store.create(name, 8) for name in "abc"]
    twin(store, "bump_each")(parts, global_size=(8, 3)).wait()
    assert {part.version for part in parts} == {store.info().version}
    assert [part[...].tolist() for part in parts] == [[1] * 8, [2] * 8, [3] * 8]


def test_a_diff_is_an_argument_of_its_own(store):
    a = numbers(8)
    w, saxpy = store.put("w", a), twin(store, "saxpy")
    saxpy(w.diff, w, 5, 8, global_size=8)  # never written, so zeros
    saxpy(w, w.diff, 2, 8, global_size=8)
    twin(store, "bump_each")([w, w.diff], global_size=(8, 2))
    np.testing.assert_array_equal([w[...], w.diff[...]], [a + 1, 2 * a + 2])


def test_an_input_keeps_its_old_contents_while_the_same_tensor_is_written(store):
    x = store.put("x", np.arange(8, dtype="float32"))
    twin(store, "peek")(x, x, 1, global_size=4)
    assert x[...].tolist() == [1, 2, 3, 4, 0, 0, 0, 0]


def test_two_written_mentions_of_a_tensor_share_one_copy(store):
    x = store.put("x", np.ones(3, "float32"))
    twin(store, "poke")(x, x, 2, global_size=1)
    assert x[...].tolist() == [-1, 1, -1]


@pytest.mark.parametrize("count", [64, LENT])
def test_an_output_starts_from_zeros_in_reused_memory(store, count):
    x, out = store.put("x", np.ones(count, "float32")), store.put("out", np.ones(count, "float32"))
    store.put("secret", np.full(count, 7, "float32"))
    store.delete("secret")
    twin(store, "peek")(x, out, 0, global_size=4)
    assert out.sum() == 4


def test_padding_is_zero_afterwards(store):
    t = store.create("t", (1, 5, 1, 1), layout="NCHW4c")
    twin(store, "bump_each")([t], global_size=(8, 1))
    assert t.view().ravel().tolist() == [1, 1, 1, 1, 1, 0, 0, 0]


def test_any_byte_but_zero_is_stored_as_true(store):
    flags = store.create("flags", 3, "bool")
    twin(store, "mark")(flags, global_size=3)
    assert flags[...].view("uint8").tolist() == [0, 1, 1]


def test_empty_tensors_are_arguments_too(store):
    x, y = store.create("x", (0, 5)), store.create("y", 0)
    before = y.version
    twin(store, "saxpy")(x, y, 1, 0, global_size=8).wait()
    assert y.version > before


def test_views_and_copies_keep_the_old_contents_and_metadata_stays(store):
    y = store.put("y", np.ones(8, "float32"), metadata={"unit": "m"})
    view, copy = y.view(), store.copy("y", "copy")
    twin(store, "saxpy")(copy, y, 1, 8, global_size=8).wait()
    assert (y.sum(), view.sum(), copy.sum(), y.metadata) == (16, 8, 8, {"unit": "m"})


@pytest.mark.parametrize("count", [8, LENT])
def test_a_live_tensor_is_written_in_place(local_store, count):
    y = local_store.put("y", np.ones(count, "float32"), live=True)
    view = y.view()
    twin(local_store, "saxpy")(y, y, 2, count, global_size=count).wait()
    assert (view == 3).all()


@pytest.mark.parametrize("changed", [slice(None), slice(1, None, 3), slice(0)], ids=["all", "some", "none"])
def test_a_live_tensor_gets_each_element_that_the_kernel_changed(store, changed):
    a, b = np.zeros(300_000, "float32"), numbers(300_000)  # more than one piece
    a[changed] = 1
    y = store.put("y", b, live=True)
    twin(store, "saxpy")(store.put("x", a), y, 2, y.size, global_size=y.size)
    np.testing.assert_array_equal(y, b + 2 * a)


def test_writes_through_a_live_view_during_a_launch_are_kept(local_store, gated):
    y = local_store.create("y", 64, live=True)
    view = y.view()
    event = gated(local_store, y)
    for count in range(1, 51):  # before and after the server has copied it
        view[count] = count
        time.sleep(0.005)
    gated.open()
    event.wait()
    assert view[:52].tolist() == [1, *range(1, 51), 0]
