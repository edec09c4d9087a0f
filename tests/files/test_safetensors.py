import json
import os

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import tensorhold as th
from tests import needs
from tests.files.bits import assert_same


def as_the_library_reads(path):
    return {key: {**view, "data": bytes(view["data"])} for key, view in safetensors.deserialize(path.read_bytes())}


def write_shards(folder, shards, **changes):
    for shard, arrays in shards.items():
        save_file(arrays, folder / shard)
    weight_map = {key: shard for shard, arrays in shards.items() for key in arrays}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map | changes}))
    return folder / "model.safetensors.index.json"


def test_every_type_comes_in_and_goes_out_bit_for_bit(store, weights, tmp_path):
    save_file(weights, tmp_path / "in.safetensors")
    assert sorted(store.load(tmp_path / "in.safetensors", prefix="m/")) == sorted(f"m/{key}" for key in weights)
    assert_same(store.get_many("m/"), weights)
    assert {info.version for info in store.list()} == {store.save(tmp_path / "out.SafeTensors", prefix="m/")}
    assert as_the_library_reads(tmp_path / "out.SafeTensors") == as_the_library_reads(tmp_path / "in.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["timm/resnet50.a1_in1k", "distilbert/distilgpt2"])
def test_a_real_model_goes_from_file_to_store_to_file_unchanged(host_store, tmp_path, model):
    original, saved = needs.model_file(model), tmp_path / "model.safetensors"
    host_store.load(original, prefix="model/")
    host_store.save(saved, prefix="model/")
    assert_same(load_file(saved), load_file(original))
    assert safetensors.safe_open(saved, "np").metadata() == safetensors.safe_open(original, "np").metadata()
    saved.unlink()


def test_saved_arrays_are_aligned(local_store, weights, tmp_path):
    local_store.put_many(weights)
    local_store.save(tmp_path / "m.safetensors")
    raw = (tmp_path / "m.safetensors").read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    for key, field in json.loads(raw[8:start]).items():
        assert (start + field["data_offsets"][0]) % weights[key].itemsize == 0


def test_metadata_too_large_for_a_tensor_is_left_out_with_a_warning(local_store, tmp_path):
    save_file({"x": np.ones(2)}, tmp_path / "m.safetensors", {"format": "pt", "tags": "t" * 20_000, "by": "file"})
    with pytest.warns(UserWarning, match="not loaded: 'tags'"):
        local_store.load(tmp_path / "m.safetensors", metadata={"by": "caller"})
    assert local_store["x"].metadata == {"format": "pt", "by": "caller"}


@pytest.mark.parametrize("keep", [4, 40, -1])
def test_a_truncated_file_is_refused(refused, weights, tmp_path, keep):
    save_file(weights, path := tmp_path / "m.safetensors")
    path.write_bytes(path.read_bytes()[:keep])
    refused(path, "truncated")


@pytest.mark.parametrize("notes", ["[", "[]", '{"x": 3}', '{"x": {"layout": 4}}', '{"x": {"metadata": {"a": 1}}}'])
def test_damaged_notes_are_refused(refused, tmp_path, notes):
    save_file({"x": np.ones(2)}, tmp_path / "m.safetensors", {"tensorhold": notes})
    refused(tmp_path / "m.safetensors", "damaged|not valid JSON")


def test_a_sharded_checkpoint_is_one_commit_by_its_index_or_its_folder(host_store, tmp_path):
    shards = {"a.safetensors": {"x": np.arange(4.0), "y": np.ones(2, "u1")}, "b.safetensors": {"z": np.eye(300)}}
    index = write_shards(tmp_path, shards)
    for prefix, path in (("index/", index), ("folder/", tmp_path)):
        host_store.load(path, prefix=prefix)
        assert_same(host_store.get_many(prefix), shards["a.safetensors"] | shards["b.safetensors"])
        assert len({info.version for info in host_store.list(prefix)}) == 1


@pytest.mark.parametrize(
    "shard", ["../a.safetensors", "/a.safetensors", "sub\\a.safetensors", "..", "", "a\0", "sub/../../a"]
)
def test_an_index_names_only_files_inside_its_folder(refused, tmp_path, shard):
    refused(write_shards(tmp_path, {"a.safetensors": {"x": np.ones(1)}}, x=shard), "not a path inside")


def test_an_incomplete_checkpoint_loads_nothing(host_store, refused, tmp_path):
    shards = {"a.safetensors": {"x": np.ones(1)}}
    with pytest.raises(FileNotFoundError, match=r"b\.safetensors"):
        host_store.load(write_shards(tmp_path, shards, y="b.safetensors"))
    assert not host_store.list()
    refused(write_shards(tmp_path, shards, y="a.safetensors"), "puts 'y' in 'a.safetensors', which lacks it")


def test_shards_have_the_usual_names_and_stay_within_their_size(host_store, tmp_path):
    arrays = {f"w{number}": np.full(50_000, number, "f4") for number in range(5)}
    host_store.put_many(arrays)
    host_store.save(tmp_path / "model.safetensors.index.json", max_shard_size="400 KiB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 1_000_000}
    assert list(index["weight_map"].values()) == [f"model-0000{n}-of-00003.safetensors" for n in (1, 1, 2, 2, 3)]
    assert_same({key: load_file(tmp_path / shard)[key] for key, shard in index["weight_map"].items()}, arrays)


def test_a_set_of_shards_is_replaced_whole_or_not_at_all(host_store, tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    host_store.put_many({"a": np.zeros(9), "b": np.zeros(9)}, prefix="m/")
    host_store.save(index, prefix="m/", max_shard_size=72)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    host_store.put_many({"a": np.ones(9), "b": np.array([1j])}, prefix="m/")
    with pytest.raises(th.InvalidArgumentError, match="safetensors has no type for 'b'"):
        host_store.save(index, prefix="m/", max_shard_size=72)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    host_store.put("m/b", np.ones(9))
    host_store.save(index, prefix="m/", max_shard_size=72)
    assert len(os.listdir(tmp_path)) == 3
    host_store.load(index, prefix="again/")
    assert_same(host_store.get_many("again/"), {"a": np.ones(9), "b": np.ones(9)})


def test_shards_are_kept_under_a_name_with_a_no_break_space(local_store, tmp_path):
    local_store.put("x", np.arange(3))
    local_store.save(path := tmp_path / "at 9\N{NARROW NO-BREAK SPACE}PM.safetensors.index.json")
    local_store.load(path, prefix="back/")
    assert local_store.get("back/x").tolist() == [0, 1, 2]


@pytest.mark.parametrize("stem", ["a:1", "a\\b"])
def test_shards_that_no_index_may_name_are_not_written(local_store, tmp_path, stem):
    local_store.put("x", np.arange(3))
    with pytest.raises(th.InvalidArgumentError, match="on every system"):
        local_store.save(tmp_path / f"{stem}.safetensors.index.json")
    assert not os.listdir(tmp_path)


def test_a_folder_with_a_checkpoint_both_whole_and_in_shards_is_refused(host_store, refused, tmp_path):
    host_store.put("x", np.arange(3))
    host_store.save(tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="instead of the new shards"):
        host_store.save(tmp_path / "model.safetensors.index.json")
    refused(tmp_path, "it has both")


def test_text_is_saved_as_its_bytes_and_comes_back_as_text(host_store, tmp_path):
    path, arrays = tmp_path / "t.safetensors", {"u": np.array([["né", "猫"]]), "s": np.array(b"abc"), "x": np.ones(3)}
    host_store.put_many(arrays, prefix="m/")
    host_store.save(path, prefix="m/")
    assert load_file(path)["s"].tolist() == [97, 98, 99]
    host_store.load(path, prefix="again/")
    assert_same(host_store.get_many("again/"), arrays)

    path.write_bytes(path.read_bytes().replace(b"U2", b"U3"))
    with pytest.raises(th.InvalidArgumentError, match="note of a text tensor is damaged"):
        host_store.load(path)
