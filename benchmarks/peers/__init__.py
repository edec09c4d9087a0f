"""Other stores behind one interface. Each module's `started` runs its server, and gives a client by setting."""

import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from benchmarks.data import Array, touch
from benchmarks.processes import worker
from benchmarks.rows import Skip

Transport = Literal["local", "tcp", "grpc"]  # a peer answers "local" on a Unix socket if it can, and the others on TCP
Attach = Callable[[str], tuple[float, int]]


class Client(ABC):
    """It can be pickled, to be used from another process."""

    @abstractmethod
    def put(self, name: str, array: Array) -> Any: ...

    @abstractmethod
    def get(self, name: str) -> Array: ...

    @abstractmethod
    def clear(self) -> None: ...

    def put_many(self, prefix: str, arrays: Mapping[str, Array]) -> Any:
        raise NotImplementedError

    def get_many(self, prefix: str) -> Mapping[str, Array]:
        raise NotImplementedError

    def view_many(self, prefix: str) -> Mapping[str, Array]:
        return self.get_many(prefix)

    @contextmanager
    def reader(self) -> Iterator[Attach]:
        """A new process, which views a batch and touches its pages when called."""
        with worker() as pool:
            yield lambda prefix: pool.submit(_attach, self, prefix).result()


def timed_touch(view: Callable[[], Mapping[str, Array]]) -> tuple[float, int]:
    start = time.perf_counter()
    arrays = view()
    total = touch(*arrays.values())
    return time.perf_counter() - start, total


def _attach(client: Client, prefix: str) -> tuple[float, int]:
    client.get("ready")  # connecting is no part of attaching
    return timed_touch(lambda: client.view_many(prefix))


@contextmanager
def daemon(command: list[Any], socket: Path) -> Iterator[None]:
    """Run a server, from when it has made its socket."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 20
            while not socket.exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Skip(f"{Path(command[0]).name} did not start")
                time.sleep(0.01)
            yield
        finally:
            process.kill()
