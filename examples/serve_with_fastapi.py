"""Serve a model from three FastAPI workers that share one copy of its weights, and swap the weights under load.

The first part is the app: with a server running, `uvicorn serve_with_fastapi:app --workers 3` serves whatever is
published under "gpt2/". The second part is a demonstration, which starts all of that on loopback and checks it.
It needs torch, transformers, fastapi, uvicorn and httpx, and downloads distilbert/distilgpt2.
"""

import asyncio
import copy
import gc
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import httpx
import torch
from fastapi import FastAPI
from transformers import AutoConfig, AutoModelForCausalLM

import tensorhold as th

MODEL, PREFIX = "distilbert/distilgpt2", "gpt2/"

torch.set_num_threads(1)  # the workers share the cores


class Worker:
    """One process's model. It has no weights of its own: each request runs it on views of the latest version."""

    def __init__(self) -> None:
        with torch.device("meta"):
            self.skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
        self.version, self.model = 0, self.skeleton
        self.thread = ThreadPoolExecutor(1)
        self.longest_stall, self.private_at_start = 0.0, private_bytes()

    async def attach(self, store: th.aio.Store) -> None:
        """Each version gets a module of its own. So a request under way keeps the old one, which is freed after it."""
        model = await asyncio.to_thread(copy.deepcopy, self.skeleton)
        self.version, self.model = await th.torch.attach_model(store, PREFIX, model, newer_than=self.version), model

    async def follow(self, store: th.aio.Store) -> None:
        while True:
            await self.attach(store)

    async def predict(self, tokens: list[int]) -> dict[str, Any]:
        version, model = self.version, self.model
        output = await asyncio.get_running_loop().run_in_executor(self.thread, model, torch.tensor([tokens]))
        return {"version": version, "next": likeliest(output.logits)}

    async def time_the_loop(self) -> None:
        while True:
            due = time.monotonic() + 0.001
            await asyncio.sleep(0.001)
            self.longest_stall = max(self.longest_stall, time.monotonic() - due)


def likeliest(logits: torch.Tensor) -> list[list[Any]]:
    """Five next tokens, and their logits."""
    best = logits[0, -1].topk(5)
    return [best.indices.tolist(), best.values.tolist()]


def private_bytes() -> int:
    """This process's resident memory, apart from files and shared memory."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with await th.aio.connect() as store, asyncio.TaskGroup() as background:
        worker = app.state.worker = Worker()
        await asyncio.wait_for(worker.attach(store), 60)
        await worker.predict([0])  # the first run imports more of torch
        gc.freeze()  # or a full collection would stall the loop, to walk all that was imported
        tasks = [background.create_task(each) for each in (worker.follow(store), worker.time_the_loop())]
        yield
        for task in tasks:
            task.cancel()


app = FastAPI(lifespan=lifespan)


@app.post("/predict")
async def predict(tokens: list[int]) -> dict[str, Any]:
    worker = app.state.worker
    health = {"pid": os.getpid(), "stall": worker.longest_stall, "growth": private_bytes() - worker.private_at_start}
    return await worker.predict(tokens) | health


# The demonstration

WORKERS, CLIENTS, VERSIONS = 3, 4, 4
PROMPT = [464, 3139, 286, 4881, 318]


@contextmanager
def serving(address: str) -> Iterator[str]:
    """Run the app under uvicorn, and give its URL. Requests queue on the socket until a worker is ready."""
    script = Path(__file__)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", f"{script.stem}:app", f"--app-dir={script.parent}"]
        command += [f"--fd={listener.fileno()}", f"--workers={WORKERS}", "--log-level=warning"]
        command += ["--timeout-worker-healthcheck=60"]  # importing torch is slow
        environment = os.environ | {"TENSORHOLD_ADDRESS": address}
        with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()]) as uvicorn:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/predict"
            finally:
                uvicorn.terminate()


@torch.no_grad()
def train(model: torch.nn.Module) -> list[list[Any]]:
    """Change every weight, so that a mix of two versions would answer as neither does. Returns the new answer."""
    for parameter in model.parameters():
        parameter *= 1.01
    return likeliest(model(torch.tensor([PROMPT])).logits)


async def demonstrate(store: th.aio.Store, model: torch.nn.Module, url: str) -> None:
    expected, answers, latest = {}, [], {}  # by version; all; by worker

    async def send_requests(client: httpx.AsyncClient) -> None:
        while True:  # a new connection each time, which any worker may accept
            response = await client.post(url, json=PROMPT, headers={"Connection": "close"})
            answers.append(answer := response.raise_for_status().json())
            latest[answer["pid"]] = answer

    async with httpx.AsyncClient(timeout=None, trust_env=False) as client, asyncio.TaskGroup() as group:
        senders = [group.create_task(send_requests(client)) for _ in range(CLIENTS)]
        for _ in range(VERSIONS):
            answer = await asyncio.to_thread(train, model)
            expected[version := await th.torch.put_model(store, PREFIX, model)] = answer
            while [each["version"] for each in latest.values()] != [version] * WORKERS:
                await asyncio.sleep(0.05)
        for sender in senders:
            sender.cancel()

    assert all(answer["next"] == expected[answer["version"]] for answer in answers)
    assert len({str(answer) for answer in expected.values()}) == VERSIONS
    print(f"{len(answers)} requests, none failed, each answered by exactly one of {VERSIONS} versions")

    one_copy = sum(tensor.nbytes for tensor in model.parameters())
    while (used := (await store.info()).devices["cpu"].used) > 1.1 * one_copy:  # the old version is being freed
        await asyncio.sleep(0.05)
    print(f"the weights are {one_copy >> 20} MiB, and the store uses {used >> 20} MiB for all {WORKERS} workers")
    for pid, last in latest.items():
        assert last["growth"] < one_copy / 4
        print(
            f"worker {pid}: {last['growth'] >> 20} MiB more private memory, longest stall {last['stall'] * 1e3:.0f} ms"
        )


async def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    async with await th.aio.embedded(device="cpu") as store, asyncio.timeout(150):
        with serving(store.address) as url:
            await demonstrate(store, model, url)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops the workers then too
    asyncio.run(main())
