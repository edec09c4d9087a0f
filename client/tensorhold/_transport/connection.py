"""Calls that survive a restart of the server and a fork of the client."""

import math
import os
import traceback
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.reduction import ForkingPickler
from time import monotonic
from typing import Any, TypeAlias

from google.protobuf.message import Message

from tensorhold._common.errors import (
    DeadlineError,
    FailedPreconditionError,
    NotWrittenError,
    TensorholdError,
    UnavailableError,
)
from tensorhold._common.protocol import wire
from tensorhold._common.system.finalizers import WeakSet
from tensorhold._drivers.effects import Detached, Operation, Result, Sleep
from tensorhold._transport import NotConnectedInTimeError, NotSentError, Transport, TransportInUse
from tensorhold._transport.dial import Endpoint, dial
from tensorhold.v1.store_pb2 import InfoResponse

Action: TypeAlias = Callable[[Transport, float], Operation[Result]]
"""One try at something, on a transport and by a deadline."""

RECONNECT_SECONDS = 5.0  # for which a call with no timeout keeps trying
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.25  # between two tries
_SHORTEST_TRY_SECONDS = 0.02  # with less, a try would report its own timeout, and not that the server is away
_DIAL_TURN_SECONDS = 1.0

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """It holds no lock while it waits, so threads, tasks and signal handlers may all use it at once."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.server, self.transport_name = InfoResponse(), TransportInUse(endpoint.transport)  # as of the latest dial
        self.closed = False
        # Unfinished business that the next call must see the effect of. Each takes itself off when done, and
        # may return the seconds that it took, if those count towards that call's timeout.
        self.backlog: dict[Callable[[], Operation[float | None]], None] = {}
        # A check that comes before each of the user's calls, once the server has been reached.
        self.preflight: Callable[[Transport, float, InfoResponse], Operation[None]] | None = None
        self.on_close: list[Callable[[], Operation[None]]] = []
        self.after_close: Callable[[], Operation[None]] | None = None
        self._transport: Transport | None = None
        self._transports: WeakSet[Transport] = WeakSet()  # earlier ones too, while calls are under way on them
        self._dialing_until = 0.0
        _connections.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (replace(self._portable(), token=None),)

    def __deepcopy__(self, memo: object) -> "Connection":
        return self

    @property
    def binds_owner(self) -> bool:
        return bool(self._transport and self._transport.binds_owner)

    async def transport(self, until: float | None = None) -> Transport:
        """The one in use, after connecting if there is none."""
        return await self.attempt(_itself, repeatable=True, until=until)

    def call(self, name: str, request: Message, *, owned: bool = False) -> Operation[Any]:
        """An RPC with one request and one response."""
        method = wire.METHODS[name]
        return self.run(calling(method, request, owned=owned), repeatable=method.repeatable)

    def run(self, action: Action[Result], *, repeatable: bool, until: float | None = None) -> Operation[Result]:
        """One of the user's calls: finish the backlog, then `attempt`, with the preflight check."""
        if self.backlog or self.preflight:
            return self._run_after_backlog(action, repeatable, until)
        return self.attempt(action, repeatable=repeatable, until=until)

    async def attempt(
        self,
        action: Action[Result],
        *,
        repeatable: bool,
        until: float | None = None,
        spent: float = 0,
        is_wanted: Callable[[], bool] | None = None,
    ) -> Result:
        """The one retry loop. While the server is away it tries again, unless that could repeat a write.

        It goes on `until` that time, by default for the timeout or a few seconds, and only while the result
        `is_wanted`. The tries share one deadline, the timeout less `spent`, unless `until` lies beyond that.
        """
        timeout = self.endpoint.timeout
        deadline = monotonic() + timeout - spent if timeout else math.inf
        outlasts_timeout, pause = until is not None and until > deadline, 0.0
        while True:
            transport = self._transport
            try:
                return await action(transport or (transport := await self._dial(deadline)), deadline)
            except NotConnectedInTimeError as error:
                self._transport = None  # another transport may still reach the server
                raise DeadlineError(str(error)) from None
            except DeadlineError as error:
                raise error if repeatable or not transport else in_doubt(error) from None
            except NotWrittenError:
                raise
            except UnavailableError as error:
                if self._transport is transport:
                    self._transport = None
                cause, now = "the store was closed during the call" if self.closed else str(error), monotonic()
                if transport and not repeatable and not isinstance(error, NotSentError):
                    raise in_doubt(UnavailableError(cause)) from None
            except TensorholdError:
                raise
            except BaseException as error:
                # An interrupt may have skipped some clean-up, which falls to finalizers. A notebook keeps the last
                # traceback, and its frames would keep those from running.
                traceback.clear_frames(error.__traceback__)
                raise
            until = now + (timeout or RECONNECT_SECONDS) if until is None else until
            was_stale = transport and not pause  # the server may be back already, so that earns one more try
            if (now > until and not was_stale) or (is_wanted and not is_wanted()):
                raise UnavailableError(cause)
            if timeout and outlasts_timeout:
                deadline = now + pause + timeout
            elif now + pause + _SHORTEST_TRY_SECONDS > deadline:
                await Sleep(max(deadline - now, 0))
                raise UnavailableError(cause)
            await Sleep(min(pause, max(until - now, 0)))
            pause = min(2 * pause + _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)

    async def close(self) -> None:
        while self.on_close:
            finish = self.on_close.pop()
            try:
                await finish()
            except Exception:
                raise
            except BaseException:  # interrupted or cancelled: it stays open, and the next `close` carries on from here
                self.on_close.append(finish)
                raise
        self.closed = True
        transports, self._transport = list(self._transports), None
        for transport in transports:
            await transport.close()
        if self.after_close:
            await self.after_close()

    async def _run_after_backlog(self, action: Action[Result], repeatable: bool, until: float | None) -> Result:
        async def checked(transport: Transport, deadline: float) -> Result:
            if self.preflight:
                await self.preflight(transport, deadline, self.server)
            return await action(transport, deadline)

        spent = 0.0
        for settle in list(self.backlog):
            spent += await settle() or 0
        return await self.attempt(checked, repeatable=repeatable, until=until, spent=spent)

    async def _dial(self, deadline: float) -> Transport:
        """Callers take turns, so that a thousand of them do not each dial. A turn ends by itself if it is long."""
        while not self._transport and monotonic() < min(self._dialing_until, deadline):
            await Sleep(0.005)
        if not (self._transport or self.closed):
            self._dialing_until = monotonic() + _DIAL_TURN_SECONDS
            try:
                transport, server = await Detached(partial(dial, self.endpoint, deadline))
            finally:
                self._dialing_until = 0.0
            if self._transport or self.closed:
                await transport.close()
            else:
                self.server, self.transport_name, self._transport = server, transport.in_use, transport
                self._transports.add(transport)
        if self.closed:
            raise FailedPreconditionError("the store is closed")
        return self._transport or await self._dial(deadline)

    def _portable(self) -> Endpoint:
        tls = self.endpoint.tls
        if not (callable(tls) or isinstance(tls, bool | str | os.PathLike | None)):
            raise FailedPreconditionError("gRPC credentials cannot be pickled: give tls= a function that makes them")
        return self.endpoint

    def _forget_parent(self) -> None:
        for transport in self._transports:
            transport.abandon()
        self._transport, self._transports, self._dialing_until = None, WeakSet(), 0.0
        self.backlog, self.on_close = {}, []


def calling(method: wire.Method, request: Message, *, owned: bool = False) -> Action[Any]:
    serialized = request.SerializeToString()
    return lambda transport, deadline: transport.call(method, serialized, deadline, owned=owned)


def in_doubt(error: DeadlineError | UnavailableError) -> TensorholdError:
    kind = DeadlineError if isinstance(error, DeadlineError) else UnavailableError
    return kind(f"{error}. The write may or may not have happened")


async def _itself(transport: Transport, deadline: float) -> Transport:
    return transport


def _after_fork() -> None:
    for connection in _connections:
        connection._forget_parent()


# Only a pickle on its way to a worker process carries the token.
ForkingPickler.register(Connection, lambda connection: (Connection, (connection._portable(),)))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
