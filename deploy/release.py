"""The publisher and the follower of docker-compose.yml's cluster, which use different servers."""

import sys

import numpy as np

import tensorhold as th

PREFIX = "policy/"
STEPS = 5


def weights_at(step: int) -> np.ndarray:
    weights = np.random.default_rng(0).random((2048, 2048), np.float32)
    weights[:step] += 1  # a step changes few values, so only those travel
    return weights


def publish(store: th.Store) -> None:
    for step in range(1, STEPS + 1):
        store.put_many({"weight": weights_at(step), "step": step}, prefix=PREFIX, replace=True)
        release = store.publish(PREFIX, replicas=2)
        release.wait(timeout=60)
        print(f"published step {step} as release {release.number}, and every follower has it")


def follow(store: th.Store) -> None:
    version = step = 0
    while step < STEPS:
        weights = store.view_many(PREFIX, newer_than=version, timeout=60)
        version, step = weights.version, int(weights["step"])
        np.testing.assert_array_equal(weights["weight"], weights_at(step))
        print(f"viewed step {step} as release {weights.release}, and every value is right")


if __name__ == "__main__":
    with th.connect() as store:
        {"publish": publish, "follow": follow}[sys.argv[1]](store)
