"""What names hold counts against the quota: their own bytes, their metadata, and any buffer that they take."""

import numpy as np
import pytest

import tensorhold as th

MEBIBYTE = 1 << 20


@pytest.fixture(scope="module")
def small_store():
    with th.embedded(device="cpu", memory="9MiB") as store:
        yield store


@pytest.fixture
def store(small_store):
    yield small_store
    small_store.delete_many(list(small_store))


def test_metadata_fills_the_quota_and_deleting_gives_all_of_it_back(store):
    metadata = {"doc": "é" * 4000, "more": "x" * 8000}

    def fill():
        for batch in range(100):
            try:
                store.put_many({str(i): [i] for i in range(50)}, prefix=f"m/{batch}/", metadata=metadata)
            except th.OutOfMemoryError:
                return batch
        pytest.fail("60 MB of metadata fitted in 9 MiB")

    batches = fill()
    assert len(store) == 50 * batches
    assert 8 * MEBIBYTE < store.info().devices["cpu"].used <= 9 * MEBIBYTE + 50 * 8
    assert store["m/0/1"].add_(1).copy_to_host() == [2]
    store.delete_many("m/")
    assert store.info().devices["cpu"].used == 0
    assert fill() == batches


def test_a_name_never_takes_a_buffer_that_overdraws_the_quota(store):
    tensor = store.put("t", np.ones(MEBIBYTE))
    other = store.create("u", 1)
    for write in (
        lambda: tensor.diff.reshape(-1, into="u"),
        lambda: tensor.diff.reorder(into="u"),
        lambda: tensor.diff.reshape(-1),
        lambda: tensor.diff.copy_from_host(np.ones(MEBIBYTE)),
    ):
        with pytest.raises(th.OutOfMemoryError):
            write()
    assert store.info().version == other.version
