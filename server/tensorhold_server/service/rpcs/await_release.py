"""AwaitRelease: wait until a release has been made, and every live follower has it or a later one."""

import math

from tensorhold._common.errors import DeadlineError, FailedPreconditionError, InvalidArgumentError, attempt
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.service.call import Call, ServerState


def await_release(store: ServerState, call: Call, request: pb.AwaitReleaseRequest) -> bytes:
    prefix, number = request.prefix, request.number
    timeout = request.timeout_seconds if request.HasField("timeout_seconds") else math.inf
    late: list[tuple[str, pb.FollowInfo]] = []

    def has_arrived() -> bool:
        nonlocal number, late
        if not (number := number or member.publishing.outcome(request.receipt)):
            return False
        state = member.membership.state
        stamp = state.stamp_of(prefix, number)
        late = [(name, follow) for name, follow in state.followers(prefix) if follow.stamp < stamp]
        if not member.membership.is_steady:
            return False
        if late:
            state.available(prefix)
            # An error may be about an earlier release, unless the follower cannot start on any.
            if timeout == math.inf and all(each.error and not 0 < each.incoming_stamp < stamp for _, each in late):
                raise FailedPreconditionError(f"release {number} cannot reach {_listed(late)}")
        return not late

    with attempt("wait for", prefix):
        if not timeout >= 0:
            raise InvalidArgumentError(f"a timeout is a number of seconds from 0, not {timeout}")
        member = store.member(call)
        member.membership.refresh()
        if member.membership.wait(call, has_arrived, timeout):
            return pb.AwaitReleaseResponse(number=number).SerializeToString()
        if not number:
            raise DeadlineError(f"it is not released yet, since {member.publishing.missing(request.receipt)}")
        if not late:
            raise DeadlineError("etcd has been away, so some followers may have yet to register again")
        raise DeadlineError(f"release {number} has not reached {_listed(late)}")


def _listed(late: list[tuple[str, pb.FollowInfo]]) -> str:
    return ", ".join(f"{name} ({follow.error})" if follow.error else name for name, follow in late)
