"""The conformance suite for reductions: every device gives NumPy's values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.plan.reduce import plan_reduce
from tests import oracle
from tests.oracle import OPS, assert_close, assert_same_bits, sample, stored


def reduced(rig, array, op, axes=None, layout=None):
    spec = make_spec(array.dtype, array.shape, layout)
    data = stored(array, layout[: array.ndim], layout) if layout else array
    return rig.reduce(plan_reduce(spec, op, axes), data)


def check(rig, array, op, axes=None, layout=None):
    expected = oracle.reduce(array, op, axes)
    scale = 0.0
    if op in ("sum", "mean"):
        scale = float(np.nan_to_num(oracle.reduce(np.abs(array.astype(float)), op, axes), posinf=0).max(initial=0))
    assert_close(reduced(rig, array, op, axes, layout)[0], expected, scale)


def factors(array):
    """Values whose product neither overflows nor vanishes."""
    return np.where(array > 0, 1, -1).astype(array.dtype) if array.dtype in oracle.FLOATS else array | 1


@pytest.mark.parametrize("dtype", oracle.NUMBERS, ids=str)
def test_every_op_on_every_type_gives_numpys_value_and_dtype(rig, dtype):
    array = sample((5, 7), dtype)
    for op in OPS:
        check(rig, array, op, (1,))
        check(rig, array, op, (0,))


@settings(max_examples=200)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 19), st.integers(1, 4), st.integers(1, 5)),
    st.sampled_from(["NCHW", "NCHW4c", "NCHW8c", "NCHW3w"]),
    st.sets(st.integers(0, 3)),
    st.sampled_from(OPS),
)
def test_any_axes_of_any_layout_reduce_without_the_padding(rig, shape, layout, axes, op):
    ties = np.round(sample(shape) / 3) + 5
    check(rig, factors(ties - 5) if op == "prod" else ties, op, tuple(sorted(axes)), layout)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "uint8"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1_300_021,), None),
        ((9, 5, 30011), (0, 2)),
        ((400_009, 3), (0,)),
        ((300_007, 5), (1,)),
        ((7, 200_003), (0,)),
    ],
    ids=["whole", "per channel", "few columns", "short rows", "many columns"],
)
def test_large_odd_tensors_reduce(rig, shape, axes, dtype):
    array = sample(shape, dtype)
    for op in OPS:
        check(rig, factors(array) if op == "prod" else array, op, axes)


@pytest.mark.parametrize("length", [50, 400_001])
@pytest.mark.parametrize("axis", [0, 1])
def test_nans_and_infinities_follow_numpy_and_stats_counts_them(rig, length, axis):
    array = sample((5, length))
    array[0, [7, -2]], array[1, -1], array[2, [3, 4]], array[3] = np.nan, np.inf, (np.inf, -np.inf), np.nan
    array = array if axis else array.T.copy()
    for op in OPS:
        check(rig, np.where(np.isfinite(array), 1, array) if op == "prod" else array, op, (axis,))
    least, most, mean, std, nans, infs = reduced(rig, array, "stats", (axis,))
    finite = np.ma.masked_invalid(array.astype(float))
    for result, op in ((least, "min"), (most, "max"), (mean, "mean"), (std, "std")):
        assert_close(result, getattr(finite, op)(axis).filled(np.nan).astype(np.float32), scale=1)
    assert (nans.tolist(), infs.tolist()) == ([2, 0, 0, length, 0], [0, 1, 2, 0, 0])


def test_stats_of_integers_keep_exact_extremes(rig):
    array = sample((3, 1000), "int64")
    least, most, mean, std, nans, infs = reduced(rig, array, "stats", (1,))
    assert_same_bits([least, most], [array.min(1), array.max(1)])
    assert_close(np.array([mean, std]), np.array([array.mean(1), array.std(1)]), scale=2.0**63)
    assert not nans.any()
    assert not infs.any()


@pytest.mark.parametrize("axes", [None, (0,), (1,)])
def test_long_sums_stay_accurate_and_variance_does_not_cancel(rig, axes):
    check(rig, np.full((1 << 21, 2), 0.1, np.float32), "sum", axes)
    far = sample((1 << 19, 4)) + np.float32(1e6)
    far[0] = 0 if axes is None else far[0]
    check(rig, far, "var", axes)
    check(rig, np.array([[255, 200], [254, 200], [255, 201]], np.uint8), "var", axes)
    farther = sample((1 << 19, 4), "float64") + 1e9
    np.testing.assert_allclose(reduced(rig, farther, "var", axes)[0], farther.var(axes), rtol=1e-6)


def test_subnormals_count(rig):
    check(rig, np.full(1_100_000, 1e-42, np.float32), "sum")
    check(rig, np.array([0, 1e-44, 0], np.float32), "argmax")


def test_the_same_input_gives_the_same_bits(rig):
    array = sample((3, 700_001), "float64")
    first, *others = (reduced(rig, array, "sum", (1,))[0] for _ in range(4))
    assert_same_bits(others, [first] * 3)
