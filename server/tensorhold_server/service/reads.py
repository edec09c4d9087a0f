"""The one read path: wait if asked, take a snapshot, check its version, and describe it."""

import time
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import TypeVar

from tensorhold._common.errors import DeadlineError, FailedPreconditionError, InvalidArgumentError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import spec_message
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import Allocator, Pool, References
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.fields import Ref
from tensorhold_server.store.registry import require
from tensorhold_server.store.value import Value

Found = TypeVar("Found")


_ARRAYS = pb.CopyToHostResponse.ARRAYS_FIELD_NUMBER


def current(store: ServerState, references: References, ref: Ref) -> Value:
    """A tensor's current value. Only the part that `ref` means, its data or its diff, is referenced."""
    return require(store.registry.snapshot_part(references, ref.name, ref.diff), ref.name, ref.if_version)


def read(store: ServerState, call: Call, ref: Ref) -> tuple[Value, Operand]:
    """As `current`, with that part as an operand."""
    value = current(store, call.references, ref)
    return value, operand_of(call.references, value, ref.diff)


def operand_of(references: References, value: Value, diff: bool) -> Operand:
    buffer = value.buffer(diff) or moves.zeros(references, value.data.pool, value.spec.nbytes, temporary=True)
    return Operand(value.spec, buffer)


def wait_for(
    store: ServerState, call: Call, prefixes: Collection[str], wait: pb.Wait, look: Callable[[], Found | None]
) -> Found:
    """Call `look` now, and after each commit under the prefixes, until it returns something other than None."""
    if (found := look()) is not None:
        return found
    timeout = wait.timeout_seconds if wait.HasField("timeout_seconds") else None
    if timeout is not None and not timeout >= 0:
        raise InvalidArgumentError(f"a timeout is a number of seconds from 0, not {timeout}")
    started = time.monotonic()
    with store.watches.subscribe(prefixes, call.waker()):
        while (found := look()) is None:
            left = None if timeout is None else started + timeout - time.monotonic()
            if left is not None and left <= 0:
                raise DeadlineError(f"no version after {wait.newer_than} came in time")
            sleep(store, call, left)
    return found


def sleep(store: ServerState, call: Call, timeout: float | None = None) -> None:
    if store.watches.closed:
        raise UnavailableError("the server is stopping")
    call.will_block()
    call.sleep(None if timeout is None else min(timeout, 86400))


@lru_cache(maxsize=4096)
def array_head(spec: Spec) -> bytes:
    """One entry of `arrays`, which has the same field number in a CopyToHostResponse and in a ReduceResponse."""
    return wire.nested(_ARRAYS, spec_message(make_spec(spec.dtype, spec.storage_shape)).SerializeToString())


def lending_pool(memory: Allocator, name: str) -> Pool:
    pool = memory.pool(name)
    if not pool.lends:
        raise FailedPreconditionError(f"the memory of {pool.device.name} cannot be lent. Ask for it on cpu")
    return pool
