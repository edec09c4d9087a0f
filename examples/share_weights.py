"""A worker process attaches to a published model, and is killed. Its replacement attaches as quickly.

It needs torch and transformers, and downloads distilbert/distilgpt2.
"""

import multiprocessing
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tensorhold as th

MODEL = "distilbert/distilgpt2"
PROMPT = torch.tensor([[464, 3139, 286, 4881, 318]])


def worker(store: th.Store, config: AutoConfig) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    started = time.perf_counter()
    th.torch.attach_model(store, "gpt2/", model)
    print(f"a worker attached in {1000 * (time.perf_counter() - started):.0f} ms")
    assert model.lm_head.weight is model.transformer.wte.weight
    store.put("logits", model(PROMPT.to(model.device)).logits)
    time.sleep(600)  # serving, until it is killed


def main() -> None:
    torch.set_num_threads(1)  # torch's thread pool does not survive a fork
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    with th.embedded(device="cpu") as store:
        version = th.torch.put_model(store, "gpt2/", model)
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
