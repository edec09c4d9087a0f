"""What a CUDA worker asks of the driver, and what it can reach. Each test has an emulated machine of its own."""

import numpy as np
import pytest

import tensorhold as th
from tests.user_kernels.twins import IN_OUT, twin

SHIFT = "__global__ void shift(float *y, long long by) { y[threadIdx.x] = y[threadIdx.x + by]; }"


@pytest.fixture
def gpu_store(emulator):
    with th.embedded(device="cuda:0", allow_kernels=True) as store:
        yield store


def worker_of(emulator):
    """The pid of the latest, which is the last process to have made a context."""
    return [call.pid for call in emulator.calls(...) if call.name == "contextCreated"][-1]


@pytest.mark.emulated
def test_a_warm_launch_on_small_tensors_allocates_and_maps_nothing(gpu_store, emulator):
    x, y = gpu_store.put("x", np.arange(8, dtype="float32")), gpu_store.create("y", 8)
    saxpy, total = twin(gpu_store, "saxpy"), twin(gpu_store, "total")
    saxpy(x, y, 2, 8, global_size=8).wait()
    with emulator.recording(...) as names:
        saxpy(x, y, 3, 8, global_size=8)
        total([x, x], 2, y, global_size=8).wait()
    assert y[...].tolist() == [7 * n for n in range(8)]
    costly = ("cuMem", "cudaMalloc", "cudaFree", "cudaEventCreate", "cuCtxSynchronize", "cudaDeviceSynchronize")
    assert "cuLaunchKernel" in names
    assert [name for name in names if name.startswith(costly)] == []


@pytest.mark.emulated
def test_a_launch_cannot_reach_the_bytes_of_an_earlier_one(gpu_store, emulator):
    secret, small = gpu_store.put("secret", np.full(9999, 7, "float32")), gpu_store.put("small", np.ones(8, "float32"))
    peek, shift = twin(gpu_store, "peek"), gpu_store.kernel(SHIFT, "shift", [IN_OUT, "int64"])
    out = gpu_store.create("out", 8)
    for at in (8, 5000):
        peek(secret, out, at, global_size=8)
        assert out.min() == 7
        peek(small, out, at, global_size=8)
        assert not out[...].any()
    assert emulator.mappings(worker_of(emulator)) == 2

    shift(secret, 0, global_size=8)
    shift(small, 5000, global_size=8)
    assert not small[...].any()
    assert (
        emulator.mappings(worker_of(emulator)) == 1
    )  # the inputs' staging slab, which these launches had no use for, is gone


@pytest.mark.emulated
def test_staging_slabs_follow_the_size_of_the_launch_and_end_with_their_worker(gpu_store, emulator):
    server = worker_of(emulator)
    small, large = gpu_store.create("small", 8), gpu_store.create("large", 5 << 20)
    slabs, poke = emulator.mappings(server), twin(gpu_store, "poke")
    poke(large, large, 1, global_size=1).wait()
    assert (emulator.mappings(server), emulator.mappings(worker_of(emulator))) == (slabs, 0)  # too large to keep

    middling = gpu_store.create("middling", 1 << 20)
    poke(middling, middling, 600_000, global_size=1).wait()
    assert emulator.mappings(server) == slabs + 1
    with pytest.raises(
        th.KernelError, match="illegal"
    ):  # it would have landed in the last launch's larger staging slab
        poke(small, small, 600_000, global_size=1).wait()
    assert emulator.mappings(server) == slabs
    poke(small, small, 1, global_size=1)
    assert small[:3].tolist() == [-1, -1, 0]


@pytest.mark.emulated
def test_a_kept_staging_slab_of_inputs_is_still_read_only(gpu_store):
    x, y = gpu_store.create("x", 8), gpu_store.create("y", 8)
    twin(gpu_store, "saxpy")(x, y, 1, 8, global_size=8).wait()
    with pytest.raises(th.KernelError, match="illegal"):
        twin(gpu_store, "poke", [th.In("float32"), IN_OUT, "int64"])(x, y, 0, global_size=1).wait()
    assert not np.any([x[...], y[...]])


@pytest.mark.emulated
def test_two_lists_and_a_tall_grid_reach_the_right_elements(gpu_store):
    source = """__global__ void pick(const float *const *a, const float *const *b, float *out) {
      int y = blockIdx.y * blockDim.y + threadIdx.y;
      if (y == 69999 && blockIdx.x + threadIdx.x == 0) *out = 10 * *a[1] + *b[0];
    }"""
    pick = gpu_store.kernel(source, "pick", [th.In("float32"), th.In("float32"), IN_OUT])
    out, one, two, three = (gpu_store.put(f"t{n}", np.full(1, n, "float32")) for n in range(4))
    pick([one, two], [three], out, global_size=(2, 70000))
    assert out[0] == 23


@pytest.mark.emulated(exports=False)
def test_gpu_memory_that_cannot_be_lent_is_staged_through_the_host(gpu_store, emulator):
    x, y = gpu_store.put("x", np.arange(8, dtype="float32")), gpu_store.put("y", np.ones(8, "float32"))
    twin(gpu_store, "total")([x, x], 2, y, global_size=8)
    assert y[...].tolist() == [2 * n + 1 for n in range(8)]
    assert "cuMemMap" not in [call.name for call in emulator.calls(worker_of(emulator))]


@pytest.mark.emulated(exclusive=True)
def test_in_exclusive_process_mode_a_kernel_is_refused_with_the_cause(gpu_store):
    y = gpu_store.put("y", np.ones(8, "float32"))
    for _ in range(2):
        with pytest.raises(th.FailedPreconditionError, match=r"exclusive-process mode \(nvidia-smi"):
            twin(gpu_store, "saxpy")
    assert y.sum() == 8
