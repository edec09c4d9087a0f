"""The conformance suite for maps: every device gives NumPy's bits."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from tensorhold._common.tensor.index import parse_index, select
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.plan.map import Affine, plan_clear_padding, plan_gather, plan_reorder, plan_scatter
from tests import oracle
from tests.oracle import assert_same_bits, assert_same_values, noise, sample, stored

LAYOUTS = ["NCHW", "NHWC", "NCHW4c", "NCHW8c", "NCHW16c", "CNHW4c", "WHCN", "NHWC3w"]
MOVED = [np.dtype(kind) for kind in ("u1", "f2", "f4", "i8", "c16", "S5", "U3")]
shapes = st.tuples(st.integers(0, 3), st.integers(1, 37), st.integers(1, 5), st.integers(1, 19))
cuts = np.s_[:, ::-1, 1:, :-1, -2::-1, ::2, 4:, 2::-1]
crops = st.tuples(*[st.sampled_from(cuts)] * 4)


def spec_of(array, layout):
    """The spec of an NCHW array stored in `layout`."""
    return make_spec(array.dtype, array.shape, "NCHW").with_layout(layout)


def logical(array, layout):
    return stored(array, "NCHW", layout[:4])


def restored(array, layout):
    return stored(array, layout[:4], layout)


@settings(max_examples=200)
@given(shapes, st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS), st.sampled_from(MOVED))
def test_a_reorder_changes_no_bit_and_zeroes_the_padding(rig, shape, before, after, dtype):
    array = noise(shape, dtype)
    src, dst = spec_of(array, before), spec_of(array, after)
    result = rig.map(plan_reorder(src, dst), stored(array, "NCHW", before), dst)
    assert_same_bits(result, stored(array, "NCHW", after))


def test_a_transpose_of_long_rows_changes_no_bit(rig):
    array = noise((301, 290), "float32")
    src, dst = make_spec(array.dtype, array.shape), make_spec(array.dtype, array.shape[::-1])
    assert_same_bits(rig.map(plan_reorder(src, dst, (1, 0)), array, dst), array.T)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize("shape", [(3, 3, 301, 403), (2, 70, 83, 101), (1, 1031, 1, 1021)], ids=str)
def test_large_odd_tensors_reorder_between_the_common_layouts(rig, shape, dtype):
    array = noise(shape, dtype)
    route = ["NCHW", "NHWC", "NCHW4c", "NCHW", "NCHW16c", "NCHW8c", "NHWC", "NCHW"]
    for before, after in itertools.pairwise(route):
        src, dst = spec_of(array, before), spec_of(array, after)
        result = rig.map(plan_reorder(src, dst), stored(array, "NCHW", before), dst)
        assert_same_bits(result, stored(array, "NCHW", after))


def awkward(dtype):
    """Every value of a narrow type; of a wide one, random bits and the ties and edges of all the others."""
    if dtype.kind != "b" and dtype.itemsize == 1:
        return np.arange(256, dtype=np.uint8).view(dtype)
    edges = [0, 0.5, 1.5, 2.5, 127.5, 255.5, 448, 464, 465, 57344, 61440, 65504, 65519, 65520, np.inf, np.nan]
    edges += [2.0**power for power in (7, 15, 16, 31, 32, 63, 64, -9, -10, -16, -17, -24, -25, -133, -140)]
    edges += [(1 + 2.0**-bits) * (1 + nudge) for bits in (3, 4, 8, 11, 24) for nudge in (0, 2.0**-40)]
    edges += [2.0**40 + 2.0**32 + 1, 2.0**25 + 2.0**17 + 1]
    edges = oracle.cast(np.array([*edges, *(-edge for edge in edges)]), dtype)
    return np.concatenate([edges, noise((1500,), dtype), sample((500,), dtype)])


@pytest.mark.parametrize("before", oracle.NUMBERS, ids=str)
def test_casts_round_to_even_and_saturate(rig, before):
    values = awkward(before)
    for after in oracle.NUMBERS:
        src, dst = make_spec(before, values.shape), make_spec(after, values.shape)
        assert_same_values(rig.map(plan_reorder(src, dst), values, dst), oracle.cast(values, after))


@pytest.mark.parametrize("shape", [(2, 5, 3, 7), (4, 3, 299, 301), (2, 21, 131, 127)], ids=str)
@pytest.mark.parametrize(
    ("before", "after"), [("NHWC", "NCHW"), ("NHWC", "NCHW4c"), ("NCHW", "NHWC"), ("NCHW", "NCHW")]
)
@pytest.mark.parametrize(("source", "target"), [("uint8", "float32"), ("float32", "float16")])
def test_scale_and_bias_apply_per_channel_with_two_roundings(rig, shape, before, after, source, target):
    array = sample(shape, source)
    scale, bias = sample(shape[1], seed=1), sample(shape[1], seed=2)
    expected = (array.astype(np.float32) * scale[:, None, None] + bias[:, None, None]).astype(target)
    src, dst = spec_of(array, before), spec_of(expected, after)
    plan = plan_reorder(src, dst, None, Affine(scale, bias), before.index("C"))
    assert_same_bits(rig.map(plan, stored(array, "NCHW", before), dst), stored(expected, "NCHW", after))


def check_crop(rig, array, key, before, after):
    """`key` has a slice for each axis of the NCHW array. Returns the plan, which also scales each channel."""
    part = array[key]
    scale, bias = sample((2, part.shape[1]), seed=1)
    expected = part.astype(np.float32) * scale[:, None, None] + bias[:, None, None]
    src, dst = spec_of(array, before), spec_of(expected, after)
    picked = select(src.shape, tuple(key["NCHW".index(letter)] for letter in before[:4]))
    plan = plan_reorder(src, dst, None, Affine(scale, bias), before.index("C"), picked)
    assert_same_bits(rig.map(plan, stored(array, "NCHW", before), dst), stored(expected, "NCHW", after))
    return plan


@settings(max_examples=60)
@given(shapes, st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS), crops)
def test_a_reorder_crops_and_flips_between_any_layouts(rig, shape, before, after, key):
    check_crop(rig, sample(shape, "uint8"), key, before, after)


@pytest.mark.parametrize("size", [37, 1_200_003])
@pytest.mark.parametrize("dtype", ["int8", "uint64", "int64", "float32", "float64", "bfloat16"])
def test_arithmetic_in_place_is_exact_or_wraps_as_numpy_does(rig, dtype, size):
    data, other = sample(size, dtype), sample(size, dtype, seed=1)
    compute = np.dtype("float32" if dtype == "bfloat16" else dtype)
    spec, three = make_spec(data.dtype, data.shape), np.array([3], compute)
    scaled = rig.map(plan_reorder(spec, spec, None, Affine(three, -np.zeros_like(three))), data, None)
    assert_same_bits(scaled, (data.astype(compute) * three).astype(dtype))
    added = rig.map(plan_scatter(spec, spec, select(spec.shape), Affine(three, None)), other, data)
    assert_same_bits(added, (other.astype(compute) * three + data.astype(compute)).astype(dtype))


@pytest.mark.parametrize(
    ("combine", "dtype"), [("multiply", "int8"), ("multiply", "float16"), ("divide", "float32"), ("divide", "float64")]
)
def test_large_products_and_quotients_in_place_are_correctly_rounded(rig, combine, dtype):
    data, other = noise((200_003,), dtype), noise((200_003,), dtype, seed=1)
    spec, one = make_spec(data.dtype, data.shape), np.ones(1, "float32" if dtype == "float16" else dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, combine)(data, other)
    assert_same_values(rig.map(plan_reorder(spec, spec, None, Affine(one, None, combine)), other, data), expected)


@st.composite
def indexed(draw):
    layout, dtype = draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from(MOVED))
    array = logical(noise(draw(shapes), dtype), layout)
    if len(array) and draw(st.booleans()):
        rows = draw(st.lists(st.integers(-len(array), len(array) - 1), max_size=6))
        rest = draw(basic_indices(array.shape[1:], allow_ellipsis=False))
        return array, layout, (np.array(rows, int), *(rest if isinstance(rest, tuple) else (rest,)))
    return array, layout, draw(basic_indices(array.shape, allow_newaxis=True))


@settings(max_examples=200)
@given(indexed())
def test_gathers_and_scatters_touch_what_numpy_does(rig, case):
    array, layout, key = case
    spec = make_spec(array.dtype, array.shape, layout)
    picked = select(spec.shape, parse_index(key))
    dense = make_spec(array.dtype, picked.shape)
    result = rig.map(plan_gather(spec, picked, spec.dtype), restored(array, layout), dense)
    assert_same_bits(result, np.asarray(array[key], array.dtype))

    values = noise(picked.shape[len(picked.shape) // 2 :], array.dtype, seed=1)
    plan = plan_scatter(make_spec(values.dtype, values.shape), spec, picked)
    result = rig.map(plan, values, restored(array, layout))
    array[key] = values
    assert_same_bits(result, restored(array, layout))


@pytest.mark.parametrize("dtype", ["int32", "float32", "float16", "bfloat16"])
def test_repeated_rows_add_up_in_turn(rig, dtype):
    table, rows = sample((9, 70), dtype), np.array([3, 0, 3, 8, 3, -1])
    values = sample((6, 70), dtype, seed=1)
    two = np.array([2], dtype if dtype == "int32" else "float32")
    spec = make_spec(table.dtype, table.shape)
    plan = plan_scatter(make_spec(values.dtype, values.shape), spec, select(spec.shape, (rows,)), Affine(two, None))
    result = rig.map(plan, values, table)
    for row, addend in zip(rows, values, strict=True):
        table[row] = addend.astype(two.dtype) * two + table[row].astype(two.dtype)
    assert_same_bits(result, table)


@pytest.mark.parametrize("shape", [(3, 4, 5), (4, 5), (3, 1, 5), (5,)], ids=str)
@pytest.mark.parametrize("extent", [9, 12, 1000], ids=["repeated", "distinct", "sparse"])
def test_an_array_broadcasts_over_shuffled_rows(rig, shape, extent):
    table, values = sample((extent, 5)), sample(shape, seed=1)
    rows = np.random.default_rng(0).permutation(12).reshape(3, 4) % extent
    spec = make_spec(table.dtype, table.shape)
    result = rig.map(plan_scatter(make_spec(values.dtype, shape), spec, select(spec.shape, (rows,))), values, table)
    table[rows] = values
    assert_same_bits(result, table)


@pytest.mark.parametrize("dtype", MOVED, ids=str)
def test_clearing_the_padding_leaves_the_elements(rig, dtype):
    array = noise((2, 5, 3, 7), dtype)
    dirty = stored(array, "NCHW", "NCHW4c")
    dirty[:, 1, :, :, 1:] = noise((2, 3, 7, 3), dtype, seed=1)
    result = rig.map(plan_clear_padding(spec_of(array, "NCHW4c")), np.zeros(1, dtype), dirty)
    assert_same_bits(result, stored(array, "NCHW", "NCHW4c"))
