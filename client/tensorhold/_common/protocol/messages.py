"""The vocabulary in its protobuf form, both ways."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.protocol import wire
from tensorhold._common.tensor import dtypes
from tensorhold._common.tensor.dtypes import DType
from tensorhold._common.tensor.index import Index, Term, check_row_count, check_term_count, element_index
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold.v1 import tensor_pb2 as pb
from tensorhold.v1.store_pb2 import ReduceOp

NAMELESS = "<unnamed>/"

OPS = {code: name.removeprefix("REDUCE_OP_").lower() for name, code in ReduceOp.items() if code}

_LONGEST_CACHED_SPEC = 512  # bytes, since unknown fields could make the cache hold any amount
_TEXT_CODES: dict[str, Any] = {"U": pb.D_TYPE_UNICODE, "S": pb.D_TYPE_BYTES}
_NAMES = {code: name.removeprefix("D_TYPE_").lower() for name, code in pb.DType.items() if code}


def dtype_code(dtype: DType) -> Any:
    return _TEXT_CODES.get(dtype.kind) or pb.DType.Value(f"D_TYPE_{dtypes.dtype_name(dtype).upper()}")


def parse_dtype(code: int, text_length: int = 0) -> DType:
    for kind, text_code in _TEXT_CODES.items():
        if code == text_code:
            return dtypes.as_dtype(f"{kind}{text_length}")
    if code not in _NAMES:
        unknown = f"dtype {code} is not one of the DType values that this version of tensorhold knows: upgrade it"
        raise InvalidArgumentError(unknown if code else "no dtype is set")
    return dtypes.as_dtype(_NAMES[code])


@lru_cache(maxsize=4096)
def spec_message(spec: Spec) -> pb.TensorSpec:
    """Shared between callers: never change it."""
    return pb.TensorSpec(
        dtype=dtype_code(spec.dtype),
        shape=spec.shape,
        layout=str(spec.layout or ""),
        text_length=dtypes.text_length(spec.dtype) if dtypes.is_text(spec.dtype) else 0,
    )


def parse_spec(message: pb.TensorSpec) -> Spec:
    """Fields that this version does not know are passed over."""
    serialized = message.SerializeToString()  # one call, where reading the fields takes several
    return _cached_spec(serialized) if len(serialized) <= _LONGEST_CACHED_SPEC else _read_spec(message)


def parse_listed_spec(message: pb.TensorSpec) -> Spec:
    """As `parse_spec`, but a dtype that is newer than this version becomes a void of no size.

    So one such tensor does not keep a client from listing the rest. Reading its elements is still refused.
    """
    if message.dtype in _NAMES:
        return parse_spec(message)
    return make_spec(np.dtype("V0"), tuple(message.shape), message.layout)


@lru_cache(maxsize=4096)
def _cached_spec(serialized: bytes) -> Spec:
    return _read_spec(pb.TensorSpec.FromString(serialized))


def _read_spec(message: pb.TensorSpec) -> Spec:
    return make_spec(parse_dtype(message.dtype, message.text_length), tuple(message.shape), message.layout)


def scalar_message(number: Any) -> pb.Scalar:
    """From a Python or NumPy number, or an array of one."""
    value = number.item() if hasattr(number, "item") and math.prod(number.shape) == 1 else number
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        return pb.Scalar(integer=int(value)) if value < 1 << 63 else pb.Scalar(unsigned=value)
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024):
        return pb.Scalar(real=float(value))
    raise InvalidArgumentError(f"a {type(number).__name__} stands where a real number within range is needed")


def parse_scalar(message: pb.Scalar, default: int | None = None) -> int | float:
    field = message.WhichOneof("value")
    value: int | float | None = getattr(message, field) if field else default
    if value is None:
        raise InvalidArgumentError("a scalar has no value")
    return value


def index_message(index: Index) -> pb.Index:
    message = pb.Index()
    for term in index:
        if isinstance(term, int):
            message.terms.add(position=term)
        elif isinstance(term, slice):
            message.terms.add(slice=pb.Index.Slice(start=term.start, stop=term.stop, step=term.step))
        elif isinstance(term, np.ndarray):
            rows = message.terms.add(rows=pb.Index.Rows(shape=term.shape)).rows
            rows.MergeFromString(wire.nested(rows.POSITIONS_FIELD_NUMBER, term.tobytes()))  # packed, they are int64s
        elif term is None:
            message.terms.add(new_axis=True)
        else:
            message.terms.add(ellipsis=True)
    return message


def parse_index_message(message: pb.Index, spec: Spec) -> Index:
    if message.nchw:
        return element_index(spec, message.nchw)
    check_term_count(len(message.terms))
    return tuple(map(_parse_term, message.terms))


def _parse_term(term: pb.Index.Term) -> Term:
    match term.WhichOneof("kind"):
        case "position":
            return term.position
        case "slice":
            given = {field.name: value for field, value in term.slice.ListFields()}
            return slice(given.get("start"), given.get("stop"), given.get("step"))
        case "rows":
            count = len(term.rows.positions)
            check_row_count(count)
            spec = make_spec(dtypes.INT64, tuple(term.rows.shape) or (count,))
            if spec.size != count:
                raise InvalidArgumentError(f"{count} rows do not make an array of shape {spec.shape}")
            alone = pb.Index.Rows()
            alone.CopyFrom(term.rows)
            alone.ClearField("shape")
            alone.DiscardUnknownFields()
            packed = alone.SerializeToString()  # a short header, then the int64s
            return np.frombuffer(packed, np.int64, count, len(packed) - spec.nbytes).reshape(spec.shape).copy()
        case "ellipsis":
            return ...
        case "new_axis":
            return None
    raise InvalidArgumentError("a term of the index is empty")


def if_version(message: Any) -> int | None:
    version: int | None = message.if_version if message.HasField("if_version") else None
    return version


def check_name(name: str) -> str:
    """A name that a new value may take."""
    if not name:
        raise InvalidArgumentError("a tensor's name cannot be empty")
    if len(name) > limits.NAME_BYTES // 4 and len(name.encode()) > limits.NAME_BYTES:
        raise InvalidArgumentError(f"the name {quote(name)} is over the limit of {limits.NAME_BYTES} bytes")
    if name.startswith(NAMELESS):
        raise InvalidArgumentError(f"names that start with {NAMELESS!r} are reserved, so {quote(name)} is too")
    return name


def check_release_prefix(prefix: str) -> str:
    if not prefix.endswith("/"):
        raise InvalidArgumentError(f"a release is of a prefix that ends in '/', and {quote(prefix)} does not")
    return check_name(prefix)
