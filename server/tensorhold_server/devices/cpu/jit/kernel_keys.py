"""What a kernel is compiled for, and how it is told where to go."""

from typing import NamedTuple, TypeAlias

from tensorhold._common.sizes import floor_power
from tensorhold._common.tensor.dtypes import DType
from tensorhold._common.tensor.spec import Shape
from tensorhold_server.plan.map import Combine
from tensorhold_server.plan.reduce import Kind

VECTOR_BYTES = 64  # a cache line. LLVM splits it on CPUs with narrower registers
NEAR = 16  # strides up to this are compiled in, so that one load and a shuffle fetch many elements
MAX_CHUNK = 1 << 16  # elements to a state: 32 bits hold their positions, and the sums of narrow integers
MAX_STRIP = 1 << 13  # columns whose states are on the stack at once

Strides: TypeAlias = tuple[int | None, ...]  # in elements; None for one that is given at run time


class MoveKey(NamedTuple):
    """Map a tile: a small box, which goes through registers whole. Its axes are in the order of `dst`."""

    src_dtype: DType
    dst_dtype: DType
    compute: DType | None  # of the affine, if there is one
    combine: Combine | None  # with `dst`, in place of adding a bias
    once: bool  # mapping an element twice would change it, so tiles must not overlap
    streams: bool  # it writes whole, aligned cache lines, which bypass the cache
    shape: Shape
    src: Strides
    dst: Strides
    tag: Strides
    pad: int
    stepped: int | None  # with `once`, the axis whose last elements are mapped one at a time
    indexed: bool  # its rows lie at offsets that a call lists
    lines: int = 0  # of the next work item, to prefetch with each tile of a transpose


class FoldKey(NamedTuple):
    """Reduce `depth` positions of each of `width` states at a step."""

    kind: Kind
    dtype: DType
    wide: DType
    along: bool  # each run is followed to its end; otherwise a strip of runs advances together
    depth: int
    depth_stride: int
    width: int
    width_stride: int
    result: DType | None = None  # in which to write a state's last field alone, as the finished result
    divides: bool = False  # that result by the count, less `ddof`
    ddof: int = 0
    takes_root: bool = False  # of the quotient

    @property
    def slots(self) -> int:
        """Lanes for each position. LLVM does well only with a power of two."""
        return floor_power(2 * self.width - 1)


KernelKey: TypeAlias = MoveKey | FoldKey


class TiledLoop(NamedTuple):
    """One loop of a nest. A work item is one block of every loop. Strides are in bytes."""

    extent: int
    step: int  # a last step that would pass the extent moves back, and overlaps the one before
    block: int
    src: int
    dst: int
    tag: int = 0
