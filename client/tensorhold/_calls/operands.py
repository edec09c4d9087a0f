"""A Tensor given as the array of a write. Its own server needs only its name; any other is sent its elements."""

from typing import Any, NamedTuple

from tensorhold._calls import downloads, requests
from tensorhold._calls.handle import Handle
from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.protocol.messages import parse_spec
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.spec import Shape
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorRef


class Fetched(NamedTuple):
    """A tensor's elements, with what a server must be told to treat them as it would the tensor."""

    array: Array
    layout: str | None
    shape: Shape | None
    metadata: dict[str, str]


async def stored_ref(connection: Connection, x: Any) -> TensorRef | None:
    """What names `x` on that connection's server, if it is a Tensor there."""
    return x._ref() if isinstance(x, Handle) and await _same_server(connection, x._connection) else None


async def _same_server(one: Connection, other: Connection) -> bool:
    """Compare instance ids. A server has many addresses, and one address may lead to different servers."""
    if one is other or (one.server.instance and one.server.instance == other.server.instance):
        return True
    # Either may have yet to connect, or to learn of a restart.
    ours, theirs = [await each.call("Info", pb.InfoRequest()) for each in (one, other)]
    return bool(ours.instance == theirs.instance)


async def as_array(x: Any) -> Any:
    """A Tensor's elements, where only an array will do. Anything else stays as it is."""
    if isinstance(x, Handle):
        return (await downloads.copies(x._connection, requests.download(x._ref()))).arrays[0]
    return x


async def fetch(tensor: Handle, layout: str | None) -> Fetched:
    """In its own layout, or in `layout` if that has its letters. Any other `layout` describes its logical elements."""
    info = (await tensor._connection.call("List", pb.ListRequest(tensor=tensor._ref()))).tensors[0]
    spec = parse_spec(info.spec)
    try:
        wanted = spec.with_layout(layout or info.spec.layout)
    except InvalidArgumentError:
        wanted = None
    request = requests.download(tensor._ref(), layout=wanted and str(wanted.layout))
    (info,), (array,), _ = await downloads.copies(tensor._connection, request)
    if wanted is None:
        return Fetched(array, layout, None, dict(info.metadata))
    shape = parse_spec(info.spec).with_layout(request.layout).shape  # it may have been resized meanwhile
    return Fetched(array, request.layout, shape, dict(info.metadata))
