import array
import sys
from collections import deque

import numpy as np
import pytest

import tensorhold as th
from tests import needs, oracle
from tests.oracle import assert_same_bits, noise, sample
from tests.servers import python


def test_every_dtype_comes_back_bit_for_bit(store):
    for dtype in oracle.NUMBERS + oracle.STORED_ONLY:
        for shape in [(), (0, 5), (3, 7), (70_001,)]:
            values = noise(shape, dtype)
            tensor = store.put("t", values)
            assert (tensor.dtype, tensor.shape, tensor.nbytes) == (dtype, shape, values.nbytes)
            assert_same_bits(store.get("t"), values)


@pytest.mark.parametrize("nbytes", [(1 << 20) - 1, 1 << 20, (1 << 20) + 1, 2 << 20, (9 << 20) + 5])
def test_sizes_around_a_chunk_come_back_whole(store, nbytes):
    values = noise((nbytes,), "uint8")
    assert_same_bits(store.put("t", values).copy_to_host(), values)


def test_thirty_two_axes_work(store):
    values = sample((2, 1) * 8 + (1,) * 15 + (3,))
    tensor = store.put("t", values).reorder(axes=range(31, -1, -1))
    assert_same_bits(tensor.copy_to_host(), values.T)
    oracle.assert_close(tensor.max(axis=range(0, 32, 3)), values.T.max(tuple(range(0, 32, 3))))


@pytest.mark.parametrize("shape", [(6, 5), (900, 701)])
def test_any_strides_and_byte_order_go_in(host_store, shape):
    values = sample(shape)
    for form in (values.T, values[::-2, 1::3], np.asfortranarray(values), values.astype(">f4"), values[0, 0]):
        assert_same_bits(host_store.put("t", form).copy_to_host(), np.asarray(form, np.float32))
    assert_same_bits(host_store.put("t", np.broadcast_to(values[0], shape))[-1], values[0])
    assert host_store.put("t", np.array("é", ">U2")).copy_to_host() == "é"


def test_lists_buffers_and_dlpack_go_in(host_store):
    class OnlyDLPack:
        def __dlpack__(self, **options):
            return np.arange(3.0).__dlpack__(**options)

        def __dlpack_device__(self):
            return 1, 0

    for given, expected in [
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        (2.5, np.array(2.5)),
        (b"\x01\x00", np.array([1, 0], np.uint8)),
        (array.array("h", [5, -6]), np.array([5, -6], np.int16)),
        (OnlyDLPack(), np.arange(3.0)),
        (host_store.put("other", [7]), np.array([7])),
    ]:
        assert_same_bits(host_store.put("t", given).copy_to_host(), expected)
    assert_same_bits(host_store.put("t", [1, 2], dtype="complex64").copy_to_host(), np.array([1, 2], "complex64"))


def test_torch_tensors_go_in_with_any_dtype_strides_and_grad(host_store):
    torch = needs.module("torch")
    weight = torch.randn(4, 6, requires_grad=True)
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        tensor = host_store.put("t", weight.to(dtype).T)
        assert tensor.dtype.name == str(dtype).removeprefix("torch.")
        assert torch.equal(tensor.view("torch").float(), weight.detach().to(dtype).T.float())
    assert host_store.create("z", 2, torch.bfloat16).dtype.name == "bfloat16"


def test_create_gives_zeros_even_in_memory_that_was_just_used(store):
    for count in (100, 3_000_001):
        store.put("old", np.full(count, 255, np.uint8))
        store.delete("old")
        assert not store.create(f"new{count}", count, "uint8").copy_to_host().any()


def test_create_refuses_a_taken_name_unless_that_tensor_will_do(store):
    first = store.create("t", (2, 3), layout="nc", metadata={"by": "me"}).fill_(4)
    with pytest.raises(th.AlreadyExistsError, match="cannot create 't': it exists"):
        store.create("t", (2, 3))
    again = store.create("t", (2, 3), layout="NC", exist_ok=True)
    assert (again.version, again.metadata, again[0, 0]) == (first.version, {"by": "me"}, 4)
    with pytest.raises(th.AlreadyExistsError, match=r"float32 \(2, 3\) NC"):
        store.create("t", (2, 4), layout="NC", exist_ok=True)


def test_put_keeps_nothing_of_the_old_value(store):
    store.put("t", sample((2, 3)), layout="NC", metadata={"a": "b"}).diff.fill_(1)
    tensor = store.put("t", np.arange(4))
    assert (tensor.layout, tensor.metadata, tensor.diff.asum()) == (None, {}, 0)


def test_copy_from_host_keeps_the_spec_and_takes_what_fits(store):
    tensor = store.create("t", (2, 2), "int8", layout="NC", metadata={"a": "b"})
    assert tensor.copy_from_host([[1, 2], [3, -128]]) is tensor
    for values, cause in [
        ([[1, 2], [3, 128]], "128 overflows int8"),
        (np.ones((2, 2)), "lose their fractions"),
        ([1, 2], r"it has shape \(2, 2\), and the array has \(2,\)"),
    ]:
        with pytest.raises(th.InvalidArgumentError, match=cause):
            tensor.copy_from_host(values)
    assert_same_bits(tensor.copy_to_host(), np.array([[1, 2], [3, -128]], np.int8))
    assert (tensor.layout, tensor.metadata) == ("NC", {"a": "b"})


@pytest.mark.parametrize("shape", [(3, 4), (700, 500)])
def test_out_is_filled_in_any_strides_and_must_match(host_store, shape):
    values = sample(shape)
    host_store.put("t", values)
    for out in (np.empty(shape, np.float32), np.empty(shape[::-1], np.float32).T):
        assert host_store.get("t", out=out) is out
        assert_same_bits(out, values)
    with pytest.raises(th.InvalidArgumentError, match="out must be"):
        host_store.get("t", out=host_store["t"])
    with pytest.raises(th.InvalidArgumentError, match="out is float64"):
        host_store.get("t", out=np.empty(shape))
    assert_same_bits(host_store.get("t", dtype="float64", out=np.empty(shape)), values.astype(float))


def test_names_are_listed_in_order_over_many_pages(host_store):
    names = [f"a/{i:04}" for i in range(4500)] + ["b", "../é 猫\n"]
    host_store.put_many(dict.fromkeys(names, np.zeros(2)))
    assert [info.name for info in host_store.list()] == sorted(names)
    assert [info.name for info in host_store.list("a/449")] == names[4490:4500]
    assert (len(host_store), "b" in host_store, "a/" in host_store, 3 in host_store) == (4502, True, False, False)
    info = host_store.list("b")[0]
    assert (info.shape, info.dtype, info.device, info.nbytes) == ((2,), np.float64, "cpu", 16)


def test_descriptions_too_large_for_one_message_still_arrive(host_store):
    metadata = {"note": "x" * 16_000}
    host_store.put_many({f"{i}": i for i in range(400)}, prefix="m/", metadata=metadata)
    assert [info.metadata for info in host_store.list()] == [metadata] * 400
    assert sorted(map(int, host_store.get_many("m/").values())) == list(range(400))


def test_a_missing_name_is_a_key_error_everywhere(host_store):
    tensor = host_store.put("t", [1])
    host_store.delete("t")
    for call in (tensor.refresh, tensor.sum, tensor.view, lambda: host_store["t"], lambda: host_store.delete("t")):
        with pytest.raises(KeyError, match="no tensor named 't'"):
            call()
    host_store.delete("t", missing_ok=True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s: s.create("t", (2, -1)), "negative extent"),
        (lambda s: s.create("t", (1 << 40, 1 << 40)), "overflows"),
        (lambda s: s.create("t", (1 << 70,)), "overflows"),
        (lambda s: s.create("t", (1,) * 33), "at most 32 axes"),
        (lambda s: s.create("t", (2.5,)), "wrong type"),
        (lambda s: s.create("t", 2, "float128"), "dtype 'float128' is not supported"),
        (lambda s: s.create("t", (2, 3), layout="NCHW"), "names 4 axes"),
        (lambda s: s.create("t", (2, 3), layout="N-C?"), "layout 'N-C\\?' is unknown"),
        (lambda s: s.create("t", 2, device="tpu"), "not a device"),
        (lambda s: s.create("t", 2, device="cuda:63"), "no device cuda:63; it serves cpu"),
        (lambda s: s.put("", [1]), "cannot be empty"),
        (lambda s: s.put("x" * 1025, [1]), "1024 bytes"),
        (lambda s: s.put(7, [1]), "a name is a string"),
        (lambda s: s.put("\ud800", [1]), "wrong type or range"),
        (lambda s: s.put("<unnamed>/1", [1]), "reserved"),
        (lambda s: s.put("t", [[1], [2, 3]]), "not a dense array"),
        (lambda s: s.put("t", [object()]), "dtype 'object' is not supported"),
        (lambda s: s.put("t", np.ma.masked_less([1, 2], 2)), "no mask"),
        (lambda s: s.put("t", [1], ttl=0), "ttl must be a positive"),
        (lambda s: s.put("t", [1], metadata={"a": 1}), "strings to strings"),
        (lambda s: s.put("t", [1], metadata={"a": "b" * 20_000}), "16384 is the most"),
        (lambda s: s.put("t", [1], if_version=-1), "wrong type or range"),
        (lambda s: s.put("t", [[1]], store_as="CN"), "needs the array's own layout"),
        (lambda s: s.put("t", np.zeros(900_000), layout="NC"), "names 2 axes"),
        (lambda s: s.put("t", ["a"], dtype="float32"), "not cast or computed on"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(host_store, call, cause):
    version = host_store.put("kept", [1]).version
    with pytest.raises(th.InvalidArgumentError, match=cause):
        call(host_store)
    assert (list(host_store), host_store.info().version) == (["kept"], version)


def test_importing_loads_no_heavy_library():
    heavy = "llvmlite", "ml_dtypes", "cupy", "torch", "grpc", "PIL", "rich", "tensorhold_server"
    with python(f"print([name for name in {heavy} if name in sys.modules])") as program:
        assert program.stdout.read() == "[]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="the server needs Linux")
def test_the_client_works_over_grpc_without_linux(server_on):
    pretend = """
        import socket, grpc
        sys.platform, sys.modules["fcntl"] = "darwin", None
        for name in ("AF_UNIX", "MSG_CMSG_CLOEXEC", "MSG_NOSIGNAL"):
            delattr(socket, name)
        store = th.connect(sys.argv[1], token=sys.argv[2])
        print(store.transport, store.put("portable", np.ones(1 << 20), owned=True).view().sum())
    """
    address = server_on("cpu")
    with python(pretend, address, th._common.protocol.discovery.find_server(address).token) as program:
        assert program.stdout.read() == "grpc 1048576.0\n"


def test_hidden_values_are_never_stored(local_store):
    class Variable:
        def __array__(self, dtype=None, copy=None):
            return row

    row = np.ma.masked_equal([4.0, -9999.0], -9999.0)
    tensor = local_store.put("t", np.zeros((1, 2)))
    writes = (lambda x: local_store.put("t", x), tensor.copy_from_host, tensor.add_, tensor.__imul__, tensor.__imod__)
    for masked in ([row], (deque([[1.0, 2.0], row]),), [[4.0, np.ma.masked]], Variable()):
        for write in writes:
            with pytest.raises(th.InvalidArgumentError, match="masked"):
                write(masked)
    with pytest.raises(th.InvalidArgumentError, match="masked"):
        tensor.scale_(np.ma.masked)
    assert local_store.put("t", [row[:1], row[:1]]).sum() == 8


def test_an_argument_that_is_far_too_long_is_refused_before_it_is_sent(local_store):
    tensor, endless = local_store.put("t", np.zeros((10, 4)), layout="NC"), range(1 << 60)
    for call, cause in [
        (lambda: tensor.reorder(scale=np.broadcast_to(1.0, 1 << 40)), "'t': it has 4 channels.* 1099511627776 values"),
        (lambda: tensor.reorder_(bias=[1.0] * 5000), "'t': it has 4 channels.* 5000 values"),
        (lambda: tensor.reorder(scale=endless), "at most"),
        (lambda: tensor.reorder(axes=endless), "at most 32 axes"),
        (lambda: tensor.sum("N" * 10**6), "at most 32 axes"),
        (lambda: tensor.reshape(endless), "at most 32 axes"),
        (lambda: local_store.create("u", endless), "at most 32 axes"),
        (lambda: tensor.at[(0,) * 10**6], "at most 32 axes"),
        (lambda: tensor[endless], "at most 4194304 rows"),
        (lambda: tensor[(0,) * 10**6], "1000000 terms"),
        (lambda: local_store.get_many(map(str, endless)), "at most 200000 tensors"),
        (lambda: local_store.delete_many(map(str, endless)), "at most 200000 tensors"),
    ]:
        with pytest.raises(th.InvalidArgumentError, match=cause):
            call()
