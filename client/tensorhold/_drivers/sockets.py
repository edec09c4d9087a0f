"""A framed connection's blocking methods, as operations."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tensorhold._common.protocol.framing import FramedConnection
from tensorhold._drivers.effects import Readable, Writable

if TYPE_CHECKING:
    from tensorhold._common.protocol.tls import TlsConnection


async def flush(connection: FramedConnection) -> None:
    while not connection.write():
        await Writable(connection)


async def receive_raw(connection: FramedConnection, targets: Iterable[memoryview]) -> None:
    connection.expect_raw(targets)
    while connection.expects_raw:
        await Readable(connection)
        connection.read()


async def exchange_raw(connection: FramedConnection, message: bytes, answer_bytes: int) -> bytes:
    """Send some bytes, and then read exactly that many."""
    connection.queue_raw([message])
    await flush(connection)
    await receive_raw(connection, [answer := memoryview(bytearray(answer_bytes))])
    return bytes(answer)


async def begin_tls(connection: "TlsConnection") -> None:
    while not connection.handshake():
        await flush(connection)
        await Readable(connection)
    await flush(connection)
