"""CUDA C to machine code, with its signature checked. It needs NVRTC, and no GPU."""

import re
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_header_directory

from tensorhold._common.errors import InvalidArgumentError, KernelError
from tensorhold._common.protocol.launches import LOCAL, MOST_PARAMETERS
from tensorhold_server.devices.gpu import nvrtc
from tensorhold_server.user_kernels.job import Definition
from tensorhold_server.user_kernels.parameters import VOID, Declared, check_signature, no_such_kernel

_INTEGERS = {"char": 8, "short": 16, "int": 32, "long": 64, "long long": 64}
_VECTORS = {
    **{name.replace(" ", ""): f"int{bits}" for name, bits in _INTEGERS.items()},
    **{f"u{name}".replace(" ", ""): f"uint{bits}" for name, bits in _INTEGERS.items()},
    "float": "float32",
    "double": "float64",
}
_FROM_HEADERS = {
    "__half": ("float16", 1),
    "__half2": ("float16", 2),
    "__nv_bfloat16": ("bfloat16", 1),
    "__nv_bfloat162": ("bfloat16", 2),
    "__nv_fp8_e4m3": ("float8_e4m3fn", 1),
    "__nv_fp8_e5m2": ("float8_e5m2", 1),
}
# Each C++ type's element and lanes.
_TYPES = {
    "another type": ("", 1),
    **{name: (f"int{bits}", 1) for name, bits in {**_INTEGERS, "signed char": 8}.items()},
    **{f"unsigned {name}": (f"uint{bits}", 1) for name, bits in _INTEGERS.items()},
    "float": ("float32", 1),
    "double": ("float64", 1),
    "bool": ("bool", 1),
    "void": (VOID, 1),
    **{f"{name}{lanes}": (element, lanes) for name, element in _VECTORS.items() for lanes in (2, 3, 4)},
    **_FROM_HEADERS,
}
_CONSTANT, _POINTER, _PRESENT = 1 << 8, 1 << 9, 1 << 16  # added to a type's position in the table

# PTX says only that a pointer has 64 bits. So templates put a code for each parameter's type in an array,
# whose initial value the PTX does show.
_PROBE = "\n".join(
    [
        *(f"struct {name};" for name in _FROM_HEADERS),
        "template <class T> struct th_code { enum { th_value = 0 }; };",
        *(
            f"template <> struct th_code<{name}> {{ enum {{ th_value = {n} }}; }};"
            for n, name in enumerate(_TYPES)
            if n
        ),
        *(
            f"template <class T> struct th_code<{form}> {{ enum {{ th_value = {value} }}; }};"
            for form, value in {
                "T *": f"th_code<T>::th_value + {_POINTER}",
                "T *__restrict__": "th_code<T *>::th_value",
                "const T": f"th_code<T>::th_value | (th_code<T>::th_value < {_POINTER} ? {_CONSTANT} : 0)",
                "volatile T": "th_code<T>::th_value",
                "const volatile T": "th_code<const T>::th_value",
            }.items()
        ),
        f"struct th_codes {{ unsigned th_each[{MOST_PARAMETERS + 1}]; }};",
        "template <class... T> __device__ constexpr th_codes th_codes_of(void (*)(T...)) {",
        f"  return {{{{{_PRESENT}, unsigned(th_code<T>::th_value + {_PRESENT})...}}}};",
        "}",
    ]
)


class CompiledKernel(NamedTuple):
    cubin: bytes
    symbol: str  # the function's name, mangled unless it is extern "C"
    lists: list[int]


def build(definition: Definition, capability: str) -> CompiledKernel:
    """For a compute capability such as "90"."""
    source, name, signature = definition
    headers = find_nvidia_header_directory("cudart")  # cuda_fp16.h and its kin
    options = ["--std=c++17", "--disable-warnings", *[f"-I{headers}"] * bool(headers)]

    def ptx(text: str) -> str:
        return nvrtc.compile_cuda(text, f"compute_{capability}", options).code.decode()

    try:
        cubin = nvrtc.compile_cuda(source, f"sm_{capability}", options).code
    except KernelError as error:
        raise KernelError(f"it is not valid CUDA C.\n{error}") from None
    probe = f"__device__ th_codes th_signature = th_codes_of(decltype(&{name})());"
    try:
        probed = ptx(f"{source}\n\n{_PROBE}\n{probe}\n")
    except KernelError:
        if name in (names := _entries(ptx(source))):
            raise InvalidArgumentError("it is a template or is overloaded: wrap it in a plain kernel") from None
        raise no_such_kernel(names) from None
    if name not in (symbols := _entries(probed)):
        raise no_such_kernel(symbols)
    passed = [(position, entry) for position, entry in enumerate(signature) if entry[0] != LOCAL]
    return CompiledKernel(cubin, symbols[name], check_signature(passed, _parameters(probed)))


def _entries(ptx: str) -> dict[str, str]:
    """The kernels' symbols, by their names in the source."""
    entries = {}
    for symbol in re.findall(r"\.entry\s+(\w+)", ptx):
        mangled = re.match(r"_ZL?(\d+)(.*)", symbol)
        entries[mangled[2][: int(mangled[1])] if mangled else symbol] = symbol
    return entries


def _parameters(ptx: str) -> list[Declared]:
    found = re.search(r"\.b8 th_signature\[\d+\] = \{([\d,\s]*)\}", ptx)
    assert found is not None
    data = bytes(map(int, found[1].split(",")))
    codes = [int.from_bytes(data[start : start + 4], "little") for start in range(4, len(data), 4)]
    return [_declared(code - _PRESENT) for code in codes if code]


def _declared(code: int) -> Declared:
    name, depth, constant = list(_TYPES)[code % _CONSTANT], code // _POINTER, bool(code & _CONSTANT)
    return Declared(f"{'const ' * constant}{name}{'*' * depth}", *_TYPES[name], depth, constant)
