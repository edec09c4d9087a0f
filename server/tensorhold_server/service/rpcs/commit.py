"""Commit: copies, renames and deletes, all at one version."""

from tensorhold._common.errors import InvalidArgumentError, NotFoundError, attempt, quote
from tensorhold._common.protocol.messages import check_name, if_version
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves
from tensorhold_server.service import fields, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.registry import WriteLock, check_version, require
from tensorhold_server.store.value import Attributes, Value


def commit(store: ServerState, call: Call, request: pb.CommitRequest) -> bytes:
    if request.HasField("prefix_copy"):
        with attempt("rename" if request.prefix_copy.rename else "copy", request.prefix_copy.source):
            if len(request.ListFields()) > 1:
                raise InvalidArgumentError("a commit with `prefix_copy` has no other field")
            return _copy_prefix(store, call, request.prefix_copy)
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
                attributes = None if copy.rename else fields.parse_attributes(call, copy.into)
                value = _copied(call, lock, fields.parse_ref(copy.source), copy.into.name, attributes)
                lock.get(copy.into.name, if_version(copy.into))
                written[check_name(copy.into.name)] = value
        moved = [copy.source.name for copy in request.copies if copy.rename]
        if len(set(moved)) < len(moved):
            raise InvalidArgumentError("the commit renames one tensor twice")
        version = writes.commit(store, call, lock, {**dict.fromkeys([*doomed, *moved]), **written})
    tensor = fields.describe(pb.CommitResponse.TENSOR_FIELD_NUMBER, *written.popitem()) if len(written) == 1 else b""
    return pb.CommitResponse(version=version, deleted=len(doomed)).SerializeToString() + tensor


def _copy_prefix(store: ServerState, call: Call, copy: pb.CommitRequest.PrefixCopy) -> bytes:
    source, into = copy.source, copy.into
    if copy.rename:
        fields.check_deleting_prefix(source)
    if copy.replace:
        fields.check_deleting_prefix(into)
        if not copy.rename and source != into and source.startswith(into):
            raise InvalidArgumentError(f"it lies within {quote(into)}, so replacing that would delete it")
    if source and into and source.endswith("/") != into.endswith("/"):
        raise InvalidArgumentError(
            f"only one of it and {quote(into)} ends in '/', so {quote(source + 'w')} would become "
            f"{quote(into + 'w')}. End both in '/'"
        )
    with store.registry.write_lock((), (source, into), call) as lock:
        sources, old = store.registry.group(prefix=source).values, store.registry.group(prefix=into)
        if not sources:
            raise NotFoundError("no tensor's name starts with that")
        fields.check_batch(len(sources))
        check_version(old.version, if_version(copy))
        attributes = None if copy.rename else fields.parse_attributes(call, copy)
        written = {}
        for name in sources:
            new_name = check_name(into + name[len(source) :])
            written[new_name] = _copied(call, lock, fields.Ref(name), new_name, attributes)
        gone = [*(old.values if copy.replace else ()), *(sources if copy.rename else ())]
        version = writes.commit(store, call, lock, {**dict.fromkeys(gone), **written})
    return pb.CommitResponse(version=version, copied=len(written)).SerializeToString()


def _copied(call: Call, lock: WriteLock, ref: fields.Ref, into: str, attributes: Attributes | None) -> Value:
    """The value that `into` gets. With no `attributes` it is a rename, which keeps the source's own."""
    source = writes.locked_value(call.references, lock, ref)
    if ref.diff:
        raise InvalidArgumentError("a diff is copied by Reorder, and not renamed")
    if into == ref.name and (attributes is None or source.live):
        return source.successor(source.spec, source.data, source.diff)
    if attributes is None:
        return Value(source.spec, source.data, source.diff, source.attributes, source.live)
    data, diff = source.data, source.diff
    if source.live:
        data, diff = moves.clone(call.references, data), diff and moves.clone(call.references, diff)
    if source.attributes.metadata and not attributes.metadata:
        attributes = attributes._replace(metadata=source.attributes.metadata)
    return Value(source.spec, data, diff, attributes)
