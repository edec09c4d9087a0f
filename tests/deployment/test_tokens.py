"""Further tokens: what each may do, and what revoking one ends."""

import asyncio
import contextlib
import json
import queue
import secrets
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from typer.testing import CliRunner

import tensorhold as th
from tensorhold._cli import app
from tensorhold._common.protocol import wire
from tensorhold._common.tensor.dtypes import UINT8
from tensorhold._common.tensor.spec import make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1 import tokens_pb2
from tensorhold.v1.store_pb2_grpc import TensorStoreServiceStub
from tensorhold_server.auth import guard, rules
from tensorhold_server.auth.token import Token
from tensorhold_server.auth.tokens import Tokens
from tensorhold_server.devices import open_devices
from tensorhold_server.memory import Allocator, References
from tensorhold_server.process.peers import Peer
from tensorhold_server.store.lifetimes import Lifetimes
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.value import Attributes, Value
from tests.deployment import peers
from tests.servers import Server, eventually, free_port

ONES = np.ones((2, 3), np.float32)
NAMES = ["a/x", "models/x", "models/y", "models2/x", "secret/x", "z/x"]


@pytest.fixture(scope="module")
def server():
    with Server("--metrics", free_port()) as server:  # metrics wrap each call, and must not lose its token
        yield server


@pytest.fixture
def admin(server):
    with server.connect() as store:
        store.delete_many(list(store))
        store.put_many(dict.fromkeys(NAMES, ONES), layout="NC")
        yield store


@pytest.fixture(params=["tcp", "grpc"])
def guest(request, server, admin):
    """Connects with a new token that has those limits."""
    with contextlib.ExitStack() as stack:

        def connect(**limits):
            token = admin.create_token(secrets.token_hex(4), **limits)
            return stack.enter_context(server.connect(request.param, token=token))

        yield connect


@pytest.fixture
def stub(server):
    with peers.channel(server) as channel:
        yield TensorStoreServiceStub(channel)


def bearer(admin, name=None, **limits):
    return (("authorization", f"Bearer {admin.create_token(name or secrets.token_hex(4), **limits)}"),)


def state(store):
    return store.info().version, store.list()


def test_every_rpc_has_a_rule():
    assert set(rules.RPCS) == set(wire.METHODS), "give it a line in auth/rules.py"


def test_every_field_that_could_carry_a_name_has_a_rule():
    checked = [method for method in wire.METHODS.values() if rules.RPCS[method.name] is rules.Needs.FIELDS]
    missing = [field for method in checked for field in guard.fields_with_no_rule(method.request.DESCRIPTOR)]
    assert not missing, "give each a line in auth/rules.py"
    for key in rules.FIELDS:
        descriptor_pool.Default().FindFieldByName(f"tensorhold.v1.{key}")
    streamed = [method.name for method in checked if method.uploads]
    assert streamed == ["CopyFromHost"], "its handler must give each later request to `call.guard`, as that one does"


def test_an_rpc_or_a_field_with_no_rule_is_refused():
    file, pool = (
        descriptor_pb2.FileDescriptorProto(name="later.proto", package="tensorhold.v1"),
        descriptor_pool.DescriptorPool(),
    )
    file.message_type.add(name="Inner").field.add(name="alias", number=1, type="TYPE_STRING")
    file.message_type.add(name="FlushRequest").field.add(name="data", number=1, type_name="Inner", type="TYPE_MESSAGE")
    pool.Add(file)
    grown = message_factory.GetMessageClass(pool.FindMessageTypeByName("tensorhold.v1.FlushRequest"))
    assert guard.fields_with_no_rule(grown.DESCRIPTOR) == ("Inner.alias",)
    token, flush = Token(tokens_pb2.TokenInfo(name="t", prefixes=["a/"]), b""), wire.METHODS["Flush"]
    guard.Guard(token, flush)
    for method in (flush._replace(name="Later"), flush._replace(request=grown)):
        with pytest.raises(th.ForbiddenError):
            guard.Guard(token, method)


def ref(name):
    return {"name": name}


BYTE = {"spec": {"dtype": "D_TYPE_UINT8", "shape": [0]}}
ONE, OWN = {"integer": 1}, ref("models/x")

# For each place in which a request can name a tensor: the RPC, whether that writes it, and a request for a name.
PLACES = [
    ("Create", True, lambda name: {"name": name, "exist_ok": True, **BYTE}),
    ("CopyFromHost", True, lambda name: {"arrays": [{"name": name, **BYTE}]}),
    ("CopyFromHost", True, lambda name: {"put": {"prefix": name[:3]}, "arrays": [{"name": name[3:], **BYTE}]}),
    ("CopyFromHost", True, lambda name: {"put": {"prefix": name[:3], "deletes": [name[3:]]}}),
    ("CopyFromHost", True, lambda name: {"put": {"prefix": name[:-1], "replace": True}}),
    ("CopyFromHost", True, lambda name: {"put": {"prefix": name[:-1], "if_version": 1}}),
    ("CopyFromHost", True, lambda name: {"assign": {}, "arrays": [{"name": name, "diff": True, "source": OWN}]}),
    ("CopyFromHost", True, lambda name: {"merge": {}, "arrays": [{"name": name, **BYTE}, BYTE]}),
    ("CopyFromHost", None, lambda name: {"arrays": [{**OWN, "source": ref(name)}]}),
    ("CopyFromHost", True, lambda name: {"verbatim": {}, "arrays": [{"name": name, "stored": BYTE, **BYTE}]}),
    ("OpenSnapshot", False, lambda name: {"prefix": name[:-1]}),
    ("CopyToHost", False, lambda name: {"tensors": [OWN, ref(name)]}),
    ("CopyToHost", False, lambda name: {"prefix": name[:-1]}),
    ("Reshape", True, lambda name: {"tensor": ref(name), "shape": [6], "in_place": True}),
    ("Reshape", True, lambda name: {"tensor": OWN, "shape": [6], "into": ref(name)}),
    ("Reshape", None, lambda name: {"tensor": ref(name), "shape": [6], "into": OWN}),
    ("Reorder", True, lambda name: {"tensor": ref(name), "in_place": True}),
    ("Reorder", True, lambda name: {"tensor": OWN, "into": ref(name)}),
    ("Reorder", None, lambda name: {"tensor": ref(name), "into": OWN}),
    ("Reduce", False, lambda name: {"tensor": ref(name), "op": "REDUCE_OP_SUM"}),
    ("Reduce", True, lambda name: {"tensor": OWN, "op": "REDUCE_OP_SUM", "into": ref(name)}),
    ("Update", True, lambda name: {"tensor": ref(name), "fill": ONE}),
    ("Update", None, lambda name: {"tensor": OWN, "add": {"tensor": ref(name)}}),
    ("Update", None, lambda name: {"tensor": OWN, "arithmetic": {"operator": 1, "tensor": ref(name)}}),
    ("Commit", True, lambda name: {"copies": [{"source": OWN, "into": ref(name)}]}),
    ("Commit", None, lambda name: {"copies": [{"source": ref(name), "into": OWN}]}),
    ("Commit", True, lambda name: {"copies": [{"source": ref(name), "into": ref("models/z"), "rename": True}]}),
    ("Commit", True, lambda name: {"prefix_copy": {"source": "models/", "into": name[:-1]}}),
    ("Commit", None, lambda name: {"prefix_copy": {"source": name[:-1], "into": "models/"}}),
    ("Commit", True, lambda name: {"prefix_copy": {"source": name[:-1], "into": "models/", "rename": True}}),
    ("Commit", True, lambda name: {"deletes": [OWN, ref(name)], "missing_ok": True}),
    ("Commit", True, lambda name: {"delete_prefix": name[:-1]}),
    ("Commit", None, lambda name: {"prefix_copy": {"source": name[:-1], "into": "models/c/"}}),
    ("Commit", True, lambda name: {"prefix_copy": {"source": "models/", "into": name}}),
    ("Commit", True, lambda name: {"prefix_copy": {"source": name[:-1], "into": "models/c/", "rename": True}}),
    ("List", False, lambda name: {"tensor": ref(name), "wait": {}}),
    ("List", False, lambda name: {"prefix": name}),
    ("Watch", False, lambda name: {"prefix": name}),
    ("Publish", True, lambda name: {"prefix": name[:-1]}),
    ("Unpublish", True, lambda name: {"prefix": name[:-1]}),
    ("Follow", True, lambda name: {"prefix": name[:-1]}),
    ("Follow", True, lambda name: {"prefix": "models/", "into": name[:-1]}),
    ("Follow", None, lambda name: {"prefix": name[:-1], "into": "models/"}),
    ("Usage", False, lambda name: {"prefix": name}),
]  # None is for a name that is read by a request that writes another


def status(stub, rpc, fields, metadata):
    method = wire.METHODS[rpc]
    request = iter([method.request(**fields, commit=True)]) if method.uploads else method.request(**fields)
    try:
        response = getattr(stub, rpc)(request, 20, metadata)
        if method.streams:
            next(response)
            response.cancel()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_a_token_reaches_no_other_name_from_any_field(admin, stub):
    limited, reader = bearer(admin, prefixes="models/"), bearer(admin, read_only=True)
    before = state(admin)
    for rpc, writes, fields in PLACES:
        for name in ("secret/x", "absent/x", "models2/x"):
            assert status(stub, rpc, fields(name), limited) == "PERMISSION_DENIED", (rpc, fields(name))
        assert status(stub, rpc, fields("secret/x"), reader) == ("OK" if writes is False else "PERMISSION_DENIED")
    assert state(admin) == before
    for rpc, _, fields in PLACES:
        admin.put_many(dict.fromkeys(NAMES, ONES))
        assert status(stub, rpc, fields("models/y"), limited) != "PERMISSION_DENIED", (rpc, fields("models/y"))


def test_later_messages_of_an_upload_are_checked_under_the_first_one_s_prefix(admin, stub):
    limited, before = bearer(admin, prefixes="models/"), state(admin)
    for first, later in [
        ({"arrays": [{**OWN, **BYTE}]}, {"arrays": [{"name": "secret/y", **BYTE}]}),
        ({}, {"arrays": [{**OWN, "source": ref("secret/x")}]}),
        ({"put": {"prefix": "secret/"}}, {"put": {"prefix": "models/"}, "arrays": [{"name": "y", **BYTE}]}),
    ]:
        requests = [pb.CopyFromHostRequest(**first), pb.CopyFromHostRequest(**later, commit=True)]
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            stub.CopyFromHost(iter(requests), 20, limited)
    assert state(admin) == before


def test_a_read_only_token_reads_and_computes_and_changes_nothing(admin, guest):
    store, before = guest(read_only=True, prefixes=["models/"]), admin.list()
    tensor = store["models/x"]
    assert tensor.reorder("CN", scale=2).reshape(6).sum() == 12
    assert list(store.view_many("models/")) == ["x", "y"]
    for write in (lambda: store.put("models/x", np.ones(1 << 20)), lambda: tensor.diff.fill_(0)):
        with pytest.raises(th.ForbiddenError, match=r"cannot write 'models/x': the token '\w+' is read-only"):
            write()
    with pytest.raises(PermissionError, match=r"'secret/x': the token .* only names that start with 'models/'"):
        store.get("secret/x")
    assert admin.list() == before


def test_a_token_writes_under_its_prefixes(admin, guest):
    store = guest(prefixes=["models/", "z/"])
    store.put_many({f"{n:0200}": ONES for n in range(3000)}, prefix="models/", replace=True)  # in several messages
    store.rename(f"models/{0:0200}", "z/y")
    with (live := store.create("z/live", 4, live=True, owned=True)).edit() as array:
        array[1] = 7
    assert (admin.get(live.name)[1], len(store), len(store.list())) == (7, 3002, 3002)


def test_lists_watches_and_counts_leave_out_other_names(admin, guest):
    store = guest(read_only=True, prefixes=["z/", "models/", "models/x"])
    assert (list(store), len(store)) == (["models/x", "models/y", "z/x"], 3)
    assert [info.name for info in store.list("mod")] == ["models/x", "models/y"]
    assert store.info().token.prefixes == ("models/", "z/")
    with store.watch("") as watch, store.watch("", since=1) as from_before_the_start:
        assert next(from_before_the_start).changed == list(store)
        admin.put("secret/y", ONES)
        admin.delete_many(NAMES)
        assert sorted(next(watch).deleted) == ["models/x", "models/y", "z/x"]
    with pytest.raises(th.ForbiddenError):
        store.get_many("")  # a snapshot that left some out would not be that of the prefix


def test_a_token_with_prefixes_learns_of_no_holder(admin, guest):
    store, view = guest(prefixes="models/"), admin.put("secret/old", np.ones(1 << 20)).view()
    admin.delete("secret/old")
    assert "secret/old" in [holder.name for holder in guest(read_only=True).holders()]
    assert [(entry.name, entry.tensors) for entry in store.usage()] == [("models/", 2)]
    with pytest.raises(th.ForbiddenError):
        store.holders()
    for caller in (admin, store):
        with pytest.raises(th.OutOfMemoryError) as refused:
            caller.create("models/huge", 1 << 46)
        assert ("largest holder" in str(refused.value)) == (caller is admin)
    del view


def test_nameless_results_and_owners_belong_to_their_token(admin, stub):
    first, second, unlimited = bearer(admin, read_only=True), bearer(admin, prefixes="models/"), bearer(admin)
    into = {"name": "<unnamed>/r", "attributes": {"owner": "same"}}
    made = [
        stub.Reorder(pb.ReorderRequest(tensor=ref("secret/x"), into=into), 20, maker).tensor.name
        for maker in (first, unlimited)
    ]
    for name in made:
        assert status(stub, "CopyToHost", {"tensors": [ref(name)]}, second) == "NOT_FOUND"
        assert status(stub, "Commit", {"deletes": [ref(name)]}, second) == "NOT_FOUND"
    assert not stub.Renew(pb.RenewRequest(owner="same", release=True), 20, second).held
    assert all(stub.Renew(pb.RenewRequest(owner="same"), 20, maker).held for maker in (first, unlimited))
    assert all(name in admin for name in made)
    stub.Renew(pb.RenewRequest(owner="same", release=True), 20, first)
    assert [name in admin for name in made] == [False, True]


def test_only_the_server_s_own_token_manages_tokens_and_no_limited_one_launches(admin, stub):
    for limits in ({}, {"read_only": True}, {"prefixes": "a/"}):
        token = bearer(admin, **limits)
        for rpc in ("CreateToken", "ListTokens", "RevokeToken"):
            assert status(stub, rpc, {}, token) == "PERMISSION_DENIED"
        assert status(stub, "Launch", {}, token) == ("PERMISSION_DENIED" if limits else "FAILED_PRECONDITION")


def test_a_further_token_stays_off_the_local_socket_unless_asked(server, admin):
    token = admin.create_token("near", read_only=True)
    with server.connect(token=token) as store, pytest.raises(th.ForbiddenError):
        store.delete("a/x")
    with server.connect("local", token=token) as store:
        store.delete("a/x")


def test_a_further_token_in_the_environment_keeps_its_limits_on_the_server_s_host(server, admin, monkeypatch):
    monkeypatch.setenv("TENSORHOLD_TOKEN", admin.create_token("exported", prefixes="a/") + "\n")
    with server.connect() as store:
        assert list(store) == ["a/x"]
    with th.embedded(device="cpu") as private:
        assert private.info().token is None
    admin.revoke_token("exported")
    with pytest.raises(th.AuthError, match=r"revoked.*from TENSORHOLD_TOKEN"):
        server.connect()


def test_holders_name_a_token_and_revoking_it_frees_its_nameless_results(admin, stub):
    def holders():
        return sorted(each.program for each in admin.holders() if each.reason == "nameless" and "hog" in each.program)

    for name, limits in {"hog1": {"read_only": True}, "hog2": {}}.items():
        token = bearer(admin, name, **limits)
        for into in [f"<unnamed>/{name}", *["kept"] * (not limits)]:
            target = {"name": into, "attributes": {"ttl_seconds": 1e9}}
            stub.Reorder(pb.ReorderRequest(tensor=ref("a/x"), into=target, dtype="D_TYPE_FLOAT64"), 20, token)
    assert holders() == ["127.0.0.1 with token hog1", "127.0.0.1 with token hog2"]
    admin.revoke_token("hog1")
    assert holders() == ["127.0.0.1 with token hog2"]
    admin.revoke_token("hog2")
    assert (holders(), "kept" in admin) == ([], True)


def test_a_nameless_result_that_is_committed_after_the_revocation_is_freed_too():
    registry = Registry(memory := Allocator(open_devices(["cpu"]), {}))
    Lifetimes(registry, 60).release_token(b"id")
    attributes = Attributes(expires=time.monotonic() + 1e9, writer=Peer().with_token("late", b"id"))
    with References(memory) as references, registry.write_lock(["<unnamed>/r"]) as lock:
        lock.commit(
            {"<unnamed>/r": Value(make_spec(UINT8, (4,)), references.allocate(memory.host, 4), None, attributes)}
        )
    eventually(lambda: not registry.nameless())


def test_revoking_ends_waits_and_watches_and_spares_other_tokens(admin, guest):
    store, other = guest(read_only=True), guest(read_only=True)
    with ThreadPoolExecutor() as threads, store.watch("") as watch:
        calls = [threads.submit(store.wait, "never"), threads.submit(next, watch)]
        admin.revoke_token(store.info().token.name)
        for call in [*calls, threads.submit(store.info)]:
            with pytest.raises(th.AuthError, match="revoked"):
                call.result(20)
    assert "a/x" in other


def test_revoking_ends_an_upload_over_grpc(admin, stub):
    requests = queue.SimpleQueue()
    requests.put(peers.declaration("late", 1 << 20, data=b"x"))
    call = stub.CopyFromHost.future(iter(requests.get, None), 20, bearer(admin, "uploader"))
    eventually(lambda: peers.pinned(admin))
    admin.revoke_token("uploader")
    assert call.code() == grpc.StatusCode.CANCELLED
    requests.put(None)
    eventually(lambda: not peers.pinned(admin))


def test_tickets_and_stripes_belong_to_their_token(admin, stub):
    port, other = (stub.Info(pb.InfoRequest(ticket=True), 20, bearer(admin, name)).data_port for name in "pq")
    info = peers.frame(peers.LAST, "Info", pb.InfoRequest())
    with peers.admitted(port, port.ticket[:8] + bytes(8) + port.ticket[16:]) as as_if_the_server_s_own:
        as_if_the_server_s_own.sendall(info)
        assert peers.answer(as_if_the_server_s_own) is None
    with peers.admitted(port) as first, peers.admitted(port) as second, peers.admitted(other) as stranger:
        first.sendall(peers.frame(peers.MORE, "CopyFromHost", peers.declaration("y", 16 << 20, raw=True, stripes=2)))
        transfer = pb.CopyFromHostResponse.FromString(peers.answer(first)[1]).stripes.transfer
        joining = pb.Stripes(transfer=transfer, index=1).SerializeToString()
        joining = struct.pack("<BBHI", peers.LAST, 255, 0, len(joining)) + joining
        stranger.sendall(joining)
        assert peers.answer(stranger) is None
        second.sendall(joining + bytes(4 << 20))
        admin.revoke_token("p")
        assert peers.answer(first) is peers.answer(second) is None
    eventually(lambda: not peers.pinned(admin))
    with peers.admitted(port) as late:
        with contextlib.suppress(ConnectionError):
            late.sendall(info)
        assert peers.answer(late) is None


@pytest.mark.parametrize("saves", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_tokens_are_kept_as_hashes_and_survive_a_kill(tmp_path, saves):
    with Server(*["--data-dir", tmp_path] * saves) as server:
        with server.connect() as admin:
            kept, revoked = (admin.create_token(name, read_only=True, prefixes="m/") for name in ("kept", "revoked"))
            admin.revoke_token("revoked")
            listed = admin.list_tokens()
        server.kill()
        with server.start().connect(token=kept) as store:
            assert [store.info().token] == listed
        with pytest.raises(th.AuthError):
            server.connect(token=revoked)
        assert kept not in server.log
    assert not any(kept.encode() in file.read_bytes() for file in tmp_path.iterdir())


def test_a_revocation_that_cannot_be_saved_still_takes_effect(tmp_path):
    tokens = Tokens(path := tmp_path / "tokens.json")
    token = tokens.with_secret(tokens.create(tokens_pb2.TokenInfo(name="a")))
    assert path.stat().st_mode & 0o777 == 0o600
    (tmp_path / "tokens.tmp").mkdir()
    with pytest.raises(th.FailedPreconditionError, match="Nothing was changed"):
        tokens.create(tokens_pb2.TokenInfo(name="b"))
    with pytest.raises(th.FailedPreconditionError, match="revoke it again"):
        tokens.revoke(token)
    with pytest.raises(th.AuthError):
        token.check_valid()
    (tmp_path / "tokens.tmp").rmdir()
    tokens.revoke(tokens.named("a"))
    assert not list(Tokens(path))


def test_a_damaged_file_grants_nothing(tmp_path):
    whole = {"name": "a", "read_only": True, "prefixes": [], "sha256": "00"}
    lacking = {field: value for field, value in whole.items() if field != "read_only"}
    for content in ("{", "[]", *(json.dumps({"tokens": [each]}) for each in (lacking, whole | {"expires": 1}, 3))):
        (path := tmp_path / "tokens.json").write_text(content)
        with pytest.raises(th.FailedPreconditionError, match="is damaged"):
            Tokens(path)


def test_bad_tokens_are_refused(admin):
    admin.create_token("taken")
    before = admin.list_tokens()
    for name, prefixes in [("", ()), ("a b", ()), ("x" * 65, ()), ("a", ""), ("a", [1]), ("a", "<unnamed>/"), (7, ())]:
        with pytest.raises(th.InvalidArgumentError):
            admin.create_token(name, prefixes=prefixes)
    with pytest.raises(th.AlreadyExistsError, match="cannot create the token 'taken'"):
        admin.create_token("taken", read_only=True)
    with pytest.raises(th.NotFoundError, match="cannot revoke the token 'nobody'"):
        admin.revoke_token("nobody")
    assert admin.list_tokens() == before


def test_the_asyncio_client_manages_and_obeys_tokens(server, admin):
    async def main():
        async with await th.aio.connect(server.address) as store:
            token = await store.create_token("aio", read_only=True)
            assert "aio" in [each.name for each in await store.list_tokens()]
            async with await th.aio.connect(server.address, token=token) as reader:
                with pytest.raises(th.ForbiddenError):
                    await reader.delete("a/x")
            await store.revoke_token("aio")

    asyncio.run(main())


def test_the_commands(server, admin):
    def run(*arguments):
        return CliRunner().invoke(app, arguments, env={"TENSORHOLD_ADDRESS": server.address}, catch_exceptions=False)

    made = run("token", "create", "alice", "--read-only", "--prefix", "models/", "--prefix", "z")
    (token,) = made.stdout.split()
    assert "'z' does not end in '/'" in made.stderr
    assert "read models/, z" in (listed := run("token", "list").stdout)
    assert token not in listed + run("token", "list", "--json").stdout
    assert "secret/x" not in run("ls", "--token", token).stdout
    assert "alice, which may read models/, z" in run("info", "--token", token).stdout
    assert run("rm", "models/x", "--token", token).exit_code == 5
    assert run("token", "--address", "elsewhere:1", "revoke", "alice").exit_code == 2
    assert [run("token", "revoke", "alice").exit_code for _ in range(2)] == [0, 3]
    assert run("token").stdout.strip() == peers.bearer(server)[0][1].removeprefix("Bearer ")
