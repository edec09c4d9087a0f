"""The one write path: validate, allocate and stage; then, under a write lock, check the version and commit."""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import TypeAlias

from tensorhold._common.errors import OutOfMemoryError
from tensorhold_server.engine import moves
from tensorhold_server.engine.patches import Patch
from tensorhold_server.memory import Buffer, References
from tensorhold_server.persistence import LoggedOperation, Overwrite
from tensorhold_server.plan.map import MapPlan
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.fields import Ref
from tensorhold_server.store.registry import Changes, WriteLock, require
from tensorhold_server.store.value import Value

_COPY_BYTES_A_SECOND = 5e9
_MOST_SECONDS_TO_SPARE_A_COPY = 0.1
_MOST_SECONDS_FOR_READS = 120.0  # a client that was stopped in the middle of a read may never end it
_POLL_SECONDS = 0.005

Preserve: TypeAlias = Callable[[Buffer, MapPlan], None]
"""Called before a plan writes a buffer in place, so that a checkpoint can keep what it has yet to save."""


def commit(
    store: ServerState,
    call: Call,
    lock: WriteLock,
    changes: Changes,
    zeros: Collection[Buffer] = (),
    overwrite: Overwrite | None = None,
) -> int:
    """Commit the changes. `serve` waits for the disk before it answers the call.

    The log does not store the bytes of the buffers in `zeros`, which must hold only zeros. A write that changes live
    tensors' bytes gives that step as `overwrite`, so that a full disk refuses it while it has changed nothing.
    """
    if store.disk is None:
        if overwrite:
            overwrite.run()
        return lock.commit(changes)
    version, call.unsynced = store.disk.commit(call.references, lock, changes, zeros, overwrite)
    return version


def commit_result(
    store: ServerState, call: Call, lock: WriteLock, value: Value, operation: LoggedOperation, seconds: float
) -> None:
    """Commit the value that an operation took `seconds` to compute. The log holds the operation, and no new bytes."""
    if store.disk is None or not value.attributes.persists or all(buffer.names for buffer in value.buffers):
        commit(store, call, lock, {operation.name: value})
    else:
        call.unsynced = store.disk.commit_result(call.references, lock, operation, value, seconds)


def lock_to_rewrite(store: ServerState, call: Call, ref: Ref, source: Ref | None = None) -> WriteLock:
    """Lock the name and any `source`, so that no other write comes between reading them and committing."""
    return store.registry.write_lock((ref.name, source.name) if source else (ref.name,), None, call)


def locked_value(references: References, lock: WriteLock, ref: Ref) -> Value:
    """A locked name's value. Its buffers are retained: they cannot move, but may still be written in place."""
    value = require(lock.get(ref.name), ref.name, ref.if_version)
    references.retain(value.buffers)
    return value


def with_storage(store: ServerState, call: Call, ref: Ref) -> Ref:
    """Give a live tensor a real diff if `ref` means that, since a loan of temporary zeros would lose its writes."""
    if ref.diff and (value := store.registry.peek(ref.name)) and value.live and value.diff is None:
        with lock_to_rewrite(store, call, ref) as lock:
            value = locked_value(call.references, lock, ref)
            if value.diff is None:
                diff = moves.zeros(call.references, value.data.pool, value.spec.nbytes)
                commit(store, call, lock, {ref.name: (value := with_buffer(value, True, diff))}, (diff,))
        return ref if ref.if_version is None else ref._replace(if_version=value.version)
    return ref


def patched(
    references: References, lock: WriteLock, ref: Ref, value: Value, patch: Patch, preserve: Preserve | None
) -> Value:
    """Run the patch, and return the tensor's next value. The caller must commit that at once.

    It runs in place if nobody else can see the buffer, and otherwise on a copy.
    """
    buffer = old = value.buffer(ref.diff)
    if preserve and old and old.names == 1:
        preserve(old, patch.plan)  # This may be slow, so do it before readers are blocked
    if buffer is None:
        buffer = moves.zeros(references, value.data.pool, value.spec.nbytes)
    elif not value.live:
        buffer = exclusive_or_copied(references, lock, ref.name, buffer, partial(moves.clone, references, buffer))
    if buffer is old:
        if preserve:
            # Again, in case the first call was skipped since another name shared the buffer.
            preserve(buffer, patch.plan)
        lock.confirm()
    buffer.device.map(patch.plan, patch.src or buffer, buffer)
    references.memory.written(buffer)
    return with_buffer(value, ref.diff, buffer)


def exclusive_or_copied(
    references: References,
    lock: WriteLock,
    name: str,
    buffer: Buffer,
    copy: Callable[[], Buffer],
    *,
    despite_views: bool = False,
) -> Buffer:
    """The buffer itself if nobody else can see it, and else `copy()`. With no room for that, wait for reads to end.

    Reads that overlap might never leave a gap, so from time to time new ones are held up. They are held for an
    eighth of the time that the write has waited, and then let through for three times as long.
    """
    started = time.monotonic()
    hold = min(buffer.nbytes / _COPY_BYTES_A_SECOND, _MOST_SECONDS_TO_SPARE_A_COPY)
    while not lock.make_exclusive(name, buffer, hold, despite_views=despite_views):
        try:
            return copy()
        except OutOfMemoryError as error:
            waited = time.monotonic() - started
            if obstacle := _lasting_obstacle(references, buffer, waited, despite_views):
                raise OutOfMemoryError(f"{obstacle}, so it must be copied first, but {error}") from None
        until = time.monotonic() + 3 * hold
        while references.memory.holders(buffer).reads and time.monotonic() < until:
            lock.caller.check()
            time.sleep(_POLL_SECONDS)
        hold = max(waited / 8, _POLL_SECONDS)
    return buffer


def _lasting_obstacle(references: References, buffer: Buffer, waited: float, despite_views: bool) -> str | None:
    holders = references.memory.holders(buffer)
    if holders.views and not despite_views:
        return "a view of it is open, which must not change"
    if holders.names:
        return "it shares its memory with another name or a release, or between its data and its diff"
    return f"a read of it has not ended in {waited:.0f} s" if waited > _MOST_SECONDS_FOR_READS else None


def with_buffer(value: Value, diff: bool, buffer: Buffer) -> Value:
    data, gradient = (value.data, buffer) if diff else (buffer, value.diff)
    return value.successor(value.spec, data, gradient)
