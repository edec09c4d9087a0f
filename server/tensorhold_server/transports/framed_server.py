"""Serves framed connections, for the local socket and for the data port."""

import math
import socket
import threading
import time
from contextlib import suppress
from functools import partial

from tensorhold._common.errors import InvalidArgumentError, TensorholdError, UnavailableError, status_of
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.framing import ERROR, FLAGGED_ERRORS, LAST, MORE, NOT_RUN, FramedConnection
from tensorhold_server.auth.token import Token
from tensorhold_server.process import heap
from tensorhold_server.service import Serve, ServerState
from tensorhold_server.transports.framed_call import FramedCall, next_frame
from tensorhold_server.transports.shared_loop import SharedEventLoop

_WATCH = wire.METHODS["Watch"].number
_LINGER_SECONDS = 1.0


class FramedServer:
    """The connections of one listener. Each has a thread, and may move to the event loop that all listeners share."""

    def __init__(self, store: ServerState, serve: Serve, loop: SharedEventLoop, call_type: type[FramedCall]) -> None:
        self._store, self._serve, self._loop, self._call_type = store, serve, loop, call_type
        self._threads: dict[FramedConnection, threading.Thread] = {}
        self._calls: dict[FramedConnection, FramedCall] = {}
        self._stopping = False

    def __len__(self) -> int:
        return len(self._threads)

    def adopt(self, connection: FramedConnection, token: Token | None = None) -> bool:
        """Its calls are made with that further token. Returns False if the system has no thread for it."""
        connection.deadline, connection.silence = math.inf, self._store.settings.lease
        name, converse = f"{self._call_type.transport} call", partial(self._converse, connection, token)
        self._threads[connection] = threading.Thread(target=converse, name=name, daemon=True)
        try:
            self._threads[connection].start()
        except RuntimeError:
            del self._threads[connection]
            return False
        return True

    def refuse_new_calls(self) -> None:
        self._stopping = True
        for connection in list(self._threads):
            call = self._calls.get(connection)
            # An upload into a loan may take any time, so it is ended now. Other calls get their grace.
            if not call or (call.lends and not call.finished):
                connection.shut_down(socket.SHUT_RD)

    def stop(self, grace: float) -> None:
        """Take no more requests, and give those under way some time to finish."""
        self.refuse_new_calls()
        deadline = time.monotonic() + grace
        for thread in list(self._threads.values()):
            with suppress(RuntimeError):  # accepted just now, and not yet started
                thread.join(max(deadline - time.monotonic(), 0))
        for connection in list(self._threads):  # a write that misses the last save must not be acknowledged
            connection.shut_down()

    def _converse(self, connection: FramedConnection, token: Token | None) -> None:
        try:
            if token:
                token.on_revoke(connection.shut_down)
            if not self._stopping:
                self._loop.serve(connection, partial(self._answer, token))
            with suppress(OSError):
                self._take_leave(connection)
        finally:
            if token:
                token.forget(connection.shut_down)
            del self._threads[connection]
            connection.close()
            heap.trim_soon()

    def _take_leave(self, connection: FramedConnection) -> None:
        connection.deadline = time.monotonic() + _LINGER_SECONDS
        if self._stopping:  # a request may be on its way, whose sender should know that it can be repeated
            send_error(connection, UnavailableError("the server is stopping"), NOT_RUN)
        elif self._call_type.carries_raw:
            # Closing TCP with bytes unread resets it, which could overtake the error that says why. So they are read.
            connection.shut_down(socket.SHUT_WR)
            unwanted = memoryview(bytearray(1 << 16))
            while True:  # until the client hangs up, or the deadline
                connection.receive_raw([unwanted])

    def _answer(self, token: Token | None, connection: FramedConnection, may_queue: bool) -> float | None:
        """Serve one call. Returns the CPU time that it took, or None if the connection can take no other.

        By the clock, no call is quick while many threads contend for the GIL, which is when sharing a thread pays most.
        """
        call, started = None, 0.0
        try:
            kind, number, first, fds = next_frame(connection)
            call = self._calls[connection] = self._call_type(connection, token, kind, first, fds)
            started = time.thread_time()
            if kind == ERROR:
                raise InvalidArgumentError("a call begins with a MORE or a LAST frame")
            # A watcher may stop reading for any time: it holds no buffers, and is told later that it has missed
            # commits.
            if number == _WATCH:
                connection.silence = math.inf
            responses = call.respond(self._store, self._serve, number)
            try:
                while True:
                    call.send(MORE, next(responses))
            except StopIteration as end:
                if may_queue and not call.fds:  # descriptors are closed with the call, so they cannot wait
                    connection.queue(LAST, 0, end.value)
                else:
                    call.send(LAST, end.value)
                seconds = math.inf if call.blocked else time.thread_time() - started
            finally:
                responses.close()
            ready = call.finished
        except TensorholdError as error:
            connection.silence = self._store.settings.lease  # in case a Watch had lifted the limit
            send_error(connection, error)
            seconds, ready = math.inf, bool(call and call.finished and not call.replied_early)
        finally:
            if call is not None:
                self._calls.pop(connection).close()
        return seconds if ready and not self._stopping else None


def send_error(connection: FramedConnection, error: TensorholdError, flag: int = 0) -> None:
    flag = next((each for each, kind in FLAGGED_ERRORS.items() if isinstance(error, kind)), flag)
    connection.send(ERROR, flag, f"{status_of(error)} {error}".encode(errors="backslashreplace"))
