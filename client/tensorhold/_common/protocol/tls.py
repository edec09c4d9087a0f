"""Frames within TLS.

OpenSSL works on buffers in memory, and the socket stays a plain one. So many records share a system call, and the
socket can be shut down from another thread, after which an `ssl.SSLSocket` would try to write in the clear.
"""

import socket
import ssl
from contextlib import suppress
from typing import Any

from tensorhold._common.protocol.framing import FramedConnection, consume
from tensorhold._common.protocol.wire import Bytes

_BATCH_BYTES = 256 << 10  # encrypted or read at a time, which stays in the CPU's cache
_RECORD_BYTES = 16 << 10


class TlsConnection(FramedConnection):
    def __init__(self, connection: socket.socket, context: ssl.SSLContext, **options: Any) -> None:
        super().__init__(connection, **options)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_server)
        self._ciphertext = memoryview(b"")  # that the socket has not yet taken

    def handshake(self) -> bool:
        """Take what has come of the handshake. Returns whether it is complete. Either way, `write` comes next."""
        with suppress(BlockingIOError):
            self._fetch(_RECORD_BYTES)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def peer_certificate(self) -> bytes:
        return self._tls.getpeercert(binary_form=True) or b""

    def write(self) -> bool:
        while self._ciphertext or self._encrypt():
            try:
                self._ciphertext = self._ciphertext[self.socket.send(self._ciphertext, self._no_signal) :]
            except BlockingIOError:
                return False
        return True

    @property
    def within_frame(self) -> bool:
        return super().within_frame or self._is_buffered()

    def has_data(self) -> bool:
        return self._is_buffered() or super().has_data()

    def _is_buffered(self) -> bool:
        """Whether bytes have left the socket, and so cannot be polled for, but have not been returned yet."""
        return bool(self._incoming.pending or self._tls.pending())

    def _encrypt(self) -> bool:
        pieces: list[Bytes] = []
        room = _BATCH_BYTES
        for piece in self._unsent:
            pieces.append(piece[:room])
            if (room := room - len(pieces[-1])) == 0:
                break
        if room < _BATCH_BYTES:
            self._tls.write(pieces[0] if len(pieces) == 1 else b"".join(pieces))
        consume(self._unsent, _BATCH_BYTES - room)
        self._ciphertext = memoryview(self._outgoing.read())
        return bool(self._ciphertext)

    def _fetch(self, nbytes: int) -> None:
        if not (data := self.socket.recv(nbytes)):
            raise ConnectionResetError("the other side closed the connection")
        self._incoming.write(data)

    def _read_some(self) -> bytes:
        if not self._is_buffered():
            self._fetch(4 * _RECORD_BYTES)
        try:
            return self._tls.read(_RECORD_BYTES)
        except ssl.SSLWantReadError:
            raise BlockingIOError from None

    def _read_into(self, targets: list[memoryview]) -> int:
        if not self._is_buffered():
            self._fetch(min(sum(map(len, targets)) + 256, _BATCH_BYTES))
        read: Any = self._tls.read  # given a buffer, it returns a count
        total = 0
        try:
            for target in targets:
                while target:
                    if not (count := read(len(target), target)):
                        return total
                    target, total = target[count:], total + count
        except ssl.SSLWantReadError:
            if not total:
                raise BlockingIOError from None
        return total
