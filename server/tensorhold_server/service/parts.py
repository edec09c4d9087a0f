"""A Put that is one part of a release."""

import math
from collections.abc import Mapping, Sequence

from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol.messages import check_release_prefix
from tensorhold._common.tensor import regions
from tensorhold._common.tensor.regions import Region
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold.v1 import cluster_pb2, store_pb2
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.value import Value


def check_part(store: ServerState, call: Call, put: store_pb2.CopyFromHostRequest.Put) -> None:
    """Refuse what can be refused before the transfer."""
    store.member(call)
    check_release_prefix(put.prefix)
    part, attributes = put.part, put.attributes
    if put.live or put.replace or put.HasField("if_version") or attributes.owner or attributes.HasField("ttl_seconds"):
        raise InvalidArgumentError("a part writes no name, so it cannot be live, owned, expiring or conditional")
    if not 0 < len(part.tag.encode()) <= limits.NAME_BYTES:
        raise InvalidArgumentError(f"a tag has from 1 to {limits.NAME_BYTES} bytes, such as 'step-12'")
    if not part.index < part.count <= limits.RELEASE_PARTS:
        raise InvalidArgumentError(
            f"there is no part {part.index} of {part.count}: they count from 0, and {limits.RELEASE_PARTS} is the most"
        )
    if part.HasField("ttl_seconds") and not 0 < part.ttl_seconds < math.inf:
        raise InvalidArgumentError(f"ttl must be a positive number of seconds, not {part.ttl_seconds}")


def publish_part(
    store: ServerState,
    call: Call,
    put: store_pb2.CopyFromHostRequest.Put,
    names: Sequence[str],
    values: Mapping[str, Value],
) -> bytes:
    places = {}
    for placement in put.part.placements:
        if placement.array >= len(names):
            raise InvalidArgumentError(f"a placement is for array {placement.array}, and there are {len(names)}")
        with attempt("publish", name := names[placement.array]):
            places[name] = _place(values[name].spec, placement)
    receipt, number = store.member(call).publishing.publish_part(call, put.prefix, values, places, put.part)
    return store_pb2.CopyFromHostResponse(receipt=receipt, release=number).SerializeToString()


def _place(spec: Spec, placement: cluster_pb2.Part.Placement) -> tuple[Spec, Region]:
    """The whole tensor's spec, and the array's region of it."""
    offset, shape = tuple(placement.offset), tuple(placement.shape)
    if not len(offset) == len(shape) == len(spec.shape) or not all(
        0 <= start <= whole - extent for start, extent, whole in zip(offset, spec.shape, shape, strict=True)
    ):
        raise InvalidArgumentError(
            f"a shard of shape {spec.shape} at offset {offset} does not lie within shape {shape}"
        )
    if spec.split_axis is not None and shape != spec.shape:
        raise InvalidArgumentError(f"a shard cannot have the blocked layout {spec.layout}")
    return make_spec(spec.dtype, shape, spec.layout), regions.placed(offset, spec.shape)
