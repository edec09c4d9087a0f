"""Create: a new tensor of zeros."""

from tensorhold._common.errors import AlreadyExistsError, attempt
from tensorhold._common.protocol.messages import check_name, parse_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves
from tensorhold_server.service import fields, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.value import Value


def create(store: ServerState, call: Call, request: pb.CreateRequest) -> bytes:
    with attempt("create", request.name):
        name, spec, pool = check_name(request.name), parse_spec(request.spec), store.memory.pool(request.device)
        fields.parse_attributes(call, request)  # to refuse invalid ones before any work is done
        with store.registry.write_lock((name,), None, call) as lock:
            value = lock.get(name)
            if value is None:
                data = moves.zeros(call.references, pool, spec.nbytes)
                value = Value(spec, data, None, fields.parse_attributes(call, request), request.live)
                writes.commit(store, call, lock, {name: value}, (data,))
            elif not request.exist_ok:
                raise AlreadyExistsError("it exists. Pass exist_ok=True to use it, or put to replace it")
            elif (value.spec, value.live) != (spec, request.live) or (request.device and value.data.pool is not pool):
                found = f"{'live ' * value.live}{value.spec} on {value.data.device.name}"
                raise AlreadyExistsError(f"it exists as {found}, which is not what was asked for")
            elif value.attributes.persists:
                # An empty commit waits for the disk, in case the tensor's creation has not been synced yet.
                writes.commit(store, call, lock, {})
    return fields.describe(pb.CreateResponse.TENSOR_FIELD_NUMBER, name, value)
