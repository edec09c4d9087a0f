"""Weights to publish in the tests of failures and promises, and ways to see what a host holds."""

import numpy as np

from tests.servers import eventually

PREFIX = "policy/"
NBYTES = 12 << 20  # over a second on the shared fleet's links


def weights(seed, nbytes=NBYTES):
    """Those of two seeds have nothing in common, so they travel whole."""
    parts = np.split(np.random.default_rng(seed).integers(0, 1 << 16, nbytes // 2, np.uint16), 2)
    return {f"layer{number}": part for number, part in enumerate(parts)}


def small(seed):
    return weights(seed, 1024)


def publish(store, tensors, **options):
    store.put_many(tensors, prefix=PREFIX, replace=True)
    return store.publish(PREFIX, **options)


def follow(*stores):
    for store in stores:
        store.follow(PREFIX)


def assert_holds(store, release, tensors):
    found = store.view_many(PREFIX)
    assert found.release == release.number
    assert found.keys() == tensors.keys()
    assert all(np.array_equal(found[name], tensors[name]) for name in tensors)


def assert_gets(store, release, tensors):
    eventually(lambda: store.view_many(PREFIX).release == release.number, 30)
    assert_holds(store, release, tensors)


class Traffic:
    """The bytes on each server's link since this was made."""

    def __init__(self, servers):
        self._before = {server: (server.host.bytes_sent(), server.host.bytes_received()) for server in servers}

    def sent(self, server):
        return server.host.bytes_sent() - self._before[server][0]

    def received(self, server):
        return server.host.bytes_received() - self._before[server][1]
