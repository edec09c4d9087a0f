"""One handler for each RPC, shared by every transport."""

import logging
from collections.abc import Callable
from typing import Any, TypeAlias

from tensorhold._common.errors import InvalidArgumentError, OutOfMemoryError, TensorholdError, UnavailableError
from tensorhold._common.protocol import wire
from tensorhold_server.auth.guard import Guard
from tensorhold_server.devices.base import DeviceLostError
from tensorhold_server.memory import References
from tensorhold_server.process import stopping
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.service.replay import redo
from tensorhold_server.service.rpcs.await_release import await_release
from tensorhold_server.service.rpcs.commit import commit
from tensorhold_server.service.rpcs.copy_from_host import copy_from_host
from tensorhold_server.service.rpcs.copy_to_host import copy_to_host
from tensorhold_server.service.rpcs.create import create
from tensorhold_server.service.rpcs.describe_cluster import describe_cluster
from tensorhold_server.service.rpcs.fetch import fetch_manifest, fetch_shards
from tensorhold_server.service.rpcs.flush import flush
from tensorhold_server.service.rpcs.follow import follow, unfollow
from tensorhold_server.service.rpcs.holders import holders
from tensorhold_server.service.rpcs.info import info
from tensorhold_server.service.rpcs.launch import launch
from tensorhold_server.service.rpcs.list import list_tensors
from tensorhold_server.service.rpcs.open_release import open_release
from tensorhold_server.service.rpcs.publish import publish, unpublish
from tensorhold_server.service.rpcs.read_shard import read_shard
from tensorhold_server.service.rpcs.reduce import reduce
from tensorhold_server.service.rpcs.renew import renew
from tensorhold_server.service.rpcs.reorder import reorder
from tensorhold_server.service.rpcs.reshape import reshape
from tensorhold_server.service.rpcs.snapshots import open_snapshot, read_snapshot
from tensorhold_server.service.rpcs.tokens import create_token, list_tokens, revoke_token
from tensorhold_server.service.rpcs.update import update
from tensorhold_server.service.rpcs.usage import usage
from tensorhold_server.service.rpcs.watch import watch
from tensorhold_server.store.holders import largest_holders

__all__ = ["Call", "Serve", "ServerState", "redo", "serve"]

Serve: TypeAlias = Callable[[ServerState, wire.Method, Call], wire.Stream]

log = logging.getLogger(__name__)

# A handler returns its serialized response. That of an RPC with a response stream returns a wire.Stream of them.
_HANDLERS: dict[str, Callable[[ServerState, Call, Any], Any]] = {
    "Create": create,
    "CopyFromHost": copy_from_host,
    "CopyToHost": copy_to_host,
    "Reshape": reshape,
    "Reorder": reorder,
    "Reduce": reduce,
    "Update": update,
    "Commit": commit,
    "List": list_tensors,
    "Watch": watch,
    "Renew": renew,
    "Info": info,
    "Flush": flush,
    "Launch": launch,
    "CreateToken": create_token,
    "ListTokens": list_tokens,
    "RevokeToken": revoke_token,
    "Usage": usage,
    "Holders": holders,
    "Publish": publish,
    "AwaitRelease": await_release,
    "Unpublish": unpublish,
    "Follow": follow,
    "Unfollow": unfollow,
    "DescribeCluster": describe_cluster,
    "OpenRelease": open_release,
    "ReadShard": read_shard,
    "FetchManifest": fetch_manifest,
    "FetchShards": fetch_shards,
    "OpenSnapshot": open_snapshot,
    "ReadSnapshot": read_snapshot,
}


def serve(store: ServerState, method: wire.Method, call: Call) -> wire.Stream:
    """Run one call, for any transport. It raises only TensorholdError, and holds no buffer by its last response."""
    try:
        with References(store.memory, call.pause, method.name, call.identity) as call.references:
            if (raw := call.receive()) is None:
                raise InvalidArgumentError(f"the {method.name} call sent no request")
            if method.uploads:
                request, call.data = wire.decode_with_data(method.request, raw)
            else:
                request = wire.decode(method.request, raw)
            if call.token:
                call.guard = Guard(call.token, method)
                call.guard.check(request)
            response = _HANDLERS[method.name](store, call, request)
            last: bytes = (yield from response) if method.streams else response
        if call.unsynced and store.disk:
            store.disk.wait(call.unsynced, call.will_block)
        if call.owner and (pidfd := call.pidfd()) is not None:
            store.lifetimes.bind(call.owner, pidfd)
        return last
    except OutOfMemoryError as error:
        if not (call.token and call.token.prefixes):  # such a caller may not ask for Holders either
            error.args = (f"{error}{largest_holders(store.registry)}",)
        raise
    except TensorholdError:
        raise
    except DeviceLostError as error:
        stopping.fail(str(error))
        raise UnavailableError(f"the server is stopping, since {error}") from error
    except MemoryError as error:
        raise OutOfMemoryError(f"the server ran out of working memory in {method.name}: {error}") from error
    except Exception as error:
        log.exception("%s failed", method.name)
        raise TensorholdError(f"{method.name} failed inside the server: {error!r}. Its log has more") from error
