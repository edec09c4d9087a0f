"""Kills a server at random moments under mixed writers, and checks each restart against a NumPy model.

    python -m scripts.kill_test [--kills 200] [--writers 16] [--device cpu] [--miniature]

Every write that returned must be there, with its version, and each one under way must be there whole or not at all.
The server makes a checkpoint every 50 ms. `--miniature` shrinks the tensors, and the directory's limits with them.
"""

import argparse
import random
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tensorhold as th
from tests.persistence.in_process import MINIATURE
from tests.persistence.launched import Launched
from tests.persistence.workload import Workload, differences, is_among, observe
from tests.servers import eventually

EAGER_CHECKPOINTS = {"INTERVAL_SECONDS": 0.05, "_SMALL_COST": 1 << 40}


class Writer:
    """It has a prefix to itself, and a row of a table that all of them add to."""

    def __init__(self, number: int, seed: int, sides: tuple[int, int]) -> None:
        self.returned = 0
        self._number, self._prefix = number, f"{number}/"
        self._workload = Workload(seed, sides, self._prefix)
        self._states: list[dict] = [{}]  # that a restart may find: after the last write to return, and the next
        self._counts = [0]  # and likewise in its row

    def work(self, store: th.Store, killed: threading.Event) -> None:
        try:
            while not killed.is_set():
                (state,) = self._states
                write = self._workload.next(state)
                self._states.append(write.outcome(state))
                self._states = [write.run(store, state)]
                self.returned += 1
                if self.returned % 4 == 0:
                    self._counts.append(self._counts[0] + 1)
                    store["table"].add_(1, index=[self._number])
                    del self._counts[0]
                    self.returned += 1
        except th.TensorholdError:
            if not killed.is_set():
                raise

    def check(self, store: th.Store) -> int:
        """Returns the number of its writes that were under way."""
        found, row = observe(store, self._prefix), np.unique(store["table"][self._number]).tolist()
        if not is_among(found, self._states):
            raise SystemExit(f"a write was lost or torn: {[differences(found, state) for state in self._states]}")
        if len(row) > 1 or row[0] not in self._counts:
            raise SystemExit(f"row {self._number} holds {row}, and should hold one of {self._counts}")
        under_way = len(self._states) + len(self._counts) - 2
        self._states, self._counts = [found], row
        return under_way


def write_until_killed(server: Launched, writers: list[Writer], chance: random.Random) -> None:
    killed, stores = threading.Event(), [server.connect() for _ in writers]
    enough = sum(writer.returned for writer in writers) + chance.randint(1, 16 * len(writers))
    with ThreadPoolExecutor(len(writers)) as pool:
        jobs = [pool.submit(writer.work, store, killed) for writer, store in zip(writers, stores, strict=True)]
        try:
            eventually(lambda: sum(each.returned for each in writers) >= enough or any(j.done() for j in jobs), 150)
            assert server.process.poll() is None, server.log
        finally:
            killed.set()
            server.kill()
            for store in stores:
                store.close()  # or its calls would wait for the server to come back
    for job in jobs:
        job.result()


def run(folder: Path, kills: int, count: int, device: str, miniature: bool, seed: int) -> Counter[str]:
    chance, counts = random.Random(seed), Counter[str]()
    sides, constants = ((9, 20), MINIATURE) if miniature else ((9, 520), {})
    writers = [Writer(number, chance.getrandbits(32), sides) for number in range(count)]
    with Launched(folder, "--device", device, **EAGER_CHECKPOINTS, **constants) as server:
        with server.connect() as store:
            store.create("table", (count, sides[1] ** 2 // 8), "int32")
        for _ in range(kills):
            write_until_killed(server, writers, chance)
            counts["kills"] += 1
            if chance.random() < 0.2:
                restarts = server.log.count("restored")
                server.launch()
                eventually(lambda: server.log.count("restored") > restarts or server.process.poll(), 150)  # noqa: B023
                time.sleep(chance.uniform(0, 0.01))
                server.kill()
                counts["more kills during a restart"] += 1
            with server.start().connect() as store:
                counts["writes under way"] += sum(writer.check(store) for writer in writers)
        # The stop's signal makes PoCL delete its temporary files, which fails a compilation under way.
        if server.stop() or re.search("Traceback|cannot (?!compile a kernel)", server.log):
            raise SystemExit(server.log)
    counts["writes returned"] = sum(writer.returned for writer in writers)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--writers", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--miniature", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tensorhold-kills") as folder:
        counts = run(Path(folder, "data"), *vars(options).values())
    print(f"Nothing was lost: {', '.join(f'{count:,} {what}' for what, count in counts.items())}.")


if __name__ == "__main__":
    main()
