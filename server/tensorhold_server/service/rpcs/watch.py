"""Watch: a stream of the commits under a prefix."""

from collections.abc import Iterator

from tensorhold._common.protocol import wire
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.service import reads
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.watches import CommitEvent


def watch(store: ServerState, call: Call, request: pb.WatchRequest) -> wire.Stream:
    prefixes = call.visible(request.prefix)
    seen = request.since if request.HasField("since") else store.registry.version
    with store.watches.subscribe(prefixes, call.waker(), seen) as subscription:
        assert subscription.log is not None
        yield pb.WatchResponse(version=seen).SerializeToString()
        while True:
            horizon, event = store.watches.next_event(subscription.log)
            if horizon > seen:
                values, version = store.registry.page(prefixes)
                changed = [name for name, value in values.items() if value.version > seen]
                yield from _responses(CommitEvent(version, changed, []), lost=True)
                seen = version
            elif event is None:
                reads.sleep(store, call)
            elif event.version > seen:
                seen = event.version
                changed, deleted = (
                    [name for name in names if name.startswith(prefixes)] for names in (event.changed, event.deleted)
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
