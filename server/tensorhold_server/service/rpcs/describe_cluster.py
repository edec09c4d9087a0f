"""DescribeCluster: the hosts, what they follow, and where releases lie."""

from contextlib import suppress

from tensorhold._common.errors import UnavailableError
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.service.call import Call, ServerState


def describe_cluster(store: ServerState, call: Call, request: pb.DescribeClusterRequest) -> bytes:
    member = store.member(call)
    membership = member.membership
    response = pb.DescribeClusterResponse(name=member.cluster_name, address=member.address)
    with suppress(UnavailableError):
        response.connected = membership.connected and bool(membership.refresh())
    state = membership.state

    def is_visible(prefix: str) -> bool:
        return call.token is None or call.token.covers(prefix)

    for name, host in sorted(state.hosts.items()):
        follows = [each for each in host.info.follows if is_visible(each.prefix) and is_visible(each.into)]
        for follow in response.hosts.add(name=name, address=host.info.address, follows=follows).follows:
            follow.lag = state.lag(follow)
    response.releases.extend(
        state.describe(each) for prefix, each in sorted(state.releases.items()) if is_visible(prefix)
    )
    for (prefix, name), tag in sorted(state.tags.items()):
        if is_visible(prefix):
            response.unfinished.add(prefix=prefix, tag=name, count=tag.count, missing=tag.missing)
    return response.SerializeToString()
