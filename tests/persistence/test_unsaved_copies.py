"""Saved and unsaved names that share memory."""

import numpy as np
import pytest

from tests.servers import Server

MIB = 1 << 20


@pytest.mark.parametrize("first_is_saved", [False, True])
def test_copies_of_an_unsaved_value_still_share_memory_after_a_crash(folder, first_is_saved):
    with Server("--memory", "8MiB", "--data-dir", folder) as server, server.connect() as store:
        store.put("a", np.ones(5 * MIB, np.uint8), ttl=None if first_is_saved else 3600)
        store.copy("a", "unsaved", ttl=3600)
        store.copy("unsaved", "b")
        store.put("c", store["unsaved"])
        server.kill()
        server.start()
        assert store.info().devices["cpu"].held == 5 * MIB
        assert store["b"].min() == store["c"].min() == 1
