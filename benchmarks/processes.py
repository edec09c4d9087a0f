"""The processes that a run starts, and what they are doing."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

# A plain fork would inherit gRPC's and OpenMP's threads, and a spawn would import everything again.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([f"benchmarks.peers.{name}" for name in ("ours", "redis", "flight")])


def worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, _CONTEXT)


@contextmanager
def talking_to(serve: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Run `serve(pipe, *arguments)` in another process, and give the pipe's other end."""
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=serve, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def servers() -> list[psutil.Process]:
    """This run's tensorhold servers, with their compilers and kernel workers."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any("tensorhold_server" in word for word in child.cmdline()):
                found.append(child)
    return found


def private_bytes(process: psutil.Process) -> int:
    """Its resident memory, apart from files and shared memory."""
    info = process.memory_info()
    return int(info.rss - info.shared)


def server_cpu_over(seconds: float) -> float:
    """The share of one core that the servers use in the next so many seconds."""
    processes = servers()

    def spent() -> float:
        total = 0.0
        for process in processes:
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
        return total

    before = spent()
    time.sleep(seconds)
    return (spent() - before) / seconds


def wait_for_servers() -> bool:
    """Wait until no server works in the background. Returns whether one did."""
    deadline, worked = time.monotonic() + 60, False
    while server_cpu_over(0.05) > 0.3 and time.monotonic() < deadline:
        worked = True
    return worked


def wait_for_own_threads() -> None:
    """OpenMP's threads spin on after their work, on the cores that the next side needs."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.001)
        if time.process_time() - before < 0.0003:
            return
