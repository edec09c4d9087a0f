"""The part of a Store that works across the hosts of a cluster."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from tensorhold._api.elements import TensorType
from tensorhold._api.releases import OpenReleaseOperations, ReleaseOperations
from tensorhold._api.store.base import StoreBase
from tensorhold._calls import open_releases, requests, uploads
from tensorhold._calls.cluster_results import ClusterInfo, parse_cluster
from tensorhold._calls.parts import checked_replicas, make_part
from tensorhold._calls.requests import ValueOptions, builder
from tensorhold._common.errors import InvalidArgumentError
from tensorhold._drivers.effects import TENSOR_COST, offload
from tensorhold._drivers.methods import operation
from tensorhold.v1 import cluster_pb2 as pb

ReleaseType = TypeVar("ReleaseType", bound=ReleaseOperations)
OpenReleaseType = TypeVar("OpenReleaseType", bound=OpenReleaseOperations[Any])


class ClusterOperations(StoreBase[TensorType], Generic[TensorType, ReleaseType, OpenReleaseType]):
    _release_type: type[ReleaseType]
    _open_release_type: type[OpenReleaseType]

    @operation
    async def publish(self, prefix: str, *, replicas: int = 1, if_release: int | None = None) -> ReleaseType:
        """Make the prefix's tensors its next release. It returns once `replicas` hosts hold that, this one included.

        `if_release` makes it a compare-and-swap across the cluster, where 0 means that there must be none yet.
        """
        response = await self._connection.call("Publish", _publishing(prefix, replicas, if_release))
        return self._release_type(self._connection, prefix, response.number)

    @operation
    async def publish_part(
        self,
        prefix: str,
        mapping: Mapping[str, Any],
        *,
        tag: str,
        part: int,
        parts: int,
        replicas: int = 1,
        ttl: float = 600,
        layout: str | Mapping[str, str] | None = None,
        dtype: Any = None,
        device: Any = None,
        metadata: Mapping[str, str] | None = None,
    ) -> ReleaseType:
        """Give one of the `parts` of a release: arrays, DTensors or Shards. It returns once `replicas` hosts hold that.

        The release is made when all parts of the `tag` are held, and the result's `wait` waits for that. The part is
        freed if that has not happened within `ttl` seconds. The other options are those of `put_many`.
        """
        arrays, message = await offload(len(mapping) * TENSOR_COST, make_part, mapping, tag, part, parts, replicas, ttl)
        upload = uploads.putting(
            ValueOptions(metadata=metadata), device, False, None, dtype, prefix=prefix, part=message
        )
        await uploads.declare_many(self._connection, upload, arrays, dtype, layout)
        response = await upload.send(self._connection)
        return self._release_type(self._connection, prefix, response.release, response.receipt)

    @operation
    async def unpublish(self, prefix: str) -> None:
        """Withdraw the prefix's release, and free its copies. Followers keep the tensors that they have."""
        await self._connection.call("Unpublish", builder(pb.UnpublishRequest)(prefix=prefix))

    @operation
    async def follow(
        self,
        prefix: str,
        *,
        into: str | None = None,
        device: Any = None,
        split: Mapping[str, int] | None = None,
        rank: int | None = None,
        ranks: int | None = None,
    ) -> None:
        """Have this server fetch each release of the prefix, and commit it under `into`, which becomes read-only.

        `split` maps name patterns to an axis. Of those tensors it fetches only the slice that `torch.chunk` would give
        `rank` of `ranks`. Wait for a release with `view_many(into, newer_than=...)`.
        """
        await self._connection.call("Follow", _following(prefix, into, device, split, rank, ranks))

    @operation
    async def unfollow(self, prefix: str) -> None:
        """Stop following. The tensors stay, as ordinary ones that are not saved."""
        await self._connection.call("Unfollow", builder(pb.UnfollowRequest)(prefix=prefix))

    @operation
    async def open_release(self, prefix: str) -> OpenReleaseType:
        """The prefix's latest release, to read where it lies. It stays the same until it is closed."""
        request = builder(pb.OpenReleaseRequest)(prefix=prefix)
        return self._open_release_type(*await open_releases.open_release(self._connection, request))

    @operation
    async def cluster(self) -> ClusterInfo:
        """The live hosts and what they follow, and where each release lies."""
        return parse_cluster(await self._connection.call("DescribeCluster", pb.DescribeClusterRequest()))


@builder
def _publishing(prefix: str, replicas: int, if_release: int | None) -> pb.PublishRequest:
    return pb.PublishRequest(prefix=prefix, replicas=checked_replicas(replicas), if_release=if_release)


@builder
def _following(
    prefix: str, into: str | None, device: Any, split: Mapping[str, int] | None, rank: int | None, ranks: int | None
) -> pb.FollowRequest:
    if len({bool(split), rank is not None, ranks is not None}) > 1:
        raise InvalidArgumentError("split, rank and ranks go together: give all three, or none")
    rules = [pb.Cut.Rule(pattern=pattern, axis=axis) for pattern, axis in (split or {}).items()]
    cut = pb.Cut(rules=rules, rank=rank, ranks=ranks)
    return pb.FollowRequest(prefix=prefix, into=into, device=requests.device_name(device), cut=cut)
