"""Load a model's weights once. Workers attach to them without a copy, and again after a crash.

`publish` and `attach` are a recipe for any torch module, with tied weights and buffers. This program needs
torch and transformers, and downloads distilbert/distilgpt2.
"""

import multiprocessing
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tensorhold as th

MODEL = "distilbert/distilgpt2"
PROMPT = torch.tensor([[464, 3139, 286, 4881, 318]])


def publish(store: th.Store, prefix: str, module: torch.nn.Module) -> int:
    """Unlike `state_dict()`, this takes in the buffers that are not persistent. Tied tensors are stored once."""
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return store.put_many(dict(tensors), prefix=prefix, replace=True)


def attach(store: th.Store, prefix: str, module: torch.nn.Module) -> torch.nn.Module:
    """Give a module, best built on the meta device, views for its tensors. Tied ones stay tied."""
    views = store.view_many(prefix, "torch")
    parameters: dict[int, torch.nn.Parameter] = {}
    for name, old in list(module.named_parameters(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        new = parameters.setdefault(id(old), torch.nn.Parameter(views[name], requires_grad=False))
        setattr(module.get_submodule(owner), attribute, new)
    for name, _ in list(module.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, views[name])
    return module.eval()


def worker(store: th.Store, config: AutoConfig) -> None:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    started = time.perf_counter()
    model = attach(store, "gpt2/", skeleton)
    print(f"a worker attached in {1000 * (time.perf_counter() - started):.0f} ms")
    assert model.lm_head.weight is model.transformer.wte.weight
    store.put("logits", model(PROMPT.to(model.device)).logits)
    time.sleep(600)  # serving, until it is killed


def main() -> None:
    torch.set_num_threads(1)  # torch's thread pool does not survive a fork
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    with th.embedded(device="cpu") as store:
        version = publish(store, "gpt2/", model)
        print(f"{len(store)} tensors take {store.info().devices['cpu'].held >> 20} MiB")
        for _ in range(2):
            process = multiprocessing.get_context("fork").Process(target=worker, args=(store, model.config))
            process.start()
            try:
                logits = store.wait("logits", newer_than=version, timeout=120)
            finally:
                process.kill()
            torch.testing.assert_close(logits.view("torch"), model(PROMPT).logits)
            version = logits.version
    print("both workers gave the logits of the model from the file")


if __name__ == "__main__":
    main()
