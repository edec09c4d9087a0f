"""Models from their published files, as `tensorhold put` loads them, beside transformers' own loader."""

import gc
import re
import subprocess
from pathlib import Path

import pytest

import tensorhold as th
from tests import needs
from tests.servers import COMMAND

pytestmark = pytest.mark.slow

README = Path(__file__).parents[2] / "README.md"
TOKENS = [[464, 3139, 286, 4881, 318]]


@pytest.fixture(scope="module")
def torch():
    return needs.module("torch")


@pytest.fixture(scope="module")
def transformers():
    return needs.module("transformers")


def folder_of(repository):
    needs.model_file(repository, "config.json")
    return Path(needs.model_file(repository)).parent


def put(store, path):
    subprocess.run([*COMMAND, "put", path, "--prefix", "model/", "--address", store.address], check=True)


def inputs_for(model, torch):
    random = torch.Generator().manual_seed(0)
    inputs = {
        "input_ids": torch.tensor(TOKENS),
        "input_features": torch.randn(1, 80, 3000, generator=random),
        "pixel_values": torch.randn(1, 3, 64, 64, generator=random),
    }
    decoder = {"decoder_input_ids": torch.tensor(TOKENS)} if model.config.is_encoder_decoder else {}
    return {model.main_input_name: inputs[model.main_input_name], **decoder}


def assert_same_outputs(model, reference, torch):
    with torch.inference_mode():
        torch.testing.assert_close(*(each(**inputs_for(reference, torch))[0] for each in (model, reference)))


def assert_lies_in_the_store(model):
    """Every tensor is in a mapping of the server's memory, and no page of those has been copied for this process."""
    spans = []
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        if "memfd:tensorhold" in mapping:
            assert re.search(r"^Anonymous: +0 kB", mapping, re.MULTILINE)
            spans.append(range(*(int(bound, 16) for bound in mapping.split()[0].split("-"))))
    for name, tensor in model.state_dict().items():
        assert any(tensor.data_ptr() in span for span in spans), name


@pytest.mark.parametrize(
    ("repository", "kind"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
        ("microsoft/resnet-50", "AutoModelForImageClassification"),
    ],
)
def test_it_gives_the_outputs_of_from_pretrained_from_one_copy(local_store, torch, transformers, repository, kind):
    gc.collect()  # earlier tests' views may have been written to
    folder, kind = folder_of(repository), getattr(transformers, kind)
    put(local_store, folder / "model.safetensors")
    with torch.device("meta"):
        model = kind.from_config(transformers.AutoConfig.from_pretrained(folder))
    th.torch.attach_model(local_store, "model/", model)
    assert_same_outputs(model, reference := kind.from_pretrained(folder), torch)
    assert sum(map(torch.numel, model.parameters())) == sum(map(torch.numel, reference.parameters()))
    assert_lies_in_the_store(model)
    assert local_store.info().devices["cpu"].used < 1.01 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("saved_as", ["AutoModel", "AutoModelForCausalLM"])
@pytest.mark.parametrize("attached_as", ["AutoModel", "AutoModelForCausalLM"])
def test_a_llama_attaches_with_or_without_its_head(local_store, tmp_path, torch, transformers, saved_as, attached_as):
    """Its file lacks the buffers of its rotary embedding, and its trunk's names have a prefix only beside a head."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config, kind = transformers.LlamaConfig(**sizes, tie_word_embeddings=True), getattr(transformers, attached_as)
    getattr(transformers, saved_as).from_config(config).save_pretrained(tmp_path)
    local_store.load(tmp_path, prefix="model/")
    with th.torch.meta_parameters():
        model = kind.from_config(config)
    th.torch.attach_model(local_store, "model/", model)
    assert_same_outputs(model, kind.from_pretrained(tmp_path), torch)


def test_the_readmes_three_lines_run_as_written(local_store, torch, transformers, monkeypatch):
    (lines,) = re.findall(r"^```python notest\n(.*?attach_model.*?)^```", README.read_text(), re.DOTALL | re.MULTILINE)
    assert len(lines.splitlines()) == 3
    folder = folder_of("distilbert/distilgpt2")
    put(local_store, folder / "model.safetensors")
    monkeypatch.setenv("TENSORHOLD_ADDRESS", local_store.address)
    names = {"th": th, "AutoConfig": transformers.AutoConfig, "AutoModelForCausalLM": transformers.AutoModelForCausalLM}
    exec(lines, names)
    assert_same_outputs(names["model"], transformers.AutoModelForCausalLM.from_pretrained(folder), torch)
