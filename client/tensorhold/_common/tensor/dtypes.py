"""The element types that a tensor may have, and the one rule for casting between them."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, quote

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL = np.dtype(np.bool_)
UINT8, INT64, UINT64 = np.dtype(np.uint8), np.dtype(np.int64), np.dtype(np.uint64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

INTEGERS: tuple[DType, ...] = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
_NATIVE_FLOATS = (FLOAT16, FLOAT32, FLOAT64)
_NATIVE: tuple[DType, ...] = (BOOL, *INTEGERS, *_NATIVE_FLOATS, np.dtype(np.complex64), np.dtype(np.complex128))

# Floats narrower than a byte have no address of their own. So an element is the fewest that fill whole bytes, as in
# torch's float4_e2m1fn_x2. NumPy sees it as a record, whose one field has the type's name and holds those bytes.
_PACKED: dict[str, DType] = {
    name: np.dtype([(name, np.uint8, shape)])
    for name, shape in (("float4_e2m1fn_x2", ()), ("float6_e2m3fn_x4", (3,)), ("float6_e3m2fn_x4", (3,)))
}
_CANONICAL = {dtype: dtype for dtype in (*_NATIVE, *_PACKED.values())}

_COMPUTED_NAMES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_CAST_ONLY_NAMES = ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
_EXTENDED_NAMES = _COMPUTED_NAMES + _CAST_ONLY_NAMES
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


@cache
def _from_ml_dtypes(name: str) -> DType:
    import ml_dtypes  # only when it is needed, since its import takes longer than all of ours

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def extended() -> tuple[DType, ...]:
    """The floats that the server computes on, and that NumPy knows only through ml_dtypes."""
    return tuple(map(_from_ml_dtypes, _COMPUTED_NAMES))


def cast_only() -> tuple[DType, ...]:
    """The floats that a device can cast to a number, but does not otherwise compute on or produce."""
    return tuple(map(_from_ml_dtypes, _CAST_ONLY_NAMES))


def numbers() -> tuple[DType, ...]:
    return BOOL, *INTEGERS, *_NATIVE_FLOATS, *extended()


def is_native(dtype: DType) -> bool:
    """Whether it is one of NumPy's own types of number."""
    return dtype.names is None and dtype in _CANONICAL


def is_extended(dtype: DType) -> bool:
    """Whether NumPy knows this type only through ml_dtypes."""
    return dtype.type.__name__ in _EXTENDED_NAMES


def is_packed(dtype: DType) -> bool:
    return dtype.names is not None and dtype in _CANONICAL


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or is_extended(dtype)


def is_number(dtype: DType) -> bool:
    """Whether the server computes on this type. The others are stored and moved, and those that are floats cast."""
    return dtype.kind in "biuf" or dtype.type.__name__ in _COMPUTED_NAMES


def is_text(dtype: DType) -> bool:
    return dtype.kind in "US"


def text_length(dtype: DType) -> int:
    return dtype.itemsize // 4 if dtype.kind == "U" else dtype.itemsize


def dtype_name(dtype: DType) -> str:
    if dtype.names:
        return dtype.names[0]
    return f"{dtype.kind}{text_length(dtype)}" if is_text(dtype) else dtype.name


def as_dtype(kind: Any) -> DType:
    """The supported, native-order dtype that a name, a NumPy type or a torch dtype stands for."""
    if isinstance(kind, np.dtype) and (known := _CANONICAL.get(kind)) is not None:
        return known
    if type(kind).__module__ == "torch":
        kind = str(kind).removeprefix("torch.")
    if isinstance(kind, str):
        name = kind.strip().lower()
        name = _SHORT_NAMES.get(name, name)
        if name in _EXTENDED_NAMES:
            return _from_ml_dtypes(name)
        if name in _PACKED:
            return _PACKED[name]
        if name in np.sctypeDict:
            kind = name
    try:
        dtype: DType = np.dtype(kind)
    except (TypeError, ValueError, SyntaxError):
        raise _unsupported(kind) from None
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if is_extended(dtype) or (is_text(dtype) and 1 <= text_length(dtype) <= limits.TEXT_LENGTH):
        return dtype
    if dtype not in _CANONICAL:
        raise _unsupported(dtype)
    return _CANONICAL[dtype]


def _unsupported(kind: object) -> InvalidArgumentError:
    names = ", ".join([*map(str, _NATIVE), *_EXTENDED_NAMES, *_PACKED])
    return InvalidArgumentError(
        f"dtype {quote(str(kind))} is not supported. Use one of {names}, "
        f"or text from U1 or S1 up to a length of {limits.TEXT_LENGTH}"
    )


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer or bool type."""
    if dtype == BOOL:
        return 0, 1
    bounds = np.iinfo(dtype)
    return int(bounds.min), int(bounds.max)


def cast(values: Array, dtype: DType) -> Array:
    """Round to nearest even. To an integer, saturate, with NaN giving 0; to bool, test for non-zero."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        if is_extended(values.dtype):
            values = values.astype(FLOAT32)  # exact, and ml_dtypes cannot cast between all of its own
        if dtype.kind not in "iu" or values.dtype == BOOL:
            return values.astype(dtype)
        least, most = integer_range(dtype)
        if not is_float(values.dtype):
            low, high = integer_range(values.dtype)
            return np.asarray(np.clip(values, max(least, low), min(most, high))).astype(dtype)
        exact = FLOAT32 if dtype.itemsize <= 2 and values.dtype != FLOAT64 else FLOAT64
        rounded = np.rint(values, dtype=exact)
        clipped = np.where(np.isnan(rounded), 0, np.clip(rounded, least, most)).astype(dtype)
        # The greatest 64-bit integers are no float64: the clip rounds them up, out of range.
        return np.where(rounded >= most, dtype.type(most), clipped) if dtype.itemsize == 8 else clipped


def to_stored_only(values: Array, dtype: DType) -> Array:
    """Numbers as complex numbers or as a cast-only float, or text as text of another width, which it must fit."""
    given = values.dtype
    if is_packed(dtype):
        raise InvalidArgumentError(
            f"{dtype_name(given)} values do not go into {dtype_name(dtype)}, which is never cast to. "
            f"Pack them yourself, and view their bytes as the dtype {dtype}"
        )
    if is_packed(given) or is_text(given) != is_text(dtype) or (given.kind == "c" and is_float(dtype)):
        raise InvalidArgumentError(f"{dtype_name(given)} values do not go into {dtype_name(dtype)}")
    if is_text(dtype) and (longest := np.strings.str_len(values).max(initial=0)) > text_length(dtype):
        raise InvalidArgumentError(f"a text of length {longest} overflows {dtype_name(dtype)}")
    try:
        return cast(values, dtype)
    except UnicodeError:
        raise InvalidArgumentError("only ASCII text passes between str and bytes: encode it first") from None


def raw_bytes(array: Array) -> Array:
    """A C-contiguous array's memory, as flat uint8."""
    return np.frombuffer(array, UINT8)
