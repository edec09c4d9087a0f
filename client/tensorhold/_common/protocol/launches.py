"""The rules of a launch, which the client applies early and the server for certain."""

import math
from collections.abc import Collection, Sequence

from tensorhold._common import limits
from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.protocol.messages import parse_dtype
from tensorhold._common.tensor.dtypes import DType, dtype_name, is_text
from tensorhold.v1.kernel_pb2 import Kernel, LaunchRequest

IN, OUT, IN_OUT = Kernel.Parameter.KIND_IN, Kernel.Parameter.KIND_OUT, Kernel.Parameter.KIND_IN_OUT
SCALAR, LOCAL = Kernel.Parameter.KIND_SCALAR, Kernel.Parameter.KIND_LOCAL

MOST_PARAMETERS = 256
MOST_TENSORS = 4096
_MOST_ITEMS = 1 << 62


def check_kernel(kernel: Kernel) -> None:
    source, name = kernel.source, kernel.name
    if (size := len(source.encode())) > limits.KERNEL_SOURCE_BYTES:
        raise InvalidArgumentError(f"its source has {size} bytes, and {limits.KERNEL_SOURCE_BYTES} is the most")
    if "\0" in source:
        raise InvalidArgumentError("its source has a NUL character")
    if not (name.isascii() and name.isidentifier() and len(name) <= limits.NAME_BYTES):
        raise InvalidArgumentError("a kernel's name is the C identifier of its function")
    if len(kernel.parameters) > MOST_PARAMETERS:
        raise InvalidArgumentError(f"a signature has at most {MOST_PARAMETERS} parameters")
    for number, parameter in enumerate(kernel.parameters, 1):
        if parameter.kind not in (IN, OUT, IN_OUT, SCALAR, LOCAL):
            raise InvalidArgumentError(f"parameter {number} is of no known kind")
        if parameter.kind != LOCAL and is_text(parse_dtype(parameter.dtype, 1)):
            raise InvalidArgumentError(f"parameter {number} is text, and kernels take only numbers")


def check_range(request: LaunchRequest) -> None:
    items, group, offset = tuple(request.global_size), tuple(request.local_size), tuple(request.offset)
    if not 1 <= len(items) <= 3:
        raise InvalidArgumentError(f"global_size has one to three dimensions, not {len(items)}")
    for label, sizes in (("local_size", group), ("offset", offset)):
        if sizes and len(sizes) != len(items):
            raise InvalidArgumentError(f"{label} has {len(sizes)} dimensions, and global_size has {len(items)}")
    if max(math.prod(items), *items, *offset) > _MOST_ITEMS:
        raise InvalidArgumentError("the work items' number and their ids must fit in 62 bits")
    if any(not size or count % size for count, size in zip(items, group, strict=False)):
        raise InvalidArgumentError(
            f"local_size {group} does not divide global_size {items}. Round that up, and check the ids in the kernel"
        )


def check_count(tensors: int) -> None:
    if tensors > MOST_TENSORS:
        raise InvalidArgumentError(f"a launch takes at most {MOST_TENSORS} tensors, not {tensors}")


def check_dtype(position: int, wanted: DType, name: str, found: DType) -> None:
    if found != wanted:
        raise InvalidArgumentError(
            f"parameter {position + 1} takes {wanted}, and {quote(name)} holds {dtype_name(found)}. "
            "reorder(dtype=...) converts it"
        )


def check_devices(devices: Collection[str], offset: Sequence[int]) -> None:
    """`devices` are the distinct ones of a launch's tensors."""
    if len(devices) > 1:
        raise InvalidArgumentError(
            f"its tensors lie on {' and '.join(sorted(devices))}, and must share a device. "
            "reorder(device=...) moves one"
        )
    if any(offset) and any(device.startswith("cuda") for device in devices):
        raise InvalidArgumentError("CUDA has no offset: pass it as a scalar, and add it in the kernel")


def check_listing(position: int, takes_list: bool, is_list: bool) -> None:
    if takes_list != is_list:
        wanted = "an array of pointers, so it takes a list" if takes_list else "one pointer, so it takes no list"
        raise InvalidArgumentError(f"parameter {position + 1} is {wanted} of tensors")
