"""TIFFs as tifffile writes them. The array that was written is the oracle."""

import itertools
import struct
import sys

import numpy as np
import pytest
from PIL import Image

import tensorhold as th
from tests import needs

DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]


@pytest.fixture(autouse=True)
def tifffile():
    needs.module("imagecodecs")
    return needs.module("tifffile")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.tif"


@pytest.fixture
def check(local_store, path):
    def check(expected, note=""):
        local_store.load(path)
        assert local_store["x"].layout == "NHWC"[-expected.ndim :]
        np.testing.assert_array_equal(local_store.get("x"), expected, str(note), strict=True)

    return check


def noise(shape, dtype="u1"):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "fc":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def forms(dtype):
    """Each way to lay the same samples out."""
    codings = [{}, {"compression": "zlib"}, {"compression": "zstd", "tile": (16, 16)}, {"tile": (16, 32)}]
    codings += [{"bigtiff": True, "rowsperstrip": 3}]
    codings += [{"compression": "lzw", "predictor": True}] * (dtype not in ("c8", "i8", "u8"))
    return [{"byteorder": order, **coding} for order in "<>" for coding in codings]


@pytest.mark.parametrize("dtype", DTYPES)
def test_samples_keep_their_values_however_they_are_laid_out(tifffile, path, check, dtype):
    for form in forms(dtype):
        tifffile.imwrite(path, (pixels := noise((18, 35, 1), dtype))[..., 0], **form)
        check(pixels, form)
        for (photometric, channels), planar in itertools.product((("rgb", 3), ("minisblack", 5)), (False, True)):
            pixels = noise((18, 35, channels), dtype)
            stored, config = (pixels.transpose(2, 0, 1), "separate") if planar else (pixels, "contig")
            tifffile.imwrite(path, stored, photometric=photometric, planarconfig=config, **form)
            check(pixels, (form, photometric, config))


@pytest.mark.parametrize(
    ("photometric", "extras"),
    [("rgb", [0]), ("rgb", [2]), ("rgb", [2, 0]), ("minisblack", [0]), ("minisblack", [2]), ("minisblack", [0, 0])],
)
def test_no_extra_sample_is_dropped(tifffile, path, check, photometric, extras):
    pixels = noise((5, 7, len(extras) + (3 if photometric == "rgb" else 1)))
    tifffile.imwrite(path, pixels, photometric=photometric, extrasamples=extras, planarconfig="contig")
    check(pixels)


@pytest.mark.parametrize("dtype", ["u1", "f8"])
@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "zlib"}, {"ome": True}, {"truncate": True}, {"volumetric": True, "tile": (2, 16, 16)}],
)
def test_a_stack_is_a_batch(tifffile, path, check, dtype, options):
    tifffile.imwrite(path, stack := noise((5, 18, 20), dtype), photometric="minisblack", **options)
    check(stack[..., None])


@pytest.mark.parametrize("truncate", [False, True])
def test_an_imagej_hyperstack_gives_every_plane_or_none(tifffile, path, check, refused, truncate):
    tifffile.imwrite(path, stack := noise((3, 2, 18, 20), "u2"), imagej=True, byteorder=">", truncate=truncate)
    check(stack.reshape(6, 18, 20, 1))
    path.write_bytes(path.read_bytes()[:3000])
    refused(path, "truncated")


@pytest.mark.parametrize("style", ["subifds", "flagged", "unflagged"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_pyramid_gives_its_full_resolution(tifffile, path, check, style, dtype):
    pixels, options = noise((128, 192, 3), dtype), {"tile": (32, 32), "metadata": None}
    with tifffile.TiffWriter(path) as writer:
        writer.write(pixels, subifds=2 if style == "subifds" else None, **options)
        for step in (2, 4):
            writer.write(pixels[::step, ::step], subfiletype=style != "unflagged", **options)
    check(pixels)


def test_previews_and_masks_are_not_frames(tifffile, path, check):
    with tifffile.TiffWriter(path) as writer:
        writer.write(noise((3, 4, 3)), subfiletype=1)
        writer.write(pixels := noise((20, 30, 3)))
        writer.write(np.ones((20, 30), bool), subfiletype=4, photometric="mask")
    check(pixels)


def test_pages_of_unlike_sizes_are_refused(tifffile, path, refused):
    for shape in ((5, 7), (9, 6)):
        tifffile.imwrite(path, noise(shape), append=True)
    refused(path, "one is 7×5 uint8 and another is 6×9 uint8")


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (noise((5, 7)), {"photometric": "palette", "colormap": noise((3, 256), "u2")}),
        (noise((5, 7)), {"photometric": "miniswhite"}),
        (noise((5, 7)) > 99, {"photometric": "miniswhite"}),
        (noise((5, 7)) > 99, {"photometric": "minisblack"}),
        (noise((5, 7)) >> 4, {"bitspersample": 4}),
        (noise((5, 7, 4)), {"photometric": "separated"}),
        (np.full((16, 16, 3), (200, 30, 90), "u1"), {"compression": "jpeg"}),
        *((noise((5, 7, 3)), {"extratags": [(274, "H", 1, orientation)]}) for orientation in range(2, 9)),
    ],
)
def test_colours_and_orientation_are_pillows_whichever_library_reads_them(
    local_store, tifffile, path, check, pixels, options
):
    tifffile.imwrite(path, pixels, **options)
    with path.open("rb") as file, Image.open(file) as image:
        expected = np.atleast_3d(image.convert("L" if image.mode in ("1", "L") else "RGB"))
    check(expected)
    tifffile.imwrite(path, pixels, bigtiff=True, byteorder=">", **options)  # which Pillow cannot open
    check(expected)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_ycbcr_becomes_rgb(local_store, path, compression):
    Image.fromarray(pixels := noise((6, 8, 3))).convert("YCbCr").save(path, compression=compression)
    local_store.load(path)
    np.testing.assert_allclose(local_store.get("x").astype(int), pixels, atol=3)  # two conversions have rounded


def test_bands_are_not_mixed_with_colours_in_a_folder(tifffile, tmp_path, refused):
    tifffile.imwrite(tmp_path / "a.tif", noise((5, 7)))
    tifffile.imwrite(tmp_path / "b.tif", noise((5, 7, 3)), photometric="minisblack", planarconfig="contig")
    refused(tmp_path, "'b.tif' is 7×5 uint8 with 3 bands")


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, of a directory that is cut short
@pytest.mark.parametrize("dtype", ["u1", "f8"])
@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "metadata": None}])
def test_a_stack_cut_anywhere_is_whole_or_refused(local_store, tifffile, path, check, dtype, options):
    tifffile.imwrite(path, stack := noise((3, 4, 5), dtype), photometric="minisblack", **options)
    whole, refusals = path.read_bytes(), 0
    for length in range(3, len(whole), 13):
        path.write_bytes(whole[:length])
        try:
            check(stack[..., None], length)
        except th.InvalidArgumentError:
            refusals += 1
    assert refusals > len(whole) // 26


@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_a_size_past_the_limit_is_refused_before_any_is_decoded(tifffile, path, refused, dtype):
    tifffile.imwrite(path, noise((5, 7), dtype), compression="zlib", metadata=None)
    raw = path.read_bytes()
    for tag, extent in ((256, 7), (257, 5), (278, 5)):
        raw = raw.replace(struct.pack("<HHII", tag, 4, 1, extent), struct.pack("<HHII", tag, 4, 1, 13_378))
    path.write_bytes(raw)
    refused(path, "limit of 178,956,970 pixels")


def test_without_the_extra_ordinary_files_load_and_the_rest_name_it(local_store, tifffile, path, check, monkeypatch):
    files = {}
    for dtype, order, channels in itertools.product(DTYPES, "<>", (1, 3)):
        pixels = noise((5, 7, channels), dtype)
        tifffile.imwrite(path, pixels.squeeze(), byteorder=order, photometric="rgb" if channels == 3 else None)
        files[f"{order}{dtype}×{channels}"] = pixels, path.read_bytes()
    monkeypatch.setitem(sys.modules, "tifffile", None)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    ordinary = {"<u1×1", ">u1×1", "<u1×3", ">u1×3", "<u2×1", ">u2×1", "<i2×1", "<u4×1", "<i4×1", "<f4×1"}
    for name, (pixels, raw) in files.items():
        path.write_bytes(raw)
        if name in ordinary:
            check(pixels, name)
        else:
            with pytest.raises(th.FailedPreconditionError, match=r"x\.tif.*the images extra"):
                local_store.load(path)
