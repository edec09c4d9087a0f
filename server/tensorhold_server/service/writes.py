"""The one write path: validate, allocate and stage; then, under a claim, check the version and commit."""

import time
from collections.abc import Callable
from functools import partial

from tensorhold._shared.errors import OutOfMemoryError
from tensorhold._shared.messages import if_version
from tensorhold.v1.tensor_pb2 import Target, TensorInfo
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.engine.patches import Patch
from tensorhold_server.memory import Buffer, Pins
from tensorhold_server.registry import Claim, require
from tensorhold_server.service.call import Call, Store
from tensorhold_server.service.fields import Ref, describe, parse_attributes, result_name
from tensorhold_server.service.reads import read
from tensorhold_server.value import Value

_COPY_BYTES_A_SECOND = 5e9
_MOST_SECONDS_TO_SPARE_A_COPY = 0.1
_MOST_SECONDS_FOR_READS = 120.0  # a client that was stopped in the middle of a read may never end it
_POLL_SECONDS = 0.005


def derive(store: Store, call: Call, ref: Ref, target: Target, make: Callable[[Operand], Operand]) -> TensorInfo:
    """Store what `make` gives for one tensor as a new value."""
    name = result_name(target)
    parse_attributes(call, target)  # refuse bad ones before the work

    # Read under the claim. The source may be the target, and a client that gives up on a nameless result may
    # delete it straight away. Nor may a pin be held while waiting for a claim, whose holder may wait for that pin.
    with store.registry.claim((name,), None, call) as claim:
        claim.get(name, if_version(target))
        source, operand = read(store, call, ref)
        spec, buffer = make(operand)
        if source.live and buffer is operand.buffer:
            buffer = moves.clone(call.pins, buffer)
        value = Value(spec, buffer, None, parse_attributes(call, target))
        claim.commit({name: value})
    return describe(name, value)


def rewrite(
    store: Store, call: Call, ref: Ref, change: Callable[[Claim, Value], Value], source: Ref | None = None
) -> TensorInfo:
    """Commit the successor that `change` gives, with no other write to the name, or to `source`, in between."""
    with store.registry.claim((ref.name, source.name) if source else (ref.name,), None, call) as claim:
        value = change(claim, claimed(call.pins, claim, ref))
        claim.commit({ref.name: value})
    return describe(ref.name, value)


def claimed(pins: Pins, claim: Claim, ref: Ref) -> Value:
    """A claimed name's value, to work on. Its buffers stay where they lie, and no write counts this as a read."""
    value = require(claim.get(ref.name), ref.name, ref.if_version)
    pins.retain(value.buffers)
    return value


def with_storage(store: Store, call: Call, ref: Ref) -> Ref:
    """Give a live tensor a real diff if `ref` means that, since a loan of passing zeros would lose its writes."""

    def with_diff(_: Claim, value: Value) -> Value:
        return with_buffer(value, True, value.diff or moves.zeros(call.pins, value.data.pool, value.spec.nbytes))

    if ref.diff and (value := store.registry.peek(ref.name)) and value.live and value.diff is None:
        version = rewrite(store, call, ref, with_diff).version
        return ref if ref.if_version is None else ref._replace(if_version=version)
    return ref


def patched(pins: Pins, claim: Claim, ref: Ref, value: Value, patch: Patch) -> Value:
    """Run the patch: in place if nobody else can see the buffer, else on a copy. Commit straight after."""
    buffer = old = value.buffer(ref.diff)
    if buffer is None:
        buffer = moves.zeros(pins, value.data.pool, value.spec.nbytes)
    elif not value.live:
        buffer = seized_or_copied(pins, claim, ref.name, buffer, partial(moves.clone, pins, buffer))
    if buffer is old:
        claim.confirm()
    buffer.device.map(patch.plan, patch.src or buffer, buffer)
    pins.memory.written(buffer)
    return with_buffer(value, ref.diff, buffer)


def seized_or_copied(pins: Pins, claim: Claim, name: str, buffer: Buffer, copy: Callable[[], Buffer]) -> Buffer:
    """The buffer itself if nobody else can see it, and else `copy()`. With no room for that, wait for reads to end.

    Reads that overlap might never leave a gap, so from time to time new ones are held up. They are held for an
    eighth of the time that the write has waited, and then let through for three times as long.
    """
    started = time.monotonic()
    hold = min(buffer.nbytes / _COPY_BYTES_A_SECOND, _MOST_SECONDS_TO_SPARE_A_COPY)
    while not claim.seize(name, buffer, hold):
        try:
            return copy()
        except OutOfMemoryError as error:
            waited = time.monotonic() - started
            if obstacle := _lasting_obstacle(pins, buffer, waited):
                raise OutOfMemoryError(f"{obstacle}, so it must be copied first, but {error}") from None
        until = time.monotonic() + 3 * hold
        while pins.memory.holders(buffer).reads and time.monotonic() < until:
            claim.caller.check()
            time.sleep(_POLL_SECONDS)
        hold = max(waited / 8, _POLL_SECONDS)
    return buffer


def _lasting_obstacle(pins: Pins, buffer: Buffer, waited: float) -> str | None:
    holders = pins.memory.holders(buffer)
    if holders.views:
        return "a view of it is open, which must not change"
    if holders.names:
        return "it shares its memory with another name, or between its data and its diff"
    return f"a read of it has not ended in {waited:.0f} s" if waited > _MOST_SECONDS_FOR_READS else None


def with_buffer(value: Value, diff: bool, buffer: Buffer) -> Value:
    data, gradient = (value.data, buffer) if diff else (buffer, value.diff)
    return value.successor(value.spec, data, gradient)
