"""A trainer publishes each step's weights as one version. Consumers wake for it, and never see half of one."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorhold as th

STEPS = 50


def consume(store: th.Store) -> int:
    version = seen = step = 0
    while step < STEPS:
        weights = store.view_many("policy/", newer_than=version, timeout=60)  # the old views stay valid meanwhile
        version, step, seen = weights.version, int(weights["step"]), seen + 1
        assert (weights["dense.weight"] == step).all()
        assert (weights["dense.bias"] == -step).all()
    return seen


def main() -> None:
    with th.embedded() as store, ProcessPoolExecutor(3) as pool:
        consumers = [pool.submit(consume, store) for _ in range(3)]
        for step in range(1, STEPS + 1):
            weights = {"dense.weight": np.full((512, 512), step, np.float32), "dense.bias": np.full(512, -step)}
            store.put_many({**weights, "step": step}, prefix="policy/", replace=True)
        for consumer in consumers:
            print(f"a consumer saw {consumer.result()} of {STEPS} versions, each of them whole")


if __name__ == "__main__":
    main()
