"""As much of the CUDA side as runs without a GPU: NVRTC, and launches on the stand-in driver."""

import ctypes
import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import tensorhold as th
from tensorhold._kernels.kernel import _definition as define
from tensorhold._shared import libc
from tensorhold_server.devices import open_devices
from tensorhold_server.engine import moves
from tensorhold_server.kernels.job import Job
from tensorhold_server.kernels.staging import Slot, staged
from tensorhold_server.memory import Memory, Pins
from tensorhold_server.service.launches import _definition
from tests import needs
from tests.devices.recording_cuda import bindings
from tests.devices.test_cuda_device import cupy, driver  # noqa: F401 (fixtures)
from tests.kernels.twins import CUDA, IN, IN_OUT, OUT, SIGNATURES


def definition(source, name, signature):
    return _definition(define(source, name, signature)[1])


def build(*arguments):
    bindings()
    return importlib.import_module("tensorhold_server.kernels.cuda_compiler").build(definition(*arguments), "90")


@pytest.fixture
def runners():
    needs.module("cupy")
    return importlib.import_module("tensorhold_server.kernels.cuda")


@pytest.mark.parametrize("name", SIGNATURES)
def test_each_twin_compiles_and_has_its_signature(name):
    compiled = build(CUDA, name, SIGNATURES[name])
    assert compiled.symbol.encode() + b"\0" in compiled.cubin
    assert compiled.lists == ([0] if name in ("total", "bump_each") else [])


def test_a_compile_error_carries_the_line_and_message():
    with pytest.raises(th.KernelError, match=r"kernel\.cu\(3\).*oops"):
        build("__global__ void f() {\n\n  oops;\n}", "f", [])


@pytest.mark.parametrize(
    ("parameters", "signature"),
    [
        ("", []),
        ("real *a, const float4 *b, void *c, size_t n", [OUT, IN, th.Out("int8"), th.Local(4), "uint64"]),
        ("const __half *a, __half b, bool c", [th.In("float16"), "float16", "bool"]),
        ("float *const *__restrict__ a, float *__restrict__ *b", [IN_OUT, IN_OUT]),
    ],
)
def test_types_are_seen_through_typedefs_vectors_and_qualifiers(parameters, signature):
    header = "#include <cuda_fp16.h>\n" * ("__half" in parameters)
    assert build(f'{header}typedef float real; extern "C" __global__ void f({parameters}) {{}}', "f", signature).cubin


@pytest.mark.parametrize(
    ("source", "signature", "message"),
    [
        ("__global__ void f(int *a) {}", [IN], r"`int\*`, and the signature has th.In\('float32'\)"),
        ("__global__ void f(const float *a) {}", [OUT], r"`const float\*`"),
        ("__global__ void f(const float **a) {}", [IN_OUT], r"`const float\*\*`"),
        ("__global__ void f(float *a) {}", ["uint64"], "parameter 1"),
        ("__global__ void f(unsigned n) {}", ["int32"], "`unsigned int`"),
        ("struct S { int a; }; __global__ void f(S s) {}", ["int32"], "another type"),
        ("__global__ void f(float *a, int n) {}", [IN], "has 2 parameters"),
        ("__global__ void g() {}", [], "no kernel of that name. It has 'g'"),
        ("__device__ void f() {}", [], "no kernel of that name"),
        ("__global__ void f(int) {} __global__ void f(float) {}", ["int32"], "overloaded"),
    ],
)
def test_a_signature_that_does_not_match_the_kernel_is_refused(source, signature, message):
    with pytest.raises(th.InvalidArgumentError, match=message):
        build(source, "f", signature)


@pytest.mark.parametrize("items", [(1,), (1000,), (1009,), (1 << 33,), (50, 37), (1, 1, 256), (6, 10, 14)])
def test_a_grid_has_exactly_the_work_items_asked_for(runners, items):
    grid, block = runners.grid_and_block(items, ())
    assert tuple(np.multiply(grid, block)) == items
    assert np.prod(block) <= 256
    assert (*block, 1, 1)[2] <= 64


def test_a_grid_beyond_cudas_limits_is_refused(runners):
    with pytest.raises(th.InvalidArgumentError, match="65535"):
        runners.grid_and_block((1, 1 << 20), (1, 1))


def floats_at(address):
    return libc.bytes_at(int(address), 32).view("float32")


@pytest.fixture
def runner(runners, cupy, driver, monkeypatch):  # noqa: F811
    """Its one kernel is `total`, in NumPy. `runner.failure` is raised when the stream is waited for."""

    def function(grid, block, arguments, shared_mem, stream):
        def total():
            if runner.failure:
                raise runner.failure
            parts, count, result = arguments
            for address in libc.bytes_at(int(parts), 8 * int(count.view("int32")[0])).view("uint64"):
                floats_at(result)[: grid[0] * block[0]] += floats_at(address)
            runner.protections = sorted(driver.mapped[address] for address in driver.mapped.keys() - before)

        stream.work.append(total)

    def run(job, fds):
        before.update(driver.mapped)
        return runner.run(runner.build(job.definition), job, fds)

    before, heap = set(), ctypes.CDLL(None)
    heap.malloc.restype, heap.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    worker_cupy = SimpleNamespace(
        cuda=SimpleNamespace(
            **vars(cupy.cuda)
            | {
                "runtime": SimpleNamespace(**vars(cupy.cuda.runtime), malloc=heap.malloc, free=heap.free),
                "Module": lambda: SimpleNamespace(load=lambda cubin: None, get_function=lambda symbol: function),
                "Event": lambda: SimpleNamespace(record=lambda stream: None),
                "get_elapsed_time": lambda start, end: 2.0,
            }
        )
    )
    monkeypatch.setattr(runners, "cupy", worker_cupy)
    runner = runners.CudaRunner(0)
    runner.failure, runner.launch, runner.driver = None, run, driver
    return runner


def sum_on_the_stand_in(runner):
    memory = Memory(open_devices(["cuda:0"]))
    with Pins(memory) as pins:
        pool, rows = memory.default, np.arange(24, dtype="float32").reshape(3, 8)
        a, b, start = (moves.constant(pins, pool, row) for row in rows)
        result = pins.allocate(pool, 32)
        slots = [Slot(32, a.buffer, None), Slot(32, b.buffer, None), Slot(32, start.buffer, result)]
        allocations = set(runner.driver.handles)
        with staged(pins, pool, slots) as (regions, fds):
            arguments = [[0, 1], np.int32(2).tobytes().hex(), 2]
            job = Job(definition(CUDA, "total", SIGNATURES["total"]), arguments, regions, [8], [], [])
            assert runner.launch(job, fds) == 0.002
        np.testing.assert_array_equal(moves.fetch(start._replace(buffer=result)), rows.sum(0))
        np.testing.assert_array_equal(moves.fetch(start), rows[2])
        assert (set(runner.driver.handles), fds) == (allocations, [])


def test_a_worker_maps_copies_of_small_gpu_tensors_with_inputs_read_only(runner):
    sum_on_the_stand_in(runner)
    assert runner.protections == [1, 3]


def test_gpu_memory_that_cannot_be_lent_is_staged_through_the_host(runner, driver):  # noqa: F811
    driver.failures["cuMemExportToShareableHandle"] = [801]
    sum_on_the_stand_in(runner)
    assert runner.protections == []


def test_an_illegal_address_is_a_fault_that_ends_the_worker(runner, runners):
    runner.failure = needs.module("cupy").cuda.runtime.CUDARuntimeError(700)
    with pytest.raises(runners.Fault, match="illegal memory access"):
        sum_on_the_stand_in(runner)
