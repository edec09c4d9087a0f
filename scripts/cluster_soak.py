"""Kills, unplugs, slows and pauses servers and members of etcd, while two hosts publish and three follow.

    sudo python -m scripts.cluster_soak [--seconds 300] [--seed 0]

Each release says which publisher made it at which step, and all its values follow from those two numbers. So a reader
can tell a mixed or wrong release. It all runs in a lab of network namespaces, which ends with this program.
"""

import argparse
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

import tensorhold as th
from tests.cluster import etcd, lab
from tests.cluster.fleet import Fleet
from tests.servers import eventually

PREFIX = "policy/"
PUBLISHERS, FOLLOWERS = 2, 3
_EXPECTED = (th.UnavailableError, TimeoutError)
_BASE = np.random.default_rng(0).integers(0, 1 << 16, (4, 200_000), np.uint16)


def weights_of(publisher: int, step: int) -> dict[str, np.ndarray]:
    """From one step to the next, tensors stay, change a little, change wholly, change their shape, come and go."""
    draw = np.random.default_rng([publisher, step])
    sparse = _BASE[:2].copy()
    sparse[:, draw.integers(sparse.shape[1], size=2000)] += np.uint16(1 + step % 1000)
    weights = {
        "stamp": np.array([publisher, step]),
        "constant": _BASE[2],
        "sparse": sparse.view(ml_dtypes.bfloat16),
        "dense": draw.random(50_000, np.float32),
        "reshaped": _BASE[3, : 1000 * (step % 3)],
    }
    return weights | {f"layer{step % 4}": _BASE[3] + np.uint16(step // 8 % 1000)}


class Soak:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.counts, self.done = fleet, Counter(), threading.Event()
        self._stamps: dict[int, tuple[int, int]] = {}  # by release number
        self._seen = dict.fromkeys(fleet.stores[PUBLISHERS:], 0)

    def record(self, number: int, stamp: tuple[int, int]) -> None:
        first = self._stamps.setdefault(number, stamp)
        assert first == stamp, f"release {number} was both {first} and {stamp}"

    def publish_once(self, publisher: int, step: int, replicas: int) -> th.Release:
        store, newest = self.fleet.stores[publisher], max(self._stamps.copy(), default=0)
        store.put_many(weights_of(publisher, step), prefix=PREFIX, replace=True)
        release = store.publish(PREFIX, replicas=replicas)
        assert release.number > newest, f"release {release.number} was made after release {newest}"
        self.record(release.number, (publisher, step))
        return release

    def publish(self, publisher: int) -> None:
        pauses = random.Random(publisher)
        for step in itertools.takewhile(lambda _: not self.done.wait(pauses.uniform(0, 0.5)), itertools.count(1)):
            try:
                self.publish_once(publisher, step, replicas=1 + step % 2)
                self.counts["releases"] += 1
            except _EXPECTED:
                self.counts["publishes refused"] += 1

    def read_once(self, store: th.Store) -> int:
        """The number of the release that the host holds, or 0."""
        if not (weights := store.view_many(PREFIX)):
            return 0
        stamp = tuple(weights["stamp"].tolist())
        found, expected = (
            {n: (a.dtype, a.shape, a.tobytes()) for n, a in w.items()} for w in (weights, weights_of(*stamp))
        )
        wrong = [name for name in found | expected if found.get(name) != expected.get(name)]
        assert not wrong, f"release {weights.release} on {store.address} has the wrong {wrong}"
        assert weights.release >= self._seen[store], f"release {weights.release} came after {self._seen[store]}"
        self.record(weights.release, stamp)
        self.counts["releases seen"] += weights.release > self._seen[store]
        self._seen[store] = weights.release
        return weights.release

    def read(self, store: th.Store) -> None:
        while not self.done.wait(0.03):
            try:
                self.read_once(store)
                self.counts["reads"] += 1
            except _EXPECTED:
                self.counts["reads refused"] += 1

    def disturb(self, seconds: float, seed: int) -> None:
        """Each round takes a fault from a shuffled list, and often a second one, so that short runs vary too."""
        chance, deadline = random.Random(seed), time.monotonic() + seconds
        faults = {
            "kills": lambda victim: victim.kill(),
            "pauses": lambda victim: victim.freeze(),
            "unplugs": lambda victim: victim.host.unplug(),
            "slow links": lambda victim: victim.host.shape("1mbit"),
        }
        kinds = itertools.cycle(chance.sample(list(faults), len(faults)))
        while time.monotonic() < deadline and not self.done.is_set():
            victims = chance.sample(self.fleet.servers, chance.choice([1, 1, 2]))
            victims += chance.sample(self.fleet.etcd.members, chance.choice([0, 1, 1, 2]))
            for victim, kind in zip(victims, kinds, strict=False):
                time.sleep(chance.uniform(0, 0.3))
                faults[kind](victim)
                self.counts[kind] += 1
            time.sleep(chance.uniform(0.2, 4))  # on both sides of the lease
            assert all(each.process.poll() is None for each in self.fleet.servers if each not in victims), "one exited"
            self.fleet.heal()
            time.sleep(chance.uniform(0.3, 1))

    def settle(self) -> None:
        """With every fault gone, a last release reaches every follower."""

        def last_release() -> th.Release | None:
            try:
                return self.publish_once(0, 0, replicas=1)
            except _EXPECTED:
                return None

        number = eventually(last_release, 60).number
        eventually(lambda: all(self.read_once(store) == number for store in self._seen), 60)


def soak(seconds: float, seed: int) -> Counter:
    with lab.Lab("200mbit", "64kb") as hosts, ThreadPoolExecutor(PUBLISHERS + FOLLOWERS) as pool:
        fleet = Fleet(hosts, PUBLISHERS + FOLLOWERS, "--cluster-lease", 2)
        run = Soak(fleet)
        for store in fleet.stores[PUBLISHERS:]:
            store.follow(PREFIX)
        work = [pool.submit(run.publish, publisher) for publisher in range(PUBLISHERS)]
        work += [pool.submit(run.read, store) for store in fleet.stores[PUBLISHERS:]]
        for each in work:
            each.add_done_callback(lambda _: run.done.set())
        try:
            try:
                run.disturb(seconds, seed)
            finally:
                run.done.set()
            for each in work:
                each.result()
            run.settle()
            fleet.reset()
        except BaseException as error:
            error.add_note(fleet.take_logs())
            raise
        assert "Traceback" not in (logs := fleet.take_logs()), logs
        return run.counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if missing := lab.missing() or etcd.missing():
        parser.error(f"this needs {missing}")
    counts = soak(options.seconds, options.seed)
    print(*(f"{name}: {count:,}" for name, count in sorted(counts.items())), sep="\n")
    print("No reader saw a mixed, wrong or older release.")


if __name__ == "__main__":
    main()
