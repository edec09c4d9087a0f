"""Processes that share a store cannot hurt one another, however they end."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.servers import Server, eventually, python


def pinned(store):
    return store.info().devices["cpu"].pinned


def test_a_forked_child_keeps_its_view_after_the_parent_drops_its_own(local_store, settled):
    program = """
        view = th.connect(sys.argv[1]).view("t")
        if os.fork():
            os._exit(0)
        sys.stdin.readline()
        print(view.sum())
    """
    local_store.put("t", np.ones(1 << 20))
    with python(program, local_store.address) as parent:
        parent.wait()
        local_store["t"].fill_(2)
        for _ in range(3):
            local_store.put("t", np.zeros(1 << 20))
        assert pinned(local_store) == 8 << 20
        assert parent.communicate("\n")[0] == "1048576.0\n"
    settled(local_store)


def test_a_killed_reader_lets_go(local_store, settled):
    local_store.put("t", np.ones(1 << 20))
    with python("view = th.connect(sys.argv[1]).view('t'); print(); input()", local_store.address) as reader:
        reader.stdout.readline()
        local_store.delete("t")
        assert pinned(local_store) == 8 << 20
        reader.kill()
    settled(local_store)


def test_a_writer_killed_inside_an_edit_changes_nothing_even_with_a_child_alive(local_store, settled):
    program = """
        with th.connect(sys.argv[1])["t"].edit() as array:
            array[...] = 2
            if not os.fork():
                array[...] = 3
                print()
            input()
    """
    tensor = local_store.put("t", np.ones(1 << 20))
    with python(program, local_store.address, stderr=subprocess.DEVNULL) as writer:
        writer.stdout.readline()
        writer.kill()
        assert local_store.get("t", if_version=tensor.version).max() == 1
    settled(local_store)


def test_a_child_forked_inside_an_edit_cannot_write_to_what_is_committed(local_store):
    program = """
        with th.connect(sys.argv[1])["t"].edit() as array:
            array[...] = 2
            if not os.fork():
                input()
                array[...] = 3
                print("written")
                os._exit(0)
        print("committed")
    """
    tensor = local_store.put("t", np.ones(1 << 20))
    with python(program, local_store.address) as writer:
        assert writer.stdout.readline() == "committed\n"
        assert writer.communicate("\n")[0] == "written\n"
    assert (tensor.min(), tensor.max()) == (2, 2)


@pytest.mark.slow
def test_views_outlive_the_server_and_handles_find_its_successor(transport):
    with Server() as server, server.connect() as local, server.connect(transport, timeout=30) as store:
        tensor = store.put("t", np.ones(1 << 20))
        view = local.view("t")
        server.kill()
        assert view.sum() == 1 << 20
        server.launch()
        if transport == "grpc":  # it may not have seen the connection close yet, which would leave a write in doubt
            assert "t" not in store
        assert store.put("t", [4]).version > tensor.version
        assert (tensor.sum(), store.transport, view.sum()) == (4, transport, 1 << 20)


def test_a_restart_is_noticed_with_no_idle_line_to_fail_first():
    with Server() as server, server.connect("local") as store, store.watch():  # the watch takes the only line
        instance = store._connection.server.instance
        server.kill()
        server.start()
        store.put("t", [1])
        assert store._connection.server.instance != instance


@pytest.mark.slow
def test_a_write_that_may_have_happened_is_reported_and_not_repeated(transport):
    program = """
        tensor = th.connect(sys.argv[1], transport=sys.argv[2])["t"]
        print(), input()
        try:
            tensor.add_(1)
        except th.UnavailableError as error:
            print(error)
    """
    with Server() as server, server.connect() as store:
        store.put("t", [0])
        with python(program, server.address, transport) as writer:
            writer.stdout.readline()
            server.freeze()
            print(file=writer.stdin, flush=True)
            with pytest.raises(subprocess.TimeoutExpired):
                writer.wait(1)
            server.kill()
            server.start()
            store.put("t", [0])
            assert "may or may not have happened" in writer.stdout.read()
        assert store.get("t") == 0


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_a_child_that_is_forked_just_after_a_channel_has_closed_can_connect(server_on, transport):
    program = """
        import signal, time
        for trial in range(150):
            th.connect(sys.argv[1], transport=sys.argv[2]).close()
            until = time.perf_counter() + trial % 30 * 5e-5
            while time.perf_counter() < until:
                pass
            if not os.fork():
                signal.alarm(20)
                th.connect(sys.argv[1], transport=sys.argv[2]).info()
                os._exit(0)
            assert os.wait()[1] == 0
        print("all connected")
    """
    with python(program, server_on("cpu"), transport) as parent:
        assert parent.stdout.read() == "all connected\n"


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_use_the_parents_handles(host_store, start, tmp_path, settled):
    needs.module("torch")
    (tmp_path / "main.py").write_text("""
import sys, torch, tensorhold as th

class Rows(torch.utils.data.Dataset):
    def __init__(self, table):
        self.table = table
    def __len__(self):
        return len(self.table)
    def __getitem__(self, row):
        return self.table[row] + self.table.view()[row]

if __name__ == "__main__":
    store = th.connect(sys.argv[1], transport=sys.argv[2])
    table = store["table"].reorder(dtype="float32")
    table.sum()
    loader = torch.utils.data.DataLoader(Rows(table), 4, num_workers=2, multiprocessing_context=sys.argv[3])
    print(sum(int(batch.sum()) for batch in loader), table.sum())
""")
    host_store.put("table", np.arange(32).reshape(16, 2))
    launcher = "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    with python(launcher, tmp_path / "main.py", host_store.address, host_store.transport, start) as program:
        assert program.stdout.read() == "992 496.0\n"
    settled(host_store)


def test_only_a_pickle_for_a_worker_holds_the_token(server_on):
    token = th._common.protocol.discovery.find_server(server_on("cpu")).token
    with th.connect(server_on("cpu"), token=token, transport="grpc") as store:
        tensor = store.put("pickled", [3], owned=True)
        assert token.encode() in bytes(multiprocessing.reduction.ForkingPickler.dumps(tensor))
        assert token.encode() not in pickle.dumps(tensor)
        assert token not in f"{store!r} {store._connection.endpoint!r}"
        assert pickle.loads(pickle.dumps(tensor.diff)).add_(2).version == tensor.refresh().version


@pytest.mark.slow
def test_ten_thousand_views_fit_a_limit_of_1024_files():
    program = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        with th.embedded(device="cpu") as store:
            store.put_many({str(i): np.full(300, i) for i in range(10_000)})
            views = [store.view(str(i), copy=False) for i in range(10_000)]
            store.delete_many(list(store))
            store.put_many({str(i): np.zeros(300) for i in range(10_000)})
            print(all((view == i).all() for i, view in enumerate(views)))
    """
    with python(program) as client:
        assert client.stdout.read() == "True\n"


def test_a_store_works_from_a_finalizer_at_exit(host_store):
    program = """
        class Saver:
            def __init__(self, store):
                self.store, self.view = store, store.view("t")
            def __del__(self):
                self.store.put("copy", self.view)

        store = th.connect(sys.argv[1], transport=sys.argv[2])
        store.put("t", [1, 2])
        saver = Saver(store)
    """
    with python(program, host_store.address, host_store.transport) as client:
        assert client.wait(60) == 0
    assert host_store.get("copy").tolist() == [1, 2]


def can_unshare():
    return os.geteuid() == 0 and shutil.which("unshare") and not subprocess.run(["unshare", "-pf", "true"]).returncode


def test_a_stranger_in_its_own_namespaces_with_a_tiny_dev_shm_shares_tensors(settled):
    needs.require(can_unshare(), "root, to make namespaces")
    program = """
        import subprocess, tensorhold._transport.grpc
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"], check=True)
        th.connect(sys.argv[1]).put("warm", np.ones(1 << 20)).view()  # a stranger may not read the library
        os.setgid(4242), os.setuid(4242)
        store = th.connect(sys.argv[1])
        view = store.view("t", copy=False)
        store.put("mine", np.full(20 << 20, 2.0), owned=True)
        print(os.getpid()), input(), print(view.sum()), input()
    """
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        path = Path(folder, "shared.sock")
        with th.embedded(device="cpu", socket=path, socket_mode="666") as store:
            store.put("t", np.ones(1 << 20))
            prefix = ["unshare", "--pid", "--ipc", "--net", "--mount-proc", "--kill-child"]
            with python(program, path, prefix=prefix) as stranger:
                assert stranger.stdout.readline() == "1\n"
                store.put("t", np.zeros(1 << 20))
                assert store["mine"].mean() == 2
                print(file=stranger.stdin, flush=True)
                assert stranger.stdout.readline() == "1048576.0\n"
                stranger.kill()
            eventually(lambda: "mine" not in store)
            settled(store)


def test_interrupts_during_large_copies_crash_nothing(local_store, settled):
    program = """
        import signal, time, traceback
        store, array = th.connect(sys.argv[1]), np.ones(8 << 20)
        tensor = store.put("t", array)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for step in range(30):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + step / 10_000)
                (tensor.copy_to_host, lambda: store.put("t", array), lambda: tensor.reorder(scale=2))[step % 3]()
                time.sleep(0.02)
            except KeyboardInterrupt as error:
                for frame, _ in traceback.walk_tb(error.__traceback__):  # as a debugger would
                    [repr(each) for each in frame.f_locals.values() if isinstance(each, np.ndarray)]
        print(tensor.mean()), input()
    """
    with python(program, local_store.address) as client:
        assert client.stdout.readline() == "1.0\n"
        client.kill()
    settled(local_store)
