"""What holds for every format."""

import os
import stat
import tracemalloc

import numpy as np
import pytest

import tensorhold as th
from tensorhold._arrays.sources import as_source
from tensorhold._calls import uploads
from tensorhold._calls.requests import ValueOptions
from tensorhold._drivers.blocking import run
from tests.files.bits import assert_same
from tests.servers import python

WRITTEN = ["x.safetensors", "x.safetensors.index.json", "x.npy", "x.npz", "x.binaryproto"]
MANY = ["x.safetensors", "x.safetensors.index.json", "x.npz"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 352824413\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(LFS_POINTER, "git lfs pull"), (b"", "empty"), (b"<!DOCTYPE html><title>404</title>", "web page")],
    ids=["pointer", "empty", "page"],
)
def test_what_stands_in_for_a_file_is_named(refused, tmp_path, content, cause):
    for file in [*WRITTEN, "x.png"]:
        (tmp_path / file).write_bytes(content)
        refused(tmp_path / file, cause)


def test_other_paths_are_refused_with_the_way_forward(refused, host_store, tmp_path):
    refused(tmp_path, "no images and no .safetensors")
    for file, cause in {"model.pt": "pickles", "table.csv": r"one of \.safetensors"}.items():
        (tmp_path / file).write_text("1")
        refused(tmp_path / file, cause)
    os.mkfifo(tmp_path / "pipe.npy")
    refused(tmp_path / "pipe.npy", "not a regular file")
    with pytest.raises(FileNotFoundError):
        host_store.load(tmp_path / "absent")


def test_an_empty_archive_does_not_empty_the_prefix(refused, tmp_path):
    np.savez(tmp_path / "x.npz")
    refused(tmp_path / "x.npz", "no tensors", prefix="m/", replace=True)


def test_two_tensors_cannot_take_one_name(refused, host_store, tmp_path):
    np.save(tmp_path / "a.npy", np.ones(1))
    np.savez(tmp_path / "x.npz", a=np.ones(1), b=np.ones(1))
    refused([tmp_path / "a.npy", tmp_path / "x.npz"], "second tensor would be named 'a'")
    with pytest.raises(th.InvalidArgumentError, match="a name is for one tensor"):
        host_store.load(tmp_path / "x.npz", name="both")


def test_a_load_takes_the_options_of_put_many(host_store, tmp_path):
    np.savez(tmp_path / "x.npz", a=np.arange(6.0).reshape(2, 3))
    old = host_store.put("m/old", np.ones(1)).version
    options = {"prefix": "m/", "replace": True, "layout": "NC", "store_as": "CN", "dtype": "float16"}
    with pytest.raises(th.VersionConflictError):
        host_store.load(tmp_path / "x.npz", if_version=old + 1, **options)
    host_store.load(tmp_path / "x.npz", if_version=old, **options)
    assert_same(host_store.get_many(""), {"m/a": np.arange(6, dtype="f2").reshape(2, 3).T})


@pytest.mark.parametrize("file", MANY)
def test_layouts_and_metadata_are_kept_and_blocks_are_undone(host_store, tmp_path, file):
    array, metadata = np.arange(30, dtype="f4").reshape(2, 5, 3), {"step": "7", "tensorhold": "猫\n"}
    host_store.put("in/packed", array, layout="NCW", store_as="NCW4c", metadata=metadata)
    host_store.put("in/deep/plain", array, metadata=metadata)
    host_store.save(tmp_path / file, prefix="in/")
    host_store.load(tmp_path / file, prefix="out/")
    back = host_store.get_many("out/")
    assert_same(back, {"packed": array, "deep/plain": array})
    assert [(info.layout, info.metadata) for info in back.infos.values()] == [(None, metadata), ("NCW", metadata)]


@pytest.mark.parametrize("file", MANY)
def test_each_tensor_gets_its_own_metadata_back_and_the_callers_wins(host_store, tmp_path, file):
    saved = {"a": {"unit": "m", "by": "file"}, "b": {"unit": "s", "by": "file"}, "c": {"by": "file"}}
    for key, metadata in saved.items():
        host_store.put(f"in/{key}", [1], metadata=metadata)
    host_store.save(tmp_path / file, prefix="in/")
    for given in ({}, {"by": "caller"}):
        host_store.load(tmp_path / file, prefix="out/", metadata=given)
        assert [info.metadata for info in host_store.list("out/")] == [own | given for own in saved.values()]


def test_a_load_carries_more_metadata_than_one_message_holds(host_store, tmp_path):
    saved = [{"note": f"{number:03}" * 5000} for number in range(300)]
    for number, metadata in enumerate(saved):
        host_store.put(f"in/{number:03}", [1], metadata=metadata)
    host_store.save(tmp_path / "x.safetensors", prefix="in/")
    host_store.load(tmp_path / "x.safetensors", prefix="out/")
    assert [info.metadata for info in host_store.list("out/")] == saved


def test_the_server_limits_an_arrays_own_metadata(host_store):
    upload = uploads.putting(ValueOptions(), None, False, None, None)
    upload.declare("x", as_source([1]), metadata={"note": "n" * 16_381})
    with pytest.raises(th.InvalidArgumentError, match="16385 bytes"):
        run(upload.send(host_store._connection))
    assert "x" not in host_store


@pytest.mark.parametrize("file", MANY)
def test_a_save_is_of_one_moment_whatever_is_written_meanwhile(host_store, tmp_path, file):
    def overwrite(done, total):
        host_store.put_many({"a": [done], "b": [done]}, prefix="m/")

    arrays = {"a": np.full(1 << 18, 1.0), "b": np.full(1 << 18, 2.0)}
    version = host_store.put_many(arrays, prefix="m/")
    assert host_store.save(tmp_path / file, prefix="m/", progress=overwrite) == version < host_store["m/a"].version
    host_store.load(tmp_path / file, prefix="saved/")
    assert_same(host_store.get_many("saved/"), arrays)


@pytest.mark.slow
@pytest.mark.parametrize("file", WRITTEN)
def test_an_interrupted_save_leaves_the_old_file_and_nothing_else(host_store, settled, tmp_path, file):
    def interrupt(done, total):
        raise KeyboardInterrupt

    tensor = host_store.put("x", np.zeros(1 << 16, "f4"))
    host_store.save(tmp_path / file)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    tensor.fill_(1)
    with pytest.raises(KeyboardInterrupt):
        host_store.save(tmp_path / file, progress=interrupt)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    host_store.delete("x")
    settled(host_store)


def test_a_file_that_is_saved_over_keeps_its_mode(local_store, tmp_path):
    (tmp_path / "x.npy").touch(0o600)
    local_store.put("x", [1])
    local_store.save(tmp_path / "x.npy")
    assert stat.S_IMODE((tmp_path / "x.npy").stat().st_mode) == 0o600


def test_a_save_that_makes_no_sense_writes_nothing(local_store, tmp_path):
    local_store.put_many({"a": [1], "b": [2]})
    for file, options, error, cause in [
        ("x.npz", {"prefix": "typo/"}, th.NotFoundError, "starts with 'typo/'"),
        ("x.npy", {"name": "typo"}, th.NotFoundError, "typo"),
        ("x.npy", {}, th.InvalidArgumentError, "holds one tensor"),
        ("x.png", {}, th.InvalidArgumentError, "no format"),
        ("x.npz", {"max_shard_size": "1G"}, th.InvalidArgumentError, "need an index"),
        ("x.npz", {"if_version": 1}, th.VersionConflictError, "version"),
        ("absent/x.npz", {}, FileNotFoundError, "absent/x.npz"),
    ]:
        with pytest.raises(error, match=cause):
            local_store.save(tmp_path / file, **options)
    assert not list(tmp_path.iterdir())


def test_a_file_replaced_during_a_load_is_read_as_it_was(host_store, tmp_path):
    def replace(done, total):
        if newer.exists():
            newer.replace(path)

    path, newer = tmp_path / "x.safetensors", tmp_path / "y.safetensors"
    for file, value in ((path, 1), (newer, 2)):
        host_store.put_many({key: np.full(99, value) for key in "ab"})
        host_store.save(file)
    host_store.load(path, progress=replace)
    assert [host_store[key].max() for key in "ab"] == [1, 1]


@pytest.mark.parametrize("file", ["x.safetensors", "x.npy", "x.npz"])
def test_transfers_hold_a_small_part_of_the_file_and_report_progress(host_store, tmp_path, file):
    nbytes = host_store.create("x", 48 << 20, "uint8").nbytes
    tracemalloc.start()
    try:
        for transfer in (host_store.save, host_store.load):
            reports = {}
            transfer(tmp_path / file, progress=reports.__setitem__)
            assert len(reports) > 2
            assert list(reports) == sorted(reports)
            assert reports[nbytes] == nbytes
        assert tracemalloc.get_traced_memory()[1] < nbytes // 4
    finally:
        tracemalloc.stop()
        (tmp_path / file).unlink()


def test_importing_the_package_loads_no_library_for_files_or_terminals():
    child = python("print(sorted({'PIL', 'typer', 'rich', 'safetensors', 'tensorhold._files'} & set(sys.modules)))")
    assert child.communicate()[0] == "[]\n"


@pytest.mark.parametrize("path", ["", "a\0.npy", "\ud800.npy", None])
def test_what_is_no_path_is_refused(local_store, path):
    for transfer in (local_store.load, local_store.save):
        with pytest.raises(th.InvalidArgumentError, match=r"not a path|wrong type"):
            transfer(path)


def test_a_save_below_a_file_names_the_path_and_not_the_draft(local_store, tmp_path):
    local_store.put("x", [1])
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match=r"file/x\.npy"):
        local_store.save(tmp_path / "file/x.npy")


def test_numpy_files_are_read_by_content_as_numpy_does(local_store, tmp_path):
    with (tmp_path / "one.npz").open("wb") as one, (tmp_path / "many.npy").open("wb") as many:
        np.save(one, [1, 2])
        np.savez(many, key=[3])
    local_store.load([tmp_path / "one.npz", tmp_path / "many.npy"])
    assert {name: local_store.get(name).tolist() for name in local_store} == {"one": [1, 2], "key": [3]}


def test_the_short_names_of_a_suffix_and_of_dtypes_are_understood(local_store, tmp_path):
    local_store.put("x", [1.5])
    local_store.save(tmp_path / "x.safetensors")
    path = (tmp_path / "x.safetensors").rename(tmp_path / "ae.sft")
    for short, name in {"BF16": "bfloat16", "fp16": "float16", "fp32": "float32"}.items():
        local_store.load(path, dtype=short)
        assert (local_store["x"].dtype.name, local_store.get("x").tolist()) == (name, [1.5])


def test_an_open_file_or_a_folder_in_place_of_a_path_is_explained(local_store, tmp_path):
    with pytest.raises(th.InvalidArgumentError, match="it is a folder"):
        local_store.save(tmp_path)
    with (tmp_path / "x.npy").open("wb+") as file, pytest.raises(th.InvalidArgumentError, match="takes a path"):
        local_store.load(file)


def test_the_saved_version_counts_a_deleted_member(host_store, tmp_path):
    host_store.put_many({"a": [1], "b": [2]}, prefix="m/")
    before = host_store.save(tmp_path / "m.npz", prefix="m/")
    host_store.delete("m/b")
    after = host_store.save(tmp_path / "m.npz", prefix="m/")
    assert after > before
    assert host_store.save(tmp_path / "m.npz", prefix="m/", if_version=after) == after
