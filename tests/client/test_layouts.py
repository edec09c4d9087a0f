from pathlib import Path

import numpy as np
import pytest

import tensorhold as th
from tests import oracle
from tests.oracle import assert_same_bits, sample, stored

VECTORS = np.load(Path(__file__).parents[1] / "data" / "layout_vectors.npz")


def test_layouts_match_mnn_and_onednn_both_ways(store):
    for key in VECTORS:
        case, form = key.rsplit("/", 1)
        layout = "MNN_C4" if key.startswith("mnn-3") and form == "nc4hw4" else {"nhwc": "TENSORFLOW"}.get(form, form)
        if form != "nchw":
            nchw = VECTORS[f"{case}/nchw"]
            converted = store.put("t", nchw, layout="CAFFE").reorder(layout)
            assert_same_bits(converted.view().ravel(), VECTORS[key].ravel())
            back = store.put("u", VECTORS[key], layout=layout, shape=converted.shape)
            assert_same_bits(back.copy_to_host(layout="CAFFE"), nchw)


@pytest.mark.parametrize(
    ("spelling", "layout"),
    [
        ("caffe", "NCHW"),
        ("TensorFlow", "NHWC"),
        ("channels_first", "NCHW"),
        (" Channels-Last ", "NHWC"),
        ("nc4hw4", "NCHW4c"),
        ("CAFFE_C4", "NCHW4c"),
        ("NC32HW32", "NCHW32c"),
        ("nChw8c", "NCHW8c"),
        ("mnn_c4", "CNHW4c"),
        ("nchw16C", "NCHW16c"),
    ],
)
def test_every_spelling_gives_the_one_form(local_store, spelling, layout):
    assert local_store.create("t", (1, 2, 3, 4), layout=spelling).layout == layout
    assert local_store.create("u", (1, 2, 3, 4), layout="WHCN").reorder(spelling).layout == layout


def test_a_frameworks_name_suits_the_axes_that_a_tensor_has(local_store):
    assert local_store.create("a", (4, 5, 3), layout="HWC").reorder("channels_first").layout == "CHW"
    assert local_store.create("b", (1, 2, 3, 4, 5), layout="NC4HW4").layout == "NCDHW4c"


def test_with_a_layout_an_array_is_storage_and_without_one_it_is_logical(store):
    nchw = sample((2, 5, 3, 7))
    tensor = store.put("t", stored(nchw, "NCHW", "NHWC"), layout="NHWC", store_as="NC4HW4")
    assert (tensor.shape, tensor.storage_shape, tensor.nbytes) == ((2, 5, 3, 7), (2, 2, 3, 7, 4), 336 * 4)
    assert_same_bits(tensor.copy_to_host(), nchw)
    for layout in ("NCHW4c", "NHWC", "NCHW8c"):
        tensor.fill_(0).copy_from_host(stored(nchw, "NCHW", layout), layout=layout)
        assert_same_bits(tensor.copy_to_host(layout=layout), stored(nchw, "NCHW", layout))
    assert_same_bits(tensor.copy_from_host(nchw * 2).view(), stored(nchw * 2, "NCHW", "NCHW4c"))


def test_padding_is_zero_whatever_was_sent_or_done(store):
    expected = stored(np.ones((1, 3, 2, 2), np.float32), "NCHW", "NCHW4c")
    ones = np.ones_like(expected)
    tensor = store.put("t", ones, layout="NCHW4c", shape=(1, 3, 2, 2))
    assert_same_bits(tensor.view(), expected)
    assert_same_bits(tensor.copy_from_host(ones, layout="NCHW4c").view(), expected)
    assert_same_bits(tensor.fill_(-1).add_(3).scale_(0.5).view(), expected)
    assert_same_bits(tensor.reorder(scale=0, bias=1).view(), expected)
    with tensor.edit() as array:
        array[...] = 1
    assert_same_bits(tensor.view(), expected)
    assert (tensor.min(), tensor.mean(), tensor.prod()) == (1, 1, 1)


def test_reorder_normalises_per_channel_in_one_call(store):
    frames = sample((2, 5, 6, 3), "uint8")
    scale, bias = sample(3, seed=1), sample(3, seed=2)
    tensor = store.put("frames", frames, layout="NHWC")
    result = tensor.reorder("NCHW", dtype="float32", scale=scale, bias=list(bias), into="input", metadata={"k": "v"})
    assert_same_bits(store.get("input"), stored(frames * scale + bias, "NHWC", "NCHW"))
    assert (result.name, result.metadata, tensor.refresh().layout) == ("input", {"k": "v"}, "NHWC")


def test_reorder_crops_turns_bgr_to_rgb_and_normalises(store):
    frames = sample((2, 9, 11, 3), "uint8")
    mean, std, key = [0.485, 0.456, 0.406], np.array([0.229, 0.224, 0.225]), np.s_[:, 2:-1, 3:10, ::-1]
    tensor = store.put("frames", frames, layout="NHWC")
    result = tensor.reorder("NC4HW4", index=key, dtype="float32", scale=1 / 255, mean=mean, std=std)
    assert (result.shape, result.layout) == ((2, 3, 6, 7), "NCHW4c")
    np.testing.assert_allclose(result.view(), stored((frames[key] / 255 - mean) / std, "NHWC", "NCHW4c"), atol=1e-6)


@pytest.mark.parametrize(
    ("layout", "key", "left"),
    [
        ("NCHW", np.s_[..., ::-1], "NCHW"),
        ("NCHW4c", np.s_[1, 4:0:-1], "CHW4c"),
        ("NCHW4c", np.s_[:, -1, ::2], "NHW"),
        ("NCHW4c", np.s_[1, 4, 2, 0], None),
        ("NCHW", np.s_[:, 3:3], "NCHW"),
        (None, np.s_[None, 0, ..., None, 1:], None),
    ],
)
@pytest.mark.parametrize("dtype", ["int16", "complex128"])
def test_the_axes_that_an_index_leaves_keep_their_letters(local_store, layout, key, left, dtype):
    values = sample((2, 6, 3, 4), dtype)
    result = local_store.put("t", values, layout=layout and "NCHW", store_as=layout).reorder(index=key)
    assert result.layout == left
    assert_same_bits(result.copy_to_host(), values[key])


def test_layouts_axes_and_channels_refer_to_what_the_index_leaves(local_store):
    frames = sample((2, 4, 5, 4))
    tensor = local_store.put("t", frames, layout="NHWC")
    one = tensor.reorder("channels_first", index=np.s_[1, ..., 2::-1], std=[1, 2, 4])
    assert_same_bits(one.copy_to_host(), (frames[1, ..., 2::-1] / np.float32([1, 2, 4])).transpose(2, 0, 1))
    assert_same_bits(tensor.reorder(index=0, axes=(1, 2, 0)).copy_to_host(), frames[0].transpose(1, 2, 0))


def test_a_crop_in_place_takes_the_diff_along_without_the_arithmetic(local_store):
    tensor = local_store.put("t", np.arange(6.0))
    tensor.diff.copy_from_host(np.arange(6.0))
    tensor.reorder_(index=np.s_[:2:-1], scale=2, bias=1, mean=3, std=0.5)
    assert (tensor[:].tolist(), tensor.diff[:].tolist()) == ([16, 12, 8], [5, 4, 3])


def test_a_mean_that_is_far_from_zero_loses_no_accuracy(store):
    values = np.float32([1e6 + 1 / 16, 1e6 + 0.5, 1e6])
    result = store.put("t", values).reorder(mean=1e6, std=0.3).copy_to_host()
    np.testing.assert_allclose(result, (values - 1e6) / 0.3, atol=1e-6, strict=True)


def test_a_whole_mean_keeps_64_bit_integers_exact(local_store):
    assert local_store.put("t", [2**61 + 1]).reorder(dtype="int64", mean=2**60).item() == 2**60 + 1


def test_axes_permute_and_their_letters_move_with_them(store):
    values = sample((2, 5, 3))
    assert_same_bits(store.put("t", values).reorder(axes=(-1, 0, 1)).copy_to_host(), values.transpose(2, 0, 1))
    blocked = store.put("u", values, layout="NCW", store_as="NCW4c").reorder_(axes="cnw")
    assert blocked.layout == "CNW4c"
    assert_same_bits(blocked.copy_to_host(), values.transpose(1, 0, 2))


def test_casts_saturate_and_64_bit_integers_stay_exact(store):
    floats = store.put("f", np.array([np.nan, -1, 0.5, 1.5, 2.5, 300, np.inf], np.float32))
    assert floats.copy_to_host(dtype="uint8").tolist() == [0, 0, 0, 2, 2, 255, 255]
    large = store.put("i", [2**61 + 1, -5])
    assert large.reorder(dtype="int64", scale=3, bias=1).copy_to_host().tolist() == [3 * 2**61 + 4, -14]
    assert large.reorder(dtype="uint64", scale=5, bias=25).copy_to_host().tolist() == [5 * 2**61 + 30, 0]
    assert large.reorder(dtype="int8", scale=2).copy_to_host().tolist() == [127, -10]
    with pytest.raises(th.InvalidArgumentError, match="past 64 bits"):
        large.reorder(dtype="int64", scale=100)


def test_tensors_move_between_devices_while_they_are_reordered(store, device):
    frames = sample((2, 4, 5, 3), "uint8")
    there = store.put("t", frames, layout="NHWC", device="cpu").reorder("NCHW", dtype="float32", device=device)
    back = there.reorder("NHWC", dtype="uint8", device="CPU")
    assert (there.device, back.device) == (device, "cpu")
    assert_same_bits(back.copy_to_host(), frames)
    there.diff.fill_(2)
    assert there.reorder_(device="cpu").diff.sum() == 2 * frames.size


def test_reshape_moves_no_data_and_leaves_the_source(store):
    values = sample((2, 3, 4))
    tensor = store.put("t", values, layout="NCW")
    flat = tensor.reshape((6, -1), layout="nc", into="flat")
    assert (flat.shape, flat.layout, tensor.reshape(-1).layout) == ((6, 4), "NC", None)
    assert store.info().devices[tensor.device].held == values.nbytes
    flat[0, 0] = 9
    assert_same_bits(tensor.copy_to_host(), values)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: t.reorder("NCDHW"), "cannot reorder 't': it has layout NHWC, with no D axis"),
        (lambda t: t.reorder("NC"), "leaves an axis out"),
        (lambda t: t.reorder("NCHW4x"), "splits X"),
        (lambda t: t.reorder("NCHW999c"), "at most 256"),
        (lambda t: t.reorder("NNHW"), "appears twice"),
        (lambda t: t.reorder(axes=(0, 1, 2, 2)), "each of its 4 axes once"),
        (lambda t: t.reorder("NCHW", axes=(0, 3, 1, 2)), "not both"),
        (lambda t: t.reorder(scale=0.5), "need a dtype"),
        (lambda t: t.reorder(dtype="f4", bias=[1, 2]), "it has 3 channels"),
        (lambda t: t.reorder(dtype="f4", bias=np.ones((3, 1, 1))), "a flat list"),
        (lambda t: t.reorder(mean=128), "need a dtype"),
        (lambda t: t.reorder(dtype="f4", std=[1, 0, 1]), "cannot reorder 't': std has a 0"),
        (lambda t: t.reorder(dtype="f4", std=[]), "std is a number or a flat list"),
        (lambda t: t.reorder(dtype="f4", index=np.s_[..., 1:], mean=[1, 2, 3]), "2 channels, and mean has 3"),
        (lambda t: t.reorder(index=np.s_[..., [2, 1, 0]]), "use ::-1"),
        (lambda t: t.reorder(index=[True, False]), "no list, array or mask"),
        (lambda t: t.reorder(index=np.s_[None, 0]), "no letter for the axis"),
        (lambda t: t.reorder("NCHW", index=0), "with no N axis"),
        (lambda t: t.offset(0, 1.5), "wrong type"),
        (lambda t: t.view(device="bogus"), "not a device"),
        (lambda t: t.reorder(dtype="complex64"), "not cast"),
        (lambda t: t.reshape(-1).reorder("NCHW"), "it has no layout"),
        (lambda t: t.reshape((7, -1)), "no extent for the -1"),
        (lambda t: t.reshape((-1, -1)), "negative"),
        (lambda t: t.reshape_(5), "resize_ changes the count"),
        (lambda t: t.reshape((2, 60), layout="NC4c"), "use reorder"),
        (lambda t: t.reorder("NC4HW4").reshape(-1), "blocked layout NCHW4c"),
        (lambda t: t.diff.reshape_(-1), "follows its tensor"),
        (
            lambda t: t.copy_from_host(np.zeros((2, 3, 4, 5), "u1"), layout="NC4HW4"),
            r"stored as shape \(2, 1, 4, 5, 4\)",
        ),
        (lambda t: t.reduce("median"), "The ops are sum, prod"),
        (lambda t: t.sum(axis="D"), "no axis is named 'D'"),
        (lambda t: t.sum(axis=(0, -4)), "twice"),
    ],
)
def test_a_bad_operation_names_its_cause_and_changes_nothing(host_store, call, cause):
    values = oracle.sample((2, 4, 5, 3), "uint8")
    tensor = host_store.put("t", values, layout="NHWC")
    with pytest.raises(th.InvalidArgumentError, match=cause):
        call(tensor)
    assert_same_bits(host_store.get("t", if_version=tensor.version), values)
