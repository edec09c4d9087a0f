"""The seam between the client and a door: serialized messages go in, and come out."""

from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import Self

from tensorhold._common.errors import UnavailableError
from tensorhold._common.protocol.wire import Bytes, Method, Stream

DEADLINE: ContextVar[float] = ContextVar("deadline")
"""When the call under way must end, by `time.monotonic`. It is set for a connection that has a timeout."""


class NotSentError(UnavailableError):
    """The server never had the whole request, so even a write may be sent again."""


class Exchange(ABC):
    """One call under way. Leaving its `with` cancels what is left of it, and so does dropping it."""

    __slots__ = ()

    fds: list[int]  # that came with the responses so far; they are closed with the exchange

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    @abstractmethod
    def receive(self) -> Bytes | None:
        """The next response, or None after the last. Raises only TensorholdError."""

    @abstractmethod
    def interrupt(self) -> None:
        """Make `receive` fail, from any thread."""

    def signal(self) -> None:
        """Where memory is lent: hand over a slot of a window."""
        raise NotImplementedError


class Transport(ABC):
    name: str

    @property
    def binds_owner(self) -> bool:
        """Whether the server can watch this process, and needs no renewals."""
        return False

    @abstractmethod
    def open(self, method: Method, requests: bytes | Stream, *, owned: bool = False, waits: float = 0) -> Exchange:
        """Send a call's requests. `owned` says that it makes an owned value; `waits` adds to the deadline."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def abandon(self) -> None:
        """In a forked child: let go without disturbing the parent."""
