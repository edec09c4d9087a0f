"""What a Tensor does, in both clients: here its views and new forms, and the rest in its base classes."""

from collections.abc import Mapping
from typing import Any

from tensorhold._api.elements import TensorType
from tensorhold._api.statistics import Statistics
from tensorhold._api.updates import Updates
from tensorhold._arrays.kinds import Kind, check_kind
from tensorhold._calls import edits, operands, requests, views
from tensorhold._calls.requests import AxisLike, ShapeLike, ValueOptions
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.tensor.channels import channel_axis, cropped
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.index import parse_index
from tensorhold._drivers.effects import Operation
from tensorhold._drivers.methods import operation
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorInfo

_LONG_TABLE = 4096  # values


class TensorOperations(Updates[TensorType], Statistics[TensorType]):
    __slots__ = ()

    def _repr_html_(self) -> str:
        from tensorhold._api.notebook import tensor_html

        return tensor_html(self)

    @operation
    async def view(
        self,
        kind: Kind = "numpy",
        *,
        device: Any = None,
        copy: bool | None = None,
        if_version: int | None = None,
    ) -> Any:
        """A read-only snapshot of the storage: "numpy" on the host, "cupy" on a GPU, "torch" where it lies.

        It stays valid and unchanged while anything references it. On another device than the tensor's it is
        a mirror that all readers share; `device` numbers the GPUs as this process does. "torch" is on the host if
        this process cannot map the tensor's GPU. Where nothing can be lent, as from another host, it is a copy, unless
        `copy=False` makes that an error; `copy=True` always gives a writable copy. A live tensor's view is writable
        and sees every write.
        """
        request = requests.download(self._ref(if_version))
        (info,), (array,), _ = await views.views(self._connection, request, kind, device, copy)
        self._seen(info)
        return array

    @operation
    async def reshape(
        self,
        shape: ShapeLike,
        *,
        layout: str | None = None,
        into: str | None = None,
        ttl: float | None = None,
        owned: bool = False,
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
        if_version: int | None = None,
    ) -> TensorType:
        """The same elements in another shape, with `layout` or none. One extent may be -1. No data moves.

        The result is stored as `into`, which `if_version` then applies to, or else lasts as long as its handle.
        """
        request = requests.reshape(
            *self._deriving(into, ValueOptions(ttl, owned, metadata, persist), if_version), shape, layout, False
        )
        return await self._transform("Reshape", request)

    @operation
    async def reshape_(
        self, shape: ShapeLike, *, layout: str | None = None, if_version: int | None = None
    ) -> TensorType:
        """`reshape`, in place. The diff follows."""
        return await self._change("Reshape", requests.reshape(self._ref(if_version), None, shape, layout, False))

    @operation
    async def resize_(self, shape: ShapeLike, *, if_version: int | None = None) -> TensorType:
        """Reshape to any count: leading elements stay, and new ones are zero. The layout stays if the rank does."""
        return await self._change("Reshape", requests.reshape(self._ref(if_version), None, shape, None, True))

    @operation
    async def reorder(
        self,
        layout: str | None = None,
        *,
        axes: AxisLike | None = None,
        index: Any = None,
        dtype: Any = None,
        scale: Any = None,
        bias: Any = None,
        mean: Any = None,
        std: Any = None,
        device: Any = None,
        into: str | None = None,
        ttl: float | None = None,
        owned: bool = False,
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
        if_version: int | None = None,
    ) -> TensorType:
        """`(t[index] * scale + bias - mean) / std`, in another layout (or order of `axes`), dtype and device.

        It takes one pass. `index` crops or flips, by basic indexing: `np.s_[:, 8:232, 8:232, ::-1]`. The other four
        are numbers, or one for each channel that the index leaves; on integers they need `dtype`. The result is
        stored as `reshape`'s is.
        """
        places = self._deriving(into, ValueOptions(ttl, owned, metadata, persist), if_version)
        tables = await self._channel_tables(index, scale=scale, bias=bias, mean=mean, std=std)
        return await self._transform("Reorder", requests.reorder(*places, layout, axes, dtype, device, index, tables))

    @operation
    async def reorder_(
        self,
        layout: str | None = None,
        *,
        axes: AxisLike | None = None,
        index: Any = None,
        dtype: Any = None,
        scale: Any = None,
        bias: Any = None,
        mean: Any = None,
        std: Any = None,
        device: Any = None,
        if_version: int | None = None,
    ) -> TensorType:
        """`reorder`, in place. The diff follows, without the arithmetic."""
        tables = await self._channel_tables(index, scale=scale, bias=bias, mean=mean, std=std)
        request = requests.reorder(self._ref(if_version), None, layout, axes, dtype, device, index, tables)
        return await self._change("Reorder", request)

    async def _channel_tables(self, index: Any, **given: Any) -> dict[str, Array]:
        """Those that are not None, as arrays. A long one is slow to send, so a wrong length is refused here."""
        tables = {}
        for role, values in given.items():
            if values is not None:
                with attempt("reorder", self._cached.info.name):
                    tables[role] = requests.per_channel(role, await operands.as_array(values))
                    if len(tables[role]) > _LONG_TABLE:
                        await self._look_up()
                        channel_axis(cropped(self._spec, () if index is None else parse_index(index))[0], tables)
        return tables

    async def _transform(self, method: str, request: pb.ReshapeRequest | pb.ReorderRequest) -> TensorType:
        async def make() -> TensorInfo:
            response = await self._connection.call(method, request, owned=bool(request.into.attributes.owner))
            return response.tensor  # type: ignore[no-any-return]

        return await self._derive(request.into, make)

    def _editing(self, kind: Kind, keep: bool, if_version: int | None) -> Operation[None]:
        return edits.edit(self._connection, self._ref(if_version), check_kind(kind), keep, self._seen)

    def _diff(self) -> TensorType:
        if self._is_diff:
            raise InvalidArgumentError("a diff has no diff of its own")
        return self._like_this(self._cached, is_diff=True)
