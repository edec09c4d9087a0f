"""The kernels' source and their one parameter block, both made from the same lists of names.

A kernel's *settings* are types, modes and vector widths. Its general program reads them from the parameter
block, so one program serves every plan. A specialised program has them as constants, and is worth its
compilation only for large work.
"""

import struct
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple, TypeAlias, get_args

from tensorhold._common.tensor.dtypes import DType, cast_only, numbers
from tensorhold_server.plan.map import Combine
from tensorhold_server.plan.reduce import Kind

Dialect: TypeAlias = Literal["cuda", "opencl"]
Mode: TypeAlias = Literal["copy", "convert", "affine", Combine]  # those that read `dst` come last
Result: TypeAlias = Literal[  # what `states.h` makes of a state
    "partial",
    "outcome",
    "place",
    "quotient",
    "variance",
    "deviation",
    "finite_min",
    "finite_max",
    "finite_mean",
    "finite_deviation",
    "nan_count",
    "infinity_count",
]

THREADS = 256  # in every block
VECTOR_BYTES = 16
ITEMS_PER_THREAD = 4  # items for each thread of the strided map
TILE_BYTES = 16 << 10
SHARED_BYTES = TILE_BYTES * 5 // 4  # with room for gaps between its rows
MAX_LOOPS = 22  # the parameters must fit in OpenCL's 1 KiB
MAX_ITEMS = 1 << 30  # in one launch, so that only offsets need 64 bits


_TYPES = (*numbers(), *cast_only())  # numbers.h relies on this order


def _type_code(dtype: DType) -> int:
    """A family, then the size in the low four bits. The floats' families come last."""
    family = "buif".index(dtype.kind) if dtype.kind in "bui" or dtype.itemsize > 2 else _TYPES.index(dtype)
    return family << 4 | dtype.itemsize


TYPE_CODES = {dtype: _type_code(dtype) for dtype in _TYPES}
CODES: dict[str, int] = {
    **{dtype.name: code for dtype, code in TYPE_CODES.items()},
    **{name: code for names in (Mode, Kind, Result) for code, name in enumerate(get_args(names))},
}


class Loop(NamedTuple):
    """An extent, and the strides of `src`, `dst` and the tag."""

    extent: int
    src: int = 0
    dst: int = 0
    tag: int = 0


class KernelTemplate(NamedTuple):
    name: str
    includes: tuple[str, ...]
    settings: tuple[str, ...]  # int32, known to the text as upper-case macros
    sizes: tuple[str, ...]  # int64, always read from the parameter block

    def launch(self, blocks: int, loops: Sequence[Loop], **values: int) -> "Launch":
        """`loops` come outermost first. `values` gives every size and setting, and the three offsets."""
        sizes = [values.pop(name) for name in ("src", "dst", "tag", *self.sizes)]
        settings = (len(loops), *(int(values.pop(name)) for name in self.settings))
        assert not values, values
        nest = b"".join(map(_packed, reversed(loops))).ljust(MAX_LOOPS * _LOOP.size, b"\0")
        shifts = bytes(map(_shift, reversed(loops)))
        block = nest + struct.pack(f"{MAX_LOOPS}s{len(sizes)}q{len(settings)}i0q", shifts, *sizes, *settings)
        return Launch(self, settings, blocks, block)


class Launch(NamedTuple):
    kernel: KernelTemplate
    settings: tuple[int, ...]
    blocks: int
    plan: bytes  # the text's `Plan`


class Program(NamedTuple):
    kernel: KernelTemplate
    settings: tuple[int, ...] | None = None  # None in the general program

    def source(self, dialect: Dialect) -> str:
        kernel = self.kernel
        names = ("rank", *kernel.settings)
        macros = {
            **CODES,
            **dict(zip(names, self.settings or [f"p->setting.{name}" for name in names], strict=True)),
            "specialised": int(self.settings is not None),
            "threads": THREADS,
            "items_per_thread": ITEMS_PER_THREAD,
            "shared_bytes": SHARED_BYTES,
        }
        plan = (
            f"{_LOOP_TYPE}\ntypedef struct {{\n    Loop loops[{MAX_LOOPS}];\n    u8 shifts[{MAX_LOOPS}];\n"
            f"    i64 {', '.join(('src', 'dst', 'tag', *kernel.sizes))};\n"
            f"    struct {{ int {', '.join(names)}; }} setting;\n}} Plan;"
        )
        defines = (f"#define {name.upper()} {value}" for name, value in macros.items())
        texts = map(_text, ("numbers", "access", *kernel.includes, kernel.name))
        return "\n".join((_text(dialect), *defines, plan, *texts))


_LOOP_TYPE = "typedef struct { u32 extent, magic; i64 src, dst, tag; } Loop;"
_LOOP = struct.Struct("IIqqq")


def _shift(loop: Loop) -> int:
    return (loop.extent - 1).bit_length()


def _packed(loop: Loop) -> bytes:
    """With the multiplier that, with its shift, divides by its extent (Granlund and Montgomery)."""
    magic = (((1 << _shift(loop)) - loop.extent) << 32) // loop.extent + 1
    return _LOOP.pack(loop.extent, magic, loop.src, loop.dst, loop.tag)


@cache
def _text(name: str) -> str:
    return (files(__package__) / "src" / f"{name}.h").read_text()
