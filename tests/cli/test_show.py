import numpy as np
import pytest
from PIL import Image


def test_the_histogram_and_statistics_are_numpys(cli, local_store):
    values = np.random.default_rng(0).normal(size=(40, 50))
    local_store.put("x", np.append(values, [np.nan, np.inf]))
    shown = cli.json("show", "x")
    counts, edges = np.histogram(values, 16)
    assert shown["histogram"] == {"counts": counts.tolist(), "edges": pytest.approx(edges), "sampled": 2002}
    assert list(shown["stats"].values()) == pytest.approx([edges[0], edges[-1], values.mean(), values.std(), 1, 1])
    assert shown["first"] == values[0, :8].tolist()


def test_the_sample_is_bounded_and_has_every_channel(cli, local_store):
    local_store.put("x", np.broadcast_to(np.uint8([0, 1, 2]), (2, 200, 200, 3)))
    histogram = cli.json("show", "x")["histogram"]
    assert 1 << 14 < histogram["sampled"] <= 1 << 16
    assert histogram["counts"] == [histogram["sampled"] // 3] * 3


@pytest.mark.parametrize(
    ("values", "counted"),
    [
        (np.float32(3), 1),
        (np.full(5, 1e30), 5),
        ([-1.7e308, 1.7e308], 2),
        ([1, np.nextafter(1, 2)], 2),
        (np.int64([-(2**63), 2**63 - 1]), 2),
        (np.uint64([2**64 - 1, 2**64 - 2]), 2),
        ([True, False, True], 3),
        ([np.nan, np.inf], None),
        (np.zeros((3, 0)), None),
        (["text"], None),
        ([1j], None),
    ],
)
def test_any_tensor_can_be_shown(cli, local_store, values, counted):
    local_store.put("x", values)
    histogram = cli.json("show", "x")["histogram"]
    assert (histogram and sum(histogram["counts"])) == counted
    assert ("Histogram" in cli("show", "x")) == bool(counted)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW4c", "CNHW", None])
def test_the_png_has_each_images_channels_side_by_side(cli, local_store, layout):
    frames = np.random.default_rng(0).integers(0, 256, (2, 100, 120, 3)).astype("f4")
    frames[1, 0, 0, 2] = np.nan
    local_store.put("x", frames, layout=layout and "NHWC", store_as=layout)
    assert "Drew 6 planes" in cli("show", "x", "--png", "x.png")
    tiles = np.asarray(Image.open("x.png"))[4:, 4:].reshape(2, 104, 3, 124, 3)[:, :100, :, :120]
    expected = frames.transpose(0, 1, 3, 2)[..., None]
    np.testing.assert_array_equal(tiles, np.where(np.isnan(expected), [255, 0, 255], expected))


def test_the_png_of_a_large_tensor_is_bounded(cli, local_store):
    local_store.create("x", (70, 2, 3000), "uint8", layout="CHW")
    assert "the first 64 of 70 planes" in cli("show", "x", "--png", "x.png")
    assert max(Image.open("x.png").size) < 2100


def test_a_vector_is_no_picture(cli, local_store):
    local_store.create("x", 9)
    assert "two axes" in cli("show", "x", "--png", "x.png", code=2)
