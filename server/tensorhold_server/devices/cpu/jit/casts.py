"""`dtypes.cast`, bit for bit, on vectors."""

import numpy as np
from llvmlite import ir

from tensorhold._common.tensor.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, UINT8, DType, integer_range
from tensorhold_server.devices.cpu.jit.access import held_as
from tensorhold_server.devices.cpu.jit.target import converts_halves
from tensorhold_server.devices.cpu.jit.vectors import Vector, vector_type

_UINT16, _UINT32 = np.dtype(np.uint16), np.dtype(np.uint32)


def decode(held: Vector, dtype: DType) -> Vector:
    """Stored elements as numbers: float32 for the narrow floats, uint8 for bools."""
    if dtype == BOOL:
        return (held > 0).astype(UINT8)
    if dtype.name == "bfloat16":
        return (held.astype(_UINT32) << 16).view(FLOAT32)
    if dtype == FLOAT16:
        return _from_half(held)
    if dtype.name == "float8_e5m2":
        return _from_half(held.astype(_UINT16) << 8)
    if dtype.name == "float8_e4m3fn":  # as a float16 with a smaller bias
        bits = held.astype(_UINT16)
        magnitude = bits & 0x7F
        return _from_half((magnitude > 0x7E).where(0x7E00, magnitude << 7) | (bits & 0x80) << 8) * 256
    return held


def _from_half(held: Vector) -> Vector:
    if converts_halves():
        halves = held.builder.bitcast(held.value, ir.VectorType(ir.HalfType(), len(held)))
        return held.like(held.builder.fpext(halves, vector_type(FLOAT32, len(held))), FLOAT32)
    bits = held.astype(_UINT32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.view(FLOAT32) * 2.0**112).view(_UINT32)
    unsigned = (magnitude < 0x7C00 << 13).where(finite, magnitude | 0x7F800000)
    return (unsigned | (bits & 0x8000) << 16).view(FLOAT32)


def encode(values: Vector, dtype: DType) -> Vector:
    """Numbers as stored elements. Those for a narrow float must be exact in float32."""
    if dtype == BOOL:
        return values.compare("!=", 0, or_nan=True).astype(UINT8)
    if dtype.kind in "iu":
        return _saturate(values, dtype)
    if dtype in (FLOAT32, FLOAT64):
        return values.astype(dtype)
    values = values.astype(FLOAT32)
    if dtype == FLOAT16 and converts_halves():
        halves = values.builder.fptrunc(values.value, ir.VectorType(ir.HalfType(), len(values)))
        return values.like(halves).view(_UINT16)
    return _round_float(values, dtype).astype(held_as(dtype))


def _saturate(values: Vector, dtype: DType) -> Vector:
    least, most = integer_range(dtype)
    if values.dtype.kind != "f":
        low, high = integer_range(values.dtype)
        return values.clip(max(least, low), min(most, high)).astype(dtype)
    values = values if dtype.itemsize <= 2 else values.astype(FLOAT64)
    if dtype.itemsize == 8:
        rounded = values.call("rint")
        clipped = rounded.isnan().where(0, rounded.clip(least, most)).astype(dtype)
        return rounded.compare(">=", most).where(most, clipped)  # `most` is no float64
    # Adding a number whose last place is 1 rounds, and leaves the integer in the low bits.
    anchor = 1.5 * 2.0 ** np.finfo(values.dtype).nmant
    shifted = values + anchor
    clipped = shifted.isnan().where(anchor, shifted.clip(anchor + least, anchor + most))
    return clipped.view(np.dtype(f"u{values.dtype.itemsize}")).astype(dtype)


def _round_float(values: Vector, dtype: DType) -> Vector:
    """The bits of the nearest narrow float, ties to even."""
    import ml_dtypes  # only when it is needed, since its import takes longer than compiling

    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    dropped = 23 - info.nmant
    with np.errstate(all="ignore"):
        overflow, nan = np.array([np.inf, np.nan], FLOAT32).astype(dtype).view(held_as(dtype)).tolist()
    magnitude = abs(values)
    bits = magnitude.view(_UINT32)
    rebiased = bits - ((126 + info.minexp) << 23)
    result = (rebiased + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped
    if dtype.name != "bfloat16":  # which has float32's own range
        # Adding a number whose last place is the least subnormal makes the hardware do the rounding.
        anchor = magnitude.full(2.0 ** (info.minexp + dropped))
        subnormal = (magnitude + anchor).view(_UINT32) - anchor.view(_UINT32)
        result = (magnitude < 2.0**info.minexp).where(subnormal, result.clip(0, overflow))
    sign = values.view(_UINT32) >> 31 << 8 * dtype.itemsize - 1
    return values.isnan().where(nan, result) | sign
