"""What a Watch does, in both clients."""

import math

from tensorhold._calls.results import Commit
from tensorhold._common.errors import FailedPreconditionError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._drivers.methods import operation
from tensorhold._transport import Exchange, Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb

_WATCH, _INFO = wire.METHODS["Watch"], wire.METHODS["Info"]


class WatchOperations:
    def __init__(self, connection: Connection, request: pb.WatchRequest) -> None:
        self._connection, self._request = connection, request
        self._exchange: Exchange | None = None
        self._closed = False

    @operation
    async def close(self) -> None:
        """Stop watching. Another thread or task that is waiting for the next commit sees the iteration end."""
        self._closed = True
        if exchange := self._exchange:
            exchange.interrupt()
        self._exchange = None  # dropping it closes it, but only after any reader has let go of it

    def _is_open(self) -> bool:
        return not (self._closed or self._connection.closed)

    async def _begin(self, transport: Transport, deadline: float) -> None:
        """Fix the version to start from with an Info call, which unlike the Watch stream obeys the timeout."""
        now = (await transport.call(_INFO, b"", deadline)).version
        if not self._request.HasField("since"):
            self._request.since = now
        await self._subscribe(transport, deadline)

    async def _subscribe(self, transport: Transport, deadline: float) -> Exchange:
        if not (exchange := self._exchange):
            exchange = await transport.open(_WATCH, self._request.SerializeToString(), deadline, waits=math.inf)
            self._exchange = exchange = self._exchange or exchange
        return exchange

    async def _next(self) -> Commit | None:
        """The next commit, or None once the watch or its Store is closed."""
        try:
            if self._is_open():
                retrying = self._connection.attempt
                return await retrying(self._receive, repeatable=True, until=math.inf, is_wanted=self._is_open)
        except (UnavailableError, FailedPreconditionError):
            if self._is_open():
                raise
        self._hang_up()
        return None

    async def _receive(self, transport: Transport, deadline: float) -> Commit | None:
        changed: list[str] = []
        deleted: list[str] = []
        try:
            exchange = await self._subscribe(transport, deadline)
            while not self._closed:
                if (raw := await exchange.receive()) is None:
                    raise UnavailableError("the watch ended")
                part = wire.decode(pb.WatchResponse, raw)
                changed += part.changed
                deleted += part.deleted
                if not part.more and (changed or deleted or part.lost):  # the first response only repeats `since`
                    self._request.since = part.version
                    return Commit(part.version, changed, deleted, part.lost)
        except BaseException as error:
            self._hang_up()  # after Ctrl-C or a cancellation, the next try picks up where this one began
            if not (self._closed and isinstance(error, UnavailableError)):
                raise
        return None

    def _hang_up(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.__exit__()
