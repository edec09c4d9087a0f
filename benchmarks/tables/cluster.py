"""Many hosts: network namespaces on one machine, with links of 1 Gbit/s and no added delay.

200 MB of weights are timed from `put_many` to the last host's view. `--quick` leaves out Ray and gloo, which are slow.
"""

import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from statistics import median

from benchmarks.bench import Bench
from benchmarks.cluster.broadcast import NBYTES, RATE, Rank, seconds
from benchmarks.cluster.ours import ROWS_READ, Ours, Table
from benchmarks.cluster.tcp_chain import TcpChain
from benchmarks.data import GIB
from benchmarks.rows import LIMIT, OURS, WITHIN_LIMIT, Figures, Row, Skip, Target
from tests.cluster import etcd, lab, ray_nodes
from tests.cluster.lab import Host
from tests.cluster.remote import Remote, call_all

_CHAIN, _FULL, _ONE_HOST = "a bare TCP chain", "our full release", "from 1 host"
_SHARES = (0.01, 0.3, 1)


def rows(bench: Bench) -> list[Row]:
    rounds = 1 if bench.quick else 3
    full, deltas = cache(partial(_full_releases, rounds)), cache(partial(_deltas, rounds))
    return [
        *(row for followers in (4, 7) for row in _full_rows(bench, followers, partial(full, followers))),
        *_delta_rows(deltas),
        Row(f"read {ROWS_READ:,} rows of 4 KiB from 4 hosts", partial(_reading, rounds), [Target((_ONE_HOST,), 3.2)]),
    ]


def _full_rows(bench: Bench, followers: int, measured: Callable[[], Figures]) -> Iterator[Row]:
    def beside_chain(figure: str) -> Figures:
        return {OURS: measured()[figure], _CHAIN: measured()[_CHAIN]}

    def beside(peer: Callable[[int], Figures]) -> Figures:
        return peer(followers) | {OURS: measured()["later"]}

    def sent() -> Figures:
        return {OURS: measured()["sent"], LIMIT: 1.05 * NBYTES}

    name = f"a full release to {followers} followers"
    yield Row(name, partial(beside_chain, "later"), [Target((_CHAIN,), 0.8)])
    yield Row(f"{name}, the servers' first", partial(beside_chain, "first"), [Target((_CHAIN,), 0.8)])
    yield Row(f"{name}, bytes from the source", sent, [WITHIN_LIMIT], "B")
    for peer, measure in {} if bench.quick else {"Ray": _ray, "gloo": _gloo}.items():
        targets = [Target((peer,), 3), Target((f"{peer} chained by hand",))]
        yield Row(f"beside {peer}, to {followers} followers", partial(beside, measure), targets)


def _delta_rows(measured: Callable[[], Figures]) -> Iterator[Row]:
    def beside_full(share: float) -> Figures:
        return {OURS: measured()[str(share)], _FULL: measured()[_FULL]}

    def sent() -> Figures:
        return {OURS: measured()[f"sent {_SHARES[0]}"], LIMIT: 0.03 * NBYTES}

    for share in _SHARES:
        target = Target((_FULL,), 5 if share == _SHARES[0] else 1 / 1.1)
        yield Row(f"{share:.0%} of the elements changed, to 4 followers", partial(beside_full, share), [target])
    yield Row(f"{_SHARES[0]:.0%} of the elements changed, bytes from the source", sent, [WITHIN_LIMIT], "B")


@contextmanager
def _hosts(count: int, *modules: str) -> Iterator[list[Host]]:
    lacking = (
        lab.missing() or etcd.missing() or ", ".join(name for name in modules if not importlib.util.find_spec(name))
    )
    if lacking:
        raise Skip(f"needs {lacking}")
    with lab.Lab(RATE) as made:
        yield made.add_hosts(count)


@contextmanager
def _cluster(count: int) -> Iterator[list[Host]]:
    """Hosts with a server each, which saves nothing, as the peers do not. etcd has a host of its own."""
    with _hosts(count + 1, "aetcd") as (*hosts, last), etcd.Etcd([last]) as coordinator:
        lab.start_all([host.member(coordinator) for host in hosts])
        yield hosts


def _ranks(hosts: Sequence[Host], kind: type[Rank]) -> list[Remote]:
    return [Remote(host, kind, rank, [each.ip for each in hosts]) for rank, host in enumerate(hosts)]


def _release(source: Host, ranks: Sequence[Remote], prefix: str, changed: float = 1) -> tuple[float, int]:
    """Its seconds, and the bytes that left the source, with every header."""
    call_all(ranks[1:], "follow", prefix)
    before = source.bytes_sent()
    return seconds(ranks, prefix, changed), source.bytes_sent() - before


def _full_releases(rounds: int, followers: int) -> Figures:
    with _cluster(followers + 1) as hosts:
        ours, chain = _ranks(hosts, Ours), _ranks(hosts, TcpChain)
        releases, chains = [], []
        for number in range(rounds + 1):
            releases.append(_release(hosts[0], ours, f"weights{number}/"))
            call_all(ours, "drop", f"weights{number}/")
            chains += [seconds(chain)] if number < rounds else []
    (first, *later), sent = zip(*releases, strict=True)
    return {"first": first, "later": median(later), "sent": max(sent), _CHAIN: median(chains)}


def _deltas(rounds: int) -> Figures:
    samples = defaultdict(list)
    with _cluster(5) as hosts:
        ours = _ranks(hosts, Ours)
        for number in range(rounds):
            samples[_FULL].append(_release(hosts[0], ours, prefix := f"weights{number}/")[0])
            for share in _SHARES:
                took, sent = _release(hosts[0], ours, prefix, share)
                samples[str(share)].append(took)
                samples[f"sent {share}"].append(sent)
            call_all(ours, "drop", prefix)
    return {name: median(values) for name, values in samples.items()}


def _reading(rounds: int) -> Figures:
    """The reader's own link is ten times as fast, or it would be the limit however many hosts served."""
    with _cluster(5) as hosts:
        hosts[-1].shape("10gbit")
        *writers, reader = (Remote(host, Table) for host in hosts)
        writers[0].call("publish", "one/", 0, 1)
        for part, writer in enumerate(writers):
            writer.call("publish", "four/", part, len(writers))
        times = [[reader.call("seconds_to_read", prefix) for prefix in ("four/", "one/")] for _ in range(rounds)]
    return dict(zip((OURS, _ONE_HOST), map(median, zip(*times, strict=True)), strict=True))


def _best_of_two(peer: str, measure: Callable[[bool], float]) -> Figures:
    """The first round also warms the peer up."""
    labels = {peer: False, f"{peer} chained by hand": True}
    return {label: min(measure(chained) for _ in range(2)) for label, chained in labels.items()}


def _gloo(followers: int) -> Figures:
    with _hosts(followers + 1, "torch") as hosts:
        from benchmarks.cluster.gloo import Gloo

        return _best_of_two("gloo", partial(seconds, _ranks(hosts, Gloo)))


def _ray(followers: int) -> Figures:
    with _hosts(followers + 1, "ray") as hosts:
        from benchmarks.cluster.ray import RayDriver

        ray_nodes.start(hosts, GIB)
        driver = Remote(hosts[0], RayDriver, [host.ip for host in hosts], env=ray_nodes.environment(hosts, hosts[0]))
        return _best_of_two("Ray", partial(driver.call, "seconds"))
