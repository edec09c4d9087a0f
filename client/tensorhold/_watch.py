"""`Store.watch`."""

import math
from typing import Self

from tensorhold._connection import Connection
from tensorhold._records import Commit
from tensorhold._shared import wire
from tensorhold._shared.errors import FailedPreconditionError, UnavailableError
from tensorhold._transports import Exchange, Transport
from tensorhold.v1 import store_pb2 as pb

_METHOD = wire.METHODS["Watch"]


class Watch:
    """An iterator of the `Commit`s under a prefix. It carries on across restarts of the server.

    It ends when it or its Store is closed. It is a context manager too.
    """

    def __init__(self, connection: Connection, request: pb.WatchRequest) -> None:
        self._connection, self._request = connection, request
        self._exchange: Exchange | None = None
        self._closed = False
        connection.run(self._subscribe, repeatable=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Commit:
        while not (self._closed or self._connection.closed):
            try:
                if self._exchange is None:
                    self._connection.attempt(self._subscribe, repeatable=True, patience=0.5)
                return self._next_commit()
            except UnavailableError:
                self._hang_up()
            except BaseException as error:
                self._hang_up()  # after Ctrl-C, the next `next` picks up where this one was
                if not (isinstance(error, FailedPreconditionError) and self._connection.closed):
                    raise
        self._hang_up()
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._hang_up()

    def close(self) -> None:
        """Stop watching. Another thread that is waiting for the next commit sees the iteration end."""
        self._closed = True
        if exchange := self._exchange:
            exchange.interrupt()

    def _subscribe(self, transport: Transport) -> None:
        self._hang_up()
        self._exchange = transport.open(_METHOD, self._request.SerializeToString(), waits=math.inf)
        self._request.since = self._receive().version

    def _receive(self) -> pb.WatchResponse:
        if self._closed or self._exchange is None or (raw := self._exchange.receive()) is None:
            raise UnavailableError("the watch ended")
        return wire.decode(pb.WatchResponse, raw)

    def _next_commit(self) -> Commit:
        parts = [self._receive()]
        while parts[-1].more:
            parts.append(self._receive())
        self._request.since = parts[0].version
        changed = [name for part in parts for name in part.changed]
        return Commit(parts[0].version, changed, [name for part in parts for name in part.deleted], parts[0].lost)

    def _hang_up(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.__exit__()
