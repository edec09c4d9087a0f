"""Users' arguments as requests. Nothing here does I/O."""

import functools
import math
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

from tensorhold._arrays.sources import as_numpy, refuse_masked
from tensorhold._calls import ownership
from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, TensorholdError, quote
from tensorhold._common.protocol.messages import (
    NAMELESS,
    OPS,
    check_name,
    dtype_code,
    index_message,
    scalar_message,
    spec_message,
)
from tensorhold._common.tensor.devices import canonical_name
from tensorhold._common.tensor.dtypes import Array, as_dtype, is_text
from tensorhold._common.tensor.index import parse_index
from tensorhold._common.tensor.spec import Shape, make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Attributes, Index, Scalar, Target, TensorRef

Arguments = ParamSpec("Arguments")
Request = TypeVar("Request")
AxisLike: TypeAlias = int | str | Sequence[int | str]
ShapeLike: TypeAlias = int | Sequence[int]

_MOST_SCALARS = limits.MESSAGE_BYTES // 16  # a Scalar takes up to 13 bytes of a request


def builder(build: Callable[Arguments, Request]) -> Callable[Arguments, Request]:
    """Protobuf refuses a value of the wrong type or range with its own errors. Raise ours."""

    @functools.wraps(build)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Request:
        try:
            return build(*args, **kwargs)
        except TensorholdError:
            raise
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            raise InvalidArgumentError(f"an argument has the wrong type or range: {error}") from None

    return checked


class ValueOptions(NamedTuple):
    """What a new value carries besides its elements."""

    ttl: float | None = None
    owned: bool = False
    metadata: Mapping[str, str] | None = None
    persist: bool = True

    def message(self) -> Attributes | None:
        if self.ttl is None and not self.owned and not self.metadata and self.persist:
            return None
        if len(self.metadata or ()) > limits.METADATA_BYTES:
            raise InvalidArgumentError(f"metadata has at most {limits.METADATA_BYTES} bytes, and this has more keys")
        for key, text in (self.metadata or {}).items():
            if not isinstance(key, str) or not isinstance(text, str):
                raise InvalidArgumentError(f"metadata maps strings to strings, not {key!r} to {type(text).__name__}")
        owner = ownership.owner() if self.owned else ""
        return Attributes(metadata=self.metadata, ttl_seconds=self.ttl, owner=owner, transient=not self.persist)


def text(value: Any, role: str = "a name") -> str:
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{role} is a string, not {type(value).__name__}")
    return value


def _at_most(limit: int, items: Iterable[Any], rule: str) -> list[Any]:
    """The items as a list. It stops reading just past the limit, so an endless iterable is refused too."""
    listed = list(islice(items, limit + 1))
    if len(listed) > limit:
        raise InvalidArgumentError(f"{rule.format(limit)}, and more were given")
    return listed


def _each_axis(items: Any) -> list[Any]:
    return _at_most(limits.RANK, items, "a tensor has at most {} axes") if isinstance(items, Iterable) else [items]


def _refs(names: Iterable[str]) -> list[TensorRef]:
    return list(map(ref, _at_most(limits.BATCH_TENSORS, names, "a batch has at most {} tensors")))


def parse_shape(shape: ShapeLike) -> Shape:
    extents = tuple(map(operator.index, _each_axis(shape)))
    if any(abs(extent) >= 1 << 63 for extent in extents):
        raise InvalidArgumentError(f"shape {extents} overflows: its size in bytes must fit in 62 bits")
    return extents


integers = builder(parse_shape)


def cast_code(dtype: Any) -> Any:
    if dtype is None:
        return None
    if is_text(dtype := as_dtype(dtype)):
        raise InvalidArgumentError("text is stored and moved, and nothing is cast to it")
    return dtype_code(dtype)


def device_name(device: Any) -> str | None:
    return canonical_name(str(device)) if device else None


@builder
def ref(name: str, diff: bool = False, if_version: int | None = None) -> TensorRef:
    return TensorRef(name=text(name), diff=diff, if_version=if_version)


@builder
def target(name: str | None, if_version: int | None, options: ValueOptions) -> Target:
    name = NAMELESS + os.urandom(12).hex() if name is None else check_name(text(name))
    return Target(name=name, if_version=if_version, attributes=options.message())


@builder
def index(key: Any) -> tuple[Index, list[int]]:
    """The index, and the length of its mask if it has one. The server is sent only the rows that a mask picks."""
    mask_lengths: list[int] = []
    return index_message(parse_index(key, mask_lengths.append)), mask_lengths


@builder
def scalar(number: Any) -> Scalar:
    if type(number) not in (int, float):
        refuse_masked(number)
    return scalar_message(number)


@builder
def element(key: Any) -> Index:
    positions = key if isinstance(key, tuple) else (key,)
    return Index(nchw=(0,) * (len(positions) == 3) + parse_shape(positions))


@builder
def wait(newer_than: int, timeout: float | None) -> pb.Wait:
    if timeout is not None and not timeout >= 0:
        raise InvalidArgumentError(f"timeout is a number of seconds from 0, or None, not {timeout}")
    return pb.Wait(newer_than=newer_than, timeout_seconds=None if timeout == math.inf else timeout)


@builder
def create(
    name: str,
    shape: ShapeLike,
    dtype: Any,
    layout: str | None,
    device: Any,
    live: bool,
    options: ValueOptions,
    exist_ok: bool,
) -> pb.CreateRequest:
    spec = make_spec(
        as_dtype("float32" if dtype is None else dtype), parse_shape(shape), layout and text(layout, "a layout")
    )
    return pb.CreateRequest(
        name=text(name),
        spec=spec_message(spec),
        device=device_name(device),
        live=live,
        attributes=options.message(),
        exist_ok=exist_ok,
    )


@builder
def download(what: TensorRef | str | Iterable[str], dtype: Any = None, **fields: Any) -> pb.CopyToHostRequest:
    """A request to read one tensor, a prefix or some names."""
    if isinstance(what, str):
        fields["prefix"] = what
    else:
        fields["tensors"] = (what,) if isinstance(what, TensorRef) else _refs(what)
    return pb.CopyToHostRequest(dtype=cast_code(dtype), own_versions=True, **fields)


def wait_if_asked(newer_than: int | None, timeout: float | None) -> pb.Wait | None:
    if newer_than is None and timeout is not None:
        raise InvalidArgumentError("timeout is for a wait: give newer_than= too, 0 for any version")
    return None if newer_than is None else wait(newer_than, timeout)


@builder
def reshape(
    tensor: TensorRef, into: Target | None, shape: ShapeLike, layout: str | None, resize: bool
) -> pb.ReshapeRequest:
    return pb.ReshapeRequest(
        tensor=tensor,
        shape=parse_shape(shape),
        layout=layout,
        resize=resize,
        **_result(into),
    )


@builder
def reorder(
    tensor: TensorRef,
    into: Target | None,
    layout: str | None,
    axes: AxisLike | None,
    dtype: Any,
    device: Any,
    where: Any,
    tables: Mapping[str, Array],
) -> pb.ReorderRequest:
    """`where` is the index, and `tables` has those of the scale, bias, mean and std that are given."""
    if layout is not None and axes is not None:
        raise InvalidArgumentError("give a layout or axes, and not both: a layout's letters move with its axes")
    if (count := sum(map(len, tables.values()))) > _MOST_SCALARS:
        raise InvalidArgumentError(
            f"{' and '.join(tables)} have {count} values, and a request holds {_MOST_SCALARS}: use *= and +="
        )
    request = pb.ReorderRequest(
        tensor=tensor,
        layout=layout,
        axes=_axes(axes),
        dtype=cast_code(dtype),
        device=device_name(device),
        index=None if where is None else index(where)[0],
        **_result(into),
    )
    for field, values in tables.items():
        getattr(request, field).extend(map(scalar_message, values.tolist()))
    return request


def _result(into: Target | None) -> dict[str, Any]:
    return {"in_place": True} if into is None else {"into": into}


def per_channel(role: str, values: Any) -> Array:
    """A reorder's scale, bias, mean or std as a flat array."""
    if isinstance(values, range):  # which could take any time to write out
        _at_most(_MOST_SCALARS, values, role + " has at most {} values")
    array = as_numpy(values)
    if not array.size or (array.size > 1 and array.ndim > 1):
        raise InvalidArgumentError(
            f"{role} is a number or a flat list of one for each channel, not shape {array.shape}"
        )
    return array.reshape(-1)


def _axes(axes: AxisLike | None) -> pb.Axes | None:
    if axes is None:
        return None
    items = _each_axis(axes)
    letters = [item for item in items if isinstance(item, str)]
    if not letters:
        return pb.Axes(numbers=map(operator.index, items))
    if len(letters) < len(items):
        raise InvalidArgumentError(f"axes are all numbers or all letters, not {axes!r}")
    return pb.Axes(letters="".join(letters))


@builder
def reduce(
    tensor: TensorRef, into: Target | None, op: str, axis: AxisLike | None, keepdims: bool, ddof: float
) -> pb.ReduceRequest:
    if text(op, "an op").lower() not in OPS.values():
        raise InvalidArgumentError(f"{quote(op)} is not an op. The ops are {', '.join(OPS.values())}")
    return pb.ReduceRequest(
        tensor=tensor,
        op=f"REDUCE_OP_{op.upper()}",
        axes=_axes(axis),
        keepdims=bool(keepdims),
        ddof=ddof,
        into=into,
    )


@builder
def delete_many(names: str | Iterable[str], if_version: int | None) -> pb.CommitRequest:
    if isinstance(names, str):
        return pb.CommitRequest(delete_prefix=names, if_version=if_version)
    return pb.CommitRequest(deletes=_refs(names), if_version=if_version)


@builder
def copy_many(
    src: str, dst: str, if_version: int | None, options: ValueOptions, *, rename: bool, replace: bool
) -> pb.CommitRequest:
    copy = pb.CommitRequest.PrefixCopy(
        source=text(src, "a prefix"),
        into=text(dst, "a prefix"),
        rename=rename,
        replace=bool(replace),
        if_version=if_version,
        attributes=options.message(),
    )
    return pb.CommitRequest(prefix_copy=copy)


@builder
def listing(prefix: str) -> pb.ListRequest:
    return pb.ListRequest(prefix=text(prefix, "a prefix"))


@builder
def watch(prefix: str, since: int | None) -> pb.WatchRequest:
    return pb.WatchRequest(prefix=text(prefix, "a prefix"), since=since)
