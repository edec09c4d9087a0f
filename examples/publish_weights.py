"""A trainer publishes nested parameters, as JAX has them, as fast as it can. No consumer ever sees half a version."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorhold as th

STEPS = 50


def consume(store: th.Store) -> int:
    version = seen = step = 0
    while step < STEPS:
        state, version = store.get_tree("policy/", view=True, newer_than=version, timeout=60, with_version=True)
        step, seen = state["step"], seen + 1
        assert all((weight == step).all() and (bias == -step).all() for weight, bias in state["layers"])
    return seen


def main() -> None:
    with th.embedded() as store, ProcessPoolExecutor(3) as pool:
        consumers = [pool.submit(consume, store) for _ in range(3)]
        for step in range(1, STEPS + 1):
            layers = [(np.full((512, width), step, np.float32), np.full(width, -step)) for width in (512, 10)]
            store.put_tree("policy/", {"layers": layers, "step": step})
        for consumer in consumers:
            print(f"a consumer saw {consumer.result()} of {STEPS} versions, each of them whole")


if __name__ == "__main__":
    main()
