import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import tensorhold as th
from tests import needs

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 4), "u1")
DEEP = np.random.default_rng(1).integers(0, 1 << 16, (5, 7, 4), "u2")
RGB, GREY = PIXELS[..., :3], PIXELS[..., :1]


@pytest.fixture
def loaded(local_store):
    def load(path, layout="HWC"):
        (name,) = local_store.load(path)
        assert local_store[name].layout == layout
        return local_store.get(name)

    return load


def assert_equal(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def write(path, pixels, **options):
    Image.fromarray(pixels.squeeze()).save(path, **options)
    return path


def write_deep_png(path, pixels):
    """Pillow writes no 16-bit colour."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize(
    ("file", "pixels"),
    [
        *(("x.PNG", PIXELS[..., :channels]) for channels in (1, 2, 3, 4)),
        *((f"x.{suffix}", DEEP[..., :1]) for suffix in ("png", "tif", "pgm")),
        *((f"x.{suffix}", RGB) for suffix in ("bmp", "tiff", "ppm", "tga")),
        ("x.tif", GREY / np.float32(7)),
        ("x.tif", GREY - np.int32(99)),
    ],
)
def test_an_image_keeps_its_channels_and_depth(loaded, tmp_path, file, pixels):
    assert_equal(loaded(write(tmp_path / file, pixels)), pixels)


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_16_bit_colour_png_keeps_its_low_bytes(loaded, tmp_path, channels):
    needs.module("imagecodecs")
    assert_equal(loaded(write_deep_png(tmp_path / "x.png", DEEP[..., :channels])), DEEP[..., :channels])


@pytest.mark.parametrize(
    ("file", "pixels", "options"),
    [
        *(("x.jp2", DEEP[..., :channels], {}) for channels in (1, 3, 4)),
        ("x.jp2", DEEP[..., :1] >> 4, {"bitspersample": 12}),
        ("x.jp2", DEEP[..., :1].view("i2"), {}),
        ("x.j2k", DEEP[..., :3], {"codecformat": "j2k"}),
        ("x.j2k", RGB, {"codecformat": "j2k"}),
        *(("x.avif", DEEP[..., :channels] >> 6, {"bitspersample": 10, "level": 100}) for channels in (1, 3, 4)),
    ],
)
def test_deep_jpeg_2000_and_avif_keep_their_values(loaded, tmp_path, file, pixels, options):
    codecs = needs.module("imagecodecs")
    encode = codecs.avif_encode if file == "x.avif" else codecs.jpeg2k_encode
    (tmp_path / file).write_bytes(encode(np.ascontiguousarray(pixels.squeeze()), **options))
    assert_equal(loaded(tmp_path / file), pixels)


def test_16_bit_ppm_keeps_its_low_bytes(loaded, tmp_path):
    pixels = DEEP[..., :3]
    for kind, samples in ((6, pixels.astype(">u2").tobytes()), (3, " ".join(map(str, pixels.flat)).encode())):
        (tmp_path / "x.ppm").write_bytes(b"P%d\n# 8 bits?\n7 5\n65535\n" % kind + samples)
        assert_equal(loaded(tmp_path / "x.ppm"), pixels)


def test_without_the_extra_deep_colour_is_refused_and_not_reduced(local_store, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(th.FailedPreconditionError, match=r"x\.png.*the images extra"):
        local_store.load(write_deep_png(tmp_path / "x.png", DEEP))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_undone_as_pillow_does_it(loaded, tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    with Image.open(path := write(tmp_path / "x.png", RGB, exif=exif)) as image:
        assert_equal(loaded(path), np.asarray(ImageOps.exif_transpose(image)))


def test_a_palette_gives_its_colours_and_its_transparency(loaded, tmp_path):
    image = Image.fromarray(np.uint8([[0, 1]]))
    image.putpalette([10, 20, 30, 40, 50, 60])
    image.save(tmp_path / "opaque.png")
    image.save(tmp_path / "clear.png", transparency=1)
    assert loaded(tmp_path / "opaque.png").tolist() == [[[10, 20, 30], [40, 50, 60]]]
    assert loaded(tmp_path / "clear.png").tolist() == [[[10, 20, 30, 255], [40, 50, 60, 0]]]


def test_one_bit_and_cmyk_images_become_grey_and_rgb(loaded, tmp_path):
    assert loaded(write(tmp_path / "x.png", np.eye(2, dtype=bool))).tolist() == [[[255], [0]], [[0], [255]]]
    Image.new("CMYK", (1, 1), (255, 0, 0, 0)).save(tmp_path / "x.tif")
    assert loaded(tmp_path / "x.tif").tolist() == [[[0, 255, 255]]]


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_an_image_is_turned_upright(loaded, tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    unturned = np.asarray(Image.open(write(tmp_path / f"plain.{suffix}", RGB)))
    assert_equal(loaded(write(tmp_path / f"x.{suffix}", RGB, exif=exif)), np.rot90(unturned, turns))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_a_files_frames_are_a_batch(loaded, tmp_path, suffix):
    frames = np.stack([RGB, RGB // 2, 255 - RGB])
    write(tmp_path / f"x.{suffix}", frames[0], save_all=True, append_images=[*map(Image.fromarray, frames[1:])])
    assert_equal(loaded(tmp_path / f"x.{suffix}", "NHWC"), frames)


def test_a_folder_is_one_batch_in_natural_order(host_store, tmp_path):
    frames = np.random.default_rng(2).integers(0, 256, (3, 200, 150, 3), "u1")
    (folder := tmp_path / "clip.v2").mkdir()
    for file, frame in zip(("Frame2.png", "frame10.BMP", "frame11.png"), frames, strict=True):
        write(folder / file, frame)
    (folder / "labels.txt").write_text("cat")
    (folder / "._frame10.png").write_text("as macOS leaves")
    assert host_store.load(folder, store_as="NCHW") == ["clip.v2"]
    assert_equal(host_store.get("clip.v2"), frames.transpose(0, 3, 1, 2))
    assert host_store.get("clip.v2.files").tolist() == ["Frame2.png", "frame10.BMP", "frame11.png"]


def test_the_files_names_share_their_batchs_commit_and_lifetime_but_not_its_conversions(store, tmp_path):
    for file in ("b\N{SNOWMAN}.png", "a.png"):
        write(tmp_path / file, RGB)
    store.load(tmp_path, prefix="in/", name="x", dtype="float16", store_as="NC4HW4", metadata={"k": "v"})
    batch, files = store["in/x"], store["in/x.files"]
    assert (files[:].tolist(), files.version, batch.layout) == (["a.png", "b\N{SNOWMAN}.png"], batch.version, "NCHW4c")
    store.load(tmp_path, prefix="in/", name="y", file_names=False, replace=True)
    assert list(store) == ["in/y"]


def test_a_load_without_the_files_names_deletes_those_of_an_earlier_one(host_store, tmp_path):
    write(tmp_path / "b.png", RGB)
    host_store.load(tmp_path, prefix="in/", name="x")
    write(tmp_path / "a.png", RGB)
    before = host_store.put("in/other", 0).version
    for commits in (1, 2):
        host_store.load(tmp_path, prefix="in/", name="x", file_names=False)
        assert (list(host_store), host_store.info().version) == (["in/other", "in/x"], before + commits)


def test_the_files_names_pass_through_calls_on_their_prefix(store, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    names = ["a.png", "b\N{SNOWMAN}.png"]
    for name in names:
        write(folder / name, RGB)
    store.load(folder, prefix="in/", name="x")
    found = store.get_many("in/", dtype="float32", layout="NCHW")
    assert_equal(found["x"], np.stack([RGB, RGB]).transpose(0, 3, 1, 2).astype("float32"))
    assert found["x.files"].tolist() == names
    store.save(tmp_path / "x.safetensors", prefix="in/", dtype="float16")
    store.load(tmp_path / "x.safetensors", prefix="out/", dtype="float64", layout="NHWC", store_as="NCHW")
    assert (store["out/x"].dtype, store.get("out/x.files").tolist()) == ("float64", names)


def test_photographs_of_mixed_sizes_are_resized_and_cropped_into_one_batch(host_store, tmp_path):
    expected = []
    for number, (size, resized, corner) in enumerate(
        [((90, 50), (36, 20), (10, 2)), ((7, 10), (20, 28), (2, 6)), ((20, 21), (20, 21), (2, 2))]
    ):
        image = Image.fromarray(np.random.default_rng(number).integers(0, 256, (*size[::-1], 3), "u1"))
        (image := image.convert("L" if number == 1 else "RGB")).save(tmp_path / f"{number}.png")
        box = (*corner, corner[0] + 16, corner[1] + 16)
        expected.append(np.asarray(image.resize(resized, Image.Resampling.BILINEAR).crop(box).convert("RGB")))
    host_store.load(tmp_path, name="x", resize=20, crop=16)
    assert_equal(host_store.get("x"), np.stack(expected))


def test_a_pair_is_a_height_and_a_width_and_deep_images_keep_their_depth(local_store, tmp_path):
    (name,) = local_store.load(write(tmp_path / "a.png", RGB), crop=(3, 5))
    assert_equal(local_store.get(name), RGB[1:4, 1:6])
    stripes = np.tile(np.uint16([[1000], [60001]]), (2, 1, 3)).reshape(4, 3)[:, :2].repeat(3, 1)
    (name,) = local_store.load(write(tmp_path / "b.png", stripes), resize=[4, 2])
    assert_equal(local_store.get(name), stripes[:, :2, None])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"crop": 6}, "5 high and 7 wide, which is too small for a crop 6 high and 6 wide"),
        ({"resize": 10, "crop": (2, 15)}, "10 high and 14 wide once resized"),
        ({"resize": 10**9}, "over the limit"),
    ],
)
def test_a_size_that_cannot_be_made_is_refused(refused, tmp_path, options, cause):
    refused(write(tmp_path / "a.png", RGB), cause, **options)


def test_resize_and_crop_take_only_sizes_and_only_images(local_store, tmp_path):
    for size in (0, 0.5, "224", (1, 2, 3), (), (4, -4)):
        with pytest.raises(th.InvalidArgumentError, match="resize is a positive number of pixels"):
            local_store.load(write(tmp_path / "a.png", RGB), resize=size)
    np.save(tmp_path / "b.npy", RGB)
    with pytest.raises(th.InvalidArgumentError, match="resize and crop are for images"):
        local_store.load(tmp_path / "b.npy", crop=2)


def test_grey_among_colour_is_repeated_and_missing_alpha_is_opaque(loaded, tmp_path):
    write(tmp_path / "0.png", GREY)
    write(tmp_path / "1.png", RGB)
    colour = np.stack([GREY.repeat(3, -1), RGB])
    assert_equal(loaded(tmp_path, "NHWC"), colour)
    write(tmp_path / "2.png", PIXELS[..., :2])
    opaque = np.insert(colour, 3, 255, axis=-1)
    assert_equal(loaded(tmp_path, "NHWC"), np.stack([*opaque, PIXELS[..., [0, 0, 0, 1]]]))


@pytest.mark.parametrize(("other", "words"), [(RGB[:4], "7×4 uint8"), (DEEP[..., 0], "7×5 uint16")])
def test_a_folder_of_unlike_images_names_two_of_them(refused, tmp_path, other, words):
    write(tmp_path / "a.png", RGB)
    write(tmp_path / "b.png", other)
    refused(tmp_path, f"'a.png' is 7×5 uint8 and 'b.png' is {words}")


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_a_truncated_image_is_refused_by_name(refused, tmp_path, suffix):
    noise = np.random.default_rng(3).integers(0, 256, (200, 200, 3), "u1")
    write(tmp_path / f"a.{suffix}", noise)
    path = write(tmp_path / f"b.{suffix}", noise)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    refused(tmp_path, f"b.{suffix}.*(truncated|cannot decode)")


def test_photographs_are_read_as_scikit_image_reads_them(host_store):
    data = needs.module("skimage.data")
    files = {"astronaut": "png", "camera": "png", "rocket": "jpg", "logo": "png"}
    host_store.load([Path(data.__file__).with_name(f"{name}.{suffix}") for name, suffix in files.items()])
    for name in files:
        assert_equal(host_store.get(name), np.atleast_3d(getattr(data, name)()))


def test_a_grey_first_page_does_not_cost_later_ones_their_colour_or_alpha(loaded, tmp_path):
    Image.fromarray(GREY[..., 0]).save(tmp_path / "x.tif", save_all=True, append_images=[Image.fromarray(PIXELS)])
    first = np.concatenate([GREY, GREY, GREY, np.full_like(GREY, 255)], axis=-1)
    assert_equal(loaded(tmp_path / "x.tif", "NHWC"), np.stack([first, PIXELS]))
