"""The kernels as NVRTC builds them for an H100. This needs the compiler, and no GPU."""

import functools
import importlib
import re

import numpy as np
import pytest

from tensorhold._common.errors import KernelError
from tensorhold._common.tensor.index import select
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices.gpu.device import Address
from tensorhold_server.devices.gpu.maps import map_launches
from tensorhold_server.devices.gpu.program import THREADS, Program
from tensorhold_server.devices.gpu.reductions import reduce_rounds
from tensorhold_server.plan.map import Affine, plan_reorder, plan_scatter
from tensorhold_server.plan.reduce import plan_reduce
from tests import needs, oracle


@pytest.fixture(autouse=True)
def nvrtc():
    needs.module("cuda.bindings")
    return importlib.import_module("tensorhold_server.devices.gpu.nvrtc")


@functools.cache
def built(nvrtc, program, arch):
    compiled = nvrtc.compile_cuda(program.source("cuda"), arch, (*nvrtc.EXACT, "--ptxas-options=-v"))
    assert "warning" not in compiled.log
    return compiled


def ptx_of(nvrtc, launch, specialised=True):
    return built(nvrtc, Program(launch.kernel, launch.settings if specialised else None), "compute_90").code.decode()


def assert_fits_in_registers(nvrtc, launch):
    log = built(nvrtc, Program(launch.kernel, launch.settings), "sm_90").log
    assert " 0 bytes stack frame, 0 bytes spill stores" in log
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= 128  # two blocks on each multiprocessor


def images(dtype, layout, channels):
    """Of more than 2^32 elements."""
    return make_spec(np.dtype(dtype), (32768, channels, 224, 224), "NCHW").with_layout(layout)


def reorder(before, after, source, target=None, channels=64, compute=None):
    src = images(source, before, channels)
    affine = compute and Affine(*np.ones((2, channels), compute))
    dst = src.with_layout(after).with_dtype(np.dtype(target or source))
    return map_launches(plan_reorder(src, dst, None, affine, affine and before.index("C")))[0][0]


def add_rows(dtype, compute):
    table, values = (make_spec(np.dtype(dtype), (rows, 1024)) for rows in (100, 3))
    picked = select(table.shape, (np.array([4, 9, 4]),))
    return map_launches(plan_scatter(values, table, picked, Affine(np.ones(1, compute), None)))[0][0]


def reduction(op, dtype, layout, stage=0):
    plan = plan_reduce(images(dtype, layout, 3), op, None if layout == "NCHW" else (0, 1, 2))
    return next(reduce_rounds(plan)).stages[stage].launch


EACH_KERNEL = [
    reorder("NCHW", "NCHW", "uint8", "float32", compute="float32"),
    reorder("NHWC", "NCHW", "uint8", "float32", compute="float32"),
    reduction("sum", "float32", "NCHW"),
    reduction("sum", "float32", "NHWC"),
    reduction("sum", "float32", "NHWC", stage=1),
]
each_kernel = pytest.mark.parametrize("launch", EACH_KERNEL, ids=lambda launch: launch.kernel.name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", oracle.NUMBERS, ids=str)
def test_every_dtype_compiles_in_every_mode_without_spills(nvrtc, dtype):
    other = oracle.NUMBERS[oracle.NUMBERS.index(dtype) - 7]
    compute = dtype if dtype.kind in "iu" or dtype == np.float64 else "float32"
    op = [*oracle.OPS, "stats"][oracle.NUMBERS.index(dtype) % 12]
    for launch in (
        reorder("NCHW", "NHWC", dtype),
        reorder("NCHW", "NCHW", dtype, other),
        reorder("NHWC", "NCHW4c", other, dtype, channels=3, compute="float32"),
        add_rows(dtype, compute),
        reduction(op, dtype, "NCHW"),
        reduction(op, dtype, "NHWC"),
    ):
        assert_fits_in_registers(nvrtc, launch)


@pytest.mark.parametrize(
    "launch",
    [
        *(reorder("NCHW", after, "uint8") for after in ("NCHW", "NHWC", "NCHW4c")),
        *(reorder(*route, "uint8", channels=3) for route in [("NHWC", "NCHW"), ("NCHW4c", "NHWC")]),
        *(reorder(before, "NCHW8c", "float16") for before in ("NHWC", "NCHW4c", "NCHW16c")),
        reorder("NCHW16c", "NCHW", "float32"),
        reorder("NCHW", "NHWC", "float32", "bfloat16"),
        reorder("NHWC", "NCHW4c", "uint8", "float32", channels=3, compute="float32"),
    ],
    ids=lambda launch: launch.kernel.name,
)
def test_hot_reorders_move_16_bytes_at_a_time_and_never_divide(nvrtc, launch):
    ptx = ptx_of(nvrtc, launch)
    assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.u32"}
    assert "ld.global.v4.u32" in ptx
    assert not re.search(r"ld\.global\.u(8|16)|\b(div|rem)\.", ptx)


@pytest.mark.parametrize("shape", [(4001, 4003), (3, 49729), (49729, 67)], ids=str)
@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_unaligned_rows_still_move_in_16_bytes(nvrtc, dtype, shape):
    src, dst = (make_spec(np.dtype(dtype), (999, *each)) for each in (shape, shape[::-1]))
    (launch,), _ = map_launches(plan_reorder(src, dst, (0, 2, 1)))
    ptx = ptx_of(nvrtc, launch)
    assert set(re.findall(r"ld\.global\S*", ptx)) == {"ld.global.v4.u32"}
    assert "st.global.v4.u32" in ptx
    assert_fits_in_registers(nvrtc, launch)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("op", "dtype"), [("sum", "uint8"), ("argmax", "float16"), ("stats", "float32")])
def test_hot_reductions_keep_several_16_byte_loads_in_flight(nvrtc, op, dtype, layout):
    ptx = ptx_of(nvrtc, reduction(op, dtype, layout))
    assert max(block.count("ld.global.v4.u32") for block in re.split(r"\bbra\b", ptx)) >= 4
    assert_fits_in_registers(nvrtc, reduction(op, dtype, layout))


@pytest.mark.slow
@each_kernel
def test_no_kernel_flushes_subnormals_or_divides_in_64_bits(nvrtc, launch):
    assert not re.search(r"\.ftz|\b(div|rem)\.[su]64", ptx_of(nvrtc, launch, specialised=False))
    assert built(nvrtc, Program(launch.kernel), "sm_90").code.startswith(b"\x7fELF")


@pytest.mark.parametrize("launch", EACH_KERNEL[:2], ids=["strided", "tiled"])
def test_scale_and_bias_round_twice(nvrtc, launch):
    ptx = ptx_of(nvrtc, launch)
    # Only an explicit rounding mode stops the assembler from fusing the two.
    assert set(re.findall(r"\b(?:mul|add|fma|mad)\S*\.f32", ptx)) == {"mul.rn.f32", "add.rn.f32"}


@each_kernel
def test_launch_arguments_match_the_kernels_parameters(nvrtc, launch):
    cupy = needs.module("cupy")
    device = importlib.import_module("tensorhold_server.devices.cuda")
    ptx = ptx_of(nvrtc, launch, specialised=False)
    entry = re.search(rf"\.entry {launch.kernel.name}\((.*?)\)\s*\.maxntid (\d+)", ptx, re.DOTALL)
    declared = re.findall(r"\.param .*?\.[ub](\d+) .*?_param_\d+(?:\[(\d+)\])?", entry[1])
    arguments = device.kernel_arguments(launch, Address(1 << 47, 256), Address(1 << 46, 1 << 33), 1 << 45)
    assert [int(bits) // 8 * int(count or 1) for bits, count in declared] == [x.nbytes for x in arguments]
    assert sum(x.nbytes for x in arguments) <= 1024  # all that OpenCL promises
    assert int(entry[2]) == THREADS
    # CuPy converts the arguments before it finds that this function was never loaded.
    unloaded = cupy.cuda.Function.__new__(cupy.cuda.Function)
    with pytest.raises(RuntimeError, match=r"(?i)^cuda_?error"):
        unloaded((launch.blocks,), (THREADS,), arguments, stream=cupy.cuda.Stream.null)


def test_bad_source_raises_with_the_compilers_log(nvrtc):
    with pytest.raises(KernelError, match=r'kernel.cu\(1\): error: identifier "oops" is undefined'):
        nvrtc.compile_cuda("__global__ void k() { oops; }", "sm_90")


def test_cubins_are_kept_on_disk_and_a_damaged_one_is_rebuilt(nvrtc, monkeypatch, tmp_path):
    compilations, compile_cuda = [], nvrtc.compile_cuda
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda *what: compilations.append(what) or compile_cuda(*what))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = 'extern "C" __global__ void k() {}'
    cubin = nvrtc.cached_cubin(source, "sm_90")
    assert (nvrtc.cached_cubin(source, "sm_90"), len(compilations)) == (cubin, 1)
    (saved,) = (tmp_path / "tensorhold" / "cubins").iterdir()
    saved.write_bytes(saved.read_bytes()[:-9])
    assert (nvrtc.cached_cubin(source, "sm_90"), len(compilations)) == (cubin, 2)
    assert nvrtc.cached_cubin(source, "sm_80") != cubin
    monkeypatch.setenv("XDG_CACHE_HOME", str(saved))  # a file, so nothing can be written under it
    assert nvrtc.cached_cubin(source, "sm_90") == cubin
