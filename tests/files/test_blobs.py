"""The expected bytes are put together here from protobuf's wire format."""

import struct

import numpy as np
import pytest

import tensorhold as th


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return bytes([number << 3 | 2]) + varint(len(payload)) + payload


def shape(*extents):
    return field(7, field(1, bytes(extents)) if extents else b"")


def legacy(*extents):
    return b"".join(bytes([number << 3]) + varint(extent) for number, extent in enumerate(extents, 1))


def values(number, items):
    return field(number, np.array(items, "<f4" if number < 8 else "<f8").tobytes())


def test_a_mean_image_as_caffe_writes_it_is_loaded_and_saved(host_store, tmp_path):
    mean = np.random.default_rng(0).uniform(0, 255, (1, 3, 256, 256)).astype("f4")
    (tmp_path / "mean.binaryproto").write_bytes(legacy(*mean.shape) + values(5, mean))
    host_store.load(tmp_path / "mean.binaryproto")
    host_store.save(tmp_path / "again.binaryproto")
    host_store.load(tmp_path / "again.binaryproto")
    for tensor in (host_store["mean"], host_store["again"]):
        assert tensor.layout == "NCHW"
        np.testing.assert_array_equal(tensor.copy_to_host(), mean, strict=True)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (shape(1, 2) + values(5, [1, 2]), np.float32([[1, 2]])),
        (legacy(1, 2, 1, 1) + shape(2) + values(5, [1, 2]), np.float32([1, 2]).reshape(1, 2, 1, 1)),
        (shape(1) + values(5, [9]) + values(8, [0.1]), np.float64([0.1])),
        (shape(2) + struct.pack("<BfBf", 5 << 3 | 5, 1, 5 << 3 | 5, 2), np.float32([1, 2])),
        (shape() + values(5, [7]), np.array(7, "f4")),
        (shape(0, 5), np.zeros((0, 5), "f4")),
    ],
    ids=["shape", "legacy axes win", "doubles win", "unpacked", "scalar", "empty"],
)
def test_a_blob_is_read_as_caffe_reads_it(local_store, tmp_path, raw, expected):
    (tmp_path / "x.binaryproto").write_bytes(raw)
    local_store.load(tmp_path / "x.binaryproto")
    np.testing.assert_array_equal(local_store.get("x"), expected, strict=True)


@pytest.mark.parametrize(
    "raw", [values(5, [1, 2]) + values(6, [3, 4]) + shape(2), shape(2) + values(8, [1, 2]) + values(9, [3, 4])]
)
def test_the_diff_comes_in_and_goes_out(host_store, tmp_path, raw):
    (tmp_path / "x.binaryproto").write_bytes(raw)
    host_store.load(tmp_path / "x.binaryproto")
    assert host_store["x"].diff[...].tolist() == [3, 4]
    host_store.save(tmp_path / "y.binaryproto")
    assert (tmp_path / "y.binaryproto").read_bytes() == raw


def test_a_tensor_is_saved_with_its_channels_first(local_store, tmp_path):
    local_store.put("x", np.float32([[[[1, 2], [3, 4]]]]), layout="NHWC")
    local_store.save(tmp_path / "x.binaryproto")
    assert (tmp_path / "x.binaryproto").read_bytes() == values(5, [1, 3, 2, 4]) + shape(1, 2, 1, 2)


@pytest.mark.parametrize(
    "raw", [shape(3) + values(5, [1, 2]), shape(1) + values(5, [1]) + values(6, [1, 2]), values(5, [1, 2])[:-1]]
)
def test_a_blob_without_its_values_is_refused(refused, tmp_path, raw):
    (tmp_path / "x.binaryproto").write_bytes(raw)
    refused(tmp_path / "x.binaryproto", "truncated, or not a Caffe blob")


def test_integers_are_not_saved_as_a_blob(local_store, tmp_path):
    local_store.put("x", [1, 2])
    with pytest.raises(th.InvalidArgumentError, match="int64, and a Caffe blob holds floats"):
        local_store.save(tmp_path / "x.binaryproto")
