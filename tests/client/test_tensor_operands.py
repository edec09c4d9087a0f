"""A Tensor as the array of a write, from this server under any of its addresses, or from another."""

import pickle

import numpy as np
import pytest

import tensorhold as th
from tensorhold._calls import downloads
from tests.oracle import assert_same_bits, sample, stored

NHWC = sample((2, 3, 3, 3))
NCHW = NHWC.transpose(0, 3, 1, 2)


@pytest.fixture(scope="module")
def another_server():
    with th.embedded(device="cpu") as store:
        yield store


@pytest.fixture(params=["same", "another"])
def origin(request, store):
    if request.param == "another":
        yield request.getfixturevalue("another_server")
        return
    with th.connect(store.info().socket) as alias:
        yield alias


def test_it_is_matched_by_letter(store, origin):
    source = origin.put("x", NHWC, layout="NHWC", store_as="NHWC4c")
    frame = origin.put("frame", NHWC[1], layout="HWC")
    tensor = store.create("t", NCHW.shape, layout="NCHW")
    assert_same_bits(tensor.copy_from_host(source).copy_to_host(), NCHW)
    assert_same_bits(tensor.add_(source).copy_to_host(), 2 * NCHW)
    tensor -= source
    tensor[0] = frame
    assert_same_bits(tensor.copy_to_host(), NCHW[[1, 1]])
    tensor[...] = source
    assert_same_bits(tensor.copy_to_host(), NCHW)


def test_a_put_keeps_its_layout_and_metadata(store, origin):
    source = origin.put("x", NHWC, layout="NHWC", store_as="NCHW4c", metadata={"k": "v"})
    tensor = store.put("t", source)
    assert (tensor.layout, tensor.shape, tensor.metadata) == ("NCHW4c", NCHW.shape, {"k": "v"})
    assert_same_bits(tensor.view(), stored(NHWC, "NHWC", "NCHW4c"))
    tensor = store.put("t", source, layout="NHWC", dtype="complex64", metadata={"new": "1"})
    assert (tensor.layout, tensor.metadata) == ("NHWC", {"new": "1"})
    assert_same_bits(tensor.copy_to_host(), NHWC.astype("complex64"))
    assert_same_bits(store.put("t", source, layout="ABDE").copy_to_host(), NCHW)

    store.put_many({"a": source, "b": NHWC, "c": NHWC, "d": origin.put("plain", [1, 2])}, prefix="m/")
    batch = store.get_many("m/")
    assert [(info.layout, info.metadata) for info in batch.infos.values()] == [("NCHW4c", {"k": "v"})] + [
        (None, {})
    ] * 3
    for key, expected in {"a": NCHW, "b": NHWC, "c": NHWC, "d": np.array([1, 2])}.items():
        assert_same_bits(batch[key], expected)


def test_on_the_same_server_no_bytes_travel_and_a_put_shares_memory(host_store, monkeypatch):
    host_store.put("x", np.ones(1 << 20, np.uint8))
    with th.connect(host_store.info().socket) as alias:
        source = pickle.loads(pickle.dumps(alias["x"]))  # whose connection has yet to be made
        monkeypatch.delattr(downloads, "copies")
        held = host_store.info().devices["cpu"].held
        tensor = host_store.put("t", source)
        host_store.put_many({"u": source})
        assert host_store.info().devices["cpu"].held - held < 1 << 20
        tensor.copy_from_host(source).add_(source)[...] = source
        tensor += source
        assert (tensor.min(), source.max()) == (2, 1)
