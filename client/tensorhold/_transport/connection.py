"""Calls that survive a restart of the server and a fork of the client."""

import math
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from google.protobuf.message import Message

from tensorhold._common.errors import DeadlineError, FailedPreconditionError, TensorholdError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._transport import DEADLINE, NotSentError, Transport
from tensorhold._transport.dial import Endpoint, dial
from tensorhold.v1.store_pb2 import InfoResponse

Result = TypeVar("Result")

RECONNECT_SECONDS = 5.0
_SHORTEST_TRY_SECONDS = 0.02  # with less, a try would report its own timeout, and not that the server is away

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.server = InfoResponse()  # as of the latest dial
        self.closed = False
        # Unfinished business that the next call must see the effect of. Each takes itself off when done, and
        # may return the seconds that it took, if those count towards that call's timeout.
        self.backlog: dict[Callable[[], float | None], None] = {}
        # A check that comes before each of the user's calls, once the server has been reached.
        self.preflight: Callable[[Transport, InfoResponse], None] | None = None
        self.on_close: list[Callable[[], None]] = []
        self.after_close: Callable[[], None] = lambda: None
        self._transport: Transport | None = None
        self._dialing = threading.RLock()  # a signal handler may make a call in the midst of another
        _connections.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (replace(self._portable(), token=None),)

    def __deepcopy__(self, memo: object) -> "Connection":
        return self

    @property
    def binds_owner(self) -> bool:
        return bool(self._transport and self._transport.binds_owner)

    def transport_name(self) -> str:
        return self.attempt(lambda transport: transport.name, repeatable=True)

    def run(self, action: Callable[[Transport], Result], *, repeatable: bool, patience: float | None = None) -> Result:
        """Finish the backlog, then `attempt`, with the preflight check."""
        if self.preflight:
            action = partial(self._after_preflight, self.preflight, action)
        spent = sum([settle() or 0 for settle in list(self.backlog)]) if self.backlog else 0
        return self.attempt(action, repeatable=repeatable, patience=patience, spent=spent)

    def attempt(
        self,
        action: Callable[[Transport], Result],
        *,
        repeatable: bool,
        patience: float | None = None,
        spent: float = 0,
    ) -> Result:
        """Do it again while the server is away, for `patience` seconds, unless that could repeat a write.

        The tries share one deadline, the timeout less `spent`, unless the patience is longer than the timeout.
        """
        timeout = self.endpoint.timeout
        deadline = time.monotonic() + timeout - spent if timeout else math.inf
        give_up, pause = math.nan, 0.0
        while True:
            transport = self._transport
            outer = DEADLINE.set(deadline) if timeout else None
            try:
                return action(transport or (transport := self._dial()))
            except DeadlineError as error:
                raise error if repeatable or not transport else in_doubt(error) from None
            except UnavailableError as error:
                if self._transport is transport:
                    self._transport = None
                if transport and not repeatable and not isinstance(error, NotSentError):
                    raise in_doubt(error) from None
                cause, now = str(error), time.monotonic()
                if math.isnan(give_up):
                    give_up = now + ((timeout or RECONNECT_SECONDS) if patience is None else patience)
                if now > give_up and (pause or not transport):  # a stale transport gets one more try
                    raise UnavailableError(cause) from None
            except TensorholdError:
                raise
            except BaseException as error:
                # An interrupt may have skipped some clean-up, which falls to finalizers. A notebook keeps the last
                # traceback, and its frames would keep those from running.
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                if outer:
                    DEADLINE.reset(outer)
            if timeout and patience and patience > timeout:
                deadline = now + pause + timeout
            elif now + pause + _SHORTEST_TRY_SECONDS > deadline:
                time.sleep(max(deadline - now, 0))
                raise UnavailableError(cause)
            time.sleep(pause)
            pause = min(2 * pause + 0.01, 0.25)

    def call(self, name: str, request: Message, *, owned: bool = False) -> Any:
        """An RPC with one request and one response."""
        method = wire.METHODS[name]
        return self.run(lambda transport: unary(transport, method, request, owned=owned), repeatable=method.repeatable)

    def close(self) -> None:
        while self.on_close:
            finish = self.on_close.pop()
            try:
                finish()
            except KeyboardInterrupt:
                self.on_close.append(finish)  # the Store stays open, and the next `close` carries on from here
                raise
        self.closed = True
        transport, self._transport = self._transport, None
        if transport:
            transport.close()
        self.after_close()

    def _after_preflight(
        self,
        preflight: Callable[[Transport, InfoResponse], None],
        action: Callable[[Transport], Result],
        transport: Transport,
    ) -> Result:
        preflight(transport, self.server)
        return action(transport)

    def _dial(self) -> Transport:
        with self._dialing:
            if self.closed:
                raise FailedPreconditionError("the store is closed")
            if self._transport is None:
                self._transport, self.server = dial(self.endpoint)
            return self._transport

    def _portable(self) -> Endpoint:
        if not isinstance(self.endpoint.tls, bool | str | os.PathLike | None):
            raise FailedPreconditionError("gRPC credentials cannot be pickled: connect in the other process")
        return self.endpoint

    def _forget_parent(self) -> None:
        if self._transport:
            self._transport.abandon()
        self._transport, self._dialing = None, threading.RLock()
        self.backlog, self.on_close = {}, []


def unary(transport: Transport, method: wire.Method, request: Message, *, owned: bool = False, waits: float = 0) -> Any:
    with transport.open(method, request.SerializeToString(), owned=owned, waits=waits) as exchange:
        return wire.decode(method.response, exchange.receive() or b"")


def in_doubt(error: DeadlineError | UnavailableError) -> TensorholdError:
    kind = DeadlineError if isinstance(error, DeadlineError) else UnavailableError
    return kind(f"{error}. The write may or may not have happened")


def _after_fork() -> None:
    for connection in _connections:
        connection._forget_parent()


# Only a pickle on its way to a worker process carries the token.
ForkingPickler.register(Connection, lambda connection: (Connection, (connection._portable(),)))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
