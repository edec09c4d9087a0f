"""`Store.watch`."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Self

from tensorhold._calls.results import Commit
from tensorhold._common.errors import DeadlineError, FailedPreconditionError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.system.threads import start_daemon
from tensorhold._transport import DEADLINE, Exchange, Transport
from tensorhold._transport.connection import Connection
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

    def close(self) -> None:
        """Stop watching. Another thread that is waiting for the next commit sees the iteration end."""
        self._closed = True
        if exchange := self._exchange:
            exchange.interrupt()
        self._exchange = None  # which closes it, once no other thread is waiting on it

    def _subscribe(self, transport: Transport) -> None:
        self._hang_up()
        self._exchange = exchange = transport.open(_METHOD, self._request.SerializeToString(), waits=math.inf)
        with _within(self._connection.endpoint.timeout, exchange):
            self._request.since = self._receive().version

    def _receive(self) -> pb.WatchResponse:
        exchange = self._exchange
        if self._closed or exchange is None or (raw := exchange.receive()) is None:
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


@contextmanager
def _within(timeout: float | None, exchange: Exchange) -> Iterator[None]:
    """A watch has no deadline of its own, but its first response is due by that of the call that opens it."""
    if not timeout:
        yield
        return
    deadline = DEADLINE.get()
    answers: SimpleQueue[None] = SimpleQueue()

    def enforce() -> None:
        try:
            answers.get(timeout=min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
        except Empty:
            exchange.interrupt()

    try:
        start_daemon("tensorhold deadline", enforce)
        yield
    except UnavailableError:
        if time.monotonic() < deadline:
            raise
        raise DeadlineError(f"the server did not begin the watch within {timeout} s") from None
    finally:
        answers.put(None)
