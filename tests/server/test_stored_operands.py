"""Stored tensors as the arrays of a Put, an Assign and an Update, asked for over plain gRPC."""

import operator

import grpc
import numpy as np
import pytest

from tensorhold.v1 import store_pb2 as pb
from tests.oracle import assert_same_bits, sample, stored

UploadStream = pb.CopyFromHostRequest
X, Y = sample((2, 3, 4, 5), seed=1), sample((2, 3, 4, 5), seed=2)
OPERATORS = {"ADD": operator.iadd, "SUBTRACT": operator.isub, "MULTIPLY": operator.imul, "DIVIDE": operator.itruediv}


def source(name, of, diff=False, **fields):
    return {"name": name, "source": {"name": of, "diff": diff}, **fields}


def put(raw, *arrays, data=b"", **options):
    return raw("CopyFromHost", UploadStream(put=options, arrays=arrays, data=data, commit=True))


def assign(raw, array, data=b"", **options):
    return raw("CopyFromHost", UploadStream(assign=options, arrays=[array], data=data, commit=True))


def held(store):
    return store.info().devices["cpu"].held


def test_a_put_shares_its_sources_memory_layout_and_metadata_but_not_its_diff(raw, local_store):
    tensor = local_store.put("x", X, layout="NCHW", store_as="NCHW4c", metadata={"a": "1"})
    tensor.diff.fill_(2)
    before = held(local_store)
    put(raw, source("y", "x"), source("gradient", "x", diff=True), source("z", "x", metadata={"b": "2"}))
    assert held(local_store) == before
    infos = local_store.get_many("").infos
    assert (infos["y"].layout, infos["y"].metadata, infos["y"].has_diff) == ("NCHW4c", {"a": "1"}, False)
    assert infos["z"].metadata == {"b": "2"}
    tensor.fill_(0), tensor.diff.fill_(0)
    assert_same_bits([local_store.get("y"), local_store.get("gradient")], [X, np.full_like(X, 2)])


def test_a_batch_mixes_sources_with_bytes_and_reads_them_as_they_were_before_it(raw, local_store):
    local_store.put_many({"a": X, "b": Y, "c": 0}, prefix="m/")
    sent = {"name": "sent", "spec": {"dtype": "D_TYPE_UINT8", "shape": [2]}}
    arrays = source("a", "m/b"), sent, source("b", "m/a"), {"name": "tied", "same_as": 2}, source("zeros", "m/a", True)
    put(raw, *arrays, data=b"\1\2", prefix="m/", replace=True)
    expected = {"a": Y, "b": X, "sent": np.uint8([1, 2]), "tied": X, "zeros": np.zeros_like(X)}
    np.testing.assert_equal(dict(local_store.get_many("m/")), expected)


def test_a_put_converts_and_relabels_its_source(raw, local_store):
    local_store.put("x", X, layout="NCHW"), local_store.put("plain", X)
    put(raw, source("half", "x"), store_as="NHWC", dtype="D_TYPE_FLOAT16")
    put(raw, source("matched", "x", layout="NHWC"), source("named", "plain", layout="NHWC"))
    assert_same_bits(local_store.get("half"), stored(X, "NCHW", "NHWC").astype("f2"))
    assert_same_bits(local_store.get("matched"), stored(X, "NCHW", "NHWC"))
    assert_same_bits(local_store.get("named"), X)
    local_store.put("packed", np.ones((2, 4), "f"))
    put(raw, source("blocked", "packed", layout="C4c", shape=[6]))
    assert (local_store.view("blocked").sum(), local_store.get("packed").sum()) == (6, 8)


@pytest.mark.parametrize(("source_is_live", "live"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("write", ["put", "assign"])
def test_live_storage_is_never_shared(raw, local_store, source_is_live, live, write):
    first, _ = local_store.put("x", X, live=source_is_live), local_store.put("y", Y, live=live)
    put(raw, source("y", "x"), live=live) if write == "put" else assign(raw, source("y", "x"))
    local_store["y"][0] = 1
    assert_same_bits(first.copy_to_host(), X)
    put(raw, source("y", "x"), live=live) if write == "put" else assign(raw, source("y", "x"))
    first.fill_(0)
    assert_same_bits(local_store.get("y"), X)


ALL, REVERSED = {"slice": {}}, {"slice": {"step": -1}}
BY_LETTER = [  # the index's terms, the same for NumPy, the operand as it lines up with the selection, and its letters
    (None, ..., Y, "NCHW", "NHWC"),
    ([{"position": 1}], 1, Y[0], "CHW", "HWC"),
    ([{"position": 1}], 1, Y[:1], "NCHW", "NHWC4c"),
    ([{"rows": {"positions": [1, 0]}}, ALL, {"position": 2}], ([1, 0], slice(None), 2), Y[:, :, 0], "NCW", "WCN"),
    ([{"ellipsis": True}, {"position": 0}], (..., 0), Y[..., 0], "NCH", "HNC"),
    ([{"new_axis": True}, REVERSED], (None, slice(None, None, -1)), Y, "NCHW", "CNHW4c"),
]


@pytest.mark.parametrize(("terms", "key", "operand", "letters", "layout"), BY_LETTER)
@pytest.mark.parametrize("uploaded", [False, True])
def test_an_assign_matches_axes_by_letter(raw, local_store, terms, key, operand, letters, layout, uploaded):
    tensor = local_store.put("x", X, layout="NCHW", store_as="NCHW4c")
    other = local_store.put("y", operand, layout=letters, store_as=layout)
    options = {} if terms is None else {"index": {"terms": terms}}
    if uploaded:
        spec = {"dtype": "D_TYPE_FLOAT32", "shape": other.storage_shape}
        array = {"name": "x", "spec": spec, "layout": layout, "shape": other.shape}
        assign(raw, array, stored(operand, letters, layout).tobytes(), **options)
    else:
        assign(raw, source("x", "y"), **options)
    expected = X.copy()
    expected[key] = operand
    assert_same_bits(tensor.view(), stored(expected, "NCHW", "NCHW4c"))


def test_an_operand_with_fewer_letters_is_broadcast_along_the_others(raw, local_store):
    tensor = local_store.put("x", np.zeros((3, 3, 3), "f"), layout="CHW")
    local_store.put("bias", np.float32([1, 2, 3]), layout="C")
    raw("Update", pb.UpdateRequest(tensor={"name": "x"}, add={"tensor": {"name": "bias"}}))
    assert tensor.copy_to_host().reshape(3, 9).tolist() == [[1] * 9, [2] * 9, [3] * 9]


@pytest.mark.parametrize("live", [False, True])
def test_a_tensor_may_be_its_own_operand(raw, local_store, live):
    values = sample((700, 500))
    tensor = local_store.put("x", values, live=live)
    assign(raw, source("x", "x"), index={"terms": [REVERSED]})
    assign(raw, source("x", "x"))
    assign(raw, source("x", "x"), add={"integer": 3})
    assign(raw, source("x", "x"), operator="OPERATOR_MULTIPLY")
    assert_same_bits(tensor.copy_to_host(), (4 * values[::-1]) ** 2)


@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_takes_a_number_an_upload_or_a_stored_tensor(raw, local_store, name):
    tensor, expected, code = local_store.put("x", X, layout="NCHW"), X.copy(), f"OPERATOR_{name}"
    local_store.put("y", Y, layout="NCHW", store_as="NHWC")
    for operand in ({"scalar": {"real": 0.3}}, {"tensor": {"name": "y"}}):
        raw("Update", pb.UpdateRequest(tensor={"name": "x"}, arithmetic={"operator": code, **operand}))
    assign(raw, {"name": "x", "spec": {"dtype": "D_TYPE_FLOAT32", "shape": [5]}}, Y[0, 0, 0].tobytes(), operator=code)
    for operand in (0.3, Y, Y[0, 0, 0]):
        OPERATORS[name](expected, operand)
    assert_same_bits(tensor.copy_to_host(), expected)


REFUSED = [
    (UploadStream(arrays=[source("new", "x"), source("x", "absent")]), "no tensor named 'absent'"),
    (UploadStream(arrays=[{"name": "x", "source": {"name": "y", "if_version": 1}}]), "version 1 was required"),
    (UploadStream(arrays=[source("x", "y", spec={"dtype": "D_TYPE_UINT8"})]), "neither `spec` nor `same_as`"),
    (UploadStream(arrays=[source("x", "y")], data=b"a"), "more data"),
    (UploadStream(assign={}, arrays=[source("x", "y")]), "To change the shape"),
    (UploadStream(assign={"operator": 9}, arrays=[source("x", "x")]), "not one of the Operator values"),
    (UploadStream(assign={"operator": 1, "index": {}}, arrays=[source("x", "x")]), "neither `index` nor `add`"),
    (UploadStream(merge={}, arrays=[source("x", "x")]), "a merge has two arrays"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("upload", "message"), REFUSED)
def test_a_bad_source_or_operator_changes_nothing(raw, local_store, settled, upload, message):
    version = local_store.put_many({"x": X, "y": [1.0, 2.0]})
    with pytest.raises(grpc.RpcError, match=message):
        raw("CopyFromHost", upload, UploadStream(commit=True))
    assert local_store.info().version == version
    settled(local_store)
