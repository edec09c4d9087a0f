"""Servers of one cluster on loopback, for tests that need no lab."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.servers import Server, eventually, scrape

TOKEN = "the-cluster-token"


class Host(Server):
    def __init__(self, etcd, name, *options):
        env = {"TENSORHOLD_TOKEN": TOKEN, **etcd.server_env}
        super().__init__(*etcd.server_options(name), "--cluster-lease", 4, *options, env=env)

    def __enter__(self):
        self.store = self.start().connect("local")
        return self

    def __exit__(self, *error):
        if error[0]:
            print(self.address, self.log)
        super().__exit__()

    def connect(self, transport="auto", **options):
        return super().connect(transport, **{"token": TOKEN} | options)


@contextmanager
def hosts(etcd, *options_of_each):
    name = secrets.token_hex(4)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        started = list(threads.map(lambda options: stack.enter_context(Host(etcd, name, *options)), options_of_each))
        for host in started:
            eventually(lambda: len(host.store.cluster().hosts) == len(started))  # noqa: B023
        yield started


def release_info(store, prefix):
    return next(each for each in store.cluster().releases if each.prefix == prefix)


def same_bits(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        assert (name, found[name].dtype, found[name].shape) == (name, array.dtype, array.shape)
        assert found[name].tobytes() == array.tobytes(), name


def give_up_everything(started):
    """After which no memory may stay in use."""
    for host in started:
        state = host.store.cluster()
        for follow in next(each for each in state.hosts if each.address == host.address).follows:
            host.store.unfollow(follow.into)
        for release in state.releases:
            host.store.unpublish(release.prefix)
        host.store.delete_many(list(host.store))
    for host in started:
        eventually(lambda: not host.store.info().devices["cpu"].used)  # noqa: B023


def bytes_sent(metrics_port):
    """On the data port."""
    return scrape(metrics_port).get(("tensorhold_message_bytes_total", "out", "tcp"), 0)
