"""The CPU's kernels give the oracle's answers. Here they take tensors of any size, and NumPy takes none."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorhold._common.tensor.index import parse_index, select
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices import cpu
from tensorhold_server.devices.base import Span
from tensorhold_server.devices.cpu import CpuDevice, general
from tensorhold_server.devices.cpu.tuned_reduce import fit_finished
from tensorhold_server.plan.map import Affine, plan_gather, plan_reorder, plan_scatter
from tensorhold_server.plan.reduce import plan_reduce
from tests import oracle
from tests.devices import test_maps, test_reductions
from tests.devices.conftest import Rig, waiting
from tests.oracle import assert_close, assert_same_bits, assert_same_values, noise, sample, stored

LAYOUTS = st.sampled_from(["NCHW", "NHWC", "NCHW4c", "NCHW16c"])
shapes = st.tuples(st.integers(1, 3), st.sampled_from([3, 4, 7, 37, 70]), st.integers(4, 9), st.integers(17, 40))


@pytest.fixture(scope="module")
def device():
    device = CpuDevice()
    device.tuned_from = 1
    device.kernels.get_if_ready = waiting(device.kernels)
    return device


@pytest.fixture
def rig(device, monkeypatch):
    monkeypatch.delattr(general, "map_box")
    monkeypatch.delattr(general, "reduce")
    rig = Rig(device)
    yield rig
    rig.release()


# The conformance suite's cases may run on NumPy while their kernels compile.
test_scale_and_bias_round_twice = test_maps.test_scale_and_bias_apply_per_channel_with_two_roundings
test_arithmetic_in_place = test_maps.test_arithmetic_in_place_is_exact_or_wraps_as_numpy_does
test_products_and_quotients = test_maps.test_large_products_and_quotients_in_place_are_correctly_rounded
test_repeated_rows_add_up_in_turn = test_maps.test_repeated_rows_add_up_in_turn
test_nans_and_infinities = test_reductions.test_nans_and_infinities_follow_numpy_and_stats_counts_them


@pytest.mark.parametrize(("shape", "dtype"), [((3, 3, 301, 403), "uint8"), ((2, 70, 83, 101), "float32")], ids=str)
def test_large_odd_tensors_reorder_on_several_threads(rig, shape, dtype):
    test_maps.test_large_odd_tensors_reorder_between_the_common_layouts(rig, shape, dtype)


@settings(max_examples=12)
@given(shapes, LAYOUTS, LAYOUTS, st.sampled_from(["u1", "f2", "f4", "f8"]))
def test_odd_shapes_reorder_bit_for_bit(rig, shape, before, after, dtype):
    array = noise(shape, dtype)
    src, dst = test_maps.spec_of(array, before), test_maps.spec_of(array, after)
    result = rig.map(plan_reorder(src, dst), stored(array, "NCHW", before), dst)
    assert_same_bits(result, stored(array, "NCHW", after))


@pytest.mark.parametrize(
    ("key", "after"),
    [(np.s_[:, ::-1, 3:8, 7:231], "NCHW"), (np.s_[:, ::-1, 3:8, 7:231], "NCHW4c"), (np.s_[:, :, ::-1, ::-1], "NCHW")],
)
def test_crops_and_flips_run_on_the_kernels(rig, key, after):
    test_maps.check_crop(rig, sample((2, 3, 9, 250), "uint8"), key, "NHWC", after)


@pytest.mark.parametrize(("shape", "after"), [((1, 2048, 32, 64), "NHWC"), ((1, 3, 1201, 1203), "NCHW4c")], ids=str)
def test_results_too_large_for_the_cache_stream_past_it(rig, shape, after):
    array = noise(shape, "f4")
    src, dst = test_maps.spec_of(array, "NCHW"), test_maps.spec_of(array, after)
    assert_same_bits(rig.map(plan_reorder(src, dst), array, dst), stored(array, "NCHW", after))
    assert any(getattr(key, "streams", False) for key in rig.device.kernels.ready)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        *(("float32", dtype.name) for dtype in oracle.NUMBERS),
        *((dtype.name, "float32") for dtype in oracle.NARROW_FLOATS),
        *[
            ("bool", "int16"),
            ("int64", "uint8"),
            ("uint64", "int32"),
            ("int32", "float16"),
            ("float64", "int8"),
        ],
    ],
)
def test_casts_round_to_even_and_saturate(rig, before, after):
    values, after = test_maps.awkward(np.dtype(before)), np.dtype(after)
    src, dst = make_spec(values.dtype, values.shape), make_spec(after, values.shape)
    assert_same_values(rig.map(plan_reorder(src, dst), values, dst), oracle.cast(values, after))


@pytest.mark.parametrize(
    "key",
    [np.s_[::2, 3:-4], np.s_[:, ::-1], np.s_[1:, ::3], np.s_[:, 5], (np.array([8, 0, 60, 3]), np.s_[1:])],
    ids=["window", "reversed", "strided", "column", "rows"],
)
def test_gathers_and_fills_touch_what_numpy_does(rig, key):
    array = noise((61, 131), "f4")
    spec = make_spec(array.dtype, array.shape)
    picked = select(spec.shape, parse_index(key))
    result = rig.map(plan_gather(spec, picked, spec.dtype), array, make_spec(spec.dtype, picked.shape))
    assert_same_bits(result, array[key])
    result = rig.map(plan_scatter(make_spec(spec.dtype, ()), spec, picked), np.float32(7), array)
    array[key] = 7
    assert_same_bits(result, array)


def test_threads_never_share_a_row_that_is_added_to_many_times(rig):
    rows = np.random.default_rng(0).zipf(1.5, 60_000) % 50
    table, values = sample((50, 70)), sample((len(rows), 70), seed=1)
    src, dst = make_spec(values.dtype, values.shape), make_spec(table.dtype, table.shape)
    plan = plan_scatter(src, dst, select(dst.shape, (rows,)), Affine(np.ones(1, "f4"), None))
    result = rig.map(plan, values, table)
    np.add.at(table, rows, values)
    assert_same_bits(result, table)


@pytest.mark.slow
@settings(max_examples=24)
@given(
    shapes,
    LAYOUTS,
    st.sampled_from([(0, 1, 2, 3), (0, 2, 3), (0, 1, 2), (1,), (3,)]),
    st.sampled_from([*oracle.OPS, "stats"]),
    st.sampled_from(oracle.NUMBERS),
)
def test_odd_shapes_of_any_type_reduce(rig, shape, layout, axes, op, dtype):
    array = test_maps.logical(sample(shape, dtype), layout)
    if op != "stats":
        odd = array if dtype.kind == "b" or op != "prod" else test_reductions.factors(array)
        test_reductions.check(rig, odd, op, axes, layout)
        return
    *results, nans, infs = test_reductions.reduced(rig, array, op, axes, layout)
    for result, each in zip(results, ["min", "max", "mean", "std"], strict=True):
        assert_close(result, oracle.reduce(array, each, axes), np.abs(array.astype(float)).max())
    assert not (nans | infs).any()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("value", "op"), [(np.uint8(255), "sumsq"), (np.int16(-32768), "asum")])
def test_narrow_accumulators_hold_the_greatest_values(rig, value, op, axis):
    array = np.full((1_100_000, 20), value)
    test_reductions.check(rig, array if axis == 0 else array.reshape(20, -1), op, (axis,))


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "axes"),
    [
        ("sum", "float32", (3, 20_001), (0,)),
        ("mean", "int8", (7, 5, 131), (1,)),
        ("mean", "bfloat16", (70, 9, 11), (1, 2)),
        ("max", "bool", (2, 1001), (0,)),
        ("min", "int16", (1001, 3), (1,)),
        ("argmax", "float16", (5, 4, 303), (0, 1)),
        ("sumsq", "float64", (999,), (0,)),
        ("var", "uint8", (3, 2001), (0,)),
        ("std", "bfloat16", (70, 99), (1,)),
    ],
    ids=str,
)
def test_a_kernel_that_finishes_its_result_gives_the_bits_that_the_host_would(rig, monkeypatch, op, dtype, shape, axes):
    array = sample(shape, dtype)
    plan = plan_reduce(make_spec(array.dtype, shape), op, axes, ddof=int(op == "std"))
    assert fit_finished(plan)
    finished = rig.reduce(plan, array)
    monkeypatch.setattr(cpu, "fit_finished", lambda plan: None)
    assert_same_bits(finished, rig.reduce(plan, array))


@pytest.mark.parametrize(
    ("op", "shape", "layout", "axes"),
    [
        ("stats", (4, 50), None, (0,)),
        ("sum", (4, 5, 60), None, (0, 2)),
        ("sum", (70_000,), None, (0,)),
        ("max", (2, 8, 5, 20), "NCHW4c", (0,)),
    ],
    ids=["six results", "two loops", "two chunks", "outputs in another order"],
)
def test_states_that_need_more_work_are_left_to_the_host(op, shape, layout, axes):
    assert not fit_finished(plan_reduce(make_spec(np.dtype("float32"), shape, layout), op, axes))


@pytest.mark.parametrize("op", ["sum", "min"])
def test_an_odd_number_of_long_rows_reduces(rig, op):
    test_reductions.check(rig, sample((5, 20_001)), op, (0,))


@pytest.fixture(scope="module")
def uncompiled():
    device = CpuDevice()
    device.tuned_from, device.kernels.get_if_ready = 1, lambda key: None
    return device


def assert_numpy_gives_the_kernels_bits(rig, uncompiled, array, op, axes):
    cold = Rig(uncompiled)
    results = (test_reductions.reduced(each, array, op, axes) for each in (cold, rig))
    for by_numpy, by_kernel in zip(*results, strict=True):
        assert_same_values(by_numpy, by_kernel)
    cold.release()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((140_013,), None), ((70_001, 3), (0,)), ((3001, 37), (0,)), ((41, 77), (1,))],
    ids=["whole", "interleaved", "columns", "rows"],
)
@pytest.mark.parametrize("op", ["sum", "var", "stats"])
def test_numpy_gives_a_reduction_the_bits_that_its_kernel_will(rig, uncompiled, op, shape, axes):
    array = np.random.default_rng(0).standard_normal(shape) * 1e3 + 7  # in float64, where any other order shows
    if op == "stats":
        array.flat[:5], array.flat[-9] = np.nan, np.inf
    assert_numpy_gives_the_kernels_bits(rig, uncompiled, array, op, axes)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [("prod", "f8"), ("asum", "i8"), ("sumsq", "i4"), ("std", "i1"), ("stats", "i2"), ("argmax", "f2"), ("mean", "u1")],
)
def test_numpy_gives_the_kernels_bits_for_other_ops_and_types(rig, uncompiled, op, dtype):
    array = sample((3, 70_001), dtype)
    assert_numpy_gives_the_kernels_bits(rig, uncompiled, 1 + array / 1e3 if op == "prod" else array, op, (1,))


@pytest.mark.parametrize("op", ["min", "max", "stats"])
def test_numpy_and_the_kernel_choose_the_same_of_two_zeros(rig, uncompiled, op):
    array = np.random.default_rng(0).choice([0.0, -0.0, -1.0 if op == "max" else 1.0], (41, 77), p=[0.05, 0.05, 0.9])
    assert_numpy_gives_the_kernels_bits(rig, uncompiled, array, op, (1,))


def test_a_result_of_several_parts_has_the_bits_of_the_kernel_that_finishes_it(rig, uncompiled):
    array = np.random.default_rng(0).standard_normal((9, (1 << 18) + 1))
    assert_numpy_gives_the_kernels_bits(rig, uncompiled, array, "sum", (0,))


def test_stats_far_from_zero_do_not_cancel_after_a_leading_nan(rig):
    array = sample(5000, "float64") + 1e9
    array[:40] = np.nan
    std = test_reductions.reduced(rig, array, "stats")[3]
    assert math.isclose(std, np.nanstd(array), rel_tol=1e-6)


def test_a_plan_that_leaves_its_span_is_refused(rig):
    spec = make_spec(np.dtype("f4"), (1000,))
    whole = rig.upload(sample(1000))
    with pytest.raises(ValueError, match="to 4000 of a buffer of 3996"):
        rig.device.map(plan_reorder(spec, spec), rig.upload(sample(1000)), Span(whole.slab, whole.offset, 3996))
