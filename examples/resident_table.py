"""A large table stays resident. DataLoader workers map it, and a remote notebook reads rows or asks for a mean."""

import numpy as np
import torch

import tensorhold as th


class Rows(torch.utils.data.Dataset):
    def __init__(self, table: th.Tensor) -> None:
        self.table, self.rows = table, None  # a Tensor is a small handle, which is all that a worker receives

    def __len__(self) -> int:
        return len(self.table)

    def __getitems__(self, indices: list[int]) -> list[np.ndarray]:
        if self.rows is None:
            self.rows = self.table.view()  # once in each worker, and no copy
        return list(self.rows[indices])


def main() -> None:
    with th.embedded() as store:
        table = store.create("embeddings", (20_000, 128), layout="NC")
        with table.edit(keep=False) as array:  # made in the store's own memory
            np.random.default_rng(0).random(out=array, dtype=np.float32)

        loader = torch.utils.data.DataLoader(Rows(table), batch_size=1000, shuffle=True, num_workers=2)
        mean = sum(batch.double().sum(0) for batch in loader) / len(table)

        with th.connect(store.address, transport="tcp") as notebook:
            remote = notebook["embeddings"]
            print("three rows begin", remote[[7, 19_999, 42], :2].tolist())
            np.testing.assert_allclose(remote.mean(axis="N"), mean, rtol=1e-6)
    print("the server's mean is that of what the workers read")


if __name__ == "__main__":
    main()
