"""A call on the data port, whose arrays' bytes travel raw: on its own connection, or in stripes on several."""

import secrets
import select
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from tensorhold._common.errors import InvalidArgumentError, TensorholdError, UnavailableError
from tensorhold._common.protocol import stripes, wire
from tensorhold._common.protocol.framing import MORE, FramedConnection
from tensorhold.v1.store_pb2 import Stripes
from tensorhold_server.auth.token import Token
from tensorhold_server.service import Serve, ServerState
from tensorhold_server.transports.framed_call import FramedCall


class _StripedTransfer:
    """The stripes after the first. Each is moved by the thread of the connection that joins for it."""

    def __init__(self, parts: Sequence[list[memoryview]], sending: bool, wake: Callable[[], None]) -> None:
        self.sending, self.unmoved, self.failed = sending, len(parts), False
        self.moving: set[FramedConnection] = set()
        self._unclaimed, self._wake = dict(enumerate(parts, 1)), wake
        self._changed = threading.Condition()

    def claim(self, index: int, connection: FramedConnection) -> list[memoryview] | None:
        with self._changed:
            if (part := self._unclaimed.pop(index, None)) is not None:
                self.moving.add(connection)
            return part

    def release(self, connection: FramedConnection, moved: bool) -> None:
        with self._changed:
            self.unmoved, self.failed = self.unmoved - moved, self.failed or not moved
            self.moving.remove(connection)
            self._wake()
            self._changed.notify()

    def end(self) -> None:
        """Return only when no other thread can touch the memory, which the call is about to free."""
        with self._changed:
            self._unclaimed.clear()
            for connection in self.moving:
                connection.shut_down()
            self._changed.wait_for(lambda: not self.moving)


_transfers: dict[tuple[Token | None, bytes], _StripedTransfer] = {}  # only a connection of the same token may join


class TcpCall(FramedCall):
    __slots__ = ()
    transport, carries_raw = "tcp", True
    hang_up_event = select.POLLRDHUP  # TCP does not tell a client that has closed from one that has finished sending

    def respond(self, store: ServerState, serve: Serve, number: int) -> wire.Stream:
        return self._move_a_stripe() if number == stripes.METHOD else super().respond(store, serve, number)

    def send_raw(self, head: bytes, batches: Iterable[Iterable[wire.Bytes]]) -> None:
        self._connection.queue(MORE, 0, head)
        self._send(batches)

    def receive_raw(self, targets: Iterable[memoryview]) -> None:
        if self.finished:
            raise InvalidArgumentError("a request that says `raw` goes in a MORE frame")
        self._fill(targets)

    def move_in_stripes(
        self, pieces: Sequence[memoryview], count: int, offer: Callable[[Stripes], bytes], *, sending: bool
    ) -> None:
        (first, *others), name = stripes.split(pieces, count), secrets.token_bytes(16)
        transfer = _transfers[self.token, name] = _StripedTransfer(others, sending, self.waker())
        try:
            self.send_raw(offer(Stripes(transfer=name, count=count)), [first if sending else ()])
            self.replied_early = True
            if not sending:
                self.receive_raw(first)
            self._await_stripes(transfer)
        finally:
            del _transfers[self.token, name]
            transfer.end()

    def _await_stripes(self, transfer: _StripedTransfer) -> None:
        """A stripe that is moving has its own limit on silence. This applies the same to those that have not begun."""
        limit = self._connection.silence
        while transfer.unmoved:
            if transfer.failed:
                raise UnavailableError("a stripe of the transfer was cut off")
            unmoved, was_idle, started = transfer.unmoved, not transfer.moving, time.monotonic()
            self.sleep(limit)
            if was_idle and not transfer.moving and unmoved == transfer.unmoved and time.monotonic() >= started + limit:
                raise self._lost(BlockingIOError())

    def _move_a_stripe(self) -> wire.Stream:
        joining, connection, moved = wire.decode(Stripes, self.receive() or b""), self._connection, False
        transfer = _transfers.get((self.token, joining.transfer))
        if transfer is None or (part := transfer.claim(joining.index, connection)) is None:
            connection.shut_down()  # the client may be expecting raw bytes, and would take an ERROR for some
            raise UnavailableError("the transfer has ended")
        try:
            if transfer.sending:
                self._send([part])
            else:
                self._fill(part)
            moved = True
        except TensorholdError:
            connection.shut_down()  # more raw bytes may be on their way
            raise
        finally:
            transfer.release(connection, moved)
        yield from ()  # it has no response but the last
        return b""

    def _send(self, batches: Iterable[Iterable[wire.Bytes]]) -> None:
        connection = self._connection
        try:
            for batch in batches:
                connection.queue_raw(batch)
                connection.flush()
        except BaseException as error:
            connection.shut_down()  # no frame can follow, not even an ERROR, since the client expects more raw bytes
            connection.discard()
            if isinstance(error, OSError) and not isinstance(error, TensorholdError):
                raise self._lost(error) from None
            raise

    def _fill(self, targets: Iterable[memoryview]) -> None:
        try:
            self._connection.receive_raw(targets)
        except OSError as error:
            raise self._lost(error) from None
