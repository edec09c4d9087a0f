"""What a kernel's signature is made of, and the values that suit each part."""

import operator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.protocol import launches
from tensorhold._common.protocol.messages import dtype_code
from tensorhold._common.tensor.dtypes import DType, as_dtype, cast, dtype_name, integer_range, is_extended
from tensorhold.v1.kernel_pb2 import Kernel


@dataclass(frozen=True, init=False, repr=False)
class Pointer:
    """A parameter that takes a tensor, or a list of them where the kernel has an array of pointers."""

    kind: ClassVar[Any]
    dtype: DType

    def __init__(self, dtype: Any) -> None:
        object.__setattr__(self, "dtype", as_dtype(dtype))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dtype_name(self.dtype)!r})"


class In(Pointer):
    """A tensor that the kernel only reads."""

    kind = launches.IN


class Out(Pointer):
    """A tensor that the kernel only writes. Elements that it leaves alone become zero."""

    kind = launches.OUT


class InOut(Pointer):
    """A tensor that the kernel reads and writes."""

    kind = launches.IN_OUT


@dataclass(frozen=True)
class Local:
    """Scratch memory for each work group.

    `Local(nbytes)` in a signature needs no argument. A bare `Local` there takes a `Local(nbytes)` in each call.
    """

    nbytes: int

    def __post_init__(self) -> None:
        if not isinstance(self.nbytes, int | np.integer) or not 0 < self.nbytes < 1 << 32:
            raise InvalidArgumentError(f"local memory has a whole number of bytes from 1 to 2^32, not {self.nbytes!r}")


Parameter: TypeAlias = Pointer | Local | type[Local] | DType


def parse_parameter(entry: Any) -> Parameter:
    if isinstance(entry, Pointer | Local) or entry is Local:
        return entry
    if entry is None or (isinstance(entry, type) and issubclass(entry, Pointer)):
        raise InvalidArgumentError("each parameter needs a dtype, as in th.In('float32') or 'int64'")
    return as_dtype(entry)


def parameter_message(parameter: Parameter) -> Kernel.Parameter:
    if isinstance(parameter, Pointer):
        return Kernel.Parameter(kind=parameter.kind, dtype=dtype_code(parameter.dtype))
    if isinstance(parameter, np.dtype):
        return Kernel.Parameter(kind=launches.SCALAR, dtype=dtype_code(parameter))
    return Kernel.Parameter(kind=launches.LOCAL)


def scalar_bytes(position: int, dtype: DType, value: Any) -> bytes:
    """A float parameter takes any real number, and an integer one only integers that fit."""
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = float(value) if is_extended(value.dtype) else value.item()
    whole = dtype.kind in "biu"
    if not isinstance(value, int if whole else int | float | complex if dtype.kind == "c" else int | float):
        raise InvalidArgumentError(f"parameter {position + 1} takes one {dtype}, not a {type(value).__name__}")
    if not whole:
        return cast(np.array(value + 0.0 if isinstance(value, int) else value), dtype).tobytes()
    least, most = integer_range(dtype)
    if not least <= value <= most:
        raise InvalidArgumentError(f"parameter {position + 1} takes one {dtype}, from {least} to {most}, not {value}")
    return operator.index(value).to_bytes(dtype.itemsize, "little", signed=least < 0)
