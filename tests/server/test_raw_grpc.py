"""A client written from the .proto files alone, with gRPC's defaults, behaving well and badly."""

import threading

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from tensorhold.v1 import store_pb2 as pb
from tests.servers import eventually

UploadStream = pb.CopyFromHostRequest
T = {"name": "t"}


def array(*shape, **fields):
    return {"name": "t", "spec": {"dtype": "D_TYPE_UINT8", "shape": shape}, **fields}


def test_the_six_rpcs_work_from_generated_stubs(raw):
    values = np.random.default_rng(0).integers(0, 256, (2, 1000, 1000, 3), np.uint8)
    data = values.tobytes()
    raw("Create", pb.CreateRequest(name="t", spec={"dtype": "D_TYPE_UINT8", "shape": [len(data)]}))
    chunks = [UploadStream(data=data[start : start + 999_983]) for start in range(0, len(data), 999_983)]
    raw("CopyFromHost", UploadStream(assign={}, arrays=[array(len(data))]), *chunks, UploadStream(commit=True))
    raw("Reshape", pb.ReshapeRequest(tensor=T, shape=[2, 1000, -1, 3], layout="NHWC", in_place=True))
    raw("Reorder", pb.ReorderRequest(tensor=T, layout="NCHW", into={"name": "u"}))
    responses = raw("CopyToHost", pb.CopyToHostRequest(tensors=[{"name": "u"}]))
    assert list(responses[0].arrays[0].shape) == [2, 3, 1000, 1000]
    assert b"".join(response.data for response in responses) == values.transpose(0, 3, 1, 2).tobytes()
    (sums,) = raw("Reduce", pb.ReduceRequest(tensor={"name": "u"}, op="REDUCE_OP_SUM", axes={"letters": "NHW"}))
    assert np.frombuffer(sums.data, "<u8").tolist() == values.sum((0, 1, 2)).tolist()


INVALID, RANGE = StatusCode.INVALID_ARGUMENT, StatusCode.OUT_OF_RANGE
REFUSED = [
    ("CopyFromHost", [UploadStream(arrays=[array(4)], data=b"abc", commit=True)], INVALID, "only 3 of the 4 bytes"),
    (
        "CopyFromHost",
        [UploadStream(arrays=[array(4)], data=b"abc"), UploadStream(data=b"de", commit=True)],
        INVALID,
        "more data",
    ),
    ("CopyFromHost", [UploadStream(arrays=[array(4)], data=b"abcd")], INVALID, "without `commit`"),
    ("CopyFromHost", [], INVALID, "no request"),
    ("CopyFromHost", [UploadStream(data=b"a", commit=True)], INVALID, "more data"),
    (
        "CopyFromHost",
        [UploadStream(arrays=[array(2)], data=b"a"), UploadStream(arrays=[array(1)])],
        INVALID,
        "after the data",
    ),
    ("CopyFromHost", [UploadStream(arrays=[array(0), array(0)], commit=True)], INVALID, "twice"),
    ("CopyFromHost", [UploadStream(arrays=[array(0, same_as=0)], commit=True)], INVALID, "not an earlier one"),
    ("CopyFromHost", [UploadStream(arrays=[array(0, diff=True)], commit=True)], INVALID, "must come after"),
    ("CopyFromHost", [UploadStream(arrays=[array(-1)], commit=True)], INVALID, "negative"),
    ("CopyFromHost", [UploadStream(arrays=[array(1 << 62, 1 << 62)], commit=True)], INVALID, "overflows"),
    ("CopyFromHost", [UploadStream(arrays=[array(1 << 50)], data=b"a")], StatusCode.RESOURCE_EXHAUSTED, "1.0 PiB"),
    ("CopyFromHost", [UploadStream(arrays=[array(4)], lend_on="cpu")], StatusCode.FAILED_PRECONDITION, "local socket"),
    ("CopyFromHost", [UploadStream(arrays=[T], edit={}, commit=True)], INVALID, "needs `lend_on`"),
    ("CopyFromHost", [UploadStream(assign={}, commit=True)], INVALID, "one array, not 0"),
    ("Create", [pb.CreateRequest(name="u")], INVALID, "no dtype"),
    ("Create", [pb.CreateRequest(name="u", spec={"dtype": 99})], INVALID, "dtype 99"),
    ("Create", [pb.CreateRequest(name="u", spec={"dtype": "D_TYPE_BYTES"})], INVALID, "S0"),
    ("Create", [pb.CreateRequest(name="t", spec={"dtype": 1})], StatusCode.ALREADY_EXISTS, "exists"),
    ("Create", [pb.CreateRequest(name="\x01" * 9000, spec={"dtype": 1})], INVALID, "1024 bytes"),
    ("CopyToHost", [pb.CopyToHostRequest(tensors=[{"name": "u"}])], StatusCode.NOT_FOUND, "'u'"),
    ("CopyToHost", [pb.CopyToHostRequest(tensors=[T], index={"terms": [{}]})], INVALID, "empty"),
    ("CopyToHost", [pb.CopyToHostRequest(tensors=[T], index={"terms": [{"position": -5}]})], RANGE, "-5"),
    ("CopyToHost", [pb.CopyToHostRequest(tensors=[T], index={"terms": [{"rows": {"shape": [2]}}]})], INVALID, "0 rows"),
    ("CopyToHost", [pb.CopyToHostRequest(tensors=[T], if_version=1)], StatusCode.ABORTED, "version 1 was required"),
    ("Reshape", [pb.ReshapeRequest(tensor=T, shape=[4])], INVALID, "neither"),
    ("Reorder", [pb.ReorderRequest(tensor=T, into={})], INVALID, "cannot be empty"),
    ("Reorder", [pb.ReorderRequest(tensor=T, into={"name": "<unnamed>/forever"})], INVALID, "reserved"),
    ("Reorder", [pb.ReorderRequest(tensor=T, dtype=11, scale=[{}], in_place=True)], INVALID, "no value"),
    ("Reduce", [pb.ReduceRequest(tensor=T)], INVALID, "op 0"),
    ("Reduce", [pb.ReduceRequest(tensor=T, op=1, axes={"numbers": [1]})], RANGE, "axis 1"),
    ("Update", [pb.UpdateRequest(tensor=T)], INVALID, "no op"),
    ("Commit", [pb.CommitRequest(delete_prefix="")], INVALID, "must end in '/'"),
]


@pytest.mark.parametrize(("method", "requests", "code", "cause"), REFUSED, ids=[case[3] for case in REFUSED])
def test_a_bad_request_gets_its_code_and_cause_and_the_old_value_stays(
    raw, local_store, settled, method, requests, code, cause
):
    version = local_store.put("t", b"kept").version
    with pytest.raises(grpc.RpcError) as refusal:
        raw(method, *requests)
    assert refusal.value.code() == code
    assert cause in refusal.value.details()
    assert local_store.get("t", if_version=version).tobytes() == b"kept"
    assert local_store.info().devices["cpu"].pinned == 0


@pytest.mark.parametrize("method", ["Create", "CopyFromHost", "CopyToHost", "Reduce"])
@pytest.mark.parametrize("message", [b"\xff\xff\xff", b"\x7a\x05abc", b"\x7a\xff\xff\xff\xff\xff\x01", b"\x0a\x02\x0a"])
def test_bytes_that_are_no_message_are_invalid(raw, method, message):
    call = raw.channel.unary_stream(f"/tensorhold.v1.TensorStoreService/{method}")
    with pytest.raises(grpc.RpcError) as refusal:
        list(call(message, metadata=raw.metadata))
    assert refusal.value.code() == INVALID


def test_a_cancelled_upload_or_download_changes_nothing_and_holds_nothing(raw, local_store, settled):
    def pinned():
        return local_store.info().devices["cpu"].pinned

    def requests():
        yield UploadStream(arrays=[array(4)], data=b"lost")
        cancelled.wait()

    version = local_store.put("t", np.ones(8 << 20)).version
    for _ in range(20):
        cancelled = threading.Event()
        upload = raw.stub.CopyFromHost.future(requests(), metadata=raw.metadata)
        eventually(pinned)
        upload.cancel()
        cancelled.set()
        eventually(lambda: not pinned())
    download = raw.stub.CopyToHost(pb.CopyToHostRequest(tensors=[{**T, "if_version": version}]), metadata=raw.metadata)
    next(download)
    local_store.delete("t")
    assert pinned()
    download.cancel()
    settled(local_store)


def test_an_edit_with_no_loan_leaves_a_live_tensor_alone(raw, local_store):
    local_store.put("t", b"kept", live=True)
    with pytest.raises(grpc.RpcError) as refusal:
        raw("CopyFromHost", UploadStream(arrays=[T], edit={}, commit=True))
    assert refusal.value.code() == INVALID
    assert local_store.get("t").tobytes() == b"kept"
