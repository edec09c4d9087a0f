"""The checksum of a buffer's bytes, by which a checkpoint sees that a view has written a live tensor."""

from xxhash import xxh3_64

from tensorhold_server.engine.transfers import read_chunks
from tensorhold_server.memory import Buffer


def of_buffer(buffer: Buffer, header: bytes = b"") -> int:
    total = xxh3_64(header)
    for chunk in read_chunks(buffer):
        total.update(chunk)
    return total.intdigest()
