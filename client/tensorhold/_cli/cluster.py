"""`publish`, `unpublish`, `follow`, `unfollow` and `cluster`."""

from typing import Annotated

from tensorhold._calls.cluster_results import ClusterInfo, FollowInfo, HostInfo, ReleaseInfo
from tensorhold._cli import output
from tensorhold._cli.options import Device, Json, Server, name_argument, option
from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.sizes import format_size

ReleasePrefix = Annotated[str, name_argument("The prefix, which ends in '/'.", "PREFIX")]


def publish(
    server: Server,
    prefix: ReleasePrefix,
    replicas: Annotated[int, option("--replicas", "N", "How many hosts must hold it, this one included.")] = 1,
    if_release: Annotated[
        int | None, option("--if-release", "N", "Fail unless it is at this release (0: none).")
    ] = None,
    wait: Annotated[bool, option("--wait", None, "Wait, up to --timeout, until every follower has it.")] = False,
    as_json: Json = False,
) -> None:
    """Make a prefix's tensors its next release, for every host that follows it."""
    with server.connect() as store:
        release = store.publish(prefix, replicas=replicas, if_release=if_release)
        output.answer(
            as_json,
            {"prefix": prefix, "release": release.number},
            f"Published release {release.number} of {quote(prefix)}.",
        )
        if wait:
            release.wait(server.timeout)


def unpublish(server: Server, prefix: ReleasePrefix, as_json: Json = False) -> None:
    """Withdraw a prefix's release. Followers keep the tensors that they have."""
    with server.connect() as store:
        store.unpublish(prefix)
    output.answer(as_json, {"prefix": prefix}, f"Withdrew the release of {quote(prefix)}.")


def follow(
    server: Server,
    prefix: ReleasePrefix,
    into: Annotated[str | None, option("--into", "PREFIX", "Keep it under another prefix.")] = None,
    device: Device = None,
    split: Annotated[
        list[str] | None, option("--split", "PATTERN=AXIS", "Fetch only a slice of these tensors. Repeat it for more.")
    ] = None,
    rank: Annotated[int | None, option("--rank", "N", "Which slice, from 0.")] = None,
    ranks: Annotated[int | None, option("--ranks", "N", "How many slices there are.")] = None,
    as_json: Json = False,
) -> None:
    """Have this server fetch each release of a prefix."""
    rules = dict(map(_parse_rule, split or ()))
    with server.connect() as store:
        store.follow(prefix, into=into, device=device, split=rules, rank=rank, ranks=ranks)
    where = f" into {quote(into)}" if into else ""
    output.answer(as_json, {"prefix": prefix, "into": into or prefix}, f"Following {quote(prefix)}{where}.")


def _parse_rule(text: str) -> tuple[str, int]:
    pattern, _, axis = text.rpartition("=")
    if not (pattern and axis.strip().removeprefix("-").isdecimal()):
        raise InvalidArgumentError(f"--split takes a pattern and an axis, as in '*.q_proj.weight=0', not {quote(text)}")
    return pattern.strip(), int(axis)


def unfollow(server: Server, prefix: ReleasePrefix, as_json: Json = False) -> None:
    """Stop following a prefix. Its tensors stay."""
    with server.connect() as store:
        store.unfollow(prefix)
    output.answer(as_json, {"prefix": prefix}, f"No longer following {quote(prefix)}.")


def cluster(server: Server, as_json: Json = False) -> None:
    """Show the hosts, the release that each holds, and where releases lie."""
    with server.connect() as store:
        state = store.cluster()
    if as_json:
        output.print_json(state)
        return
    if not state.connected:
        output.say(("etcd does not answer. This is what the server last knew.", "yellow"))
    output.table(["host", "follows", "release", "lag", "error"], _host_rows(state), ["release", "lag"])
    if state.releases:
        output.say()
        heading = ["prefix", "release", "part", "size", "copies", "hosts"]
        output.table(heading, [row for each in state.releases for row in _release_rows(each)], heading[1:4])
    for tag in state.unfinished:
        missing = ", ".join(map(str, tag.missing)) or "none"
        output.say(
            f"{quote(tag.tag)} of {quote(tag.prefix)} is unfinished. Missing of its {tag.parts} parts: {missing}"
        )


def _host_rows(state: ClusterInfo) -> list[list[str]]:
    def cells(follow: FollowInfo) -> list[str]:
        name = follow.prefix if follow.into == follow.prefix else f"{follow.prefix} into {follow.into}"
        return [name, str(follow.release or "-"), str(follow.lag), follow.error or ""]

    def named(host: HostInfo) -> str:
        return host.address if host.name == host.address else f"{host.name} at {host.address}"

    idle = [["-", "-", "-", ""]]
    return [[named(host), *row] for host in state.hosts for row in list(map(cells, host.follows)) or idle]


def _release_rows(release: ReleaseInfo) -> list[list[str]]:
    rows = []
    for index, part in enumerate(release.parts):
        copies = len(part.hosts)
        state = (
            "every copy is lost"
            if not copies
            else f"{copies} of {release.replicas}: short"
            if copies < release.replicas
            else str(copies)
        )
        which = str(index) if release.tag else "-"
        rows.append([release.prefix, str(release.number), which, format_size(part.nbytes), state, " ".join(part.hosts)])
    return rows
