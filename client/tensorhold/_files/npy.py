"""NumPy's .npy: one array, with no name."""

import tokenize
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.tensor.dtypes import DType, as_dtype, is_extended
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold._files.entries import Incoming, Outgoing
from tensorhold._files.sources import Decoded, Stretch, open_input, size_of, truncated
from tensorhold._files.temporary import replacing


class NpyHeader(NamedTuple):
    spec: Spec
    dtype: DType  # in the file's byte order
    order: Literal["C", "F"]
    offset: int

    @property
    def is_native(self) -> bool:
        return self.order == "C" and self.dtype.isnative


def read_header(file: IO[bytes], size: int) -> NpyHeader:
    try:
        first_version = npy_format.read_magic(file) == (1, 0)
        parse = npy_format.read_array_header_1_0 if first_version else npy_format.read_array_header_2_0
        shape, fortran, dtype = parse(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise InvalidArgumentError(f"it is truncated, or not in NumPy's format: {error}") from None
    if dtype.hasobject:
        raise InvalidArgumentError(
            "it holds pickled Python objects, which can run code and are never read. Save an array of numbers or text"
        )
    if dtype.kind == "V" and dtype.names is None:
        raise InvalidArgumentError(
            f"its type is void ({dtype.str}), as NumPy writes bfloat16 and float8, so the real one is lost. "
            "Save those as .safetensors"
        )
    header = NpyHeader(make_spec(as_dtype(dtype), shape), dtype, "F" if fortran else "C", file.tell())
    if size < (needed := header.offset + header.spec.nbytes):
        raise truncated(needed, size)
    if extra := size - needed:
        raise InvalidArgumentError(f"it has {extra:,} bytes after its array. Save several arrays with numpy.savez")
    return header


def read(path: Path, stack: ExitStack) -> list[Incoming]:
    file = open_input(path, stack)
    spec, dtype, order, offset = header = read_header(file, size_of(file))
    if header.is_native or not spec.nbytes:
        return [Incoming(None, Stretch(path, spec, file, offset))]
    return [Incoming(None, Decoded(path, spec, file, lambda: np.memmap(file, dtype, "r", offset, spec.shape, order)))]


def check_dtype(tensor: Outgoing) -> None:
    if is_extended(tensor.spec.dtype):
        raise InvalidArgumentError(
            f"{quote(tensor.key)} is {tensor.spec.dtype}, which NumPy's formats have no type for. "
            "Save it as .safetensors, or with dtype float32"
        )


def write_array(file: IO[bytes], tensor: Outgoing) -> None:
    spec = tensor.spec
    header = {"descr": npy_format.dtype_to_descr(spec.dtype), "fortran_order": False, "shape": spec.shape}
    npy_format.write_array_header_1_0(file, header)
    file.writelines(tensor.pieces)


def write(path: Path, tensors: Sequence[Outgoing]) -> None:
    (tensor,) = tensors
    check_dtype(tensor)
    with replacing(path) as file:
        write_array(file, tensor)
