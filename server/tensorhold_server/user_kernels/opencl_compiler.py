"""OpenCL C to a kernel, with its signature checked."""

import re
from typing import Any

import pyopencl as cl

from tensorhold._common.errors import KernelError
from tensorhold._common.protocol.launches import LOCAL
from tensorhold_server.user_kernels.job import Definition
from tensorhold_server.user_kernels.parameters import VOID, Declared, accepted_elements, check_signature, no_such_kernel
from tensorhold_server.user_kernels.runner import Built

_ELEMENTS = {
    **{name: f"int{8 << size}" for size, name in enumerate(("char", "short", "int", "long"))},
    **{name: f"uint{8 << size}" for size, name in enumerate(("uchar", "ushort", "uint", "ulong"))},
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "bool": "bool",
    "void": VOID,
}
_QUALIFIERS = re.compile(r"\b(?:__)?(?:const|volatile|restrict|global|constant|generic|private|signed)\b|\*")
_ARGUMENT, _SPACE = cl.kernel_arg_info, cl.kernel_arg_address_qualifier


def build(context: Any, definition: Definition) -> Built:
    source, name, signature = definition
    program = _compile(context, source)
    if name not in (names := [each for each in program.kernel_names.split(";") if each]):
        raise no_such_kernel(names)
    kernel = cl.Kernel(program, name)
    dtypes = {position: dtype for position, (kind, dtype) in enumerate(signature) if kind != LOCAL}
    declared = [_declared(context, source, kernel, n, dtypes.get(n)) for n in range(kernel.num_args)]
    return Built(kernel, check_signature(list(enumerate(signature)), declared))


def _compile(context: Any, source: str) -> Any:
    major = context.devices[0].version.removeprefix("OpenCL ")[0]
    # Arrays of pointers came with OpenCL C 2.0, and compilers default to 1.2.
    options = ["-w", "-cl-kernel-arg-info", *[f"-cl-std=CL{major}.0"] * (major > "1")]
    try:
        return cl.Program(context, f'#line 1 "kernel.cl"\n{source}').build(options, cache_dir=False)
    except cl.Error as error:
        log = re.search(r"^Build on .*?:\n(.*)^\(options: ", str(error), re.DOTALL | re.MULTILINE)
        hint = "This looks like CUDA C, and only tensors on a cuda device take that.\n" * ("__global__" in source)
        raise KernelError(f"it is not valid OpenCL C.\n{hint}{(log[1] if log else str(error)).strip()}") from None


def _declared(context: Any, source: str, kernel: Any, position: int, dtype: str | None) -> Declared:
    written = kernel.get_arg_info(position, _ARGUMENT.TYPE_NAME)
    space = kernel.get_arg_info(position, _ARGUMENT.ADDRESS_QUALIFIER)
    base = re.sub(r"unsigned\s+", "u", _QUALIFIERS.sub("", written)).strip()
    vector = re.fullmatch(r"([a-z]+)(2|3|4|8|16)?", base)
    element, lanes = "", 1
    if vector and vector[1] in _ELEMENTS:
        element, lanes = _ELEMENTS[vector[1]], int(vector[2] or 1)
    elif dtype:
        element = _behind_typedef(context, source, base, dtype)
    depth, prefix = written.count("*"), "local " * (space == _SPACE.LOCAL)
    if depth > 1:
        constant = "const" in written.partition("*")[0]
    else:
        qualifiers = kernel.get_arg_info(position, _ARGUMENT.TYPE_QUALIFIER)
        constant = space == _SPACE.CONSTANT or bool(qualifiers & cl.kernel_arg_type_qualifier.CONST)
        prefix += "const " * constant
    text = f"{prefix}{written} {kernel.get_arg_info(position, _ARGUMENT.NAME)}"
    return Declared(text, element, lanes, depth, constant, space == _SPACE.LOCAL)


def _behind_typedef(context: Any, source: str, alias: str, dtype: str) -> str:
    """Drivers report a typedef by its name. Two prototypes of one function compile only if their types agree."""
    for name, element in _ELEMENTS.items():
        if element in accepted_elements(dtype):
            try:
                _compile(context, f"{source}\n\nvoid tensorhold_same({alias} *);\nvoid tensorhold_same({name} *);\n")
            except KernelError:
                continue
            return element
    return ""
