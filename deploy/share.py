"""The producer and the consumer of docker-compose.yml: two containers that share a tensor without a copy."""

import sys
import time

import numpy as np

import tensorhold as th

NAME = "example/frames"


def frames() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (32, 720, 1280, 3), dtype=np.uint8)


def produce(store: th.Store) -> None:
    tensor = store.put(NAME, frames(), layout="NHWC", persist=False)  # frames need not wait for the disk
    print(f"put {NAME} on {tensor.device}: {tensor.nbytes >> 20} MiB")


def consume(store: th.Store) -> None:
    tensor = store.wait(NAME, timeout=60)
    on_gpu = tensor.device.startswith("cuda")
    start = time.perf_counter()
    view = tensor.view("cupy" if on_gpu else "numpy", copy=False)  # it raises rather than copy
    milliseconds = (time.perf_counter() - start) * 1e3
    np.testing.assert_array_equal(view.get() if on_gpu else view, frames())
    print(f"viewed {NAME} without a copy: {view.nbytes >> 20} MiB in {milliseconds:.1f} ms, and every value is right")


if __name__ == "__main__":
    with th.connect() as store:
        {"produce": produce, "consume": consume}[sys.argv[1]](store)
