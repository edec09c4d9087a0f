"""Coverage-guided fuzzing of all that reads a client's bytes, each beside an independent reading of them.

    python scripts/fuzz.py framing|handshake|chunks|scatter|layout|index|service|all [libFuzzer's options]

A target fails if it disagrees with its oracle, or raises anything but the error of a refusal.
"""

import hmac
import socket
import struct
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

import atheris
import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError

with atheris.instrument_imports(include=["tensorhold", "tensorhold_server"], enable_loader_override=False):
    import tensorhold as th
    from tensorhold._common import limits
    from tensorhold._common.protocol import framing, wire
    from tensorhold._common.protocol.messages import parse_index_message
    from tensorhold._common.tensor.index import select
    from tensorhold._common.tensor.layout import parse_layout
    from tensorhold._common.tensor.spec import make_spec
    from tensorhold._drivers.blocking import run
    from tensorhold.v1 import store_pb2, tensor_pb2
    from tensorhold_server.auth.tokens import Tokens
    from tensorhold_server.devices import open_devices
    from tensorhold_server.memory import Allocator
    from tensorhold_server.service import Call, ServerState, serve
    from tensorhold_server.settings import Settings
    from tensorhold_server.store.lifetimes import Lifetimes
    from tensorhold_server.store.registry import Registry
    from tensorhold_server.store.watches import Watches
    from tensorhold_server.transports.tickets import Tickets

Choices = atheris.FuzzedDataProvider

WORDS = ("a", "b", "c", "p/", "p/a", "", "NCHW", "NHWC", "NCHW4c", "CN", "NC", "C", "HW", "CAFFE", "MNN_C4", "cpu")
EDGES = (255, 256, 65536, 2**31 - 1, 2**32, 2**62, 2**63 - 1, -(2**31), -(2**63))


def fuzz_framing(data: bytes) -> None:
    expected, rest = [], data
    while len(rest) >= 8:
        kind, method, descriptors, length = struct.unpack_from("<BBHI", rest)
        if kind > 3 or descriptors or length > limits.MESSAGE_BYTES:
            expected.append("refused")
            break
        if len(rest) < 8 + length:
            break
        if kind != 3:
            expected.append((kind, method, rest[8 : 8 + length], []))
        rest = rest[8 + length :]

    framing._READ_BYTES = 1 + len(data) % 23  # so that reads end anywhere in a frame
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    line, found = framing.FramedConnection(ours, max_descriptors=4), []
    try:
        while True:
            kind, method, message, fds = line.receive()
            found.append((kind, method, bytes(message), fds))
    except th.InvalidArgumentError:
        found.append("refused")
    except ConnectionResetError:
        pass
    line.close()
    assert found == expected


def fuzz_handshake(data: bytes) -> None:
    """A real handshake, with the input XORed over it or after it. Only an unchanged one may be admitted."""
    tickets, (ours, theirs) = Tickets(), socket.socketpair()
    (ticket, key), nonce = tickets.issue(None), bytes(range(16))
    length, noise = min(255 - sum(data[:1]), 80), data[1:].ljust(80, b"\0")  # the first byte may cut it short

    def spoiled(message: bytes, start: int) -> bytes:
        return bytes(a ^ b for a, b in zip(message, noise[start:], strict=False))[: max(length - start, 0)]

    def client() -> None:
        with suppress(OSError):
            theirs.sendall(hello := spoiled(b"tnsrhld1" + ticket + nonce, 0))
            if len(hello) == 48 and (answer := theirs.recv(48, socket.MSG_WAITALL)):
                theirs.sendall(spoiled(hmac.digest(key, b"client" + nonce + answer[:16], "sha256"), 48))
                theirs.sendall(noise[80:] if length == 80 else b"")
            theirs.shutdown(socket.SHUT_WR)

    with ours, theirs:
        (peer := threading.Thread(target=client)).start()
        admitted = False
        with suppress(ConnectionError, th.AuthError):
            run(tickets.admit(framing.FramedConnection(ours, max_descriptors=0), Tokens()))
            admitted = True
        ours.shutdown(socket.SHUT_WR)
        peer.join()
        assert admitted == (length == 80 and not any(noise[:80]))
        assert not admitted or ours.recv(1 << 16) == noise[80:], "it read past the handshake"


def fuzz_chunks(data: bytes) -> None:
    wire._WORTH_NOT_COPYING = 1  # so that short inputs take the path of long ones
    kind = store_pb2.CopyFromHostRequest
    try:
        expected = kind.FromString(data)
    except DecodeError:
        expected = None
    try:
        found, bulk = wire.decode_with_data(kind, data)
    except th.InvalidArgumentError:
        assert expected is None
        return
    found.data = bytes(bulk)
    assert expected is not None
    assert found.SerializeToString(deterministic=True) == expected.SerializeToString(deterministic=True)


def fuzz_scatter(data: bytes) -> None:
    choose = Choices(data)
    arrays = [bytearray(choose.ConsumeIntInRange(0, 9)) for _ in range(choose.ConsumeIntInRange(0, 6))]
    chunks = [choose.ConsumeBytes(choose.ConsumeIntInRange(0, 20)) for _ in range(choose.ConsumeIntInRange(0, 6))]

    def write(array: memoryview, start: int, piece: memoryview) -> None:
        array[start : start + len(piece)] = piece

    writer = wire.ScatterWriter(list(map(memoryview, arrays)), write)
    try:
        for chunk in chunks:
            writer.feed(chunk)
        writer.finish()
    except th.InvalidArgumentError:
        assert sum(map(len, chunks)) != sum(map(len, arrays))
    else:
        assert b"".join(arrays) == b"".join(chunks)


def fuzz_layout(data: bytes) -> None:
    choose = Choices(data)
    like = choose.PickValueInList([*range(7), "NCHW", "CHW", "HW", "OIHW", "NWHC", "C"])
    text = choose.PickValueInList(["", "", *WORDS]) + choose.ConsumeUnicodeNoSurrogates(40)
    with suppress(th.InvalidArgumentError):
        layout = parse_layout(text, like)
        assert text.strip().isascii(), "a layout is written in ASCII"
        assert len(set(layout.axes)) == len(layout.axes) > 0
        assert bool(layout.split) == (0 < layout.block <= limits.BLOCK)
        assert parse_layout(str(layout), like) == layout
        spec = make_spec(np.dtype("uint8"), (1,) * len(layout.axes), layout)
        assert spec.nbytes == max(layout.block, 1)


def fuzz_index(data: bytes) -> None:
    choose = Choices(data)
    shape = tuple(choose.ConsumeIntInRange(0, 4) for _ in range(choose.ConsumeIntInRange(0, 4)))
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    message = fill(tensor_pb2.Index(), choose)
    try:
        index = parse_index_message(message, make_spec(array.dtype, shape))
        picked = select(shape, index)
    except (th.InvalidArgumentError, th.OutOfRangeError):
        return
    expected = array[index]
    assert picked.shape == expected.shape
    axes = [np.array(each, int) for each in picked.ranges]
    if picked.rows is not None:
        axes[0] = picked.rows.ravel()
    assert np.array_equal(array[np.ix_(*axes)].ravel(), expected.ravel())


class ScriptedCall(Call):
    lends = False

    def __init__(self, request: Any) -> None:
        super().__init__()
        self._requests = iter([request.SerializeToString()])

    def receive(self) -> bytes | None:
        return next(self._requests, None)

    def waker(self) -> Any:
        return lambda: None

    def sleep(self, timeout: float | None) -> None:
        raise th.UnavailableError("the client went away")


@cache
def small_store() -> ServerState:
    memory = Allocator(open_devices(["cpu"]), 1 << 20)
    registry = Registry(memory)
    return ServerState(Settings(), memory, registry, Watches(registry), Lifetimes(registry, 30))


def call(method: wire.Method, request: Any) -> None:
    for _ in wire.each(serve(small_store(), method, ScriptedCall(request))):
        pass


def fuzz_service(data: bytes) -> None:
    """Any request to any handler. The plain TensorholdError is what a fault inside the server becomes."""
    choose, store = Choices(data), small_store()
    with store.registry.write_lock((), "") as lock:
        lock.commit(dict.fromkeys(lock.group()))
    for name, shape, layout in (("a", (2, 3, 2, 2), "NCHW"), ("b", (1, 5, 2, 1), "NCHW4c"), ("c", (2, 0), "")):
        spec = tensor_pb2.TensorSpec(dtype=choose.ConsumeIntInRange(1, 19), shape=shape, layout=layout, text_length=2)
        call(wire.METHODS["Create"], store_pb2.CreateRequest(name=name, spec=spec, live=choose.ConsumeBool()))
    method = choose.PickValueInList(list(wire.METHODS.values()))
    try:
        call(method, fill(method.request(), choose))
    except th.TensorholdError as error:
        if type(error) is th.TensorholdError:
            raise


def fill(message: Any, choose: Choices) -> Any:
    """Set some fields. Raw bytes would seldom be a message at all."""
    for field in message.DESCRIPTOR.fields:
        if not choose.ConsumeBool():
            continue
        present = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            present[choose.PickValueInList(list(WORDS))] = choose.ConsumeUnicodeNoSurrogates(4)
        elif field.is_repeated:
            for _ in range(choose.ConsumeIntInRange(1, 5)):
                fill(present.add(), choose) if field.message_type else present.append(scalar(field, choose))
        elif field.message_type:
            fill(present, choose).SetInParent()
        else:
            setattr(message, field.name, scalar(field, choose))
    return message


def scalar(field: Field, choose: Choices) -> Any:
    if field.type == Field.TYPE_STRING:
        return choose.PickValueInList(list(WORDS))
    if field.type == Field.TYPE_BYTES:
        return choose.ConsumeBytes(choose.ConsumeIntInRange(0, 48))
    if field.type == Field.TYPE_BOOL:
        return True
    if field.type == Field.TYPE_DOUBLE:
        return choose.PickValueInList([0.0, 1.0, -0.5, 1e-320, 1e19, 1e308, np.inf, -np.inf, np.nan])
    if field.type == Field.TYPE_ENUM:
        return choose.ConsumeIntInRange(0, len(field.enum_type.values))
    number = choose.PickValueInList([*range(6), *range(-5, 4), *EDGES])
    bits = 32 if field.cpp_type in (Field.CPPTYPE_INT32, Field.CPPTYPE_UINT32) else 64
    if field.cpp_type in (Field.CPPTYPE_UINT32, Field.CPPTYPE_UINT64):
        return number % (1 << bits)
    return max(-(1 << bits - 1), min(number, (1 << bits - 1) - 1))


TARGETS = {
    "framing": fuzz_framing,
    "handshake": fuzz_handshake,
    "chunks": fuzz_chunks,
    "scatter": fuzz_scatter,
    "layout": fuzz_layout,
    "index": fuzz_index,
    "service": fuzz_service,
}


def fuzz_all(data: bytes) -> None:
    list(TARGETS.values())[sum(data[:1]) % len(TARGETS)](data[1:])


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in (*TARGETS, "all"):
        sys.exit(__doc__)
    atheris.Setup([sys.argv[0], *sys.argv[2:]], atheris.instrument_func(TARGETS.get(sys.argv[1], fuzz_all)))
    atheris.Fuzz()
