import warnings

import numpy as np
import pytest

import tensorhold as th
from tests import oracle
from tests.oracle import OPS, assert_close, assert_same_bits, sample


def test_every_op_takes_axes_as_numbers_or_letters(store):
    values = sample((2, 5, 3, 2)) / 3
    tensor = store.put("t", values, layout="NCHW", store_as="NC4HW4")
    for op in OPS:
        for given, axis in [(None, None), (-3, 1), ("nhw", (0, 2, 3)), (("W", "C"), (1, 3)), ((), ())]:
            assert_close(getattr(tensor, op)(given), oracle.reduce(values, op, axis), scale=10)
    assert_close(tensor.std("HW", keepdims=True, ddof=1), oracle.reduce(values, "std", (2, 3), True, ddof=1))
    assert isinstance(tensor.sum(), np.float32)


def test_a_result_can_stay_on_the_server_with_the_letters_that_are_left(store, device):
    values = sample((2, 3, 4), "int16")
    result = store.put("t", values, layout="NCW").reduce("SUM", "W", into="sums", ttl=60)
    assert (result.name, result.layout, result.device) == ("sums", "NC", device)
    assert_same_bits(store.get("sums"), values.sum(2))


def test_a_result_larger_than_a_message_arrives(store):
    values = sample((2, 700_001), "uint8")
    assert_same_bits(store.put("t", values).sum(0), values.sum(0))


def test_empty_tensors_follow_numpy(store):
    values = np.zeros((0, 3), np.float32)
    tensor = store.put("t", values)
    with warnings.catch_warnings(action="ignore"):
        for op in ("sum", "prod", "mean", "var", "asum"):
            assert_close(tensor.reduce(op, 0), oracle.reduce(values, op, 0))
    assert tensor.max(1).shape == (0,)
    assert np.isnan(tensor.stats().min)
    with pytest.raises(ValueError, match="no elements"):
        tensor.argmax(0)


def test_stats_describe_the_finite_values_and_count_the_rest(store):
    tensor = store.put("t", np.array([[1, np.nan, 3], [np.inf, 5, -np.inf]], np.float16))
    assert tensor.stats() == pytest.approx((1, 5, 3, np.std([1, 3, 5]), 1, 2))
    assert tensor.stats(1).mean.tolist() == [2, 5]


def test_numpy_functions_reach_the_server(host_store):
    values = sample((3, 4))
    tensor = host_store.put("t", values)
    assert_same_bits(np.asarray(tensor), values)
    assert_same_bits(np.sum(tensor, dtype=np.float64), values.sum(dtype=np.float64))
    assert_same_bits(np.stack([tensor, tensor])[1], values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(th.Tensor, "copy_to_host", None)
        for op in set(OPS) - {"asum", "sumsq"}:
            assert_close(getattr(np, op)(tensor, axis=1), oracle.reduce(values, op, 1), scale=10)
        assert_close(np.var(tensor, ddof=1), oracle.reduce(values, "var", ddof=1))
        assert (np.shape(tensor), np.ndim(tensor), np.size(tensor), len(tensor)) == ((3, 4), 2, 12, 3)


def test_what_cannot_be_reduced_is_refused(host_store):
    with pytest.raises(th.InvalidArgumentError, match="not computed on"):
        host_store.put("t", ["a"]).max()
    with pytest.raises(th.OutOfRangeError, match="axis 1 is out of range"):
        host_store.put("t", [1]).sum(1)
