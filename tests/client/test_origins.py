"""The members of Caffe's Blob, MNN's Tensor, Arm NN's TensorBufferArrayView and neurun's View."""

import itertools

import numpy as np
import pytest

import tensorhold as th
from tests.oracle import assert_same_bits, stored

VALUES = np.random.default_rng(0).uniform(-3, 3, (2, 3, 4, 5)).astype(np.float32)


def test_blob_shape_members(local_store):
    blob = local_store.create("blob", (2, 3, 4, 5))
    assert (blob.shape, blob.shape[-1], blob.ndim, blob.size) == ((2, 3, 4, 5), 5, 4, 120)
    assert [blob.count(), blob.count(1), blob.count(1, 3), blob.count(2, 2), blob.count(-2)] == [120, 60, 12, 1, 20]
    assert blob.shape_string() == "2 3 4 5 (120)"
    assert local_store.create("scalar", ()).shape_string() == "(1)"
    assert local_store.create("empty", (0, 5)).count() == 0
    assert repr(blob) == f"Tensor('blob', float32 (2, 3, 4, 5) on cpu, version {blob.version})"
    with pytest.raises(IndexError):
        blob.count(3, 1)


def test_missing_axes_count_one_and_too_many_are_refused(local_store):
    def legacy_shape(tensor):
        return tensor.batch, tensor.channels, tensor.height, tensor.width

    assert legacy_shape(local_store.create("a", (3, 2))) == (3, 2, 1, 1)
    assert legacy_shape(local_store.create("b", (4, 5, 3), layout="HWC")) == (1, 3, 4, 5)
    assert legacy_shape(local_store.create("c", (2, 3, 4, 5, 6), layout="NCDHW")) == (2, 3, 5, 6)
    with pytest.raises(ValueError, match="over 4 axes and no layout"):
        legacy_shape(local_store.create("d", (1,) * 5))


def test_resize_keeps_leading_elements_of_data_and_diff_and_zeroes_the_rest(store):
    blob = store.put("blob", VALUES, layout="NCHW", store_as="NC4HW4")
    blob.diff.copy_from_host(VALUES * 2)
    assert blob.resize_((1, 2, 3, 4)).resize_((2, 5, 1, 3)).layout == "NCHW4c"
    expected = np.append(VALUES.ravel()[:24], np.zeros(6, np.float32)).reshape(2, 5, 1, 3)
    assert_same_bits(blob.view(), stored(expected, "NCHW", "NCHW4c"))
    assert blob.resize_((7, 5)).layout is None
    assert_same_bits(blob.diff.copy_to_host().ravel(), np.append(expected * 2, np.zeros(5, np.float32)))


def test_caffes_own_checks(store):
    blob = store.create("blob", (2, 3, 4, 5))
    assert [blob.asum(), blob.sumsq(), blob.diff.asum(), blob.diff.sumsq()] == [0] * 4
    asum, sumsq = np.abs(VALUES).sum(dtype=float), np.square(VALUES, dtype=float).sum()
    blob.copy_from_host(VALUES).diff.copy_from_host(7 * VALUES)

    def sums():
        return pytest.approx([blob.asum(), blob.sumsq(), blob.diff.asum(), blob.diff.sumsq()], rel=1e-6)

    assert sums() == [asum, sumsq, 7 * asum, 49 * sumsq]
    blob.scale_(2)
    assert sums() == [2 * asum, 4 * sumsq, 7 * asum, 49 * sumsq]
    blob.diff.scale_(3)
    assert sums() == [2 * asum, 4 * sumsq, 21 * asum, 441 * sumsq]
    blob.update_()
    assert sums() == [19 * asum, 361 * sumsq, 21 * asum, 441 * sumsq]


def test_data_and_diff_can_be_viewed_and_edited(store):
    blob = store.put("blob", VALUES)
    with blob.diff.edit() as diff:
        diff += 1
    with blob.edit(keep=False) as data:
        data[0] = 2
    assert (blob.view().sum(), blob.diff.view().sum()) == (120, 120)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCHW4c", "CNHW4c"])
def test_at_and_offset_take_n_c_h_w_in_any_layout(store, layout):
    tensor = store.put("t", VALUES, layout="NCHW", store_as=layout)
    storage = tensor.view()
    assert tensor.strides == storage.strides
    for place in itertools.product(*map(range, VALUES.shape)):
        assert storage.ravel()[tensor.offset(*place)] == VALUES[place]
    assert (tensor.at[1, 2, 3, 4], tensor.at[2, 1, 0]) == (VALUES[1, 2, 3, 4], VALUES[0, 2, 1, 0])
    tensor.at[1, 0, 2, 3] = tensor.diff.at[1, 2, 3] = 9
    assert tensor.copy_to_host(layout="NCHW")[1, 0, 2, 3] == tensor.diff.at[0, 1, 2, 3] == 9
    for call in (lambda: tensor.at[0, 3, 0, 0], lambda: tensor.offset(2)):  # Caffe lets the extent itself pass
        with pytest.raises(th.OutOfRangeError):
            call()


def test_at_follows_a_reorder_that_the_handle_has_not_seen(local_store):
    stale = local_store.put("t", VALUES, layout="NCHW")
    local_store["t"].reorder_("NHWC")
    assert stale.at[1, 2, 1, 2] == VALUES[1, 2, 1, 2]


def test_nc4hw4_has_two_byte_orders(store):
    tensor = store.put("t", np.arange(1, 11).reshape(2, 5, 1, 1), layout="CAFFE")
    assert tensor.copy_to_host(layout="CAFFE_C4").ravel().tolist() == [1, 2, 3, 4, 5, 0, 0, 0, 6, 7, 8, 9, 10, 0, 0, 0]
    assert tensor.copy_to_host(layout="MNN_C4").ravel().tolist() == [1, 2, 3, 4, 6, 7, 8, 9, 5, 0, 0, 0, 10, 0, 0, 0]


def test_mnns_setters_keep_spec_and_data_in_agreement(store, device):
    tensor = store.put("t", VALUES, layout="CAFFE", device=device).reorder_(dtype="int8").reorder_(axes=(0, 2, 3, 1))
    assert (tensor.dtype, tensor.layout, tensor.device, tensor.strides) == (np.int8, "NHWC", device, (60, 15, 3, 1))
    assert_same_bits(tensor.copy_to_host(), np.rint(VALUES).astype(np.int8).transpose(0, 2, 3, 1))
