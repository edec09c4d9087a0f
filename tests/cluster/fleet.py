"""A cluster in a lab: three members of etcd and some servers, each on a host of its own."""

import signal
from collections import defaultdict

from tests.cluster.etcd import Etcd
from tests.cluster.lab import start_all
from tests.servers import eventually, nothing_is_pinned


class Fleet:
    def __init__(self, lab, count, *options):
        self.lab = lab
        self.etcd = lab.keep(Etcd(lab.add_hosts(3)))
        self.servers = [
            host.member(self.etcd, "--data-dir", host.folder / "data", *options) for host in lab.add_hosts(count)
        ]
        self.stores = [lab.keep(server.connect(timeout=60)) for server in start_all(self.servers)]
        self._logged = defaultdict(int)
        eventually(self.is_whole)

    def is_whole(self):
        """Whether each server reaches etcd, and knows all the others."""
        views = (store.cluster() for store in self.stores)
        return all(view.connected and len(view.hosts) == len(self.servers) for view in views)

    def heal(self):
        """Undo every fault, whatever it was."""
        for host in self.lab.hosts:
            host.mend()
        for each in [*self.etcd.members, *self.servers]:
            each.thaw()
        self.etcd.start()
        for server in self.servers:
            assert server.process.poll() in (None, 0, -signal.SIGKILL), f"{server.address} crashed:\n{server.log}"
        start_all([server for server in self.servers if server.process.poll() is not None])

    def reset(self):
        """Heal it and empty it. It fails if a server keeps memory for a release that is gone."""
        self.heal()
        eventually(self.is_whole, 60)
        for server, store in zip(self.servers, self.stores, strict=True):
            for follow in follows_of(store, server):
                store.unfollow(follow.into)
        for release in self.stores[0].cluster().releases:
            self.stores[0].unpublish(release.prefix)
        for store in self.stores:
            store.delete_many(list(store))
        eventually(lambda: all(nothing_is_pinned(store) for store in self.stores))

    def take_logs(self):
        """What the servers have logged since the last call."""
        parts = []
        for server in self.servers:
            log = server.log
            parts.append(f"--- {server.address}\n{log[self._logged[server] :]}")
            self._logged[server] = len(log)
        return "".join(parts)


def follows_of(store, server):
    """What `server` follows, as `store` knows it."""
    return [follow for host in store.cluster().hosts if host.address == server.address for follow in host.follows]
