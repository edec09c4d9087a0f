"""The part of a Tensor that reads and writes its elements, and what its other parts build on."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from tensorhold._calls import downloads, operands, ownership, requests, uploads
from tensorhold._calls.handle import CachedInfo, Handle
from tensorhold._calls.requests import ValueOptions
from tensorhold._common.errors import OutOfRangeError, attempt
from tensorhold._common.protocol.messages import NAMELESS
from tensorhold._common.tensor.dtypes import Array
from tensorhold._drivers.effects import Operation
from tensorhold._drivers.methods import operation
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Index, Target, TensorInfo, TensorRef

TensorType = TypeVar("TensorType", bound=Handle)
"""The Tensor class of one client or the other. Type checkers lose `Self` in an `@operation`."""


class Elements(Handle, Generic[TensorType]):
    __slots__ = ()

    @operation
    async def refresh(self) -> TensorType:
        """Ask the server for the attributes again."""
        await self._look_up()
        return self._seen(self._cached.info)

    @operation
    async def copy_from_host(
        self, array: Any, *, layout: str | None = None, if_version: int | None = None
    ) -> TensorType:
        """Replace the elements. The array has the tensor's shape, or with `layout` that layout's storage form.

        It may be a Tensor, whose axes are matched to this one's by letter.
        """
        return await self._upload(array, if_version, layout=layout)

    @operation
    async def copy_to_host(
        self, *, layout: str | None = None, dtype: Any = None, out: Any = None, if_version: int | None = None
    ) -> Array:
        """The elements, as the caller's own array: of the tensor's shape, or `layout`'s storage form."""
        return await self._download(requests.download(self._ref(if_version), dtype, layout=layout), out)

    @operation
    async def read(self, index: Any = ..., *, dtype: Any = None, if_version: int | None = None) -> Array:
        """`t[index]`, with options. `np.s_[...]` writes an index."""
        where = await self._index("read", index)
        return await self._download(requests.download(self._ref(if_version), dtype, index=where))

    @operation
    async def assign_(self, index: Any, values: Any, *, if_version: int | None = None) -> TensorType:
        """`t[index] = values`, with options."""
        return await self._upload(values, if_version, index=await self._index("write to", index))

    @operation
    async def __getitem__(self, index: Any) -> Any:
        array = await Elements.read(self, index)
        terms = index if isinstance(index, tuple) else (index,)
        return array if array.ndim or any(term is Ellipsis for term in terms) else array[()]

    @operation
    async def item(self, *position: Any) -> Any:
        """One element as a Python number or string, as `np.asarray(t).item(...)` gives it."""
        return (await (Elements.copy_to_host(self) if position else self._single())).item(*position)

    async def _single(self) -> Array:
        """The array, if it has one element. Otherwise a dummy of its shape, to get NumPy's error with no download."""
        if self.size != 1:
            await self._look_up()
        if self.size == 1:
            return await Elements.copy_to_host(self)
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    async def _index(self, action: str, key: Any) -> Index:
        terms = key if isinstance(key, tuple) else (key,)
        if any(isinstance(term, Handle) for term in terms):
            key = tuple([await operands.as_array(term) for term in terms])
        index, mask_lengths = requests.index(key)
        for count in mask_lengths:  # the server never sees a mask, so only the client can tell that one is too short
            await self._look_up()
            if self.shape[:1] != (count,):
                with attempt(action, self._cached.info.name):
                    raise OutOfRangeError(f"it has shape {self.shape}, and the mask has {count} values: give one a row")
        return index

    def _seen(self, info: TensorInfo) -> TensorType:
        self._cached.see(info)
        return self  # type: ignore[return-value]

    def _like_this(self, cached: CachedInfo, *, is_diff: bool = False) -> TensorType:
        return type(self)(cached, is_diff)  # type: ignore[return-value]

    async def _change(self, method: str, request: Any) -> TensorType:
        return self._seen((await self._connection.call(method, request)).tensor)

    async def _upload(self, array: Any, if_version: int | None, **options: Any) -> TensorType:
        ref = self._ref(if_version)
        upload = await uploads.assigning(self._connection, ref, self.device, self.dtype, array, **options)
        return self._seen((await upload.send(self._connection)).tensor)

    async def _download(self, request: pb.CopyToHostRequest, out: Any = None) -> Array:
        download = await downloads.copies(self._connection, request, out)
        self._seen(download.tensors[0])
        return download.arrays[0]  # type: ignore[no-any-return]

    def _deriving(self, into: str | None, options: ValueOptions, if_version: int | None) -> tuple[TensorRef, Target]:
        """The source and the target of a call whose result is stored as `into`, or else is nameless."""
        if into is None:
            return self._ref(if_version), requests.target(None, None, options._replace(owned=True))
        return self._ref(), requests.target(into, if_version, options)

    async def _derive(self, into: Target, make: Callable[[], Operation[TensorInfo]]) -> TensorType:
        cached = CachedInfo(self._connection, TensorInfo(name=into.name))
        # Arrange the clean-up first: the call may succeed on the server and yet be interrupted or cancelled here.
        drop = cached.free_when_dropped() if into.name.startswith(NAMELESS) else None
        try:
            cached.see(await make())
        except BaseException:
            if drop:
                drop()
            raise
        if into.attributes.owner:
            ownership.keep_alive(self._connection)
        return self._like_this(cached)


class AtOperations:
    """`Tensor.at`: one element, as `at[n, c, h, w]` or `at[c, h, w]`, in that order in any layout."""

    def __init__(self, tensor: Elements[Any]) -> None:
        self._tensor = tensor

    @operation
    async def __getitem__(self, position: Any) -> Any:
        tensor = self._tensor
        return (await tensor._download(requests.download(tensor._ref(), index=requests.element(position))))[()]

    @operation
    async def assign_(self, position: Any, value: Any) -> None:
        """`at[position] = value`."""
        await self._tensor._upload(value, None, index=requests.element(position))
