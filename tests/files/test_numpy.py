import io
import os
import zipfile

import ml_dtypes
import numpy as np
import pytest

import tensorhold as th
from tests.files.bits import assert_same

_GRID = np.random.default_rng(0).random((300, 70, 9))
ARRAYS = {
    "plain": _GRID,
    "fortran": np.asfortranarray(_GRID),
    "big": _GRID.astype(">f4"),
    "both": np.asfortranarray((_GRID * 999).astype(">i2")),
    "scalar": np.array(3, ">u8"),
    "empty": np.zeros((0, 3), ">f4"),
    "text": np.array([["né", "猫"], ["", "abc"]], ">U3").T,
    "bytes": np.array([b"a", b"bcd"]),
    "complex": np.array([1 + 2j], ">c16"),
}
NATIVE = {key: array.astype(array.dtype.newbyteorder("=")) for key, array in ARRAYS.items()}


def test_npy_files_in_any_order_are_named_after_their_files(host_store, tmp_path):
    for key, array in ARRAYS.items():
        with open(tmp_path / f"{key}.NPY", "wb") as file:
            np.save(file, array)
    host_store.load(tmp_path.iterdir())
    assert_same(host_store.get_many(""), NATIVE)
    for key in ARRAYS:
        host_store.save(tmp_path / f"{key}.NPY", name=key)
    assert_same({key: np.load(tmp_path / f"{key}.NPY") for key in ARRAYS}, NATIVE)


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_versions_of_the_format_are_read(local_store, tmp_path, version):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, np.arange(5), version)
    assert local_store.load(tmp_path / "x.npy", name="y", prefix="p/") == ["p/y"]
    assert local_store.get("p/y").tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_archives_go_in_and_out(host_store, tmp_path, write):
    write(tmp_path / "in.npz", **ARRAYS)
    host_store.load(tmp_path / "in.npz", prefix="a/")
    assert_same(host_store.get_many("a/"), NATIVE)
    host_store.save(tmp_path / "out.npz", prefix="a/")
    with np.load(tmp_path / "out.npz") as saved:
        assert_same(saved, NATIVE)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{}, 1], object), "pickled"),
        (np.ones(2, ml_dtypes.bfloat16), "void"),
        (np.zeros(2, [("a", "f4")]), "not supported"),
        (np.array(["2020-01-01"], "M8[D]"), "not supported"),
    ],
)
def test_an_array_that_is_no_tensor_is_refused(refused, tmp_path, array, cause):
    np.save(tmp_path / "x.npy", array)
    np.savez(tmp_path / "x.npz", good=np.ones(2), bad=array)
    refused(tmp_path / "x.npy", cause)
    refused(tmp_path / "x.npz", f"'bad.npy'.*{cause}")


@pytest.mark.parametrize("keep", [3, 50, -1])
def test_truncated_files_are_refused(refused, tmp_path, keep):
    np.save(tmp_path / "x.npy", _GRID)
    np.savez(tmp_path / "x.npz", _GRID)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:keep])
        refused(path, "truncated")


def test_arrays_appended_to_a_file_are_not_dropped_silently(refused, tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        np.save(file, np.ones(2))
        np.save(file, np.ones(2))
    refused(tmp_path / "x.npy", "bytes after its array")


def test_damage_found_at_the_end_of_the_transfer_still_changes_nothing(refused, host_store, settled, tmp_path):
    np.savez(path := tmp_path / "x.npz", kept=np.ones(9), last=_GRID)
    raw = bytearray(path.read_bytes())
    raw[-1000] ^= 1
    path.write_bytes(raw)
    refused(path, "CRC")
    settled(host_store)


def test_a_compression_that_numpy_never_writes_is_named(refused, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "x.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", b"")
    refused(path, "with deflate")


def test_a_members_name_is_only_a_name(local_store, tmp_path):
    np.save(array := io.BytesIO(), np.ones(2))
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("../up.npy", array.getvalue())
    assert local_store.load(tmp_path / "x.npz") == ["../up"]


@pytest.mark.parametrize("name", ["../up", "/root", "a\\..\\b", "C:x", "nul\0"])
def test_a_name_that_would_escape_when_unzipped_is_not_saved(local_store, tmp_path, name):
    local_store.put(name, np.ones(2))
    with pytest.raises(th.InvalidArgumentError, match="safe path"):
        local_store.save(tmp_path / "x.npz")


@pytest.mark.parametrize("file", ["x.npy", "x.npz"])
def test_bfloat16_is_refused_unless_it_is_cast(local_store, tmp_path, file):
    local_store.put("x", [1.5, -2], dtype="bfloat16")
    with pytest.raises(th.InvalidArgumentError, match=r"bfloat16.*safetensors"):
        local_store.save(tmp_path / file)
    assert not list(tmp_path.iterdir())
    local_store.save(tmp_path / file, dtype="float32")
    local_store.load(tmp_path / file)
    assert_same(local_store.get_many(""), {"x": np.array([1.5, -2], "f4")})


def test_only_the_finders_own_files_in_an_archive_are_passed_over(local_store, tmp_path):
    np.savez(path := tmp_path / "x.npz", **{"__MACOSX/w": np.ones(1)})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._w.npy", b"resource fork")
    assert local_store.load(path) == ["__MACOSX/w"]


def test_a_member_with_a_second_array_is_refused(refused, tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive, archive.open("a.npy", "w") as member:
        np.save(member, np.ones(1))
        np.save(member, np.ones(1))
    refused(tmp_path / "x.npz", "bytes after its array")


@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
def test_a_file_written_over_during_its_load_is_refused(refused, tmp_path, dtype):
    def write_over(done, total):
        np.save(paths[1], np.ones(100, dtype))

    for path in (paths := [tmp_path / "a.npy", tmp_path / "b.npy"]):
        np.save(path, np.zeros(100, dtype))
        os.utime(path, (0, 0))  # the clock may not tick before the next write
    refused(paths, "written to while", progress=write_over)
