"""`backup`, `restore` and `cp`, against real servers."""

import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest

import tensorhold as th
from tensorhold._calls import verbatim
from tensorhold._common import limits
from tensorhold._common.protocol.discovery import find_server
from tensorhold._common.protocol.messages import parse_dtype
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1 import store_pb2_grpc, tensor_pb2, verbatim_pb2
from tensorhold_server.persistence import backup
from tests.persistence.disk import MIB, fingerprint, noise, saved
from tests.persistence.test_restarts import check_format_1
from tests.servers import COMMAND, Server, eventually

pytestmark = pytest.mark.filterwarnings("default")
FORMAT_1 = Path(__file__).parents[1] / "persistence/format_1"


@pytest.fixture(scope="module")
def other_server():
    with th.embedded(device="cpu") as store:
        yield store


@pytest.fixture
def other(other_server):
    other_server.delete_many(list(other_server))
    return other_server


def fill(store):
    """With one of each thing that a restart keeps."""
    for code in tensor_pb2.DType.values()[1:]:
        dtype = parse_dtype(code, 3)
        store.put(f"dtypes/{code}", np.frombuffer(bytes([1, 0, 0, 0] * 3 * dtype.itemsize), dtype))
    blocked = store.put(
        "blocked", noise(90).reshape(2, 3, 3, 5), layout="NCHW", store_as="NCHW4c", metadata={"é": "\n"}
    )
    blocked.diff.fill_(7)
    store.put("large", noise(2 * MIB + 5)).diff.copy_from_host(noise(2 * MIB + 5, 1))
    store.copy("large", "also large", metadata={"own": "yes"})
    store["large"].reshape((1, -1), into="a row")
    store.put("live", noise(MIB + 1, 2), live=True, device="cpu")
    store.put("empty", np.zeros((0, 3)))
    store.put("../scalar", 1.5)


def state(store, *, versions=False):
    """Equal for two stores that hold the same tensors in the same amount of memory."""
    tensors = {
        info.name: (
            info if versions else replace(info, version=0),
            store.view(info.name, copy=True).tobytes(),
            info.has_diff and store[info.name].diff.view(copy=True).tobytes(),
        )
        for info in store.list()
    }
    return tensors, {name: device.held for name, device in store.info().devices.items() if device.held}


def emptied(store):
    store.delete_many(list(store))
    return store


def test_a_backup_is_restored_unchanged_on_every_device_and_transport(make_cli, store, settled):
    cli = make_cli(address=store.address, transport=store.transport)
    fill(store)
    before = state(store)
    store.put("frame", [1], ttl=60)
    done = cli.json("backup", "new/backup")
    assert (done["tensors"], done["nbytes"], done["left_out"]) == (len(before[0]), sum(before[1].values()), ["frame"])
    assert os.listdir("new") == ["backup"]
    emptied(store)
    files = fingerprint(Path("new/backup"))
    assert cli("restore", "new/backup").startswith(f"Restored {len(before[0])} tensors (5.0 MiB)")
    assert state(store) == before
    assert fingerprint(Path("new/backup")) == files
    assert len({info.version for info in store.list()}) == 1
    settled(store)


@pytest.mark.slow
def test_a_backup_is_a_data_directory_with_the_same_versions(cli, local_store, tmp_path):
    fill(local_store)
    local_store.delete("empty")
    before, version = state(local_store, versions=True), local_store.get_many("dtypes/").version
    (folder := tmp_path / "made already").mkdir()
    cli("backup", folder)
    with th.embedded(data_dir=folder, device="cpu") as served:
        assert state(served, versions=True) == before
        assert served.get_many("dtypes/").version >= version
        assert "a server is using it" in cli("restore", folder, code=1)
    assert "not an empty directory" in cli("backup", folder, code=6)


def test_cp_loses_nothing_but_owned_tensors(make_cli, host_store, other):
    cli = make_cli(address=host_store.address, transport=host_store.transport)
    fill(host_store)
    host_store.copy("large", "transient", persist=False)
    host_store.put("brief", [1], ttl=60)
    before = state(host_store)
    host_store.put("owned", [1], owned=True)
    assert cli("cp", "", "--to", other.address).splitlines()[1] == "Left out 1, since they end with their owners: owned"
    assert state(other) == before
    assert 0 < other.list("brief")[0].ttl < 60


def test_a_prefix_takes_only_its_names_and_replaces_only_those(cli, local_store, other):
    local_store.put_many({"m/a": [1], "m/b": [2], "x": [3]})
    cli("backup", "all")
    assert cli.json("backup", "part", "--prefix", "m/")["tensors"] == 2
    for command in (["cp", "m/", "--to"], ["restore", "all", "--prefix", "m/", "--address"]):
        emptied(other).put_many({"m/a": [0], "m/c": [0]})
        cli(*command, other.address)
        assert {name: array.item() for name, array in other.get_many("").items()} == {"m/a": 1, "m/b": 2, "m/c": 0}


def test_mistakes_are_refused_and_leave_nothing(cli, local_store, other):
    local_store.put("x", [1])
    os.mkdir("empty")
    assert "is the server that the tensors are on" in cli("cp", "", "--to", local_store.address, code=2)
    assert "no tensor's name starts with 'y'" in cli("cp", "y", "--to", other.address, code=3)
    assert "has no device cuda:7" in cli("cp", "x", "--to", other.address, "--device", "CUDA:7", code=2)
    assert "check --to" in cli("cp", "x", "--to", os.path.abspath("no.sock"), "--timeout", 0.1, code=4)
    assert "no tensor's name starts with 'y'" in cli("backup", "b", "--prefix", "y", code=3)
    assert "No such file" in cli("restore", "b", code=3)
    assert "not a data directory" in cli("restore", "empty", code=3)
    assert (os.listdir(), os.listdir("empty"), list(other)) == (["empty"], [], [])


def test_an_empty_store_is_backed_up_and_restored(cli):
    assert cli("backup", "b").startswith("Saved 0 tensors")
    assert cli("restore", "b").startswith("Restored 0 tensors")


def test_writes_during_a_backup_are_not_in_it(make_cli, host_store, monkeypatch):
    def create_file(*arguments):
        host_store["z"].fill_(9)
        host_store.delete("y", missing_ok=True)
        original(*arguments)

    original, cli = backup.create_file, make_cli(address=host_store.address, transport=host_store.transport)
    host_store.put_many({"a": noise(24 * MIB), "y": [1], "z": noise(MIB)})
    monkeypatch.setattr(backup, "create_file", create_file)
    cli("backup", "b")
    found = saved(Path("b"))
    assert found["a"].tobytes() == noise(24 * MIB).tobytes()
    assert (found["y"].tolist(), found["z"].tobytes()) == ([1], noise(MIB).tobytes())


@pytest.mark.parametrize("existing", [False, True])
def test_a_backup_that_fails_leaves_nothing(cli, local_store, monkeypatch, settled, existing):
    def create_file(directory, *arguments):
        if directory.names():
            raise OSError(28, "No space left on device")
        original(directory, *arguments)

    original = backup.create_file
    local_store.put_many({"a": noise(MIB), "b": noise(20 * MIB)})
    os.makedirs("old/new/er/b" if existing else "old")
    before = set(Path().rglob("*"))
    monkeypatch.setattr(backup, "create_file", create_file)
    assert cli("backup", "old/new/er/b", code=7) == "tensorhold: old/new/er/b: No space left on device"
    assert set(Path().rglob("*")) == before
    settled(local_store)


def test_a_copy_whose_source_fails_changes_nothing(local_store, other, transport):
    def failing():
        yield memoryview(bytes(2 * MIB))
        raise th.UnavailableError("the source failed")

    info = local_store.create("x", 4 * MIB, "uint8")._cached.info
    with (
        th.connect(other.address, transport=transport) as store,
        pytest.raises(th.UnavailableError, match=r"^the source failed$"),
    ):
        verbatim.upload(store._connection, [verbatim.StoredTensor(info, [verbatim.Contents(4 * MIB, failing())])])
    assert list(other) == []


@pytest.fixture(scope="module")
def impatient():
    with th.embedded(device="cpu", lease=0.25) as store:
        yield store


def test_cp_outlasts_the_source_s_lease_and_keeps_its_moment(make_cli, impatient, other, transport, monkeypatch):
    def upload(*arguments):
        impatient["x"].fill_(9)
        time.sleep(0.75)  # as a destination does that is slow to allocate
        return original(*arguments)

    original, contents = verbatim.upload, noise(32 * MIB + 1)  # more than the sockets between can take
    impatient.put("x", contents)
    monkeypatch.setattr(verbatim, "upload", upload)
    make_cli(address=impatient.address, transport=transport)("cp", "", "--to", other.address)
    assert np.array_equal(other.view("x"), contents)
    eventually(lambda: not impatient.holders())


def test_a_snapshot_is_read_only_within_its_bytes_by_its_token_while_it_is_open(impatient):
    def bearer(token):
        return [("authorization", f"Bearer {token}")]

    own = bearer(find_server(impatient.address).token)

    def read(offset, nbytes, token=own):
        request = verbatim_pb2.ReadSnapshotRequest(snapshot=snapshot, offset=offset, nbytes=nbytes)
        try:
            return b"".join(each.data for each in stub.ReadSnapshot(request, metadata=token))
        except grpc.RpcError as error:
            return error.code().name

    impatient.put_many({"a": np.uint8([1, 2]), "b": np.zeros(0), "c": np.uint8([3, 4])}, prefix="s/")
    with grpc.insecure_channel(impatient.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = store_pb2_grpc.TensorStoreServiceStub(channel)
        call = stub.OpenSnapshot(verbatim_pb2.OpenSnapshotRequest(prefix="s/"), metadata=own)
        snapshot = next(each.snapshot for each in call if each.snapshot)
        assert [read(0, 4), read(1, 2), read(2, 0), read(4, 0)] == [b"\1\2\3\4", b"\2\3", b"", b""]
        assert [read(1, 4), read(0, 17 * MIB)] == ["OUT_OF_RANGE", "INVALID_ARGUMENT"]
        assert read(0, 4, bearer(impatient.create_token("another"))) == "FAILED_PRECONDITION"
        call.cancel()
        eventually(lambda: read(0, 4) == "FAILED_PRECONDITION")


def test_tensors_that_are_too_many_for_one_commit_still_share(cli, local_store, other, monkeypatch):
    fill(local_store)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "BATCH_TENSORS", 3)
        cli("cp", "", "--to", other.address)
    assert state(other) == state(local_store)
    assert len({info.version for info in other.list()}) > 10


def test_tensors_from_a_device_that_the_server_lacks_go_to_its_default(make_cli, server_on, other):
    with th.connect(server_on("opencl:0")) as source:
        source.put("on a gpu", [1, 2])
        with pytest.warns(UserWarning, match="has no opencl:0"):
            make_cli(address=source.address)("cp", "on a gpu", "--to", other.address)
        source.delete("on a gpu")
    assert (other["on a gpu"].device, other.get("on a gpu").tolist()) == ("cpu", [1, 2])


@pytest.mark.slow
def test_a_directory_of_format_1_is_restored(cli, local_store):
    cli("restore", FORMAT_1)
    with th.embedded(data_dir=shutil.copytree(FORMAT_1, "copy"), device="cpu") as served:
        check_format_1(served)
        (expected, held), (found, found_held) = state(served), state(local_store)
    assert {name: (replace(info, written=None), *rest) for name, (info, *rest) in found.items()} == expected
    assert found_held == held


def test_damage_is_refused_or_else_skipped_and_named(cli, local_store):
    local_store.put_many({"m/large": noise(MIB), "small": [1]})
    cli("backup", "b")
    with max(Path("b").iterdir(), key=lambda path: path.stat().st_size).open("r+b") as file:
        file.seek(-5, os.SEEK_END)
        file.write(b"wrong")
    emptied(local_store)
    assert "does not match its checksum. Nothing was changed. With --skip-damaged" in cli("restore", "b", code=2)
    assert list(local_store) == []
    cli("restore", "b", "--prefix", "small")  # which needs nothing of that file
    with pytest.warns(UserWarning, match="does not match its checksum"):
        assert cli.json("restore", "b", "--skip-damaged")["left_out"] == ["m/large"]
    assert list(local_store) == ["small"]


def test_a_limited_token_moves_only_what_it_reaches(make_cli, local_store, other):
    local_store.put_many({"m/a": [1], "secret": [2]})
    local_store.copy("secret", "m/b")
    reader = local_store.create_token("backups", read_only=True, prefixes=["m/"])
    try:
        limited = "--address", local_store.address, "--transport", "tcp", "--token", reader
        cli = make_cli()
        assert cli("backup", "b", *limited, code=5).endswith("store. Name one of its prefixes, as in `--prefix m/`")
        assert cli("cp", "m", "--to", other.address, *limited, code=5).endswith("as in `cp m/`")
        cli("backup", "b", "--prefix", "m/", *limited)
        assert sorted(saved(Path("b"))) == ["m/a", "m/b"]
        assert all(b"secret" not in path.read_bytes() for path in Path("b").iterdir())
        cli("restore", "b", *limited, code=5)
        writer = other.create_token("mover", prefixes=["m/"])
        cli("cp", "m/", "--to", other.address, "--to-token", writer, *limited)
        assert list(other) == ["m/a", "m/b"]
    finally:
        local_store.revoke_token("backups")


def test_cp_never_sends_the_source_s_token_to_the_destination(make_cli, local_store):
    local_store.put("x", [1])
    token = find_server(local_store.address).token
    with th.embedded(device="cpu", token=token) as twin:  # It would accept that token, if it were sent.
        cli, command = (
            make_cli(address=local_store.address, transport="grpc", token=token),
            ("cp", "", "--to", twin.address),
        )
        for options in ([], ["--token", token], ["--to-token", "wrong"]):
            message = cli(*command, *options, code=5)
            assert f"the destination, {twin.address}, refused" in message
            assert message.endswith("--to-token")
        assert "the source refused" in cli(*command, "--token", "wrong", code=5)
        assert list(twin) == []
        cli(*command, "--to-token", token)
        assert list(twin) == ["x"]


@pytest.mark.parametrize("ignored", [False, True])
def test_a_hangup_ends_a_backup_cleanly_unless_it_is_ignored(cli, local_store, monkeypatch, ignored):
    def hanging_up_first(function):
        return lambda *arguments: (signal.raise_signal(signal.SIGHUP), function(*arguments))[1]

    local_store.put("x", [1])
    monkeypatch.setattr(backup, "create_file", hanging_up_first(backup.create_file))
    monkeypatch.setattr(backup.Directory, "erase", hanging_up_first(backup.Directory.erase))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if ignored else lambda *_: pytest.fail("it was not handled"))
    try:
        cli("backup", "new/b", code=0 if ignored else 130)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert os.listdir() == ["new"] * ignored


def test_a_get_that_is_terminated_leaves_nothing(cli, local_store, monkeypatch):
    local_store.put("x", [1])
    monkeypatch.setattr(os, "fsync", lambda fd: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("it was not handled"))
    try:
        cli("get", "x", "x.npy", code=130)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert os.listdir() == []


BYTES = {"dtype": "D_TYPE_UINT8", "shape": [4]}
FIRST = {"name": "a", "spec": BYTES, "stored": {"spec": BYTES}}


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (FIRST, "twice"),
        ({"name": "b", "spec": BYTES}, "needs `stored`"),
        ({"name": "b", "diff": True, "same_as": 0}, "before its diff"),
        ({"name": "", "same_as": 0, "stored": {"spec": BYTES}}, "name"),
        ({"name": "b", "same_as": 1, "stored": {"spec": BYTES}}, "not an earlier one"),
        ({"name": "b", "spec": BYTES, "stored": {"spec": BYTES | {"shape": [5]}}}, "takes 5 bytes"),
        ({"name": "b", "same_as": 0, "stored": {"spec": BYTES | {"shape": [5]}}}, "differs in dtype, size or device"),
        ({"name": "b", "source": {"name": "x"}, "stored": {"spec": BYTES}}, "differs in dtype, size or device"),
        ({"name": "b", "same_as": 0, "stored": {"spec": BYTES, "live": True}}, "live"),
        ({"name": "b", "same_as": 0, "stored": {"spec": BYTES, "ttl_seconds": -1}}, "ttl"),
        ({"name": "b", "same_as": 0, "stored": {"spec": BYTES, "written_micros": 1 << 63}}, "not a time"),
    ],
)
def test_a_verbatim_upload_that_makes_no_sense_is_refused(local_store, second, cause):
    local_store.put("x", np.int32(1))
    with pytest.raises(th.InvalidArgumentError, match=cause):
        upload(local_store, FIRST, second)
    assert list(local_store) == ["x"]


def test_a_verbatim_upload_leaves_padding_zero(local_store):
    padded = {"spec": {"dtype": "D_TYPE_UINT8", "shape": [1, 3], "layout": "NC4c"}}
    upload(local_store, FIRST, {"name": "b", "same_as": 0, "stored": padded})
    assert (local_store.view("a").tobytes(), local_store.view("b").tobytes()) == (b"1234", b"123\0")
    upload(local_store, FIRST | {"stored": padded})
    assert local_store.view("a").tobytes() == b"123\0"


def upload(store, *arrays):
    request = pb.CopyFromHostRequest(verbatim={}, arrays=arrays, data=b"1234", commit=True)
    return store._run(store._connection.call("CopyFromHost", request))


def peak_mib(*arguments):
    """Runs a command. Pages of files and of lent memory count too."""
    code = "from tensorhold_server.__main__ import main\ntry: main()\nfinally: print(open('/proc/self/status').read())"
    done = subprocess.run([COMMAND[0], "-c", code, *map(str, arguments)], capture_output=True, text=True, check=True)
    return int(done.stdout.partition("VmHWM:")[2].split()[0]) >> 10


@pytest.mark.slow
def test_each_command_streams_in_bounded_memory(local_store, other, transport, tmp_path):
    local_store.put_many({f"small/{number}": noise(MIB // 2, number) for number in range(400)})
    local_store.create("large", 300 * MIB, "uint8")[-1] = 1
    options = "--address", local_store.address, "--transport", transport
    assert peak_mib("backup", tmp_path / "b", *options) < 200
    assert peak_mib("cp", "", "--to", other.address, *options) < 200
    assert peak_mib("restore", tmp_path / "b", *options) < 200
    assert (local_store["large"][-1], other["large"][-1], len(other)) == (1, 1, 401)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["server", "command"])
def test_a_backup_that_is_cut_off_leaves_nothing(tmp_path, victim):
    with Server() as server, server.connect() as store:
        store.create("x", 512 * MIB, "uint8")
        with subprocess.Popen([*COMMAND, "backup", tmp_path / "b", "--address", server.address]) as command:
            eventually(lambda: list(tmp_path.glob(".*/*.safetensors")))
            server.kill() if victim == "server" else command.send_signal(signal.SIGTERM)
    assert (command.returncode, os.listdir(tmp_path)) == (4 if victim == "server" else 130, [])
