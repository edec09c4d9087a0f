"""Reduce: a statistic along some axes, sent to the client or stored under a name."""

import math

from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import OPS
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves, results
from tensorhold_server.plan.reduce import ReducePlan, plan_reduce
from tensorhold_server.service import delivery, reads
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.derived import DerivedWrite
from tensorhold_server.service.fields import describe, parse_axes, parse_ref

_TENSORS = pb.ReduceResponse.TENSORS_FIELD_NUMBER


def reduce(store: ServerState, call: Call, request: pb.ReduceRequest) -> wire.Stream:
    ref, references = parse_ref(request.tensor), call.references
    with attempt("reduce", ref.name):
        if request.HasField("into"):
            if request.op == pb.REDUCE_OP_STATS:
                raise InvalidArgumentError("stats gives six arrays, which one name cannot hold")
            with DerivedWrite(store, call, ref, request.into) as write:
                spec, buffer = write.operand
                value = write.commit(moves.reduce(references, buffer, _plan(request, spec))[0])
            return wire.stream([describe(_TENSORS, write.name, value)], (), 0)
        value = reads.current(store, references, ref)
        plan = _plan(request, value.spec)
        if ref.diff and value.diff is None and value.spec.size:
            result = results.of_zeros(store.memory.host, plan)
        else:
            result = results.Reduced(reads.operand_of(references, value, ref.diff).buffer, plan)
        head = describe(_TENSORS, ref.name, value) + b"".join(map(reads.array_head, plan.results))
        return delivery.deliver(call, [head], [result])


def _plan(request: pb.ReduceRequest, spec: Spec) -> ReducePlan:
    if request.op not in OPS:
        raise InvalidArgumentError(f"op {request.op} is not one of the ReduceOp values")
    if not math.isfinite(request.ddof) or (request.ddof and OPS[request.op] not in ("var", "std")):
        raise InvalidArgumentError(f"ddof is a finite number for var and std, not {request.ddof} for this op")
    axes = parse_axes(spec, request.axes) if request.HasField("axes") else None
    return plan_reduce(spec, OPS[request.op], axes, request.keepdims, request.ddof)
