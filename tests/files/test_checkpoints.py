"""Models' folders, with transformers, diffusers and huggingface_hub as the writers and the readers."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import tensorhold as th
from tests import needs
from tests.files.bits import assert_same


def tiny_bert():
    transformers = needs.module("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return transformers.BertModel(transformers.BertConfig(vocab_size=9, max_position_embeddings=8, **sizes))


def tiny_unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    return needs.module("diffusers").UNet2DModel(layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)


@pytest.fixture(params=[tiny_bert, tiny_unet])
def new_model(request):
    """Each call gives other random weights."""
    needs.module("torch").manual_seed(0)
    return request.param


def weights_of(model):
    return {key: tensor.numpy() for key, tensor in model.state_dict().items()}


@pytest.fixture
def loaded(local_store):
    def load(path, **options):
        local_store.load(path, prefix="loaded/", replace=True, **options)
        return local_store.get_many("loaded/")

    return load


def write_checkpoint(folder, index, shards):
    """`shards` gives the one key of each file."""
    for shard, key in shards.items():
        (folder / shard).parent.mkdir(exist_ok=True, parents=True)
        save_file({key: np.ones(1)}, folder / shard)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": {key: shard for shard, key in shards.items()}}))


@pytest.mark.slow
@pytest.mark.parametrize("shard_size", ["1KB", "1GB"])
def test_a_folder_gives_the_variant_that_from_pretrained_would(loaded, refused, new_model, tmp_path, shard_size):
    models = {variant: new_model() for variant in (None, "fp16", "non_ema")}
    for variant, model in models.items():
        model.save_pretrained(tmp_path, variant=variant, max_shard_size=shard_size)
        assert_same(loaded(tmp_path), weights_of(models[None]))
    save_file({"other": np.ones(1)}, tmp_path / "consolidated.safetensors")
    for variant, model in models.items():
        assert_same(loaded(tmp_path, variant=variant), weights_of(model))
    refused(tmp_path, "no .safetensors checkpoint of the variant 'bf16'", variant="bf16")


def test_one_file_saved_over_shards_is_the_checkpoint(loaded, new_model, tmp_path):
    new_model().save_pretrained(tmp_path, max_shard_size="1KB")
    (model := new_model()).save_pretrained(tmp_path)
    assert_same(loaded(tmp_path), weights_of(model))


def test_a_checkpoint_that_lacks_any_file_changes_nothing(local_store, new_model, tmp_path):
    new_model().save_pretrained(tmp_path, max_shard_size="2KB")
    Image.new("L", (1, 1)).save(tmp_path / "logo.png")
    local_store.load(tmp_path, prefix="m/")
    before, shards = local_store.list(), sorted(tmp_path.glob("*.safetensors"))
    shards.pop().unlink()
    with pytest.raises(FileNotFoundError, match="lacks 1 of its"):
        local_store.load(tmp_path, prefix="m/", replace=True)
    for path in [*tmp_path.glob("*.index.json"), *shards]:
        path.unlink()
        with pytest.raises(th.InvalidArgumentError, match="Finish the download"):
            local_store.load(tmp_path, prefix="m/", replace=True)
    assert local_store.list() == before


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("sharded", [False, True])
def test_from_pretrained_opens_what_is_saved(local_store, new_model, tmp_path, variant, sharded):
    (model := new_model()).save_pretrained(
        tmp_path / "theirs", variant=variant, max_shard_size=1000 if sharded else 10**9
    )
    (file,) = (tmp_path / "theirs").glob("*.index*.json" if sharded else "*.safetensors")
    (ours := tmp_path / "ours").mkdir()
    shutil.copy(file.with_name("config.json"), ours)
    for _ in range(2):  # the second save finds the shards' names taken
        state = new_model().state_dict()
        layout = {key: "OI" for key, tensor in state.items() if tensor.ndim == 2}
        local_store.put_many(state, layout=layout, metadata={"step": "7"})
        local_store.save(ours / file.name, max_shard_size=1000 if sharded else None)
        opened = type(model).from_pretrained(ours, variant=variant)
        assert_same(weights_of(opened), {key: tensor.numpy() for key, tensor in state.items()})


@pytest.mark.parametrize("file", ["model.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": {"step": "7"}},
        {"metadata": {"format": "raw"}},
        {"metadata": {"format": "pt"}},
        {"layout": {"weight": "OI"}},
    ],
)
def test_huggingface_hub_opens_any_metadata_and_a_load_adds_none(local_store, tmp_path, file, options):
    torch, hub = needs.module("torch"), needs.module("huggingface_hub")
    saved, opened = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    local_store.put_many(saved.state_dict(), prefix="in/", **options)
    local_store.save(tmp_path / file, prefix="in/")
    hub.load_torch_model(opened, tmp_path, strict=True)
    assert_same(weights_of(opened), weights_of(saved))
    local_store.load(tmp_path, prefix="out/")
    assert [info.metadata for info in local_store.list("out/")] == [options.get("metadata", {})] * 2


def test_a_pipeline_gives_each_model_under_its_subfolders_name(loaded, refused, tmp_path):
    diffusers = needs.module("diffusers")
    plain, half = (diffusers.DDPMPipeline(tiny_unet(), diffusers.DDPMScheduler()) for _ in range(2))
    plain.save_pretrained(tmp_path, max_shard_size="1KB")
    half.save_pretrained(tmp_path, variant="fp16")
    (encoder := tiny_bert()).save_pretrained(tmp_path / "text_encoder")
    components = json.loads((tmp_path / "model_index.json").read_text())
    components |= {"text_encoder": ["transformers", "BertModel"], "safety_checker": [None, None]}
    (tmp_path / "model_index.json").write_text(json.dumps(components))
    for variant, pipeline in ((None, plain), ("fp16", half)):
        models = {"unet": pipeline.unet, "text_encoder": encoder}
        expected = {f"{name}/{key}": array for name in models for key, array in weights_of(models[name]).items()}
        assert_same(loaded(tmp_path, variant=variant), expected)
    refused(tmp_path, "variant 'bf16'", variant="bf16")
    (tmp_path / "text_encoder/model.safetensors").unlink()
    refused(tmp_path, "text_encoder.*Finish the download")


@pytest.mark.slow
def test_a_model_in_the_hub_cache_loads_through_its_links(loaded, tmp_path):
    repository = tmp_path / "models--some--bert"
    (model := tiny_bert()).save_pretrained(repository / "blobs", max_shard_size="1KB")
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    for number, path in enumerate(sorted((repository / "blobs").iterdir())):
        path.rename(path.with_name(str(number)))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    index = needs.module("huggingface_hub").try_to_load_from_cache(
        "some/bert", "model.safetensors.index.json", tmp_path
    )
    for path in (index, snapshot, repository):
        assert_same(loaded(path), weights_of(model))


@pytest.mark.parametrize(
    ("index", "shards"),
    [
        ("model.safetensors.fp16.index.json", ["model-00001-of-00002.fp16", "model-00002-of-00002.fp16"]),
        ("model.fp16.safetensors.index.json", ["model.fp16-00001-of-00002", "model.fp16-00002-of-00002"]),
        ("model.safetensors.index.json", ["model.safetensors-00001-of-00002", "model.safetensors-00002-of-00002"]),
        ("model.safetensors.index.json", ["model-00000-of-00001", "model-00001-of-00001"]),
        ("model.safetensors.index.json", ["parts/first", "./parts/deep/second"]),
        ("model.safetensors.index.json", ["model", "vision"]),
    ],
)
def test_an_index_of_any_spelling_finds_shards_of_any_name(loaded, tmp_path, index, shards):
    write_checkpoint(tmp_path, index, {f"{shard}.safetensors": key for shard, key in zip(shards, "ab", strict=True)})
    assert list(loaded(tmp_path / index)) == list(loaded(tmp_path)) == ["a", "b"]
    if "fp16" in index:
        save_file({"plain": np.ones(1)}, tmp_path / "model.safetensors")
        assert (list(loaded(tmp_path)), list(loaded(tmp_path, variant="fp16"))) == (["plain"], ["a", "b"])


@pytest.mark.parametrize("shard", ["model-00001-of-00002", "model.fp16-00002-of-00002", "unet-00001-of-00010.fp16"])
def test_a_lone_shard_loads_only_by_its_own_name(loaded, refused, tmp_path, shard):
    write_checkpoint(tmp_path, None, {f"{shard}.safetensors": "a"})
    refused(tmp_path, f"{shard}.*is one shard", replace=True, prefix="kept")
    assert_same(loaded(path := tmp_path / f"{shard}.safetensors"), load_file(path))


def test_the_config_may_name_the_weights(loaded, refused, tmp_path):
    write_checkpoint(tmp_path, None, {"model.safetensors": "a", "weights/best.safetensors": "b"})
    config = {"model_type": "bert", "transformers_weights": "weights/best.safetensors"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert list(loaded(tmp_path)) == ["b"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "../model.safetensors"}))
    refused(tmp_path, "not a path inside")


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_pickled_shards_are_refused_as_pickles(refused, tmp_path, variant):
    tiny_unet().save_pretrained(tmp_path, safe_serialization=False, max_shard_size="1KB", variant=variant)
    Image.new("L", (1, 1)).save(tmp_path / "logo.png")
    for path in (tmp_path, *tmp_path.glob("*.index*.json")):
        refused(path, "pickles")
