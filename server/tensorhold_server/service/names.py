"""Create, Commit, List and Watch."""

from collections.abc import Iterator

from tensorhold._common.errors import AlreadyExistsError, InvalidArgumentError, attempt, quote
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import check_name, if_version, parse_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.engine import moves
from tensorhold_server.service import fields, reads, writes
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.registry import ONE_NAME, WriteLock, check_version, require
from tensorhold_server.store.value import Value
from tensorhold_server.store.watches import CommitEvent

_PAGE_TENSORS = 2000


def create(store: ServerState, call: Call, request: pb.CreateRequest) -> pb.CreateResponse:
    with attempt("create", request.name):
        name, spec, pool = (
            check_name(request.name),
            parse_spec(request.spec),
            store.memory.pool(request.device),
        )
        fields.parse_attributes(call, request)  # refuse bad ones before the work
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
                writes.commit(store, call, lock, {})  # whoever made it may still be waiting for the disk
    return pb.CreateResponse(tensor=fields.describe(name, value))


def commit(store: ServerState, call: Call, request: pb.CommitRequest) -> pb.CommitResponse:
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
    tensor = fields.describe(*written.popitem()) if len(written) == 1 else None
    return pb.CommitResponse(version=version, tensor=tensor, deleted=len(doomed))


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


def list_tensors(store: ServerState, call: Call, request: pb.ListRequest) -> pb.ListResponse:
    if request.HasField("tensor"):
        ref = fields.parse_ref(request.tensor)

        def newer() -> Value | None:
            value = store.registry.peek(ref.name)
            if value is None and ref.name.endswith("/") and store.registry.page(ref.name, count=1).values:
                raise InvalidArgumentError(f"other names start with it. {ONE_NAME}: use view_many with newer_than=")
            return value if value and value.version > request.wait.newer_than else None

        if request.HasField("wait"):
            with attempt("wait for", ref.name):
                value: Value | None = reads.wait_for(store, call, [ref.name], request.wait, newer)
        else:
            value = store.registry.peek(ref.name)
        return pb.ListResponse(tensors=[fields.describe(ref.name, require(value, ref.name, ref.if_version))])
    found = store.registry.page(request.prefix, request.page_token, _PAGE_TENSORS + 1).values
    page = fields.first_page(found)[:_PAGE_TENSORS]
    return pb.ListResponse(tensors=page, next_page_token=page[-1].name if len(page) < len(found) else "")


def watch(store: ServerState, call: Call, request: pb.WatchRequest) -> wire.Stream:
    prefix = request.prefix
    seen = request.since if request.HasField("since") else store.registry.version
    with store.watches.subscribe([prefix], call.waker(), seen) as subscription:
        assert subscription.log is not None
        yield pb.WatchResponse(version=seen).SerializeToString()
        while True:
            horizon, event = store.watches.next_event(subscription.log)
            if horizon > seen:
                values, version = store.registry.page(prefix)
                changed = [name for name, value in values.items() if value.version > seen]
                yield from _responses(CommitEvent(version, changed, []), lost=True)
                seen = version
            elif event is None:
                reads.sleep(store, call)
            elif event.version > seen:
                seen = event.version
                changed, deleted = (
                    [name for name in names if name.startswith(prefix)] for names in (event.changed, event.deleted)
                )
                if changed or deleted:
                    yield from _responses(CommitEvent(seen, changed, deleted))


def _responses(event: CommitEvent, lost: bool = False) -> Iterator[bytes]:
    names = [(name, False) for name in event.changed] + [(name, True) for name in event.deleted]
    pages = list(wire.pages(names, lambda item: 4 * len(item[0]) + 4))
    for page in pages:
        yield pb.WatchResponse(
            version=event.version,
            changed=[name for name, gone in page if not gone],
            deleted=[name for name, gone in page if gone],
            lost=lost,
            more=page is not pages[-1],
        ).SerializeToString()
