"""The seam between the client's operations and a server: serialized messages go in, and come out.

A deadline is a `time.monotonic()`, or infinity.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from tensorhold._common.errors import DeadlineError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.wire import Bytes, Method
from tensorhold.v1 import store_pb2 as pb

UPLOAD = wire.METHODS["CopyFromHost"]
COMMIT = pb.CopyFromHostRequest(commit=True).SerializeToString()


class NotSentError(UnavailableError):
    """The server did not act on the request, so even a write may be sent again."""


class NotConnectedInTimeError(NotSentError, DeadlineError):
    """The call's deadline came before a connection did."""


class TransportInUse(str):
    """A transport's name, with the `reason` why it is the one in use."""

    reason = "the Store has not connected yet"


class Payload(NamedTuple):
    """An upload that is too large for one request. Getting a piece may be slow, as when it is read from a file."""

    heads: Sequence[bytes]
    pieces: Iterable[memoryview]
    nbytes: int
    cost: float  # of getting all of the pieces, in bytes of a copy
    in_memory: bool  # the pieces are the caller's own memory, so they can all be had at once

    def messages(self) -> wire.Stream:
        return wire.stream(self.heads, self.pieces, self.nbytes, COMMIT)


class Exchange(ABC):
    """One call under way. Leaving its `with` cancels what is left of it, and so does dropping it."""

    __slots__ = ()

    fds: list[int]  # that came with the responses so far; they are closed with the exchange

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    @abstractmethod
    async def receive(self) -> Bytes | None:
        """The next response, or None after the last. Raises only TensorholdError."""

    @abstractmethod
    def interrupt(self) -> None:
        """Make the call fail, from any thread."""

    async def receive_raw(self, targets: Sequence[memoryview], stripes: pb.Stripes | None = None) -> None:
        """After a response that says `raw`: fill these with the next bytes. With `stripes`, that is all of them."""
        raise NotImplementedError

    async def send(self, request: bytes, *, last: bool = False) -> None:
        """Where memory is lent: a further request, in answer to a loan."""
        raise NotImplementedError

    def restart_timeout(self) -> None:
        """Where memory is lent: after time that was the user's to spend, as in the block of an edit."""
        raise NotImplementedError


class Transport(ABC):
    name: str
    reason = "it was asked for"
    inline_bytes = wire.LEND_ABOVE  # the most that an upload should carry in its one request
    stripes = 0  # the most connections that a download may be offered on
    lends = False  # whether the server can lend memory through it
    binds_owner = False  # whether the server can watch this process through it, and so needs no renewals

    def __init__(self, address: str, timeout: float | None) -> None:
        self.address, self.timeout = address, timeout

    @property
    def in_use(self) -> TransportInUse:
        name = TransportInUse(self.name)
        name.reason = self.reason
        return name

    @abstractmethod
    async def open(
        self, method: Method, request: bytes, deadline: float, *, waits: float = 0, owned: bool = False
    ) -> Exchange:
        """Send a call's one request. The server may take `waits` seconds longer. `owned` says it makes such a value."""

    async def call(
        self, method: Method, request: bytes, deadline: float, *, waits: float = 0, owned: bool = False
    ) -> Any:
        """A whole call of one request and one response, which is decoded."""
        with await self.open(method, request, deadline, waits=waits, owned=owned) as exchange:
            return wire.decode(method.response, await exchange.receive() or b"")

    @abstractmethod
    async def upload(self, payload: Payload, deadline: float, *, owned: bool = False) -> Bytes | None:
        """Send all of an upload and its commit, and return the response."""

    async def ask_for_loan(self, heads: Sequence[bytes], deadline: float, *, owned: bool = False) -> Exchange:
        """Where memory is lent: begin an upload, which the caller will finish."""
        raise NotImplementedError

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def abandon(self) -> None:
        """In a forked child: let go without disturbing the parent."""


def timed_out(method: Method, timeout: float | None) -> DeadlineError:
    return DeadlineError(f"the server did not finish {method.name} within {timeout} s")
