"""Commit: copies, renames and deletes, all at one version."""

from tensorhold._common.errors import InvalidArgumentError, attempt, quote
from tensorhold._common.protocol.messages import check_name, if_version
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves
from tensorhold_server.service import fields, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.registry import WriteLock, check_version, require
from tensorhold_server.store.value import Value


def commit(store: ServerState, call: Call, request: pb.CommitRequest) -> bytes:
    fields.check_batch(len(request.copies) + len(request.deletes))
    prefix = request.delete_prefix if request.HasField("delete_prefix") else None
    if prefix is not None:
        fields.check_deleting_prefix(prefix)
    deletes = [fields.parse_ref(ref) for ref in request.deletes]
    names = {ref.name for ref in deletes}
    names.update(name for copy in request.copies for name in (copy.source.name, copy.into.name))
    with store.registry.write_lock(names, prefix, call) as lock:
        doomed = {} if prefix is None else lock.group()
        for ref in deletes:
            with attempt("delete", ref.name):
                if ref.diff:
                    raise InvalidArgumentError("a diff goes with its tensor. Fill it with 0 instead")
                if lock.get(ref.name) or not request.missing_ok:
                    doomed[ref.name] = require(lock.get(ref.name), ref.name, ref.if_version)
        if (required := if_version(request)) is not None:
            check_version(store.registry.group([ref.name for ref in deletes], prefix).version, required)
        written: dict[str, Value] = {}
        for copy in request.copies:
            with attempt("rename" if copy.rename else "copy", copy.source.name):
                if copy.into.name in written:
                    raise InvalidArgumentError(f"the commit writes {quote(copy.into.name)} twice")
                written[check_name(copy.into.name)] = _copied(call, lock, copy)
        moved = [copy.source.name for copy in request.copies if copy.rename]
        if len(set(moved)) < len(moved):
            raise InvalidArgumentError("the commit renames one tensor twice")
        version = writes.commit(store, call, lock, {**dict.fromkeys([*doomed, *moved]), **written})
    tensor = fields.describe(pb.CommitResponse.TENSOR_FIELD_NUMBER, *written.popitem()) if len(written) == 1 else b""
    return pb.CommitResponse(version=version, deleted=len(doomed)).SerializeToString() + tensor


def _copied(call: Call, lock: WriteLock, copy: pb.CommitRequest.Copy) -> Value:
    ref = fields.parse_ref(copy.source)
    source = writes.locked_value(call.references, lock, ref)
    lock.get(copy.into.name, if_version(copy.into))
    if ref.diff:
        raise InvalidArgumentError("a diff is copied by Reorder, and not renamed")
    if copy.into.name == ref.name and (copy.rename or source.live):
        return source.successor(source.spec, source.data, source.diff)
    if copy.rename:
        return Value(source.spec, source.data, source.diff, source.attributes, source.live)
    data, diff = source.data, source.diff
    if source.live:
        data, diff = moves.clone(call.references, data), diff and moves.clone(call.references, diff)
    attributes = fields.parse_attributes(call, copy.into)
    return Value(
        source.spec,
        data,
        diff,
        attributes._replace(metadata=attributes.metadata or source.attributes.metadata),
    )
