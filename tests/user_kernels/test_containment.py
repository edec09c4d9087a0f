"""A kernel that misbehaves costs its own launch, and nothing else."""

import os
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorhold as th
from tensorhold_server.user_kernels import workers
from tensorhold_server.user_kernels.job import Definition, Job
from tests import needs
from tests.servers import Server, eventually, python
from tests.user_kernels.twins import IN, IN_OUT, LENT, OPENCL, twin

GPU = pytest.param("cuda:0", marks=pytest.mark.gpu)


def assert_fails_alone(store, launch, message):
    before = store.get_many("")
    with pytest.raises(th.KernelError, match=message):
        launch().wait()
    after = store.get_many("")
    assert after.version == before.version
    np.testing.assert_equal(dict(after), dict(before))
    y = store.put("next", np.ones(8, "float32"))
    twin(store, "saxpy")(y, y, 1, 8, global_size=8)
    assert y.sum() == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "transport", "count", "at"),
    [
        pytest.param("cpu", "local", 8, 1024, id="the next page"),
        pytest.param("cpu", "grpc", LENT, -1, id="just before a large tensor"),
        pytest.param("opencl:0", "local", 8, 1 << 50, id="a wild address"),
        pytest.param("cuda:0", "local", 8, 1 << 42, id="an illegal GPU address", marks=pytest.mark.gpu),
    ],
)
def test_a_write_out_of_bounds_fails_its_launch_and_changes_no_tensor(store, count, at, settled):
    target, also = store.create("target", count), store.create("also", count, live=True)
    assert_fails_alone(store, lambda: twin(store, "poke")(target, also, at, global_size=1), "fault")
    settled(store)


@pytest.mark.parametrize(
    ("device", "transport"), [("cpu", "local"), pytest.param("cuda:0", "local", marks=pytest.mark.gpu)]
)
def test_an_input_is_read_only(store):
    target, also = store.create("target", LENT), store.create("also", 8)
    poke = twin(store, "poke", [IN, IN_OUT, "int64"])
    assert_fails_alone(store, lambda: poke(target, also, 0, global_size=1), "fault")


def test_a_short_overrun_neither_writes_nor_reads_a_neighbour(store):
    store.put_many({f"{n:02}": np.full(64, 7, "float32") for n in range(32)}, prefix="row/")
    store.delete_many(["row/03", "row/04"])  # so that the launch's copies lie among the others
    out, first = store.create("out", 64), store["row/00"]
    twin(store, "poke")(out, out, 64, global_size=1)
    twin(store, "peek")(first, out, 64, global_size=64)
    assert not out[...].any()
    assert all((row == 7).all() for row in store.get_many("row/").values())


@pytest.mark.parametrize(
    ("device", "transport", "size"),
    [("cpu", "local", LENT), pytest.param("cuda:0", "local", (17 << 20) + 8, marks=GPU.marks)],
)
def test_a_short_overrun_of_a_lent_tensor_reads_no_deleted_tensors_bytes(store, settled, size):
    store.put("secret", np.full(size + 64, 7, "float32"))
    store.delete("secret")
    settled(store)
    x, out = store.put("x", np.ones(size, "float32")), store.create("out", 64)
    twin(store, "peek")(x, out, size - 1, global_size=64)
    assert out[...].tolist() == [1] + [0] * 63


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_an_endless_loop_fails_at_the_time_limit_which_spares_the_compiler(device):
    needs.device("opencl:0" if device == "cpu" else device)
    with th.embedded(device=device, allow_kernels=True, kernel_timeout=0.5, transport="grpc") as store:
        y = store.create("y", 8)
        assert_fails_alone(store, lambda: twin(store, "spin")(y, global_size=1), r"time limit of 0\.5 s")


def spinning_client(address, transport):
    code = """
        from tests.user_kernels.twins import twin
        store = th.connect(sys.argv[1], transport=sys.argv[2])
        twin(store, "spin")(store["y"], global_size=1).wait()
    """
    return python(code, address, transport)


@pytest.mark.slow
def test_a_dead_clients_kernel_is_stopped(host_store, transport, settled):
    y = host_store.create("y", 8)
    settled(host_store)
    with spinning_client(host_store.address, transport) as client:
        eventually(lambda: host_store.info().devices["cpu"].pinned)
        client.kill()
    settled(host_store)
    assert y.add_(1).sum() == 8


def test_a_worker_inherits_no_secret_and_ends_with_a_killed_server(tmp_path):
    needs.device("opencl:0")
    environment = {"TENSORHOLD_TOKEN": "hush-hush", "TMPDIR": str(tmp_path)}
    with Server("--allow-kernels", env=environment) as server, server.connect("local") as store:
        y = store.create("y", 8)
        twin(store, "saxpy")(y, y, 1, 8, global_size=8).wait()
        children = psutil.Process(server.process.pid).children()
        (worker,) = [child for child in children if "tensorhold_server.user_kernels.worker" in child.cmdline()]
        assert "hush-hush" not in str(worker.environ())
        held = [os.readlink(path) for path in Path(f"/proc/{worker.pid}/fd").iterdir() if int(path.name) > 2]
        assert [link.partition(":")[0] for link in held] == ["socket"]
        assert "memfd:tensorhold" not in Path(f"/proc/{worker.pid}/maps").read_text()

        event = twin(store, "spin")(y, global_size=1)
        eventually(lambda: "memfd:tensorhold" in Path(f"/proc/{worker.pid}/maps").read_text())
        server.kill()
        with pytest.raises(th.UnavailableError, match="may or may not have happened"):
            event.wait()
        eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
        assert not list(tmp_path.glob("tensorhold-kernels-*"))


def test_a_worker_compiles_a_kernel_once_and_is_replaced_when_dead_or_full(monkeypatch):
    needs.device("opencl:0")
    monkeypatch.setattr(workers, "MOST_BUILDS", 2)
    pool = workers.WorkerPool(60)

    def compile_with(comment):
        definition = Definition(f"{OPENCL}{comment}", "spin", ((IN_OUT.kind, "float32"),))
        with pool.acquire("cpu", lambda: None) as worker:
            worker.run(Job(definition, [], [], [], [], []), (), lambda: None)
        return list(pool._idle)

    try:
        (first,) = compile_with("")
        assert (compile_with(""), first.builds) == ([first], 1)
        first.process.kill()
        first.process.wait()
        (second,) = compile_with("")
        assert compile_with("// another") == []
        assert second.process.returncode is not None
    finally:
        pool.close()
