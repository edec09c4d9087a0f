"""The part of a Tensor that needs no call: what the last reply said of it."""

import math
from collections.abc import Callable
from typing import Any

from tensorhold._calls import ownership, requests
from tensorhold._common.errors import OutOfRangeError
from tensorhold._common.protocol.messages import NAMELESS, parse_spec
from tensorhold._common.tensor.dtypes import DType
from tensorhold._common.tensor.index import element_index
from tensorhold._common.tensor.spec import Shape, Spec
from tensorhold._transport.connection import Connection
from tensorhold.v1.store_pb2 import ListRequest
from tensorhold.v1.tensor_pb2 import TensorInfo, TensorRef


class CachedInfo:
    """The last description of a name, shared by its Tensor and that Tensor's `diff`."""

    __slots__ = ("__weakref__", "connection", "info")

    def __init__(self, connection: Connection, info: TensorInfo) -> None:
        self.connection, self.info = connection, info

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedInfo, (self.connection, self.info)

    def __deepcopy__(self, memo: object) -> "CachedInfo":
        return self  # a nameless result is freed with this object, so copies of a Tensor must share it

    def see(self, info: TensorInfo) -> None:
        if info.version >= self.info.version:  # replies to concurrent calls may arrive out of order
            self.info = info

    def free_when_dropped(self) -> Callable[[], object]:
        """Delete the nameless result once this object is dropped. Returns a function that deletes it sooner."""
        return ownership.free_with(self, self.connection, self.info.name)


class Handle:
    __slots__ = ("__weakref__", "_cached", "_is_diff")

    def __init__(self, cached: CachedInfo, is_diff: bool = False) -> None:
        self._cached, self._is_diff = cached, is_diff

    def __repr__(self) -> str:
        name = "<unnamed>" if self.name is None else repr(self.name)
        live = ", live" if self.live else ""
        return f"Tensor({name}{'.diff' * self._is_diff}, {self._spec} on {self.device}{live}, version {self.version})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no len()")
        return self.shape[0]

    @property
    def name(self) -> str | None:
        """Its name in the store, or None for a nameless result."""
        name = self._cached.info.name
        return None if name.startswith(NAMELESS) else name

    @property
    def shape(self) -> Shape:
        """The logical extents, in memory order and without padding."""
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        """A NumPy dtype; bfloat16 and the float8 types come from ml_dtypes."""
        return self._spec.dtype

    @property
    def layout(self) -> str | None:
        """Such as "NHWC" or "NCHW4c", or None if its axes have no names."""
        return self._cached.info.spec.layout or None

    @property
    def device(self) -> str:
        """Where it lies: "cpu", "cuda:N" or "opencl:N"."""
        return self._cached.info.device

    @property
    def version(self) -> int:
        """The version of the commit that last wrote it or its diff."""
        return self._cached.info.version

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the strings that it was stored with."""
        return dict(self._cached.info.metadata)

    @property
    def live(self) -> bool:
        """Whether it is written in place, so that its views are writable and see every write."""
        return self._cached.info.live

    @property
    def ndim(self) -> int:
        """The number of logical axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, without padding."""
        return self._spec.size

    @property
    def storage_shape(self) -> Shape:
        """The shape as stored, with blocks and their padding."""
        return self._spec.storage_shape

    @property
    def strides(self) -> Shape:
        """The step in bytes along each axis of `storage_shape`."""
        return tuple(step * self.dtype.itemsize for step in self._spec.steps)

    @property
    def nbytes(self) -> int:
        """Its size in bytes as stored, with padding."""
        return self._spec.nbytes

    @property
    def batch(self) -> int:
        """The extent of axis N, or with no layout axis 0. 1 if there is none."""
        return self._extent("N")

    @property
    def channels(self) -> int:
        """The extent of axis C, or with no layout axis 1. 1 if there is none."""
        return self._extent("C")

    @property
    def height(self) -> int:
        """The extent of axis H, or with no layout axis 2. 1 if there is none."""
        return self._extent("H")

    @property
    def width(self) -> int:
        """The extent of axis W, or with no layout axis 3. 1 if there is none."""
        return self._extent("W")

    def count(self, start: int = 0, end: int | None = None) -> int:
        """The product of the extents of axes `start` to `end - 1`. Negative axes count from the end."""
        axes = requests.integers((start, self.ndim if end is None else end))
        first, last = (axis + self.ndim * (axis < 0) for axis in axes)
        if not 0 <= first <= last <= self.ndim:
            raise OutOfRangeError(f"axes {start} to {end} are not a range within shape {self.shape}")
        return math.prod(self.shape[first:last])

    def shape_string(self) -> str:
        """The extents and then the count, as in "2 3 4 5 (120)"."""
        return " ".join([*map(str, self.shape), f"({self.size})"])

    def offset(self, n: int, c: int = 0, h: int = 0, w: int = 0) -> int:
        """Where `at[n, c, h, w]` lies in storage, in elements."""
        spec = self._spec
        index = list(element_index(spec, requests.integers((n, c, h, w))))
        if (split := spec.split_axis) is not None:
            index[split], lane = divmod(index[split], spec.storage_shape[-1])
            index.append(lane)
        return sum(position * step for position, step in zip(index, spec.steps, strict=True))

    @property
    def _spec(self) -> Spec:
        return parse_spec(self._cached.info.spec)

    @property
    def _connection(self) -> Connection:
        return self._cached.connection

    def _ref(self, if_version: int | None = None) -> TensorRef:
        return requests.ref(self._cached.info.name, self._is_diff, if_version)

    async def _look_up(self) -> None:
        """Ask the server for the attributes again."""
        self._cached.see((await self._connection.call("List", ListRequest(tensor=self._ref()))).tensors[0])

    def _extent(self, letter: str) -> int:
        axis = self._spec.image_axis(letter)
        return 1 if axis is None else self.shape[axis]
