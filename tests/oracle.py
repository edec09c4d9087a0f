"""What the right answers are, worked out with plain NumPy and Python, apart from the product's code."""

import math

import ml_dtypes
import numpy as np

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
NARROW_FLOATS = [
    np.dtype(kind) for kind in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
]
FLOATS = [np.dtype(np.float32), np.dtype(np.float64), *NARROW_FLOATS]
NUMBERS = [np.dtype(bool), *INTEGERS, *FLOATS]
STORED_ONLY = [np.dtype(kind) for kind in ("complex64", "complex128", "U3", "S5")]
OPS = ["sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "asum", "sumsq"]


def sample(shape, dtype="float32", seed=0):
    """Ordinary values: no NaN, and the whole range of an integer type."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    if dtype.kind in "US":
        return np.asarray(rng.integers(0, 999, shape)).astype(dtype)
    values = rng.standard_normal(shape, np.float32) * 3
    return np.asarray(values * (1 - 2j) if dtype.kind == "c" else values).astype(dtype)


def noise(shape, dtype, seed=0):
    """Random bits: NaNs with payloads, infinities and subnormals among them."""
    dtype = np.dtype(dtype)
    if dtype.kind in "bUS":
        return sample(shape, dtype, seed)
    raw = np.random.default_rng(seed).bytes(math.prod(shape) * dtype.itemsize)
    return np.frombuffer(raw, np.uint8).view(dtype).reshape(shape).copy()


def stored(array, letters, layout):
    """`array`, whose axes are `letters`, in the storage form of a layout such as NHWC or NCHW4c."""
    order = layout[: len(letters)]
    array = array.transpose([letters.index(letter) for letter in order])
    if layout == order:
        return array.copy()
    axis, block = order.index(layout[-1].upper()), int(layout[len(order) : -1])
    shape = list(array.shape)
    shape[axis] = -(-shape[axis] // block) * block
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    shape[axis : axis + 1] = shape[axis] // block, block
    return np.moveaxis(padded.reshape(shape), axis + 1, -1).copy()


def cast(array, dtype):
    dtype = np.dtype(dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        if array.dtype in NARROW_FLOATS:
            array = array.astype(np.float32)
        if dtype.kind not in "iu":
            return array.astype(dtype)
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    values = [0 if x != x else round(max(least, min(most, x))) for x in array.ravel().tolist()]
    return np.array(values, dtype).reshape(array.shape)


@np.errstate(all="ignore")
def reduce(array, op, axis=None, keepdims=False, **options):
    """NumPy's answer, computed in float64 and given in the dtype that tensorhold promises."""
    is_float = array.dtype in FLOATS
    values = array.astype(np.float64) if is_float or op in ("asum", "sumsq") else array
    if op in ("asum", "sumsq"):
        op, values = "sum", np.abs(values) if op == "asum" else np.square(values)
    if op.startswith("arg") and isinstance(axis, tuple):
        kept = [i for i in range(array.ndim) if i not in axis]
        flat = values.transpose(kept + sorted(axis))
        flat = flat.reshape(*flat.shape[: len(kept)], math.prod(flat.shape[len(kept) :]))
        result = getattr(np, op)(flat, -1)
        return np.expand_dims(result, axis) if keepdims else np.asarray(result)
    result = np.asarray(getattr(np, op)(values, axis, keepdims=keepdims, **options))
    narrow = is_float and array.dtype != np.float64 and not op.startswith("arg")
    return result.astype(np.float32) if narrow else result


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("equal values with different bits")


def assert_same_values(actual, expected):
    """The same bits, except that any NaN stands for any other."""
    actual, expected = np.array(actual), np.array(expected)
    if expected.dtype in FLOATS and actual.dtype == expected.dtype:
        for array in (actual, expected):
            array[array != array] = np.nan
    assert_same_bits(actual, expected)


def assert_close(actual, expected, scale=0.0):
    """For sums and moments: `scale` is the magnitude that rounding errors are relative to."""
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        tolerance = 1e-6 if expected.dtype == np.float32 else 1e-11
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
