"""A Tensor as a Python object: operators, truth and masks, beside NumPy's own."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorhold as th
from tests.oracle import assert_same_bits, sample, stored

ON_THE_SERVER = [operator.iadd, operator.isub, operator.imul, operator.itruediv]
ON_INTEGERS = [operator.iand, operator.ior, operator.ixor, operator.ilshift, operator.irshift]
IN_AN_EDIT = [operator.ifloordiv, operator.imod, operator.ipow, *ON_INTEGERS]
BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt le gt ge eq ne".split()  # noqa: SIM905


@pytest.mark.parametrize("operation", ON_THE_SERVER)
def test_an_operator_in_place_is_one_commit_with_numpys_bits(store, operation):
    values, other = sample((3, 4)), sample((3, 4), seed=1)
    tensor = store.put("t", values, metadata={"k": "v"})
    operands = [0.1, 3, True, np.float64(0.1), other, other[0].astype("f8"), [1, 2, 3, 4], store.put("u", other)]
    with store.watch("t") as commits:
        for x in operands:
            assert operation(tensor, x) is tensor
            assert next(commits).version == tensor.version
            assert_same_bits(store.get("t"), operation(values, np.asarray(x) if isinstance(x, th.Tensor) else x))
    assert tensor.metadata == {"k": "v"}


@pytest.mark.parametrize(
    ("method", "operation"), [("sub_", operator.isub), ("mul_", operator.imul), ("div_", operator.itruediv)]
)
def test_a_method_does_what_its_operator_does_and_may_be_conditional(host_store, method, operation):
    values, other = sample((3, 4)), sample((3, 4), seed=1)
    tensor = host_store.put("t", values)
    for x, array in [(3, 3), (other, other), (host_store.put("u", other), other)]:
        before = tensor.version
        assert getattr(tensor, method)(x, if_version=before) is tensor
        with pytest.raises(th.VersionConflictError):
            getattr(tensor, method)(x, if_version=before)
        assert_same_bits(host_store.get("t"), operation(values, array))


def test_exists_is_in_as_a_method(host_store):
    host_store.put("a/b", 1)
    assert [host_store.exists(name) for name in ("a/b", "a/", "b")] == [True, False, False]
    host_store.delete("a/b")
    assert not host_store.exists("a/b")


def test_assigning_one_element_by_method_counts_in_nchw_order(host_store):
    values = sample((2, 3, 4, 5))
    tensor = host_store.put("t", values, layout="NHWC")
    tensor.at.assign_((1, 4, 2, 3), 7)
    tensor.at.assign_((4, 0, 1), 8)
    with pytest.raises(th.OutOfRangeError):
        tensor.at.assign_((0, 0, 3, 0), 9)
    values[1, 2, 3, 4], values[0, 0, 1, 4] = 7, 8
    assert_same_bits(host_store.get("t"), values)


def test_the_other_operators_in_place_change_the_store_too(store):
    values = np.arange(1, 31).reshape(1, 5, 2, 3)
    per_channel = np.array([1, 2, 3, 2, 1])
    by_letter = store.put("c", per_channel, layout="C")
    for operation in IN_AN_EDIT:
        tensor = store.put("t", values, layout="NCHW", store_as="NCHW4c")
        assert operation(operation(tensor, 3), by_letter) is tensor
        expected = operation(operation(values.copy(), 3), per_channel[:, None, None])
        assert_same_bits(tensor.view(), stored(expected, "NCHW", "NCHW4c"))
    square = store.put("t", [[1j, 2], [3, 4]])
    square @= [[0, 1], [1, 0]]
    square += 1j
    assert store.get("t").tolist() == [[2 + 1j, 2j], [4 + 1j, 3 + 1j]]


def test_what_numpy_refuses_in_place_changes_nothing(host_store):
    tensor = host_store.put("t", np.ones(3, np.int32))
    version = tensor.version
    for operation, x in [
        (operator.iadd, 0.5),
        (operator.itruediv, 2),
        (operator.imul, np.ones((2, 3), np.int32)),
        (operator.ifloordiv, 0.5),
        (operator.iand, [1, 2]),
        (operator.isub, "text"),
    ]:
        with pytest.raises(th.InvalidArgumentError, match="'t'"):
            operation(tensor, x)
    assert host_store.get("t", if_version=version).tolist() == [1, 1, 1]


def test_augmented_assignment_to_a_name_or_a_diff_is_that_one_change(host_store):
    tensor = host_store.put("t", np.ones(2), live=True)
    with host_store.watch("t") as commits:
        tensor.diff += 2
        host_store["t"] *= 3
        tensor[0] += 1
        versions = [next(commits).version for _ in range(3)]
    assert versions[-1] == host_store["t"].version
    assert (host_store["t"].live, tensor[:].tolist(), tensor.diff[:].tolist()) == (True, [4, 3], [2, 2])
    tensor.diff = [5, 6]
    host_store["t"] = tensor.diff
    assert host_store.get("t").tolist() == [5, 6]


def test_no_update_is_lost_between_threads(host_store):
    host_store.put_many({"sum": 0, "bits": 0})

    def work(bit):
        host_store["sum"] += 1
        host_store["bits"] |= 1 << bit

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))
    assert (int(host_store["sum"]), int(host_store["bits"])) == (24, 2**24 - 1)


def test_the_operators_give_what_they_give_on_the_array(local_store):
    values, other = np.array([[1, 2], [3, 4]]), np.array([[2, 2], [1, 5]])
    tensor, second = local_store.put("t", values), local_store.put("u", other)
    for operation in (getattr(operator, name) for name in BINARY):
        for left, right in [(tensor, second), (tensor, other.tolist()), (values.tolist(), second), (values, second)]:
            assert_same_bits(operation(left, right), operation(values, other))
    for operation in (operator.neg, operator.pos, operator.invert, abs):
        assert_same_bits(operation(tensor), operation(values))
    assert_same_bits(np.stack(divmod(7, tensor)), np.stack(divmod(7, values)))
    assert (3 in tensor, 5 in tensor) == (True, False)
    assert len({tensor, tensor, local_store["t"]}) == 2


def test_one_element_is_a_number_and_a_truth_value(host_store):
    tensor = host_store.put("t", 2)
    assert (bool(tensor), int(tensor), float(tensor), complex(tensor), tensor.item(), "abc"[tensor]) == (
        1,
        *[2] * 4,
        "c",
    )
    many = host_store.put("t", [1, 2])
    for convert in (bool, int, float, operator.index, th.Tensor.item):
        for handle in (tensor, many):
            with pytest.raises((ValueError, TypeError), match=r"ambiguous|scalar"):
                convert(handle)
    assert many.item(1) == 2
    host_store.put("t", False)
    assert not many


def test_a_mask_picks_rows(store):
    values, mask = sample((4, 3)), np.array([True, False, False, True])
    tensor = store.put("t", values)
    for key in (mask, mask.tolist(), store.put("mask", mask), ~mask & mask):
        assert_same_bits(tensor[key], values[np.asarray(key)])
    tensor[mask, 1:] = values[mask, 1:] = 7
    tensor.add_(1, index=~mask)
    values[~mask] += 1
    assert_same_bits(tensor.copy_to_host(), values)


def test_any_other_mask_is_refused_with_advice_that_works(host_store):
    values = np.arange(12).reshape(4, 3)
    tensor = host_store.put("t", values)
    for key in (values < 2, np.s_[:, [True, False, True]], True):
        with pytest.raises(th.InvalidArgumentError, match=r"np.asarray\(t\)\[index\].*t.edit\(\) as a: a\[index\]"):
            tensor[key] = -1
    host_store["t"].resize_((5, 3))
    with pytest.raises(th.OutOfRangeError, match=r"'t': it has shape \(5, 3\), and the mask has 4 values"):
        tensor[np.ones(4, bool)] = -1
    assert tensor.min() == 0
