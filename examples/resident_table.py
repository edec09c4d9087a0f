"""Three processes append to one table at once. DataLoader workers then map it, and find every row."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import tensorhold as th

WRITERS, ROWS = 3, 5000


class Rows(torch.utils.data.Dataset):
    def __init__(self, table: th.Tensor) -> None:
        self.table, self.rows = table, None  # a Tensor is a small handle, which is all that a worker receives

    def __len__(self) -> int:
        return len(self.table)

    def __getitems__(self, indices: list[int]) -> list[np.ndarray]:
        if self.rows is None:
            self.rows = self.table.view()  # once in each worker, and no copy
        return list(self.rows[indices])


def write(table: th.Tensor, writer: int) -> None:
    for start in range(writer * ROWS, (writer + 1) * ROWS, 100):
        rows = np.random.default_rng(start).random((100, 128), np.float32)
        rows[:, 0] = range(start, start + 100)  # a serial number
        table.append_(rows)


def main() -> None:
    with th.embedded() as store:
        table = store.create("embeddings", (0, 128), layout="NC")
        with ProcessPoolExecutor(WRITERS) as pool:
            list(pool.map(write, [table] * WRITERS, range(WRITERS)))
        table.refresh()  # this handle has not seen the others' appends

        loader = torch.utils.data.DataLoader(Rows(table), batch_size=1000, shuffle=True, num_workers=2)
        numbers = torch.cat([batch[:, 0] for batch in loader])
    assert sorted(numbers.tolist()) == list(range(WRITERS * ROWS))
    print(f"the workers read each of the {len(numbers)} rows that {WRITERS} writers appended, once")


if __name__ == "__main__":
    main()
