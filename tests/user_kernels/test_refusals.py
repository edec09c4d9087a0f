"""Bad source, signatures and calls are refused before anything runs."""

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common import limits
from tensorhold.v1 import kernel_pb2 as pb
from tests.user_kernels.twins import CUDA, IN, IN_OUT, OPENCL, OUT, SIGNATURES, twin

TYPES = """
typedef float real;
kernel void f(global real *a, global const float4 *b, constant half *c, global void *d, real e) {}
"""


def test_kernels_are_off_by_default(transport):
    with (
        th.embedded(device="cpu", transport=transport) as store,
        pytest.raises(th.FailedPreconditionError, match="--allow-kernels"),
    ):
        twin(store, "saxpy")


def test_a_compile_error_carries_the_line_and_message(store, device):
    keyword = "__global__" if device.startswith("cuda") else "kernel"
    with pytest.raises(th.KernelError, match=r"(?s)cannot compile 'f'.*kernel\.(cl:3:|cu\(3\)).*oops"):
        store.kernel(f"{keyword} void f() {{\n\n  oops;\n}}", "f", [])


def test_a_long_log_is_cut_short_and_steers_no_terminal(host_store):
    with pytest.raises(th.KernelError) as raised:
        host_store.kernel(f"#error \x1b[2J {'x' * 20000}", "f", [])
    assert "\x1b" not in str(raised.value)
    assert 1000 < len(str(raised.value)) < 2000


def test_cuda_source_without_a_gpu_is_recognised(host_store):
    with pytest.raises(th.KernelError, match="looks like CUDA C"):
        host_store.kernel(CUDA, "saxpy", SIGNATURES["saxpy"])


@pytest.mark.parametrize(
    ("name", "signature", "message"),
    [
        ("sapxy", [], "no kernel of that name. It has .*'saxpy'"),
        ("saxpy", [IN, IN_OUT, "float32"], "it has 4 parameters .* the signature has 3"),
        ("saxpy", [th.In("int32"), IN_OUT, "float32", "int64"], r"1 is `const float\* x`.* th.In\('int32'\)"),
        ("saxpy", [OUT, IN_OUT, "float32", "int64"], r"1 is `const float\* x`.* th.Out"),
        ("saxpy", [IN, IN_OUT, "float32", "int32"], "4 is `long n`, and the signature has 'int32'"),
        ("saxpy", [IN, "uint64", "float32", "int64"], "parameter 2"),
        ("saxpy", [IN, IN_OUT, IN, "int64"], "parameter 3"),
        ("saxpy", [IN, th.Local(4), "float32", "int64"], "parameter 2 .* th.Local"),
        ("stencil", [IN, OUT, "int32", "int32", OUT], r"5 is `local float\* tile`"),
        ("total", [IN_OUT, "int32", IN_OUT], "parameter 1"),
        ("saxpy", [th.In("U4")], "is text"),
        ("saxpy", [th.In], "needs a dtype"),
        ("saxpy", ["number"], "not supported"),
        ("saxpy", "float32", "a signature is a list"),
        ("saxpy()", [], "C identifier"),
    ],
)
def test_a_signature_that_does_not_match_the_kernel_is_refused(host_store, name, signature, message):
    with pytest.raises(th.InvalidArgumentError, match=message):
        host_store.kernel(OPENCL, name, signature)


def test_typedefs_vectors_and_void_pointers_are_seen_through(local_store):
    signature = [IN_OUT, IN, th.In("float16"), th.Out("bfloat16"), "float32"]
    assert local_store.kernel(TYPES, "f", signature).name == "f"
    with pytest.raises(th.InvalidArgumentError, match=r"`real\* a`"):
        local_store.kernel(TYPES, "f", [th.InOut("int32"), *signature[1:]])


def test_source_has_a_size_limit(local_store):
    with pytest.raises(th.InvalidArgumentError, match=str(limits.KERNEL_SOURCE_BYTES)):
        local_store.kernel(" " * (limits.KERNEL_SOURCE_BYTES + 1), "f", [])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["x", "x", 1], {}, "takes 4 arguments, not 3"),
        (["ints", "x", 1, 8], {}, "parameter 1 takes float32, and 'ints' holds int32"),
        (["x", "text", 1, 8], {}, "'text' holds U1"),
        ([np.ones(8), "x", 1, 8], {}, "takes a stored Tensor, not a ndarray"),
        ([[], "x", 1, 8], {}, "takes no list"),
        (["x", "x", "x", 8], {}, "parameter 3 takes one float32, not a Tensor"),
        (["x", "x", 1j, 8], {}, "not a complex"),
        (["x", "x", 1, 8.0], {}, "takes one int64, not a float"),
        (["x", "x", 1, 2**63], {}, "to 9223372036854775807"),
        (["x", "x", 1, 8], {"global_size": -1}, "negative"),
        (["x", "x", 1, 8], {"global_size": 8.5}, "wrong type"),
        (["x", "x", 1, 8], {"global_size": (1, 1, 1, 1)}, "one to three dimensions"),
        (["x", "x", 1, 8], {"global_size": (2**40, 2**40)}, "62 bits"),
        (["x", "x", 1, 8], {"local_size": 3}, "does not divide"),
        (["x", "x", 1, 8], {"local_size": 0}, "does not divide"),
        (["x", "x", 1, 8], {"offset": (0, 0)}, "offset has 2 dimensions"),
        (["x", "x", 1, 8], {"after": [None]}, "events"),
    ],
)
def test_a_call_that_does_not_match_the_signature_is_refused_at_once(local_store, arguments, options, message):
    local_store.put_many({"x": np.ones(8, "float32"), "ints": np.ones(8, "int32"), "text": ["a"]})
    values = [local_store[each] if isinstance(each, str) else each for each in arguments]
    with pytest.raises(th.InvalidArgumentError, match=f"cannot launch 'saxpy': .*{message}"):
        twin(local_store, "saxpy")(*values, **{"global_size": 8, **options})


def test_a_launch_goes_by_the_current_value_and_not_by_the_handle(host_store):
    saxpy, was_int, was_float = twin(host_store, "saxpy"), host_store.put("a", [1]), host_store.create("b", 1)
    host_store.put_many({"a": np.ones(1, "float32"), "b": [1]})
    saxpy(was_int, was_int, 1, 1, global_size=1).wait()
    assert was_int[0] == 2
    with pytest.raises(th.InvalidArgumentError, match="'b' holds int64"):
        saxpy(was_float, was_int, 1, 1, global_size=1).wait()


def test_tensors_must_share_a_server_and_a_device(server_on, local_store):
    with th.connect(server_on("opencl:0")) as store:
        saxpy, y = twin(store, "saxpy"), store.put("y", np.ones(8, "float32"))
        with pytest.raises(th.InvalidArgumentError, match="cpu and opencl:0"):
            saxpy(y.reorder(device="cpu"), y, 1, 8, global_size=8)
        with pytest.raises(th.InvalidArgumentError, match="another server"):
            saxpy(local_store.create("x", 8), y, 1, 8, global_size=8)


def test_more_than_the_device_has_is_refused(store):
    t, stencil = store.create("t", (1, 1)), twin(store, "stencil")
    with pytest.raises(th.InvalidArgumentError, match="of local memory"):
        stencil(t, t, 1, 1, th.Local(1 << 30), global_size=(8, 4), local_size=(8, 4)).wait()
    with pytest.raises(th.InvalidArgumentError, match="65536"):
        stencil(t, t, 1, 1, th.Local(4), global_size=(65536, 1), local_size=(65536, 1)).wait()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([], th.InvalidArgumentError, "takes 3 arguments, not 0"),
        ([{"scalar": bytes(8)}, {}, {}], th.InvalidArgumentError, "1 takes a tensor"),
        ([{"list": {}}, {"scalar": bytes(8)}, {}], th.InvalidArgumentError, "the 4 bytes of one int32"),
        ([{"tensor": {"name": "x"}}, {"scalar": bytes(4)}, {"list": {}}], th.InvalidArgumentError, "takes a list"),
        ([{"list": {"tensors": [{}] * 4097}}, {}, {}], th.InvalidArgumentError, "at most 4096"),
        (
            [{"list": {}}, {"scalar": bytes(4)}, {"tensor": {"name": "x", "if_version": 1}}],
            th.VersionConflictError,
            "version 1 was required",
        ),
    ],
)
def test_the_server_checks_requests_that_no_client_did(host_store, arguments, error, message):
    host_store.create("x", 8)
    request = pb.LaunchRequest(kernel=twin(host_store, "total")._message, arguments=arguments, global_size=[1])
    with pytest.raises(error, match=message):
        host_store._run(host_store._connection.call("Launch", request))
