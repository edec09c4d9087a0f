"""Reduce: a statistic along some axes, sent to the client or stored under a name."""

import math
from collections.abc import Callable

from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import OPS
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, results
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import References
from tensorhold_server.plan.reduce import ReducePlan, plan_reduce
from tensorhold_server.service import delivery, reads, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.fields import Ref, parse_axes, parse_ref


def reduce(store: ServerState, call: Call, request: pb.ReduceRequest) -> wire.Stream:
    ref = parse_ref(request.tensor)

    def planned(spec: Spec) -> ReducePlan:
        if request.op not in OPS:
            raise InvalidArgumentError(f"op {request.op} is not one of the ReduceOp values")
        if not math.isfinite(request.ddof) or (request.ddof and OPS[request.op] not in ("var", "std")):
            raise InvalidArgumentError(f"ddof is a finite number for var and std, not {request.ddof} for this op")
        axes = parse_axes(spec, request.axes) if request.HasField("axes") else None
        return plan_reduce(spec, OPS[request.op], axes, request.keepdims, request.ddof)

    def make(src: Operand) -> Operand:
        if request.op == pb.REDUCE_OP_STATS:
            raise InvalidArgumentError("stats gives six arrays, which one name cannot hold")
        return moves.reduce(call.references, src.buffer, planned(src.spec))[0]

    with attempt("reduce", ref.name):
        if request.HasField("into"):
            tensor = writes.derive(store, call, ref, request.into, make)
            return wire.stream([pb.ReduceResponse(tensors=[tensor]).SerializeToString()], (), 0)
        return _download(store, call, ref, planned)


def _download(store: ServerState, call: Call, ref: Ref, planned: Callable[[Spec], ReducePlan]) -> wire.Stream:
    with References(store.memory) as both:  # only the part that is reduced stays referenced
        value = reads.current(store, both, ref)
        plan = planned(value.spec)
        if (buffer := value.buffer(ref.diff)) is None and value.spec.size:
            result = results.of_zeros(store.memory.host, plan)
        else:
            call.references.add((buffer := buffer or value.data,))
            result = results.Reduced(buffer, plan)
    head = reads.tensor_head(ref.name, value) + b"".join(map(reads.array_head, plan.results))
    return delivery.compute_and_deliver(call, [head], [result])
