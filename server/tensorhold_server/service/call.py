"""What a handler is given: the store, and one call through either transport."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorhold._common.protocol.wire import Bytes
from tensorhold_server.memory import Allocator, References
from tensorhold_server.persistence import CommitLog, Entry
from tensorhold_server.settings import Settings
from tensorhold_server.store.lifetimes import Lifetimes
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.watches import Watches
from tensorhold_server.user_kernels.workers import WorkerPool


@dataclass
class ServerState:
    settings: Settings
    memory: Allocator
    registry: Registry
    watches: Watches
    lifetimes: Lifetimes
    disk: CommitLog | None = None  # None saves nothing
    workers: WorkerPool | None = None  # None runs no kernels
    socket: str = ""
    instance: str = field(default_factory=secrets.token_hex)


class Call(ABC):
    """A transport's side of one call. Errors in its methods are UnavailableError: the client has gone."""

    __slots__ = ("data", "fds", "owner", "references", "unsynced")

    lends: bool  # whether descriptors can travel
    references: References

    def __init__(self) -> None:
        self.data: Bytes = b""  # the `data` field of the latest request
        self.fds: list[int] = []  # to go with the next response; the transport closes them
        self.owner = ""  # of a value that this call made
        self.unsynced: Entry | None = None  # what must be on disk before the call is answered

    @abstractmethod
    def receive(self) -> Bytes | None:
        """The next request, or None after the last."""

    @abstractmethod
    def sleep(self, timeout: float | None) -> None:
        """Block until `wake` is called, or has been since the last sleep, or the time is up."""

    @abstractmethod
    def waker(self) -> Callable[[], None]:
        """The `wake` for `sleep`. It may be called from any thread, until the call ends."""

    def check(self) -> None:
        """Raise if the client is known to have cancelled the call, hung up or passed its deadline."""
        return

    def pause(self, seconds: float) -> None:
        """Sleep for a moment between two polls, unless the client has gone."""
        self.check()
        time.sleep(seconds)

    def will_block(self) -> None:  # noqa: B027
        """It is about to wait for the disk, so it should have a thread to itself."""

    def pidfd(self) -> int | None:
        """The caller's process, if it sent it."""
        return None

    def reply_early(self, response: bytes, *, untimed: bool = False) -> None:
        """Where the call lends: answer at once. With `untimed`, the client may take its time over the next request."""
        raise NotImplementedError

    def await_signal(self) -> None:
        """Where the call lends: wait until the client hands over a slot of a staging ring."""
        raise NotImplementedError
