"""Ranks of a simulation each write a slab of one field. Workers fit a model to it, by adding gradients."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorhold as th

RANKS, ROWS = 4, 64
X = np.linspace(-1, 1, 256)


def simulate(address: str, rank: int) -> None:
    """Over gRPC, as a rank on another machine, or in another language, would."""
    noise = np.random.default_rng(rank).normal(0, 0.1, (ROWS, len(X)))
    with th.connect(address, transport="grpc") as store:
        store["temperature"][rank * ROWS : (rank + 1) * ROWS] = 20 + 5 * X + noise


def train(store: th.Store, rank: int) -> None:
    slab = store.view("temperature")[rank * ROWS : (rank + 1) * ROWS]
    line = store["line"]
    for row in slab:
        offset, slope = line.copy_to_host()
        error = offset + slope * X - row
        line.diff.add_([error.mean(), (error * X).mean()])  # atomic, so no worker's gradient is lost
        line.update_(0.2, zero_diff=True)


def main() -> None:
    with th.embedded() as store, ProcessPoolExecutor(RANKS) as pool:
        store.create("temperature", (RANKS * ROWS, len(X)), layout="HW")
        store.create("line", 2, "float64")
        list(pool.map(simulate, [store.address] * RANKS, range(RANKS)))
        list(pool.map(train, [store] * RANKS, range(RANKS)))
        offset, slope = store.get("line")
    print(f"temperature = {offset:.1f} + {slope:.1f} x")
    np.testing.assert_allclose([offset, slope], [20, 5], atol=0.05)


if __name__ == "__main__":
    main()
