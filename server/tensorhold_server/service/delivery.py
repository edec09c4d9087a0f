"""How the arrays of a read reach the client: in messages, raw, as a loan, or through a staging ring."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from tensorhold._common.protocol import stripes, wire
from tensorhold._common.tensor.dtypes import Array
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Loan
from tensorhold_server.devices.base import Device, Span
from tensorhold_server.engine import transfers
from tensorhold_server.engine.results import Result
from tensorhold_server.memory import Buffer, Pool, References, loans
from tensorhold_server.service import staging_rings
from tensorhold_server.service.call import Call

Item: TypeAlias = Buffer | Result

_PIECE_BYTES, _SPARING_PIECE_BYTES = 8 << 20, 1 << 20  # the latter where the device is nearly full
_LOAN = pb.CopyToHostResponse.LOAN_FIELD_NUMBER
_RAW = pb.CopyToHostResponse(raw=True).SerializeToString()


def lend(call: Call, heads: list[bytes], buffers: Sequence[Buffer], shared: Collection[Buffer]) -> wire.Stream:
    """Lend buffers as views, those in `shared` for writing. `heads` are the serialized messages that describe them."""
    return _lending(heads, partial(loans.lend_views, buffers, call.fds, shared, to=call.peer()))


def deliver(call: Call, heads: list[bytes], items: Sequence[Item]) -> wire.Stream:
    """Send arrays for the client to keep. On the same host it copies large ones out of a loan or a staging ring.

    Results are computed whole where there is room to spare, and otherwise a piece at a time as they are sent.
    """
    buffers: list[Buffer] = []
    results: dict[Pool, list[Result]] = {}
    for item in items:
        if isinstance(item, Buffer):
            buffers.append(item)
        else:
            results.setdefault(item.pool, []).append(item)
    if results:
        if not all(map(_is_made_whole, results.values())):
            return _in_pieces(call, heads, items, {pool: _scratch_bytes(pool, each) for pool, each in results.items()})
        buffers = _computed(call.references, items, results)
    nbytes = wire.total_bytes(buffers)
    if nbytes <= (wire.LEND_ABOVE if call.lends else wire.RAW_ABOVE if call.carries_raw else math.inf):
        return wire.stream(heads, _chunks(buffers, {}), nbytes)
    if not all(buffer.slab.host is not None for buffer in buffers):
        return _in_pieces(call, heads, buffers, {})
    if call.lends:
        return _lending(heads, partial(loans.lend, buffers, call.fds, temporary=True, to=call.peer()))
    if (count := stripes.worth_using(nbytes, call.stripes)) > 1:
        return _striped(call, heads, list(_chunks(buffers, {})), count)
    return _raw(call, heads, [_chunks(buffers, {})])


def _computed(references: References, items: Sequence[Item], results: Mapping[Pool, list[Result]]) -> list[Buffer]:
    """The items as buffers, with each of the `results` computed whole."""
    scratch: dict[Pool, Iterator[Buffer]] = {}
    for pool in sorted(results, key=_scratch_order):
        sizes = [spec.nbytes for result in results[pool] for spec in result.specs]
        scratch[pool] = iter(references.scratch(pool, sizes))
    buffers: list[Buffer] = []
    for item in items:
        if isinstance(item, Buffer):
            buffers.append(item)
        else:
            buffers += (outputs := list(itertools.islice(scratch[item.pool], len(item.specs))))
            item.write(outputs)
    return buffers


def _is_made_whole(results: Sequence[Result]) -> bool:
    """Computing results whole is faster than in pieces, but must not take room that a write may want."""
    pool, nbytes = results[0].pool, wire.total_bytes(results)
    return pool.used + nbytes <= pool.limit // 2 or nbytes <= _scratch_bytes(pool, results)


def _scratch_bytes(pool: Pool, results: Sequence[Result]) -> int:
    return max(_piece_bytes(pool), *(result.least_scratch for result in results))


def _piece_bytes(pool: Pool) -> int:
    return _PIECE_BYTES if pool.limit - pool.used >= 4 * _PIECE_BYTES else _SPARING_PIECE_BYTES


def _scratch_order(pool: Pool) -> tuple[bool, str]:
    """All readers take scratch memory from the devices in this order, host last, so that no two deadlock over it."""
    return pool.device.name == "cpu", pool.device.name


def _in_pieces(call: Call, heads: list[bytes], items: Sequence[Item], needs: Mapping[Pool, int]) -> wire.Stream:
    """Send the items a piece at a time. `needs` is the scratch memory to take on each device that computes results."""
    references, host, nbytes = call.references, call.references.memory.host, wire.total_bytes(items)
    sizes = {pool: [need] for pool, need in needs.items()}
    ring = staging_rings.plan(nbytes, host) if call.lends else staging_rings.plan(nbytes, host).with_one_slot()
    if staged := call.lends or call.carries_raw:
        sizes.setdefault(host, []).append(ring.nbytes)
    taken = {pool: references.scratch(pool, sizes[pool]) for pool in sorted(sizes, key=_scratch_order)}
    scratch = {pool: taken[pool][0] for pool in needs}
    if not staged:
        return wire.stream(heads, _chunks(items, scratch), nbytes)
    memory, devices, spans = taken[host][-1], {item.device for item in items}, _spans(items, scratch)
    if call.carries_raw:
        return _raw(call, heads, ([slot.data] for slot in _filled(ring.private_slots(memory, devices), spans)))

    def through_the_ring() -> wire.Stream:
        yield from heads[:-1]
        for _ in _filled(ring.slots(call, memory, devices, partial(_with_loan, heads[-1]), filling=True), spans):
            pass  # asking for the next slot hands this one over
        return b""

    return through_the_ring()


def _spans(items: Iterable[Item], scratch: Mapping[Pool, Buffer]) -> Iterator[tuple[Device, Span]]:
    for item in items:
        for span in (item,) if isinstance(item, Buffer) else item.pieces(scratch[item.pool]):
            yield item.device, span


def _filled(slots: Iterable[Array], spans: Iterator[tuple[Device, Span]]) -> Iterator[Array]:
    left = 0
    for whole in slots:
        slot = whole
        while len(slot):
            while not left:
                device, span = next(spans)
                left = span.nbytes
            count = min(left, len(slot))
            device.read(span, span.nbytes - left, slot[:count])
            slot, left = slot[count:], left - count
        yield whole


def _chunks(items: Iterable[Item], scratch: Mapping[Pool, Buffer]) -> Iterator[memoryview]:
    for item in items:
        step = _piece_bytes(item.pool)
        if isinstance(item, Buffer):
            yield from transfers.read_chunks(item, step)
        else:  # one message may take several pieces, and each piece overwrites the one before, so they are copied
            for piece in item.pieces(scratch[item.pool]):
                yield from transfers.copied_chunks(item.device, piece, step)


def _raw(call: Call, heads: list[bytes], batches: Iterable[Iterable[wire.Bytes]]) -> wire.Stream:
    yield from heads[:-1]
    call.send_raw(heads[-1] + _RAW, batches)
    return b""


def _striped(call: Call, heads: list[bytes], pieces: Sequence[memoryview], count: int) -> wire.Stream:
    def offer(offered: pb.Stripes) -> bytes:
        return heads[-1] + pb.CopyToHostResponse(raw=True, stripes=offered).SerializeToString()

    yield from heads[:-1]
    call.move_in_stripes(pieces, count, offer, sending=True)
    return b""


def _lending(heads: list[bytes], make: Callable[[], Loan]) -> wire.Stream:
    yield from heads[:-1]
    return _with_loan(heads[-1], make())


def _with_loan(head: bytes, loan: Loan) -> bytes:
    return head + wire.nested(_LOAN, loan.SerializeToString())
