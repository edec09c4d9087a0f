"""The parts of the CUDA side that need no driver: NVRTC, signatures and grids."""

import importlib

import numpy as np
import pytest

import tensorhold as th
from tensorhold._user_kernels.kernel import _definition as define
from tensorhold_server.service.rpcs.launch import _definition
from tests import needs
from tests.user_kernels.twins import CUDA, IN, IN_OUT, OUT, SIGNATURES


def definition(source, name, signature):
    return _definition(define(source, name, signature)[1])


def build(*arguments):
    needs.module("cuda.bindings")
    return importlib.import_module("tensorhold_server.user_kernels.cuda_compiler").build(definition(*arguments), "90")


@pytest.fixture
def runners():
    needs.module("cupy")
    return importlib.import_module("tensorhold_server.user_kernels.cuda")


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


@pytest.mark.parametrize(
    "items", [(256, 70000), (3, 1 << 22), (256, 70000, 70000), (1, 65521 * 3), (2, 65535 * 1024)], ids=str
)
def test_a_default_block_keeps_the_grid_within_its_limits_where_one_can(runners, items):
    grid, block = runners.grid_and_block(items, ())
    assert tuple(np.multiply(grid, block)) == items
    assert max(grid[1:]) <= 65535
    assert np.prod(block) <= 1024


@pytest.mark.parametrize("items", [(1, 65537), (1, 1, 65535 * 128), (1, 65535 * 1024, 65536)], ids=str)
def test_a_size_that_no_block_can_fit_is_refused_with_a_remedy(runners, items):
    with pytest.raises(th.InvalidArgumentError, match="Round the size up"):
        runners.grid_and_block(items, ())
