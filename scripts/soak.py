"""Mixed clients work through every transport of one server on loopback, and are interrupted and killed at random.

    python scripts/soak.py [--seconds 600] [--clients 32]

It fails on a wrong value, on an error that the protocol does not allow, or on an error in the server's log. It also
fails on a leak: if a client that has closed its Store keeps a descriptor, a mapping or a thread, or if the server's
memory, pinned bytes, mappings, threads and descriptors do not return to where a short warm-up left them.
"""

import argparse
import gc
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import tensorhold as th

LENGTHS = (2, 2, 256, 256, 4096, 40_000, 400_000)  # of int64: up to a transfer of several messages
RESIDENT_SLACK = 32 << 20  # what the server lets malloc keep
KILLED = (-signal.SIGKILL, -signal.SIGALRM)
LASTING_THREADS = {"MainThread", "tensorhold relay", "tensorhold cleanup"}  # one of each, beside the pool that copies
TALLIES = STEPS, INTERRUPTS, ADDS_BEGUN, ADDS_DONE = range(4)  # a client's

processes = multiprocessing.get_context("forkserver")


def stamped(seed: int, length: int) -> np.ndarray:
    """It starts with its seed, so that any reader can check all of it."""
    return seed + np.arange(length) * (seed % 1009 + 1)


def check_stamp(array: np.ndarray, seed: int | None = None) -> None:
    np.testing.assert_array_equal(array, stamped(int(array[0]) if seed is None else seed, len(array)))


class Client:
    """Each public method is one kind of step."""

    def __init__(self, store: th.Store, tallies: np.ndarray, seed: int) -> None:
        self._store, self._tallies, self._random = store, tallies, random.Random(seed)
        self._prefix = f"own/{seed}/"
        self._views: deque[tuple[np.ndarray, int]] = deque(maxlen=3)

    @property
    def _own(self) -> str:
        """It changes at each interrupt, since a write that was interrupted may yet land."""
        return f"{self._prefix}{self._tallies[INTERRUPTS]}/t"

    def _shared(self) -> str:
        return f"shared/{self._random.randrange(8)}"

    def _fresh(self) -> np.ndarray:
        return stamped(self._random.getrandbits(40), self._random.choice(LENGTHS))

    def put(self) -> None:
        self._store.put(self._shared(), self._fresh(), ttl=self._random.choice((None, None, 0.5)))

    def get(self) -> None:
        with suppress(th.NotFoundError):
            check_stamp(self._store.get(self._shared()))

    def view(self) -> None:
        for view, seed in self._views:
            check_stamp(view, seed)
        with suppress(th.NotFoundError):
            view = self._store.view(self._shared())
            self._views.append((view, int(view[0])))

    def rearrange(self) -> None:
        with suppress(th.NotFoundError):
            self._store.copy(self._shared(), self._shared())
            self._store.delete(self._shared())

    def edit(self) -> None:
        with suppress(th.NotFoundError, th.VersionConflictError), self._store[self._shared()].edit() as array:
            check_stamp(array)
            array[:] = stamped(self._random.getrandbits(40), len(array))

    def publish(self) -> None:
        seed = self._random.getrandbits(40)
        batch = {str(part): stamped(seed, self._random.choice(LENGTHS[:-1])) for part in range(6)}
        self._store.put_many(batch, prefix="batch/", replace=True)

    def follow(self) -> None:
        with suppress(th.DeadlineError):
            batch = self._store.view_many("batch/", newer_than=self._store.info().version, timeout=0.5)
            assert len(batch) == 6
            for part in batch.values():
                check_stamp(part, int(batch["0"][0]))

    def watch(self) -> None:
        with self._store.watch(self._own) as commits:
            version = self._store.put(self._own, [1], owned=True).version
            assert next(commits).version == version

    def compute(self) -> None:
        array = np.random.default_rng(self._random.getrandbits(32)).integers(0, 256, (2, 48, 48, 3), dtype=np.uint8)
        planar = self._store.put(self._own, array, layout="NHWC", owned=True).reorder("NCHW", dtype="float32")
        np.testing.assert_array_equal(planar[1], array[1].transpose(2, 0, 1))
        np.testing.assert_array_equal(planar.sum("NHW"), array.sum((0, 1, 2)))

    def tidy(self) -> None:
        self._store.delete_many(self._prefix)

    def count(self) -> None:
        counter = self._store["counter"]
        self._tallies[ADDS_BEGUN] += 1
        counter.add_(1)
        self._tallies[ADDS_DONE] += 1
        assert np.ptp(counter.copy_to_host()) == 0


def interrupted(step: Callable[[], None], delay: float) -> bool:
    """Take a step, with a Ctrl-C after `delay` seconds unless it has ended by then."""
    armed = True

    def ctrl_c(*_: object) -> None:
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, ctrl_c)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        step()
        armed = False
    except KeyboardInterrupt:
        return True
    signal.setitimer(signal.ITIMER_REAL, 0)
    return False


def holdings() -> Counter[str]:
    """What a client must have let go of, once its Store is closed and it owns nothing."""
    gc.collect()
    held = Counter(thread.name for thread in threading.enumerate()) - Counter(LASTING_THREADS)
    del held["tensorhold-compute"]
    held["mappings"] = Path("/proc/self/maps").read_text().count("memfd:tensorhold")
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            target = os.readlink(descriptor)
            held["descriptors"] += target.startswith(("socket:", "/memfd:"))
    return held


def work(address: str, slot: int, shared_tallies: Any, over: Any, seed: int, options: argparse.Namespace) -> None:
    tallies, chance = np.frombuffer(shared_tallies, np.int64).reshape(-1, len(TALLIES))[slot], random.Random(~seed)
    # Python reports and drops an interrupt that falls within a callback, such as that of a WeakSet.
    sys.unraisablehook = lambda report: report.exc_type is KeyboardInterrupt or sys.__unraisablehook__(report)
    at_first = holdings()
    with th.connect(address, transport=("local", "tcp", "grpc")[slot % 3], timeout=chance.choice((None, 60))) as store:
        client = Client(store, tallies, seed)
        steps = [name for name in vars(Client) if not name.startswith("_")]
        doom = time.monotonic() + chance.expovariate(1 / options.life)
        while not over.value:
            time.sleep(chance.uniform(0, 2 * options.pause))
            step = getattr(client, chance.choice(steps))
            if time.monotonic() > doom:  # a kill from outside would mostly find it asleep
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 3e-3))
                step()
            elif chance.random() < options.interrupts:
                tallies[INTERRUPTS] += interrupted(step, 10 ** chance.uniform(-5, -2))
            else:
                step()
            tallies[STEPS] += 1
        client.tidy()
    client = step = None  # with its views
    deadline = time.monotonic() + 30
    while leaked := holdings() - at_first:
        assert time.monotonic() < deadline, f"a client leaked {dict(leaked)}"
        time.sleep(0.1)


def churn(store: th.Store, options: argparse.Namespace, seconds: float, chance: random.Random) -> str:
    shared_tallies, over = processes.RawArray("q", len(TALLIES) * options.clients), processes.RawValue("b")
    store.create("counter", (20_000,), "int64")

    def spawn(slot: int) -> Any:
        arguments = (store.address, slot, shared_tallies, over, chance.getrandbits(60), options)
        process = processes.Process(target=work, args=arguments, daemon=True)
        process.start()
        return process

    clients, kills, end = [spawn(slot) for slot in range(options.clients)], 0, time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.1)
        if chance.random() < 0.1 * options.clients / options.life:
            chance.choice(clients).kill()
        for slot, client in enumerate(clients):
            if client.exitcode is not None:
                assert client.exitcode in KILLED, "a client found a wrong value or met an error"
                clients[slot], kills = spawn(slot), kills + 1
    over.value = True
    for client in clients:
        client.join(120)
        assert client.exitcode in (0, *KILLED), "a client found a wrong value, met an error, leaked or hung"

    steps, interrupts, begun, done = np.frombuffer(shared_tallies, np.int64).reshape(-1, len(TALLIES)).sum(0)
    assert done <= store.get("counter")[0] <= begun, "an addition was lost or repeated"
    time.sleep(0.2)  # for the calls that the dead had sent
    store.delete_many([name for name in store if not name.startswith("own/")])
    return f"{steps} steps, {interrupts} interrupted, {kills} clients killed, no wrong value"


class Level(NamedTuple):
    tensors: int
    pinned_bytes: int
    reserved_bytes: int
    resident_bytes: int
    mappings: int
    threads: int
    descriptors: int

    def is_within(self, other: "Level") -> bool:
        allowed = other._replace(resident_bytes=other.resident_bytes + RESIDENT_SLACK)
        return all(ours <= most for ours, most in zip(self, allowed, strict=True))


def level(store: th.Store, server: psutil.Process) -> Level:
    info = store.info()
    cpu, resident = info.devices["cpu"], server.memory_info().rss
    mappings = Path(f"/proc/{server.pid}/maps").read_text().count("memfd:tensorhold")
    return Level(info.tensors, cpu.pinned, cpu.reserved, resident, mappings, server.num_threads(), server.num_fds())


def at_rest(store: th.Store, server: psutil.Process, seconds: float) -> Level:
    """Idle threads and free slabs are kept for a while before they go."""
    time.sleep(seconds)
    return level(store, server)


def soak(store: th.Store, server: psutil.Process, options: argparse.Namespace) -> None:
    chance = random.Random(options.seed)
    print("fresh:  ", start := level(store, server), flush=True)
    if options.warm_up:  # it loads the kernels
        store.create("large", (32 << 20,)).sum()  # starts the compute threads, which stay. The clients seldom do
        print("warm-up:", churn(store, options, options.warm_up, chance))
        print("start:  ", start := at_rest(store, server, 45), flush=True)
    print("soak:   ", churn(store, options, options.seconds, chance), flush=True)
    deadline = time.monotonic() + 90
    while True:
        end = at_rest(store, server, 0.2)
        settled = end.is_within(start) if options.warm_up else not (end.tensors or store.info().devices["cpu"].used)
        if settled or time.monotonic() > deadline:
            break
    print("end:    ", end)
    assert settled, "the server did not return to its starting level"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--warm-up", type=float, default=30, help="seconds; with 0, only the store's bytes are checked")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--pause", type=float, default=0.25, help="a client's mean rest between steps, in seconds")
    parser.add_argument("--life", type=float, default=60, help="mean seconds to each of the two kinds of kill")
    parser.add_argument("--interrupts", type=float, default=0.3, help="the share of steps that a Ctrl-C is aimed at")
    parser.add_argument("--lease", default="5")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    processes.set_forkserver_preload(["numpy.testing", "psutil", "tensorhold"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory(prefix="soak") as folder, open(Path(folder, "log"), "w+") as log:
        os.environ["TENSORHOLD_RUNTIME_DIR"] = folder
        command = [sys.executable, "-m", "tensorhold_server", "serve", "--listen", address, "--device", "cpu"]
        command += [
            "--memory",
            "1GiB",
            "--data-dir",
            f"{folder}/data",
            "--lease",
            options.lease,
            "--log-level",
            "error",
        ]
        server = subprocess.Popen(command, stderr=log)
        try:
            while not list(Path(folder).glob("*.card")) and server.poll() is None:
                time.sleep(0.05)
            with th.connect(address) as store:
                soak(store, psutil.Process(server.pid), options)
        finally:
            server.terminate()
            server.wait()
            print(complaints := Path(log.name).read_text(), end="")
        assert not complaints, "the server logged errors"
        assert server.returncode == 0, "the server did not stop cleanly"


if __name__ == "__main__":
    main()
