"""What each RPC, and each field of its request, needs of a token. `guard.py` applies these tables.

A new RPC takes a line in `RPCS`. A new field that holds text, bytes or a TensorRef takes one in `FIELDS`, or its name
goes in `NOT_NAMES`. Until then the whole RPC is refused to limited tokens, and tests/deployment/test_tokens.py fails.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeAlias


class Needs(Enum):
    FIELDS = auto()  # any token, if each name in the request passes the rule for its field
    ALL_NAMES = auto()  # it writes nothing, but may show any name: a token with no prefixes
    NO_LIMITS = auto()  # a token that is neither read-only nor limited to prefixes
    OWN_TOKEN = auto()  # the server's own token, or the local socket


class Use(Enum):
    """What a request does with the name or the prefix in a field."""

    READS = auto()
    WRITES = auto()
    READS_PREFIX = auto()  # every name under it
    WRITES_PREFIX = auto()
    LISTS = auto()  # a prefix. The handler must show only what lies under `call.visible(prefix)`
    UPLOADS = auto()  # writes the name that this makes after the prefix of the upload's Put
    OWNS = auto()  # an owner, which is replaced by one that no other token can name


Rule: TypeAlias = Use | Callable[[Any], Use | None]
"""A function is given the message that has the field. It returns None where the request makes no use of that."""

RPCS = {
    "Create": Needs.FIELDS,
    "CopyFromHost": Needs.FIELDS,
    "CopyToHost": Needs.FIELDS,
    "Reshape": Needs.FIELDS,
    "Reorder": Needs.FIELDS,
    "Reduce": Needs.FIELDS,
    "Update": Needs.FIELDS,
    "Commit": Needs.FIELDS,
    "List": Needs.FIELDS,
    "Watch": Needs.FIELDS,
    "Renew": Needs.FIELDS,
    "Info": Needs.FIELDS,
    "Flush": Needs.FIELDS,
    "Launch": Needs.NO_LIMITS,  # a kernel runs as the server's user, so no limit would hold it
    "Usage": Needs.FIELDS,
    "Holders": Needs.ALL_NAMES,
    "CreateToken": Needs.OWN_TOKEN,
    "ListTokens": Needs.OWN_TOKEN,
    "RevokeToken": Needs.OWN_TOKEN,
    "Publish": Needs.FIELDS,
    "AwaitRelease": Needs.FIELDS,
    "Unpublish": Needs.FIELDS,
    "Follow": Needs.FIELDS,
    "Unfollow": Needs.FIELDS,
    "DescribeCluster": Needs.FIELDS,
    "OpenRelease": Needs.FIELDS,
    "ReadShard": Needs.FIELDS,
    "FetchManifest": Needs.OWN_TOKEN,
    "FetchShards": Needs.OWN_TOKEN,
    "OpenSnapshot": Needs.FIELDS,
    "ReadSnapshot": Needs.FIELDS,
}

FIELDS: dict[str, Rule] = {
    "Target.name": Use.WRITES,
    "Attributes.owner": Use.OWNS,
    "CreateRequest.name": Use.WRITES,
    "CopyFromHostRequest.HostArray.name": Use.UPLOADS,
    "CopyFromHostRequest.HostArray.source": Use.READS,
    "CopyFromHostRequest.Put.prefix": lambda put: (
        Use.WRITES_PREFIX
        if put.replace or put.HasField("part") or (put.prefix and put.HasField("if_version"))
        else None
    ),
    "CopyFromHostRequest.Put.deletes": Use.UPLOADS,
    "CopyToHostRequest.tensors": Use.READS,
    "CopyToHostRequest.prefix": Use.READS_PREFIX,
    "ReshapeRequest.tensor": lambda request: Use.READS if request.HasField("into") else Use.WRITES,
    "ReorderRequest.tensor": lambda request: Use.READS if request.HasField("into") else Use.WRITES,
    "ReduceRequest.tensor": Use.READS,
    "UpdateRequest.tensor": Use.WRITES,
    "UpdateRequest.Add.tensor": Use.READS,
    "UpdateRequest.Arithmetic.tensor": Use.READS,
    "CommitRequest.Copy.source": lambda copy: Use.WRITES if copy.rename else Use.READS,
    "CommitRequest.PrefixCopy.source": lambda copy: Use.WRITES_PREFIX if copy.rename else Use.READS_PREFIX,
    "CommitRequest.PrefixCopy.into": Use.WRITES_PREFIX,
    "CommitRequest.deletes": Use.WRITES,
    "CommitRequest.delete_prefix": Use.WRITES_PREFIX,
    "ListRequest.prefix": lambda request: None if request.HasField("tensor") else Use.LISTS,
    "ListRequest.tensor": Use.READS,
    "WatchRequest.prefix": Use.LISTS,
    "UsageRequest.prefix": Use.LISTS,
    "RenewRequest.owner": Use.OWNS,
    "PublishRequest.prefix": Use.WRITES_PREFIX,
    "AwaitReleaseRequest.prefix": Use.READS_PREFIX,
    "UnpublishRequest.prefix": Use.WRITES_PREFIX,
    "FollowRequest.prefix": lambda request: Use.READS_PREFIX if request.into else Use.WRITES_PREFIX,
    "FollowRequest.into": lambda request: Use.WRITES_PREFIX if request.into else None,
    "UnfollowRequest.prefix": Use.WRITES_PREFIX,
    "OpenReleaseRequest.prefix": Use.READS_PREFIX,
    "ReadShardRequest.prefix": Use.READS_PREFIX,
    "OpenSnapshotRequest.prefix": Use.READS_PREFIX,
}

NOT_NAMES = {
    *("data", "device", "digest", "layout", "lend_on", "letters", "metadata", "page_token", "store_as"),
    *("part", "pattern", "receipt", "tag"),  # these have a meaning only within a prefix that the request names
    "snapshot",  # it is found only for the token that opened it
}
"""In any message, text or bytes in a field that is called one of these leads to no tensor."""
