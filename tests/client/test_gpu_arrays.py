"""Arrays on GPUs and views of their memory, for every kind of client. Only a real GPU runs torch's CUDA build."""

import gc
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import tensorhold as th
from tests import cuda_emulator, needs, oracle
from tests.oracle import assert_same_bits, noise, sample
from tests.servers import Server, eventually, nothing_is_pinned, python

DTYPES = [*oracle.NUMBERS, np.dtype("complex64"), np.dtype("complex128")]
LARGE = (700, 300)  # of float32, enough to be copied into a loan


@pytest.fixture
def cupy():
    return needs.module("cupy")


@pytest.fixture(params=["cupy", pytest.param("torch", marks=pytest.mark.hardware)])
def kind(request):
    return request.param


@pytest.fixture
def library(kind):
    needs.device("cuda:0")
    return needs.cuda_torch() if kind == "torch" else needs.module("cupy")


@pytest.fixture
def gpu_store(server_on, transport):
    with th.connect(server_on("cuda:0"), transport=transport) as store:
        yield store
        store.delete_many(list(store))


def to_numpy(x):
    return x.get() if hasattr(x, "get") else x.cpu().numpy()


def run(code, *arguments, **variables):
    with python(code, *arguments, env=os.environ | variables) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output.strip()


def pinned(store):
    return store.info().devices["cuda:0"].pinned


def test_importing_loads_no_gpu_package():
    code = "import sys, tensorhold; print({'cupy', 'torch', 'cuda'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_missing_package_names_the_remedy(local_store, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(th.FailedPreconditionError, match="cuda12 or cuda13"):
        local_store.put("t", [1]).view("cupy")


@pytest.mark.gpu
def test_gpu_arrays_go_in_and_are_viewed_and_edited_on_the_gpu(gpu_store, library, kind):
    values = sample(LARGE)
    on_host = gpu_store.put("u", values, device="cpu")
    given = on_host.view(kind, device="cuda:0")
    tensor = gpu_store.put("t", given.T)
    view = tensor.view(kind)
    with tensor.edit(kind) as array:
        array *= 2
    assert_same_bits(to_numpy(view), values.T)
    assert_same_bits(tensor.copy_to_host(), values.T * 2)
    assert_same_bits(to_numpy(library.from_dlpack(tensor)), values.T * 2)
    assert_same_bits(np.from_dlpack(tensor), values.T * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 5), (), (0, 2)], ids=str)
def test_every_dtype_goes_to_the_gpu_and_back_bit_for_bit(gpu_store, library, kind, shape):
    arrays = {str(dtype): noise(shape, dtype) for dtype in DTYPES} | {"large": sample(LARGE)}
    gpu_store.put_many(arrays, prefix="in/")
    views = gpu_store.view_many("in/", kind)
    gpu_store.put_many({key: x.T if x.ndim else x for key, x in views.items()} | {"host": [1, 2]}, prefix="out/")
    returned = gpu_store.get_many("out/")
    assert returned.pop("host").tolist() == [1, 2]
    for key, array in arrays.items():
        assert_same_bits(returned[key], array.T)
    with pytest.raises(th.InvalidArgumentError, match="has no type for U4: view it as numpy"):
        gpu_store.put("in/text", ["text", "é"]).view(kind)
    assert gpu_store.view_many("in/", kind)["text"].tolist() == ["text", "é"]


@pytest.mark.gpu
def test_only_the_same_elements_are_tied(gpu_store, library, kind):
    x = gpu_store.put("t", sample((512, 512))).view(kind, copy=True)
    held = gpu_store.info().devices["cuda:0"].held
    gpu_store.put_many({"a": x, "b": x.T.T, "c": x.T})
    assert (gpu_store.info().devices["cuda:0"].held - held) >> 20 == 2


@pytest.mark.gpu
def test_an_edit_of_a_live_tensor_on_the_gpu_keeps_the_writes_of_others(gpu_store, library, kind):
    tensor = gpu_store.put("t", np.ones(3, np.float32), live=True)
    with tensor.edit(kind) as array:
        array[:1] += 1
        gpu_store["t"][2] = 5
    assert tensor[:].tolist() == [2, 1, 5]


@pytest.mark.gpu
def test_other_libraries_arrays_are_recognised_by_their_protocols(gpu_store, cupy):
    x = cupy.arange(3)
    by_dlpack = type("Array", (), {"__dlpack__": x.__dlpack__, "__dlpack_device__": x.__dlpack_device__})
    by_interface = type("Array", (), {"__cuda_array_interface__": x.__cuda_array_interface__})
    for array in (by_dlpack(), by_interface()):
        assert gpu_store.put("t", array)[:].tolist() == [0, 1, 2]
    assert gpu_store.put("t", x, dtype="complex64")[:].tolist() == [0, 1, 2]


@pytest.mark.gpu
@pytest.mark.hardware
def test_torchs_lazy_and_sparse_tensors_are_not_taken_for_their_memory(gpu_store):
    torch = needs.cuda_torch()
    x = torch.tensor([1 + 2j], device="cuda", requires_grad=True)
    gpu_store.put_many({"x": x, "conjugate": x.conj()})
    assert (gpu_store.get("x")[0], gpu_store.get("conjugate")[0]) == (1 + 2j, 1 - 2j)
    with pytest.raises(th.InvalidArgumentError, match="to_dense"):
        gpu_store.put("t", torch.eye(2, device="cuda").to_sparse())


@pytest.mark.gpu
@pytest.mark.hardware
def test_torch_takes_a_tensor_from_a_gpu_that_is_not_its_current_one(server_on):
    torch = needs.cuda_torch()
    last = torch.cuda.device_count() - 1
    with th.connect(server_on("cuda:0")) as store, torch.cuda.device(last):
        x = torch.from_dlpack(store.put("t", [1, 2], owned=True))
        assert (x.device.index, x.tolist(), torch.cuda.current_device()) == (0, [1, 2], last)


@pytest.mark.emulated
def test_a_cpu_only_torch_gets_host_memory_beside_a_cupy_that_gets_the_gpus(emulator, cupy):
    torch = needs.module("torch")
    with th.embedded(device="cuda:0") as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)  # for a machine whose torch has CUDA
        tensor = store.put("t", np.ones(4, np.float32))
        with tensor.edit("torch") as array:
            array += 1
        with store.put("live", np.ones(4, np.float32), live=True).edit("torch") as array:
            array += 1
        views = tensor.view("torch", copy=False), torch.from_dlpack(tensor), store.view("live", "torch", copy=True)
        assert [(x.device.type, x.sum().item()) for x in views] == [("cpu", 8)] * 3
        assert store.view_many(["t"], "torch")["t"].is_cpu
        assert emulator.contexts() == set()
        assert cupy.from_dlpack(tensor).get().sum() == 8
        assert emulator.contexts() == {0}
        with pytest.raises(th.FailedPreconditionError, match="misses later writes"):
            store.view("live", "torch")


@pytest.mark.emulated
def test_a_process_that_cannot_use_the_gpu_is_offered_host_memory(emulator):
    code = """
        if sys.argv[2] == "no bindings":
            sys.modules["cuda"] = None
        tensor = th.connect(sys.argv[1])["t"]
        print(tensor.__dlpack_device__(), np.from_dlpack(tensor, device="cpu", copy=True).flags.writeable)
    """
    with th.embedded(device="cuda:0") as store:
        store.put("t", [1])
        assert run(code, store.address, "all is there") == "(2, 0) True"
        assert run(code, store.address, "no bindings") == "(1, 0) True"
        assert run(code, store.address, "no GPU", CUDA_VISIBLE_DEVICES="") == "(1, 0) True"
        for status in (2, 46):  # the GPU is full, or another process has it to itself
            emulator.inject("cuDevicePrimaryCtxRetain", status)
            emulator.inject("cudaSetDevice", status)
            assert store["t"].__dlpack_device__() == (1, 0)


@pytest.mark.emulated(gpus=2)
def test_a_views_device_is_the_clients_own_number(emulator):
    code = """
        for transport in ("local", "grpc"):
            store = th.connect(sys.argv[1], transport=transport)
            views = [store.view(name, "cupy", device=device) for name in "ab" for device in ("cuda:0", None)]
            print([(view.device.id, view.item()) for view in views], store["b"].__dlpack_device__())
            try:
                store.view("b", "cupy", device="cuda:1")
            except th.FailedPreconditionError as error:
                print("no cuda:1" in str(error))
    """
    with th.embedded(device="cuda:0,cuda:1") as store:
        store.put("a", 1, device="cuda:0"), store.put("b", 2, device="cuda:1")
        seen = "[(0, 1), (0, 1), (0, 2), (0, 2)] (2, 0)\nTrue"
        assert run(code, store.address, CUDA_VISIBLE_DEVICES="1") == f"{seen}\n{seen}"
        assert [store.info().devices[name].mirrored > 0 for name in ("cuda:0", "cuda:1")] == [False, True]


@pytest.mark.emulated(gpus=2)
def test_dlpack_names_the_device_without_a_view_and_exports_from_any_gpu(emulator, cupy):
    with th.embedded(device="cuda:1") as store:
        tensor = store.put("t", [1, 2])
        assert (tensor.__dlpack_device__(), emulator.mappings()) == ((2, 1), 0)
        x = cupy.from_dlpack(tensor)
        assert (x.device.id, x.tolist(), emulator.mappings()) == (1, [1, 2], 1)
        with pytest.raises(BufferError, match="DLPack device"):
            tensor.__dlpack__(dl_device=(4, 0))
        assert cupy.from_dlpack(tensor, copy=True).data.ptr != x.data.ptr


@pytest.mark.emulated(gpus=2)
def test_a_batch_from_the_second_gpu_waits_twice_and_leaves_the_first_alone(emulator, cupy):
    cupy.cuda.Device(1).use()
    batch = {f"w{i}": cupy.zeros(1 << 16, np.float32) for i in range(20)} | {"host": np.ones(3), "more": np.ones(3)}
    cupy.cuda.runtime.deviceSynchronize()
    with th.embedded(device="cuda:1,cuda:0") as local, th.connect(local.address, transport="grpc") as remote:
        for step, (store, device, waits) in enumerate([(local, "cuda:1", 2), (local, "cuda:0", 1), (remote, None, 1)]):
            with cupy.cuda.Stream(non_blocking=True):  # which nothing waits for but the upload
                for array in list(batch.values())[:20]:
                    array.fill(step + 1)
            with emulator.recording() as calls:
                store.put_many(batch, device=device)
            assert sum(name in ("cuCtxSynchronize", "cudaDeviceSynchronize") for name in calls) == waits
            assert {float(array.min()) for array in store.get_many("w").values()} == {step + 1}
    assert emulator.contexts() == {1}


@pytest.mark.emulated(gpus=2)
def test_a_batch_may_come_from_several_gpus(emulator, cupy):
    values, batch = sample(LARGE), {}
    for ordinal in (0, 1):
        with cupy.cuda.Device(ordinal):
            batch[str(ordinal)] = cupy.asarray(values).T
    with th.embedded(device="cuda:0") as store:
        store.put_many(batch)
        for array in store.get_many("").values():
            assert_same_bits(array, values.T)


@contextmanager
def deleted_while_viewed(*names):
    with th.embedded(device="cuda:0") as store:
        views = [store.put(name, np.ones(1024, np.float32)).view("cupy") for name in names]
        store.delete_many(names)
        yield store, views


@pytest.mark.emulated
def test_views_share_one_mapping_of_a_slab_and_each_keeps_only_its_own_tensor(emulator):
    with deleted_while_viewed(*map(str, range(50))) as (store, views):
        assert (emulator.mappings(), pinned(store)) == (1, 50 * 4096)
        with emulator.recording() as calls:
            del views[1:]
            eventually(lambda: pinned(store) == 4096)
        assert cuda_emulator.SYNCS.intersection(calls) <= {"cuEventSynchronize"}
        assert views.pop().get().sum() == 1024
        eventually(lambda: nothing_is_pinned(store) and emulator.holds_nothing())


@pytest.mark.emulated
def test_a_view_stays_read_only_beside_writable_loans_of_its_slab(emulator, cupy):
    with th.embedded(device="cuda:0") as store:
        live, tensor = store.create("live", 4, live=True).view("cupy"), store.create("t", 4)
        view = tensor.view("cupy")
        with tensor.edit("cupy") as array:
            array.fill(1)
        live.fill(2)  # the end of the edit froze only its own mapping
        live.device.synchronize()
        assert (store["live"].sum(), tensor.sum()) == (8, 4)
        view.fill(3)
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="Illegal"):
            view.device.synchronize()


@pytest.mark.emulated
def test_memory_is_not_reused_under_work_that_is_still_queued(emulator, cupy):
    with deleted_while_viewed("t", "keeps the slab mapped") as (store, views):
        result = cupy.empty(1024, np.float32)
        with cupy.cuda.Stream(non_blocking=True):
            cupy.copyto(result, views.pop(0))
        eventually(lambda: pinned(store) == 4096)
        store.put("next", np.zeros(1024, np.float32))
        result.device.synchronize()
        assert result.get().sum() == 1024


@pytest.mark.emulated
def test_a_view_that_is_dropped_during_a_graph_capture_does_not_ruin_it(emulator, cupy):
    with deleted_while_viewed("a", "b") as (store, views), cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with emulator.recording() as calls:
            views.pop()
            gc.collect()
        stream.end_capture()
        assert (set(calls) <= {"cudaStreamIsCapturing"}, pinned(store)) == (True, 2 * 4096)
        views.pop()
        eventually(lambda: nothing_is_pinned(store))


@pytest.mark.emulated
def test_a_forked_child_leaves_the_driver_alone(emulator):
    with deleted_while_viewed("t") as (_, views):
        if not (child := os.fork()):
            views.clear()
            os._exit(0)
        assert (os.waitpid(child, 0)[1], emulator.calls(child)) == (0, [])


@pytest.mark.emulated(exports=False)
def test_where_memory_cannot_be_exported_cupy_gets_copies(emulator, cupy):
    with th.embedded(device="cuda:0") as store:
        tensor = store.put("t", cupy.ones(LARGE, np.float32))
        with tensor.edit("cupy") as array:
            array += 1
        for x in (tensor.view("cupy"), tensor.view("cupy", device="cuda:0"), cupy.from_dlpack(tensor)):
            assert_same_bits(x.get(), np.full(LARGE, 2, np.float32))
        with pytest.raises(th.FailedPreconditionError, match="without a copy"):
            tensor.view("cupy", copy=False)
        with pytest.raises(th.FailedPreconditionError, match=r"'live'.*would miss later writes"):
            store.create("live", 1, live=True).view("cupy")


@pytest.mark.emulated(memory_mib=64)
def test_the_frameworks_errors_come_as_ours(emulator, cupy):
    with th.embedded(device="cpu") as store:
        with pytest.raises(th.OutOfMemoryError, match="no room for the GPU array"):
            store.create("large", 80 << 20, "uint8").view("cupy")
        x, tensor = cupy.zeros(4), store.create("t", 4)
        emulator.inject("cudaDeviceSynchronize", 700)
        for call in (lambda: store.put("u", x), lambda: tensor.view("cupy")):
            with pytest.raises(th.FailedPreconditionError, match="Illegal"):
                call()


@pytest.mark.emulated
def test_a_live_view_on_a_gpu_is_reported_stale_after_a_restart(emulator, tmp_path):
    with Server("--device", "cuda:0", "--data-dir", tmp_path) as server, server.connect("local") as store:
        view = store.put("t", [7], live=True).view("cupy")
        server.stop()
        server.start()
        with pytest.raises(th.FailedPreconditionError, match="live tensor 't' is stale"):
            store.info()
        assert store.view("t", "cupy").item() == view.item() == 7
