"""Which values may be written where, and in what type arithmetic is done."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from operator import sub, truediv
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT8,
    UINT64,
    Array,
    DType,
    cast,
    dtype_name,
    integer_range,
    is_float,
    is_number,
)
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import References
from tensorhold_server.plan.map import Affine
from tensorhold_server.plan.reduce import plan_reduce

Number: TypeAlias = int | float
Tables: TypeAlias = Mapping[str, Sequence[Number]]  # any of "scale", "bias", "mean" and "std"; none is empty
Operator: TypeAlias = Literal["add", "subtract", "multiply", "divide"]  # as NumPy names its functions

_SAFE_FLOAT32 = 3e38  # below which there is no overflow for NumPy to warn of
_LARGEST_FLOAT32_BIAS = 16  # that dividing by a std may leave; float32 then errs by about 2e-6 of a std


@lru_cache(maxsize=1024)
def check_computable(*dtypes: DType) -> None:
    for dtype in dtypes:
        if not is_number(dtype):
            limit = "cast to wider types, but not cast to" if is_float(dtype) else "moved, but not cast"
            raise InvalidArgumentError(f"{dtype_name(dtype)} is stored and {limit} or computed on")


def check_cast(src: DType, dst: DType) -> None:
    """A device reads every float that is not packed, but produces only the types that it computes on."""
    if src != dst:
        check_computable(*([dst] if is_float(src) else [src, dst]))


def check_writable(references: References, src: Operand, dtype: DType) -> None:
    """Any number goes into a float. An integer goes into an integer if every value fits."""
    given = src.spec.dtype
    check_cast(given, dtype)
    if given == dtype or is_float(dtype) or not src.spec.size:
        return
    if is_float(given):
        raise InvalidArgumentError(f"it holds {dtype}, and {given} values would lose their fractions: cast them")
    if not _within(integer_range(given), dtype):
        _check_fits(_extremes(references, src), dtype)


def scalar(number: Number, dtype: DType) -> Array:
    """A number as a 0-d array that may be written into, or computed with, a tensor of that dtype."""
    check_computable(dtype)
    if dtype == FLOAT64 or (dtype == FLOAT32 and abs(number) < _SAFE_FLOAT32):
        return np.array(float(number), dtype)  # the same, in far less time
    if is_float(dtype):
        return cast(np.array(float(number)), dtype)
    if isinstance(number, float):
        raise InvalidArgumentError(f"it holds {dtype}, so it takes integers and not {number}")
    _check_fits((number, number), dtype)
    return np.array(number, dtype)


def for_scaling(factor: Number, dtype: DType) -> Affine:
    if dtype == FLOAT16:  # NumPy rounds a Python number to the array's type first; ml_dtypes does not
        factor = float(scalar(factor, dtype))
    scale = for_adding(factor, dtype, dtype).scale
    return Affine(scale, _neutral_bias(scale.dtype))


@cache
def _neutral_bias(dtype: DType) -> Array:
    return -np.zeros(1, dtype)  # adding -0.0 changes nothing, not even -0.0


def for_adding(alpha: Number, src: DType, dst: DType) -> Affine:
    check_computable(src, dst)
    if is_float(dst):
        return Affine(scalar(alpha, _float_for(src, dst)).reshape(1), None)
    return Affine(scalar(alpha, dst).reshape(1).view(UINT8 if dst == BOOL else dst), None)


def for_subtracting(rate: Number, dtype: DType) -> Affine:
    if dtype == BOOL:
        raise InvalidArgumentError("bool values cannot be subtracted")
    return Affine(-for_adding(rate, dtype, dtype).scale, None)


@cache
def operand_type(operator: Operator, dtype: DType, given: DType | type) -> DType:
    """The type that NumPy brings an array or a Python number to for `tensor <operator>= given`, if it allows that."""
    check_computable(dtype, dtype if isinstance(given, type) else given)
    if operator == "divide" and not is_float(dtype):
        raise InvalidArgumentError(f"it holds {dtype}, and true division gives fractions: cast it to a float first")
    if operator == "subtract" and dtype == BOOL:
        raise InvalidArgumentError("bool values cannot be subtracted")
    if dtype == BOOL and given is int:  # a request carries True as 1
        return BOOL
    try:
        common: DType = getattr(np, operator).resolve_dtypes((dtype, given, dtype), casting="same_kind")[1]
    except TypeError:
        name = given.__name__ if isinstance(given, type) else given
        raise InvalidArgumentError(
            f"it holds {dtype}, and with {name} values the result would be of another kind: cast them to {dtype}"
        ) from None
    return common


@cache
def for_operator(operator: Operator, dtype: DType, common: DType) -> Affine:
    """`common` is the `operand_type`. Integers wrap around, so the tensor's own width is enough for them."""
    one = for_adding(1, common, dtype).scale
    return Affine(-one, None) if operator == "subtract" else Affine(one, None, operator)


class Scaling(NamedTuple):
    """A reorder's arithmetic. If it is on 64-bit integers, `exact` has its scale and bias as Python's integers."""

    affine: Affine
    exact: tuple[Sequence[Number], Sequence[Number]] | None = None

    def on(self, references: References, src: Operand) -> Affine:
        """Wrapping arithmetic is exact whenever the result fits, so the extremes of `src` choose the signedness."""
        if self.exact is None:
            return self.affine
        compute = _integer_for(_extremes(references, src) if src.spec.size else (0, 0), *self.exact)
        assert self.affine.bias is not None
        return Affine(self.affine.scale.view(compute), self.affine.bias.view(compute))


def for_reorder(given: DType, dtype: DType, tables: Tables) -> Scaling | None:
    """`(x * scale + bias - mean) / std`, with one entry, or one for each channel."""
    check_cast(given, dtype)
    if not tables:
        return None
    check_computable(dtype)
    whole = not (is_float(given) or is_float(dtype) or "std" in tables)
    whole = whole and all(type(x) is int for table in tables.values() for x in table)
    folded = _folded(tables, 0 if whole else -0.0)
    if whole and 8 in (given.itemsize, dtype.itemsize):
        factors, terms = (np.array([int(x) % 2**64 for x in table], UINT64) for table in folded)
        return Scaling(Affine(factors, terms), folded)
    # Near a mean that is far from 0, the product and the bias almost cancel, which leaves their rounding errors.
    cancels = "std" in tables and is_float(given) and max(map(abs, folded[1])) > _LARGEST_FLOAT32_BIAS
    compute = FLOAT64 if cancels else _float_for(given, dtype)
    factors, terms = (cast(np.array(table, FLOAT64), compute) for table in folded)
    return Scaling(Affine(factors, terms))


def _folded(tables: Tables, no_bias: Number) -> tuple[list[Number], list[Number]]:
    """An equally long scale and bias that take in the mean and the std, so that a kernel needs no division."""
    count = max(map(len, tables.values()))
    full = {role: list(table) * (count // len(table)) for role, table in tables.items()}
    scale, bias = full.get("scale", [1] * count), full.get("bias", [no_bias] * count)
    if "mean" in full:
        bias = list(map(sub, bias, full["mean"]))
    if "std" in full:
        if 0 in full["std"]:
            raise InvalidArgumentError("std has a 0, which nothing can be divided by. Use 1 for a constant channel")
        scale, bias = (list(map(truediv, table, full["std"])) for table in (scale, bias))
    return scale, bias


@cache
def _float_for(*dtypes: DType) -> DType:
    """The narrowest compute type that holds every value of these."""
    return FLOAT32 if all(dtype == FLOAT32 or dtype.itemsize <= 2 for dtype in dtypes) else FLOAT64


def _integer_for(extremes: tuple[int, int], scale: Sequence[Number], bias: Sequence[Number]) -> DType:
    results = [x * int(a) + int(b) for x in extremes for a, b in zip(scale, bias, strict=True)]
    for dtype in (INT64, UINT64):
        if _within((min(results), max(results)), dtype):
            return dtype
    raise InvalidArgumentError(
        f"x * scale + bias reaches {max(results, key=abs)}, past 64 bits. A float scale would compute it in "
        "float64, inexactly, and saturate"
    )


def _extremes(references: References, src: Operand) -> tuple[int, int]:
    least, most = (
        moves.reduce(references, src.buffer, plan_reduce(src.spec, op), temporary=True)[0] for op in ("min", "max")
    )
    return int(moves.fetch(least)), int(moves.fetch(most))


def _within(extremes: tuple[int, int], dtype: DType) -> bool:
    least, most = integer_range(dtype)
    return least <= extremes[0] and extremes[1] <= most


def _check_fits(extremes: tuple[int, int], dtype: DType) -> None:
    if not _within(extremes, dtype):
        least, most = integer_range(dtype)
        outlier = extremes[0] if extremes[0] < least else extremes[1]
        raise InvalidArgumentError(f"{outlier} overflows {dtype}, which holds {least} to {most}")
