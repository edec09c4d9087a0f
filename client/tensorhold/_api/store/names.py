"""The part of a Store that works on one tensor, by its name."""

from collections.abc import Mapping
from typing import Any

from tensorhold._api.elements import TensorType
from tensorhold._api.store.base import StoreBase
from tensorhold._arrays.kinds import Kind
from tensorhold._calls import downloads, requests, uploads, views
from tensorhold._calls.requests import ShapeLike, ValueOptions
from tensorhold._common.errors import NotFoundError, attempt
from tensorhold._common.protocol import wire
from tensorhold._common.tensor.dtypes import Array
from tensorhold._drivers.effects import Operation
from tensorhold._drivers.methods import operation
from tensorhold._transport import Transport
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1 import tensor_pb2

_LIST = wire.METHODS["List"]


class NameOperations(StoreBase[TensorType]):
    @operation
    async def create(
        self,
        name: str,
        shape: ShapeLike,
        dtype: Any = "float32",
        *,
        layout: str | None = None,
        device: Any = None,
        live: bool = False,
        ttl: float | None = None,
        owned: bool = False,
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
        exist_ok: bool = False,
    ) -> TensorType:
        """A tensor of zeros, with its memory reserved. With `exist_ok`, an existing one of this spec will do."""
        with attempt("create", requests.text(name)):
            request = requests.create(
                name, shape, dtype, layout, device, live, ValueOptions(ttl, owned, metadata, persist), exist_ok
            )
        return self._owning(owned, (await self._connection.call("Create", request, owned=owned)).tensor)

    @operation
    async def put(
        self,
        name: str,
        array: Any,
        *,
        layout: str | None = None,
        store_as: str | None = None,
        dtype: Any = None,
        shape: ShapeLike | None = None,
        if_version: int | None = None,
        device: Any = None,
        live: bool = False,
        ttl: float | None = None,
        owned: bool = False,
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
    ) -> TensorType:
        """Create or replace a tensor whole, keeping nothing of the old value.

        `layout` describes the array; `store_as` and `dtype` convert it on the way in. `shape` is the logical
        shape of an array that arrives blocked. A Tensor brings its layout and, unless new is given, its metadata.
        """
        upload = uploads.putting(ValueOptions(ttl, owned, metadata, persist), device, live, store_as, dtype)
        await uploads.declare_one(self._connection, upload, name, array, dtype, layout, shape, if_version)
        return self._tensor((await upload.send(self._connection)).tensor)

    @operation
    async def get(
        self,
        name: str,
        *,
        layout: str | None = None,
        dtype: Any = None,
        out: Any = None,
        if_version: int | None = None,
    ) -> Array:
        """`store[name].copy_to_host(...)`, in one round trip."""
        request = requests.download(requests.ref(name, False, if_version), dtype, layout=layout)
        array: Array = (await downloads.copies(self._connection, request, out)).arrays[0]
        return array

    @operation
    async def view(
        self,
        name: str,
        kind: Kind = "numpy",
        *,
        device: Any = None,
        copy: bool | None = None,
        if_version: int | None = None,
    ) -> Any:
        """`store[name].view(...)`, in one round trip."""
        request = requests.download(requests.ref(name, False, if_version))
        return (await views.views(self._connection, request, kind, device, copy)).arrays[0]

    @operation
    async def __getitem__(self, name: str) -> TensorType:
        return await self._look_up(pb.ListRequest(tensor=requests.ref(name)))

    @operation
    async def exists(self, name: str) -> bool:
        """Whether a tensor has that name."""
        try:
            await self._look_up(pb.ListRequest(tensor=requests.ref(name)))
        except NotFoundError:
            return False
        return True

    @operation
    async def wait(self, name: str, *, newer_than: int = 0, timeout: float | None = None) -> TensorType:
        """Wait until the name has a version above `newer_than`, or raise DeadlineError."""
        return await self._look_up(pb.ListRequest(tensor=requests.ref(name), wait=requests.wait(newer_than, timeout)))

    @operation
    async def delete(self, name: str, *, if_version: int | None = None, missing_ok: bool = False) -> None:
        """Remove a name. Views of its value stay valid."""
        deletes = [requests.ref(name, False, if_version)]
        await self._connection.call("Commit", pb.CommitRequest(deletes=deletes, missing_ok=bool(missing_ok)))

    @operation
    async def copy(
        self,
        src: str,
        dst: str,
        *,
        if_version: int | None = None,
        ttl: float | None = None,
        owned: bool = False,
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
    ) -> TensorType:
        """Give `dst` the value of `src`, in constant time: they share memory until one of them is written.

        `if_version` applies to `dst`. The copy has the source's diff and metadata, but not its lifetime.
        """
        return await self._copy(
            src, requests.target(requests.text(dst), if_version, ValueOptions(ttl, owned, metadata, persist)), False
        )

    @operation
    async def rename(self, src: str, dst: str, *, if_version: int | None = None) -> TensorType:
        """Move a value to `dst`, which `if_version` applies to, replacing what was there."""
        return await self._copy(src, requests.target(requests.text(dst), if_version, ValueOptions()), True)

    async def _look_up(self, request: pb.ListRequest) -> TensorType:
        def ask(transport: Transport, deadline: float) -> Operation[Any]:
            return transport.call(_LIST, request.SerializeToString(), deadline, waits=downloads.waiting(request))

        return self._tensor((await downloads.run_read(self._connection, request, ask)).tensors[0])

    async def _copy(self, src: str, into: tensor_pb2.Target, rename: bool) -> TensorType:
        request = pb.CommitRequest(copies=[pb.CommitRequest.Copy(source=requests.ref(src), into=into, rename=rename)])
        owned = bool(into.attributes.owner)
        return self._owning(owned, (await self._connection.call("Commit", request, owned=owned)).tensor)
