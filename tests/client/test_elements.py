"""Indexing and arithmetic in place."""

import concurrent.futures

import numpy as np
import pytest

import tensorhold as th
from tests.oracle import assert_same_bits, sample, stored
from tests.servers import python

KEYS = [1, (-1, 2), np.s_[:, ::-2, None, 1:], np.s_[..., 0], np.s_[[1, 0, 1], 3:], [[0], [1]], np.s_[5:1], (0, 4, 2, 3)]


@pytest.mark.parametrize("layout", ["NCHW", "NCHW4c", "NCHW3n"])
def test_indices_read_and_write_what_numpys_do(store, layout):
    values = sample((2, 5, 3, 4))
    tensor = store.put("t", values, layout="NCHW", store_as=layout)
    for seed, key in enumerate(KEYS):
        assert type(tensor[key]) is type(values[key])
        assert_same_bits(tensor[key], values[key])
        values[key] = tensor[key] = sample(values[key].shape[1:], "float64", seed)
        assert_same_bits(tensor.view(), stored(values, "NCHW", layout))


def test_what_is_read_is_the_callers_own(host_store):
    tensor = host_store.put("t", np.zeros((300, 300)))
    tensor[:][...] = 1
    assert tensor.asum() == 0


@pytest.mark.parametrize(
    ("key", "value", "error", "cause"),
    [
        (3, 0, th.OutOfRangeError, "index 3 is out of range for axis 0, of extent 3"),
        ((0, -5), 0, th.OutOfRangeError, "index -5 is out of range for axis 1"),
        (1 << 80, 0, th.OutOfRangeError, "out of range"),
        ([0, 1, 9], 0, th.OutOfRangeError, "index 9"),
        (np.array([2**64 - 1], np.uint64), 0, th.OutOfRangeError, "out of range"),
        ((0, 0, 0), 0, th.OutOfRangeError, "too many"),
        (np.s_[::0], 0, th.InvalidArgumentError, "step cannot be 0"),
        (np.s_[:, [0]], 0, th.InvalidArgumentError, "only stand first"),
        ([True, False], 0, th.OutOfRangeError, "the mask has 2 values"),
        (0.5, 0, th.InvalidArgumentError, "float64"),
        (0, [1, 2], th.InvalidArgumentError, r"\(2,\) does not broadcast to shape \(4,\)"),
        (0, [1, 2, 3, 256], th.InvalidArgumentError, "256 overflows uint8"),
        (0, -1, th.InvalidArgumentError, "-1 overflows uint8"),
        (0, 1.5, th.InvalidArgumentError, "fractions"),
        (0, "a", th.InvalidArgumentError, "U1"),
    ],
)
def test_a_bad_assignment_is_refused_before_anything_is_written(host_store, key, value, error, cause):
    tensor = host_store.put("t", np.full((3, 4), 7, np.uint8))
    version = tensor.version
    with pytest.raises(error, match=cause):
        tensor[key] = value
    assert (host_store.get("t", if_version=version) == 7).all()


@pytest.mark.slow
def test_a_few_rows_of_a_table_need_no_room_for_a_copy_of_it(device, transport):
    with th.embedded(device=device, memory="96MiB", transport=transport) as store:
        table = store.create("table", (20_000, 1024))
        table[[5, 19_999]] = np.ones((2, 1024))
        table.add_(2, index=[5, 7]).scale_(2).update_()
        assert table[[7, 5, -1, 0], 0].tolist() == [4, 6, 2, 0]
        assert table.diff[:2].shape == (2, 1024)


def test_readers_of_a_few_rows_do_not_make_a_writer_copy_the_table():
    with th.embedded(device="cpu", memory="600MiB") as store, concurrent.futures.ThreadPoolExecutor(3) as pool:
        table = store.create("table", (1 << 17, 1024))
        readers = [pool.submit(lambda: {len(np.unique(table[:9])) for _ in range(300)}) for _ in range(3)]
        for _ in range(300):
            table.add_(1, index=np.s_[:9])
        assert [reader.result() for reader in readers] == [{1}] * 3


def test_arithmetic_follows_numpys_rules_in_place(store):
    for dtype in ("float32", "float16", "float64", "int64", "uint8"):
        values, other = sample((3, 4), dtype), sample(4, dtype, seed=1)
        factor = 3 if values.dtype.kind in "iu" else 0.1
        tensor = store.put("t", values).scale_(factor).add_(other, alpha=2).add_(5)
        values *= factor
        values += 2 * other
        values += 5
        assert_same_bits(tensor.copy_to_host(), values)
    assert store.put("t", [0]).fill_(2**62 + 1).add_(2)[0] == 2**62 + 3
    assert store.put("t", [True, False, False]).add_([False, True, False]).copy_to_host().tolist() == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t.scale_(0.5), "takes integers and not 0.5"),
        (lambda t: t.fill_(128), "128 overflows int8"),
        (lambda t: t.add_(1, alpha=300), "300 overflows int8"),
        (lambda t: t.add_(np.ones(2)), "fractions"),
        (lambda t: t.add_([1, 2, 3]), "does not broadcast"),
        (lambda t: t.update_(0.1), "takes integers"),
        (lambda t: t.scale_("2"), "a str stands where a real number"),
    ],
)
def test_bad_arithmetic_is_refused_before_anything_is_written(host_store, call, cause):
    tensor = host_store.put("t", np.array([1, 2], np.int8))
    with pytest.raises(th.InvalidArgumentError, match=cause):
        call(tensor)
    assert host_store.get("t", if_version=tensor.version).tolist() == [1, 2]


def test_repeated_rows_add_up(store):
    table = store.create("t", (4, 2), "int32").add_([[1, 1], [2, 2], [4, 4]], alpha=-1, index=[3, 0, 3])
    assert table[:, 0].tolist() == [-2, 0, 0, -5]


def test_another_tensor_adds_by_its_letters_from_any_device(store):
    values = sample((2, 3, 3, 3))
    tensor = store.put("t", values, layout="NCHW", store_as="NC4HW4")
    other = store.put("u", values, layout="NCHW", store_as="NHWC", device="cpu")
    assert_same_bits(tensor.add_(other).add_(tensor).copy_to_host(), 4 * values)
    live = store.put("live", np.arange(3), live=True)
    assert live.add_(live, index=[2, 0, 1]).copy_to_host().tolist() == [1, 3, 2]


def test_the_diff_shares_the_version_and_follows_the_tensor(store):
    values = sample((1, 2, 3, 5))
    tensor = store.put("t", values, layout="NHWC")
    assert not tensor.diff.view().any()
    assert tensor.diff.copy_from_host(values * 2).version == tensor.version == store["t"].version
    tensor.reorder_("NC4HW4", dtype="float64", scale=4)
    nchw = stored(values, "NHWC", "NCHW").astype(float)
    assert_same_bits(tensor.diff.copy_to_host(), nchw * 2)
    assert_same_bits(tensor.update_(0.5).copy_to_host(), nchw * 3)
    assert_same_bits(tensor.reorder_("NCHW").reshape_(-1).update_(zero_diff=True).copy_to_host(), nchw.ravel())
    assert tensor.diff.asum() == 0


def test_text_is_stored_sliced_and_reordered(store):
    words = np.array([["ab", "é"], ["猫猫猫", ""]])
    tensor = store.put("t", words, layout="NC", store_as="NC4c")
    tensor[0, 1] = "xy"
    assert tensor.reorder("CN").copy_to_host().tolist() == [["ab", "猫猫猫"], ["xy", ""]]
    with pytest.raises(th.InvalidArgumentError, match="length 4 overflows U3"):
        tensor.fill_("four")
    assert store.create("s", 2, "S4").fill_(b"hi").copy_to_host().tolist() == [b"hi", b"hi"]
    assert store.create("c", 1, "complex64").fill_(2)[0] == 2


def test_a_copy_shares_memory_until_one_side_is_written(store, device):
    first = store.put("a", np.ones(1000), metadata={"k": "v"})
    second = store.copy("a", "b")
    assert (second.metadata, store.info().devices[device].held) == ({"k": "v"}, 8000)
    second.scale_(2)
    assert (first.sum(), second.sum(), store.info().devices[device].held) == (1000, 2000, 16000)
    assert store.rename("b", "a").sum() == 2000
    assert list(store) == ["a"]


@pytest.mark.slow
def test_four_processes_fit_a_linear_model_and_lose_no_gradient(store):
    worker = """
        store, rng = th.connect(sys.argv[1], transport=sys.argv[2]), np.random.default_rng(int(sys.argv[3]))
        weights = store["weights"]
        for _ in range(40):
            x = rng.standard_normal((32, 3))
            error = x @ (weights[:3] - [2, -3, 0.5])
            weights.diff.add_([*(x.T @ error / 32), -8])  # the last weight counts the gradients
            weights.update_(1 / 8, zero_diff=True)
    """
    weights = store.create("weights", 4, "float64")
    workers = [python(worker, store.address, store.transport, seed) for seed in range(4)]
    assert [worker.communicate() and worker.returncode for worker in workers] == [0] * 4
    np.testing.assert_allclose(weights[:3], [2, -3, 0.5], atol=1e-3)
    assert weights[3] == 4 * 40


def test_a_scalar_is_multiplied_by_alpha_before_it_is_rounded(host_store):
    assert host_store.create("t", 1, "float16").add_(1e5, alpha=1e-3)[0] == 100


def test_pythons_own_values_are_read_as_suits_the_tensor(host_store):
    assert host_store.create("u", 2, "uint64").assign_(..., [2**63 + 1, 1])[0] == 2**63 + 1
    assert host_store.put("b", b"abc").copy_from_host(b"xyz").copy_to_host().tobytes() == b"xyz"


def test_an_index_may_have_as_many_rows_as_the_limit_says(host_store):
    values = sample(1000, "uint8")
    rows = np.arange(host_store.info().limits["index_rows"]) % 2000 - 1000
    assert_same_bits(host_store.put("t", values)[rows], values[rows])
