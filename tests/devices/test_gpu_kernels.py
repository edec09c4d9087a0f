"""What the conformance suite does not reach: every vector width, specialised programs, and huge indices."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorhold._common.errors import FailedPreconditionError
from tensorhold._common.tensor.index import parse_index, select
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices import open_device
from tensorhold_server.devices.base import DeviceLostError, Span
from tensorhold_server.devices.gpu import maps, program, reduce_passes, reductions
from tensorhold_server.devices.gpu.device import GpuSlab
from tensorhold_server.devices.gpu.maps import map_launches
from tensorhold_server.plan.map import Affine, plan_gather, plan_reorder, plan_scatter
from tensorhold_server.plan.reduce import plan_reduce
from tests import needs, oracle
from tests.devices.conftest import Rig, opened, waiting
from tests.devices.test_maps import LAYOUTS, awkward, check_crop, crops, spec_of
from tests.devices.test_reductions import check, factors, reduced
from tests.oracle import assert_same_bits, assert_same_values, noise, sample, stored

extents = st.sampled_from([1, 2, 3, 4, 6, 8, 16, 17, 24, 48, 64, 67, 100, 130, 256, 301])
shapes = st.tuples(st.integers(1, 3), extents, st.sampled_from([1, 2, 5, 16]), extents)


@pytest.fixture(scope="module", params=needs.DEVICES[1:])
def strict(request):
    """A device on which a misaligned access goes wrong, as on a GPU. PoCL alone would forgive it."""
    text = program._text

    def strict_text(name):
        lines = text(name).split("\n")
        accesses = [n for n, line in enumerate(lines) if "SPACE" in line and "u32 bytes" in line]
        assert len(accesses) == 2 * (name == "access")
        for n in accesses:
            lines[n] = lines[n].replace("{", "{ at -= (u64)at % bytes;")
        return "\n".join(lines)

    device = open_device(needs.device(request.param))
    compile_program = device._compile

    def compile_strictly(what):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(program, "_text", strict_text)
            return compile_program(what)

    if device.name.startswith("opencl"):
        device._compile = compile_strictly
    return device


@pytest.fixture
def gpu(strict):
    rig = Rig(strict)
    yield rig
    rig.release()


@pytest.fixture
def specialised(gpu, monkeypatch):
    monkeypatch.setattr(gpu.device, "specialise_from", 0)
    monkeypatch.setattr(gpu.device.programs, "get_if_ready", waiting(gpu.device.programs))
    return gpu


def check_reorder(rig, array, before, after, target=None):
    """A copy, or with a target type a scale and bias for each channel."""
    expected, affine = array, None
    if target:
        affine = Affine(*sample((2, array.shape[1]), seed=1))
        scale, bias = (table[:, None, None] for table in (affine.scale, affine.bias))
        expected = oracle.cast(array.astype(np.float32) * scale + bias, target)
    src, dst = spec_of(array, before), spec_of(expected, after)
    plan = plan_reorder(src, dst, None, affine, affine and before.index("C"))
    assert_same_bits(rig.map(plan, stored(array, "NCHW", before), dst), stored(expected, "NCHW", after))


@settings(max_examples=400)
@given(
    shapes,
    st.sampled_from(LAYOUTS),
    st.sampled_from(LAYOUTS),
    st.sampled_from(["u1", "f2", "f4", "f8"]),
    st.sampled_from([None, None, "f2", "f4"]),
)
@pytest.mark.slow
def test_reorders_are_exact_and_aligned_in_tiles_of_every_shape(gpu, shape, before, after, dtype, target):
    check_reorder(gpu, sample(shape, dtype), before, after, target)
    gpu.release()


@settings(max_examples=200)
@given(shapes, st.sampled_from(LAYOUTS[:5]), st.sampled_from(["u1", "f4"]), st.data())
def test_slices_at_any_offset_are_exact_and_aligned(gpu, shape, layout, dtype, data):
    array = noise(shape, dtype)
    starts, steps = st.sampled_from([None, None, 1, 4, 16]), st.sampled_from([1, 1, 1, 2, -1])
    cuts = st.builds(slice, starts, st.sampled_from([None, None, -1, 16]), steps)
    key = (data.draw(st.sampled_from([slice(None), np.array([-1, 0])])), *data.draw(st.tuples(*[cuts] * 3)))
    spec, storage = make_spec(array.dtype, shape, layout), stored(array, layout[:4], layout)
    picked = select(shape, parse_index(key))
    dense = make_spec(array.dtype, picked.shape)
    assert_same_bits(gpu.map(plan_gather(spec, picked, spec.dtype), storage, dense), array[key])
    array[key] = values = noise(picked.shape, dtype, seed=1)
    result = gpu.map(plan_scatter(dense, spec, picked), values, storage)
    assert_same_bits(result, stored(array, layout[:4], layout))
    gpu.release()


@settings(max_examples=150)
@given(shapes, st.sampled_from(LAYOUTS[:3]), st.sampled_from(LAYOUTS[:3]), st.sampled_from(["u1", "f4"]), crops)
def test_crops_and_flips_are_exact_and_aligned_in_tiles(gpu, shape, before, after, dtype, key):
    check_crop(gpu, sample(shape, dtype), key, before, after)
    gpu.release()


def test_flipped_channels_are_read_once_by_the_tiled_kernel(specialised):
    frames = sample((2, 3, 9, 250), "uint8")
    key = np.s_[:, ::-1, 3:8, 7:231]
    (launch,), _ = map_launches(check_crop(specialised, frames, key, "NHWC", "NCHW"))
    assert dict(zip(launch.kernel.settings, launch.settings[1:], strict=True))["columns"] == 3


@pytest.mark.slow
@settings(max_examples=250)
@given(
    shapes,
    st.sampled_from(["NCHW", "NCHW4c", "NCHW16c"]),
    st.sets(st.integers(0, 3)),
    st.sampled_from(["u1", "i2", "f2", "f8"]),
    st.sampled_from(["sum", "min", "argmin", "argmax", "var"]),
)
def test_reductions_are_right_and_aligned_at_every_vector_width(gpu, shape, layout, axes, dtype, op):
    check(gpu, sample(shape, dtype), op, tuple(sorted(axes)), layout)
    gpu.release()


@settings(max_examples=150)
@given(
    st.tuples(st.integers(1, 7), st.integers(1, 11), st.integers(1, 6), st.sampled_from([1, 5, 70])),
    st.sampled_from(["NCHW", "NCHW4c"]),
    st.sets(st.integers(0, 3)),
    st.sampled_from(["sum", "argmin", "argmax", "std"]),
    st.sampled_from([30, 1 << 20]),
)
@pytest.mark.slow
def test_states_merge_in_many_stages_steps_and_parts(gpu, shape, layout, axes, op, most_states):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "_FAN_IN", 2)
        patch.setattr(reductions, "_MOST_STATES", most_states)
        patch.setattr(reductions, "_MOST_OUTPUTS", most_states)
        patch.setattr(reductions, "_round", reductions._round.__wrapped__)
        check(gpu, np.round(sample(shape) / 3), op, tuple(sorted(axes)), layout)
    gpu.release()


@pytest.mark.parametrize("axis", [0, 1])
def test_no_thread_takes_so_many_bytes_that_their_squares_overflow(gpu, monkeypatch, axis):
    monkeypatch.setattr(reduce_passes, "_ROW_THREADS", 1)
    monkeypatch.setattr(reduce_passes, "_COLUMN_THREADS", 1)
    array = np.full((1, 20_000_003) if axis else (70_003, 16), 255, np.uint8)
    array[0, 0] = 0
    check(gpu, array, "sumsq", (axis,))
    check(gpu, array, "var", (axis,))


@pytest.mark.parametrize("axis", [0, 1])
def test_the_first_of_equal_extremes_wins_even_at_the_end_of_the_range(gpu, axis):
    for value, dtype in ((0, "uint64"), (-np.inf, "float32"), (np.inf, "float16"), (np.nan, "float64")):
        array = np.full((3, 70001) if axis else (70001, 3), value, dtype)
        check(gpu, array, "argmax", (axis,))
        check(gpu, array, "argmin", (axis,))


@pytest.mark.parametrize("narrow", oracle.NARROW_FLOATS, ids=str)
def test_every_narrow_float_and_every_tie_between_two_converts_exactly(gpu, narrow):
    def check_cast(values, dtype):
        src, dst = make_spec(values.dtype, values.shape), make_spec(np.dtype(dtype), values.shape)
        assert_same_values(gpu.map(plan_reorder(src, dst), values, dst), oracle.cast(values, dtype))

    every = np.arange(256**narrow.itemsize).astype(f"u{narrow.itemsize}").view(narrow)
    check_cast(every, "float32")
    for wide in ("float32", "float64"):
        with np.errstate(all="ignore"):
            exact = oracle.cast(every, wide)
            ties = exact[:-1] / 2 + exact[1:] / 2
            check_cast(np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)]), narrow)
    check_cast(np.add.outer([2**60 + 2**52, -(2**60) - 3 * 2**52], [-1, 0, 1]).ravel(), narrow)


@pytest.mark.parametrize(
    ("before", "after", "channels", "dtype", "target"),
    [
        ("NCHW", "NHWC", 144, "uint8", None),
        ("NCHW", "NHWC", 3, "float16", None),
        ("NHWC", "NCHW", 3, "uint8", "float32"),
        ("NHWC", "NCHW4c", 3, "uint8", "float32"),
        ("NCHW", "NCHW", 5, "float32", "bfloat16"),
    ],
)
def test_specialised_maps_agree_with_numpy(specialised, before, after, channels, dtype, target):
    check_reorder(specialised, sample((2, channels, 60, 76), dtype), before, after, target)


@pytest.mark.parametrize(("channels", "dtype"), [(3, "uint8"), (67, "float16"), (201, "uint8")])
def test_specialised_maps_of_unaligned_rows_agree_with_numpy(specialised, channels, dtype):
    array = sample((3, channels, 67, 71), dtype)
    check_reorder(specialised, array, "NCHW", "NHWC")
    check_reorder(specialised, array, "NHWC", "NCHW", "float16")


def test_a_specialised_cast_agrees_with_numpy(specialised):
    values = awkward(np.dtype("float32"))
    src, dst = (make_spec(np.dtype(dtype), values.shape) for dtype in ("float32", "int8"))
    assert_same_bits(specialised.map(plan_reorder(src, dst), values, dst), oracle.cast(values, "int8"))


@pytest.mark.parametrize(("op", "dtype"), [("argmax", "uint8"), ("var", "float16"), ("prod", "float32")])
def test_specialised_reductions_agree_with_numpy(specialised, op, dtype):
    array = sample((3, 100_003), dtype)
    array = factors(array) if op == "prod" else array
    check(specialised, array, op, (1,))
    check(specialised, array.T.copy(), op, (0,))


def test_a_box_too_large_for_one_launch_is_split(gpu, monkeypatch):
    monkeypatch.setattr(maps, "MAX_ITEMS", 40)
    monkeypatch.setattr(maps, "MAX_LOOPS", 3)
    monkeypatch.setattr(maps, "_box_launches", maps._box_launches.__wrapped__)
    check_reorder(gpu, sample((50, 6, 9, 31)), "NCHW", "NHWC", "float16")
    check_reorder(gpu, sample((3, 6, 5, 7)), "WHCN", "NCHW4c", "float16")
    table, rows = sample((90, 12)), np.arange(89, 0, -2)
    spec = make_spec(table.dtype, table.shape)
    plan = plan_gather(spec, select(spec.shape, (rows,)), spec.dtype)
    assert_same_bits(gpu.map(plan, table, make_spec(table.dtype, (45, 12))), table[rows])


def test_more_axes_than_a_launch_has_loops_are_reversed(gpu):
    array = noise((2,) * 23, "uint8")
    spec = make_spec(array.dtype, array.shape)
    assert_same_bits(gpu.map(plan_reorder(spec, spec, tuple(range(23))[::-1]), array, spec), array.T)


@pytest.mark.slow
def test_offsets_beyond_32_bits_reach_their_elements():
    rig, cl = Rig(opened(needs.device("opencl:0"))), needs.module("pyopencl")
    shape = (3, (1 << 32) // 3 + 64)
    if shape[0] * shape[1] > rig.device.largest_slab:
        pytest.skip("needs an OpenCL device that allows a buffer of over 4 GiB")
    # Pages that are never written cost no memory.
    table = np.frombuffer(mmap.mmap(-1, shape[0] * shape[1], mmap.MAP_PRIVATE), np.uint8).reshape(shape)
    table[:, -5:] = sample((3, 5), "uint8")
    buffer = cl.Buffer(rig.device._context, cl.mem_flags.USE_HOST_PTR, hostbuf=table)
    span, spec = (
        Span(GpuSlab(nbytes=table.nbytes, buffer=buffer), 0, table.nbytes),
        make_spec(table.dtype, shape),
    )
    for key in (np.s_[::-1, -5:], np.s_[np.array([2, 0]), -5:]):
        out = rig.upload(np.zeros_like(table[key]))
        rig.device.map(plan_gather(spec, select(shape, parse_index(key)), spec.dtype), span, out)
        assert_same_bits(rig.download(out, np.uint8, table[key].shape), table[key])
    table[2, -1] = 255
    (position,) = rig.reduce(plan_reduce(spec, "argmax"), span)
    assert position == table.size - 1
    rig.release()


def test_large_work_neither_waits_for_its_specialised_program_nor_needs_it(gpu, monkeypatch, caplog):
    array = sample((2, 7, 4, 5), "int16")
    check_reorder(gpu, array, "NCHW", "NHWC", "float16")
    check(gpu, array, "asum")
    proceed = threading.Event()

    def hang_and_fail(what):
        proceed.wait()
        raise RuntimeError("out of registers")

    monkeypatch.setattr(gpu.device, "_compile", hang_and_fail)
    monkeypatch.setattr(gpu.device, "specialise_from", 0)
    try:
        check_reorder(gpu, array, "NCHW", "NHWC", "float16")
        check(gpu, array, "asum")
        assert not gpu.device.programs.wait(0)
    finally:
        proceed.set()
        gpu.device.programs.wait()
    check(gpu, array, "asum")
    assert caplog.text.count("out of registers") == 1


@pytest.mark.parametrize(("op", "axis"), [("var", 0), ("sum", 1)])
def test_a_specialised_reduction_has_the_bits_of_the_general_one(gpu, request, op, axis):
    array = np.random.default_rng(0).standard_normal((301, 1003))
    general = reduced(gpu, array, op, (axis,))
    assert_same_bits(reduced(request.getfixturevalue("specialised"), array, op, (axis,)), general)


def test_threads_share_a_device(gpu):
    def work(seed):
        rig = Rig(gpu.device)
        check_reorder(rig, sample((2, 8, 9, 16), seed=seed), "NCHW", "NHWC", "float16")
        check(rig, sample((9, 999), seed=seed), "sum", (1,))
        rig.release()

    work(0)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(100)))


def test_more_than_the_device_has_is_a_memory_error(gpu):
    with pytest.raises(MemoryError):
        gpu.device.allocate(1 << 42)


def test_an_opencl_device_that_is_missing_or_lacks_float64_is_refused(monkeypatch):
    needs.device("opencl:0")
    with pytest.raises(FailedPreconditionError, match=r"no such OpenCL device.* opencl:0 \("):
        open_device("opencl:999")
    weak = SimpleNamespace(name="Weak ", double_fp_config=0, single_fp_config=1, max_work_group_size=256)
    monkeypatch.setattr("tensorhold_server.devices.opencl.find_device", lambda ordinal: weak)
    with pytest.raises(FailedPreconditionError, match=r"Weak lacks float64 arithmetic \(cl_khr_fp64\)$"):
        open_device("opencl:0")


@pytest.mark.parametrize(
    ("call", "routine", "code", "expected"),
    [
        ("Buffer", "clCreateBuffer", -4, MemoryError),
        ("enqueue_fill_buffer", "clWaitForEvents", -14, MemoryError),
        ("Buffer", "clFinish", -5, DeviceLostError),
        ("Buffer", "clCreateBuffer", -30, None),
    ],
)
def test_opencl_errors_tell_a_full_device_from_a_lost_one(monkeypatch, call, routine, code, expected):
    device, cl = opened(needs.device("opencl:0")), needs.module("pyopencl")

    def fail(*arguments):
        raise cl.RuntimeError(cl._cl._ErrorRecord(routine=routine, code=code, msg="failed"))

    monkeypatch.setattr(cl, call, fail)
    with pytest.raises(expected or cl.RuntimeError, match=routine):
        device.allocate(1)
