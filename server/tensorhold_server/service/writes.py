"""The one write path: validate, allocate and stage; then, under a claim, check the version and commit."""

from collections.abc import Callable
from typing import TypeAlias

from tensorhold._shared.errors import OutOfMemoryError
from tensorhold._shared.messages import UNNAMED, if_version
from tensorhold.v1.tensor_pb2 import Target, TensorInfo
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.engine.patches import Patch
from tensorhold_server.memory import Buffer
from tensorhold_server.registry import Claim, require
from tensorhold_server.service.call import Call, Store
from tensorhold_server.service.fields import Ref, describe, parse_attributes, result_name
from tensorhold_server.service.reads import operand_of, read
from tensorhold_server.value import Value

Make: TypeAlias = Callable[[Operand, bool], Operand]
"""Gives a tensor's new form. The flag says that the operand is the diff, following its tensor."""


def derive(store: Store, call: Call, ref: Ref, target: Target, make: Callable[[Operand], Operand]) -> TensorInfo:
    """Store what `make` gives for one tensor as a new value."""
    name = result_name(target)
    parse_attributes(call, target)  # refuse bad ones before the work

    def made(source: Value, operand: Operand) -> Value:
        spec, buffer = make(operand)
        if source.live and buffer is operand.buffer:
            buffer = moves.clone(call.pins, buffer)
        return Value(spec, buffer, None, parse_attributes(call, target))

    # From its own name, no write may come between. For an unlisted one, a client that gave up may delete it.
    value = None if name == ref.name or name.startswith(UNNAMED) else made(*read(store, call, ref))
    with store.registry.claim((name,)) as claim:
        claim.get(name, if_version(target))
        value = value or made(*read(store, call, ref))
        claim.commit({name: value})
    return describe(name, value)


def rewrite(store: Store, ref: Ref, change: Callable[[Claim, Value], Value]) -> TensorInfo:
    """Commit the successor that `change` gives, with no other write to the name in between."""
    with store.registry.claim((ref.name,)) as claim:
        value = change(claim, require(claim.get(ref.name), ref.name, ref.if_version))
        claim.commit({ref.name: value})
    return describe(ref.name, value)


def with_storage(store: Store, call: Call, ref: Ref) -> Ref:
    """Give a live tensor a real diff if `ref` means that, since a loan of passing zeros would lose its writes."""

    def with_diff(_: Claim, value: Value) -> Value:
        return with_buffer(value, True, value.diff or moves.zeros(call.pins, value.data.pool, value.spec.nbytes))

    if ref.diff and (value := store.registry.peek(ref.name)) and value.live and value.diff is None:
        version = rewrite(store, ref, with_diff).version
        return ref if ref.if_version is None else ref._replace(if_version=version)
    return ref


def patched(call: Call, claim: Claim, ref: Ref, value: Value, patch: Patch) -> Value:
    """Run the patch: in place if nobody else can see the buffer, else on a copy. Commit straight after."""
    buffer = value.buffer(ref.diff)
    if buffer is None:
        buffer = moves.zeros(call.pins, value.data.pool, value.spec.nbytes)
    elif not value.live and not claim.seize(ref.name, buffer):
        try:
            buffer = moves.clone(call.pins, buffer)
        except OutOfMemoryError:
            if not claim.seize(ref.name, buffer):  # the save that pinned it may have ended meanwhile
                raise
    buffer.device.map(patch.plan, patch.src or buffer, buffer)
    call.pins.memory.written(buffer)
    return with_buffer(value, ref.diff, buffer)


def with_buffer(value: Value, diff: bool, buffer: Buffer) -> Value:
    data, gradient = (value.data, buffer) if diff else (buffer, value.diff)
    return value.successor(value.spec, data, gradient)


def following(call: Call, value: Value, make: Make) -> Value:
    """The successor whose data and diff are both what `make` gives."""
    spec, data = make(operand_of(call.pins, value, False), False)
    return value.successor(spec, data, value.diff and make(Operand(value.spec, value.diff), True).buffer)
