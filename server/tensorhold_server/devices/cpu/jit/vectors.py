"""Portable LLVM vectors, with NumPy's names. An operation on one adds instructions to a function."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from tensorhold._common.tensor.dtypes import BOOL, FLOAT32, FLOAT64, DType
from tensorhold_server.devices.cpu.jit.scalars import INT, Int, Value

Operand: TypeAlias = "Vector | float"

_LANE = ir.IntType(32)
_lane = cache(_LANE)  # making and printing these is most of the time that writing a kernel takes


def vector_type(dtype: DType, lanes: int) -> Any:
    floats = {FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}
    return ir.VectorType(floats.get(dtype) or ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize), lanes)


@dataclass(frozen=True, eq=False)
class Vector:
    """Integers, float32, float64, or a mask of bools. Numbers broadcast, and integers wrap around."""

    builder: Any
    value: Value
    dtype: DType

    def __len__(self) -> int:
        return int(self.value.type.count)

    def like(self, value: Value, dtype: DType | None = None) -> "Vector":
        return Vector(self.builder, value, self.dtype if dtype is None else dtype)

    def full(self, numbers: float | Sequence[float], dtype: DType | None = None) -> "Vector":
        dtype = self.dtype if dtype is None else dtype
        lanes = np.broadcast_to(np.array(numbers, dtype), len(self)).tolist()
        return self.like(vector_type(dtype, len(self))(lanes), dtype)

    def splat(self, scalar: Int) -> "Vector":
        """An int64 in every lane."""
        one = self.builder.bitcast(scalar.value, ir.VectorType(INT, 1))
        return self.like(one, np.dtype(np.int64)).take([0] * len(self))

    def take(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """Shuffle. The lanes of `other`, which is as long, follow this vector's."""
        mask = ir.VectorType(_LANE, len(lanes))(list(map(_lane, lanes)))
        return self.like(self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def view(self, dtype: DType) -> "Vector":
        return self.like(self.builder.bitcast(self.value, vector_type(dtype, len(self))), dtype)

    def astype(self, dtype: DType) -> "Vector":
        """As in C."""
        grows = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if self.dtype.kind == dtype.kind == "f":
            name = "fpext" if grows else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp" if self.dtype.kind == "i" else "uitofp"
        elif self.dtype.kind == "f":
            name = "fptosi" if dtype.kind == "i" else "fptoui"
        else:
            name = "trunc" if not grows else "sext" if self.dtype.kind == "i" else "zext"
        return self.like(getattr(self.builder, name)(self.value, vector_type(dtype, len(self))), dtype)

    def where(self, chosen: Operand, otherwise: "Vector") -> "Vector":
        return otherwise.like(self.builder.select(self.value, otherwise._operand(chosen), otherwise.value))

    def any(self) -> Int:
        bits = ir.IntType(len(self))
        return Int(self.builder, self.builder.icmp_unsigned("!=", self.builder.bitcast(self.value, bits), bits(0)))

    def call(self, intrinsic: str) -> "Vector":
        """An LLVM function of one vector of floats."""
        name, kind = f"llvm.{intrinsic}.v{len(self)}f{8 * self.dtype.itemsize}", self.value.type
        module = self.builder.module
        function = module.globals.get(name) or ir.Function(module, ir.FunctionType(kind, [kind]), name)
        return self.like(self.builder.call(function, [self.value]))

    def compare(self, relation: str, other: Operand, *, or_nan: bool = False) -> "Vector":
        floats = "fcmp_unordered" if or_nan else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return self.like(getattr(self.builder, name)(relation, self.value, self._operand(other)), BOOL)

    def isnan(self) -> "Vector":
        return self.compare("!=", self, or_nan=True)

    def isfinite(self) -> "Vector":
        return abs(self) < np.inf

    def clip(self, least: float, most: float) -> "Vector":
        raised = (self < least).where(least, self)
        return (raised > most).where(most, raised)

    def _operand(self, other: Operand) -> Value:
        return (other if isinstance(other, Vector) else self.full(other)).value

    def _binary(self, name: str, other: Operand) -> "Vector":
        operation = getattr(self.builder, "f" + name if self.dtype.kind == "f" else name)
        return self.like(operation(self.value, self._operand(other)))

    def __add__(self, other: Operand) -> "Vector":
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> "Vector":
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> "Vector":
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> "Vector":
        return self._binary("div", other)

    def __and__(self, other: Operand) -> "Vector":
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> "Vector":
        return self._binary("or_", other)

    def __lshift__(self, bits: int) -> "Vector":
        return self._binary("shl", bits)

    def __rshift__(self, bits: int) -> "Vector":
        return self._binary("lshr", bits)

    def __invert__(self) -> "Vector":
        return self.like(self.builder.not_(self.value))

    def __lt__(self, other: Operand) -> "Vector":
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> "Vector":
        return self.compare(">", other)

    def __abs__(self) -> "Vector":
        return self.call("fabs") if self.dtype.kind == "f" else (self < 0).where(self.full(0) - self, self)
