"""Edits, of ordinary tensors and of live ones."""

import hashlib
import math
import os

import numpy as np
import pytest

import tensorhold as th
from tensorhold._calls import requests, uploads
from tensorhold._common.tensor.changes import Changes
from tensorhold._common.tensor.dtypes import as_dtype
from tensorhold._drivers.blocking import run
from tensorhold._transport import COMMIT
from tensorhold.v1 import store_pb2 as pb
from tests import needs
from tests.oracle import assert_same_bits, noise, sample, stored


def test_an_edit_commits_on_a_clean_exit_and_not_otherwise(store, settled):
    tensor = store.put("t", np.ones(300_000), metadata={"k": "v"})
    before = tensor.version
    with tensor.edit() as array:
        array[1:] += 1
        assert store.get("t", if_version=before).max() == 1
    assert (tensor.version > before, tensor.metadata, tensor[:2].tolist()) == (True, {"k": "v"}, [1, 2])

    def abandon():
        with tensor.edit(keep=False) as array:
            assert not array.any()
            array[...] = 7
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        abandon()
    assert tensor.max() == 2
    del array
    settled(store)


def test_an_edit_conflicts_with_a_write_made_meanwhile(store):
    tensor = store.put("t", np.ones(3))
    with pytest.raises(th.VersionConflictError, match=r"cannot (edit|write to) 't'"), tensor.edit():
        store["t"].fill_(5)
    assert tensor.sum() == 15


def test_a_write_after_an_edits_block_does_not_reach_the_store(store):
    tensor = store.put("t", np.ones(1 << 19))
    with tensor.edit() as array:
        part = array[:]
        part += 1
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 9
    part[:10] = 9
    tensor.add_(1)
    assert (tensor.max(), part[-1]) == (3, 2)


def test_a_torch_edit_works(host_store):
    needs.module("torch")
    tensor = host_store.create("t", 4, "bfloat16")
    with tensor.edit("torch") as array:
        array.add_(1.5)
    array.zero_()
    assert tensor.sum() == 6


def test_an_edit_of_a_live_tensor_conflicts_with_its_replacement(host_store):
    tensor = host_store.put("t", np.ones(3), live=True)
    with tensor.edit(keep=False) as array:
        array[0] = 5
    assert tensor.copy_to_host().tolist() == [5, 0, 0]
    assert not tensor.diff.view(if_version=tensor.version).any()
    with pytest.raises(th.VersionConflictError), tensor.edit():
        host_store.put("t", np.ones(3), live=True)
    assert host_store.copy("t", "t").live


@pytest.mark.parametrize("keep", [True, False])
def test_a_failed_edit_of_a_live_tensor_changes_nothing(store, keep):
    tensor = store.put("t", np.ones(3), live=True)
    version = tensor.version

    def abandon():
        with tensor.edit(keep=keep) as array:
            array[0] = 7
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        abandon()
    assert store.get("t", if_version=version).tolist() == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float64", "complex128", "S3"])
def test_an_edit_of_a_live_tensor_writes_only_what_it_changed(store, dtype):
    count = (5 << 19) // as_dtype(dtype).itemsize + 3  # over two pieces, and no whole byte of the mask
    values, new = (noise((count,), as_dtype(dtype), seed) for seed in (0, 1))
    tensor = store.put("t", values, live=True)
    with tensor.edit() as array:
        for mine in (np.s_[: count // 2 : 3], np.s_[-1000:]):
            array[mine] = values[mine] = new[mine]
        store["t"][1:9:3] = values[1:9:3] = new[1:9:3]
    assert_same_bits(store.get("t", if_version=tensor.version), values)


def test_writes_through_a_view_outlast_an_edit_or_conflict_with_it(host_store):
    tensor = host_store.put("t", [0.0, np.nan, 1.0], live=True)
    with th.connect(host_store.address, transport="local") as neighbour:
        view = neighbour.view("t")
    with tensor.edit() as array:
        array[0], view[1] = -0.0, 5
    assert_same_bits(view, np.array([-0.0, 5, 1]))

    def add_one_twice():
        with tensor.edit() as array:
            array += 1
            view[2] += 1

    with pytest.raises(th.VersionConflictError, match="cannot edit 't': an element that this edit changed"):
        add_one_twice()
    assert view.tolist() == [0, 5, 2]


def test_an_edit_of_a_live_diff_leaves_its_padding_zero(store):
    values = sample((2, 5, 2, 3))
    tensor = store.put("t", values, layout="NCHW", store_as="NCHW4c", live=True)
    with tensor.diff.edit() as array:
        array += 1
    assert_same_bits(tensor.diff.view(copy=True), stored(np.ones_like(values), "NCHW", "NCHW4c"))
    assert_same_bits(tensor.copy_to_host(), values)


@pytest.mark.parametrize("shape", [(), (0, 2)], ids=str)
def test_a_live_tensor_of_one_element_or_none_can_be_edited(host_store, shape):
    tensor = host_store.create("t", shape, live=True)
    with tensor.edit() as array:
        array[...] = 3
    assert_same_bits(tensor.copy_to_host(), np.full(shape, 3, np.float32))


def test_a_live_tensor_that_fills_the_store_can_be_edited(transport):
    with th.embedded(device="cpu", memory="24MiB", transport=transport) as store:
        tensor = store.create("t", 20 << 20, "uint8", live=True)
        with tensor.edit() as array:
            array[-1] = 1
        assert tensor[-2:].tolist() == [0, 1]


def test_a_child_cannot_commit_its_parents_edit_of_a_live_tensor(local_store, monkeypatch):
    tensor = local_store.create("t", 1, live=True)
    with monkeypatch.context() as child, pytest.raises(th.FailedPreconditionError, match="child"), tensor.edit():
        child.setattr(os, "getpid", lambda: -1)


def test_a_client_that_borrows_a_live_tensor_to_edit_is_lent_a_copy(local_store):
    """As the first release's client does."""
    view = local_store.put("t", np.ones(3), live=True).view()
    request = pb.CopyFromHostRequest(edit={"keep": False}, lend_on="cpu", arrays=[{"name": "t"}])
    transport = run(local_store._connection.transport())
    with run(transport.ask_for_loan([request.SerializeToString()], math.inf)) as exchange:
        loan = pb.CopyFromHostResponse.FromString(run(exchange.receive())).loan
        os.pwrite(exchange.fds[0], np.array([2.0, 1.0]).tobytes(), loan.mappings[0].offset + loan.offsets[0])
        assert view.tolist() == [1, 1, 1]
        view[1] = 5
        run(exchange.send(COMMIT, last=True))
        run(exchange.receive())
    assert view.tolist() == [2, 5, 0]


@pytest.mark.parametrize(
    ("mask", "nbytes", "cause"),
    [([1, 0], 1, "a bit for each of the 3"), ([8], 1, "a bit for each of the 3"), ([3], 1, "marks 2 bytes")],
)
def test_changes_that_do_not_fit_the_tensor_are_refused(local_store, mask, nbytes, cause):
    tensor = local_store.create("t", 3, "uint8", live=True)
    edited = Changes(np.array(mask, np.uint8), np.ones(nbytes, np.uint8), hashlib.sha256(bytes(nbytes)).digest())
    with pytest.raises(th.InvalidArgumentError, match=cause):
        run(uploads.merging(requests.ref("t"), tensor.version, edited).send(local_store._connection))
    assert not tensor.max()
