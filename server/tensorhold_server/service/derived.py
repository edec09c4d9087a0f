"""Storing the result of an operation on one tensor under a name of its own, as a request's `into` asks."""

import time
from typing import Self

from google.protobuf.message import Message

from tensorhold._common.protocol.messages import if_version
from tensorhold.v1.tensor_pb2 import Target
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.persistence import LoggedOperation
from tensorhold_server.service import reads, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.fields import Ref, parse_attributes, result_name
from tensorhold_server.store.value import Value


class DerivedWrite:
    """Within a `with` of this, compute a result from `operand` and pass it to `commit`.

    The target's write lock is taken before the source is read, for three reasons. If the source is also the target, no
    other write may be lost. A client that gives up on a nameless result may delete it at once, and that delete must
    come after this commit. And the lock's holder may be waiting for the source's readers to finish.
    """

    __slots__ = ("_call", "_lock", "_ref", "_source", "_started", "_store", "_target", "name", "operand")

    def __init__(self, store: ServerState, call: Call, source: Ref, target: Target) -> None:
        self._store, self._call, self._ref, self._target = store, call, source, target
        self.name = result_name(target)
        parse_attributes(call, target)  # to refuse invalid ones before any work is done

    def __enter__(self) -> Self:
        self._lock = self._store.registry.write_lock((self.name,), None, self._call)
        try:
            self._lock.get(self.name, if_version(self._target))
            self._source, self.operand = reads.read(self._store, self._call, self._ref)
        except BaseException:
            self._lock.release()
            raise
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def commit(self, result: Operand, request: Message | None = None) -> Value:
        """Give the `request` if a restart can run it again. The log may then hold it in place of the result's bytes."""
        store, call, source = self._store, self._call, self._source
        spec, buffer = result
        if source.live and buffer is self.operand.buffer:
            buffer = moves.clone(call.references, buffer)
        value = Value(spec, buffer, None, parse_attributes(call, self._target))
        if request is None or source.live or buffer is self.operand.buffer:
            writes.commit(store, call, self._lock, {self.name: value})
        else:
            operation = LoggedOperation.of(request, self.name, False, self.operand)
            writes.commit_result(store, call, self._lock, value, operation, time.perf_counter() - self._started)
        return value
