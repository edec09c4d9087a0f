"""What a Store does, in both clients."""

import builtins
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import length_hint
from time import monotonic
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from tensorhold._api.elements import TensorType
from tensorhold._arrays.kinds import Kind
from tensorhold._calls import downloads, ownership, requests, uploads, views
from tensorhold._calls.handle import CachedInfo
from tensorhold._calls.requests import ShapeLike, ValueOptions
from tensorhold._calls.results import ServerInfo, Snapshot, TensorInfo, parse_info, parse_server_info
from tensorhold._common.errors import InvalidArgumentError, NotFoundError, attempt
from tensorhold._common.protocol import wire
from tensorhold._common.tensor.dtypes import Array
from tensorhold._drivers.effects import TENSOR_COST, Operation, Result, in_slices, offload
from tensorhold._drivers.methods import operation
from tensorhold._transport import Transport
from tensorhold._transport.connection import Connection
from tensorhold._transport.dial import make_endpoint
from tensorhold._user_kernels.kernel import KernelOperations
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1 import tensor_pb2

KernelType = TypeVar("KernelType", bound=KernelOperations[Any])
Address: TypeAlias = str | os.PathLike[str] | None
TransportName: TypeAlias = Literal["auto", "local", "tcp", "grpc"]

_LIST = wire.METHODS["List"]


async def open_connection(
    address: Address, token: str | None, tls: Any, timeout: float | None, transport: TransportName
) -> Connection:
    connection = Connection(make_endpoint(address, token, tls, timeout, transport))
    await connection.transport(until=monotonic() + (timeout or 0))
    return connection


class StoreOperations(Generic[TensorType, KernelType]):
    _tensor_type: type[TensorType]
    _kernel_type: type[KernelType]

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __repr__(self) -> str:
        return f"Store({self.address!r}{', closed' * self._connection.closed})"

    def __bool__(self) -> bool:
        return True  # even when it is empty

    @property
    def address(self) -> str:
        """What another process passes to `connect`."""
        return self._connection.endpoint.address

    # One tensor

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
        """Replace `dst`, which `if_version` applies to, in constant time: they share memory until one is written."""
        return await self._copy(
            src, requests.target(requests.text(dst), if_version, ValueOptions(ttl, owned, metadata, persist)), False
        )

    @operation
    async def rename(self, src: str, dst: str, *, if_version: int | None = None) -> TensorType:
        """Move a value to `dst`, which `if_version` applies to, replacing what was there."""
        return await self._copy(src, requests.target(requests.text(dst), if_version, ValueOptions()), True)

    # Many tensors

    @operation
    async def list(self, prefix: str = "") -> builtins.list[TensorInfo]:
        """The tensors whose names start with `prefix`, in order."""
        request, infos = requests.listing(prefix), builtins.list[TensorInfo]()
        while True:
            page = await self._connection.call("List", request)
            infos += await in_slices(map(parse_info, page.tensors))
            if not page.next_page_token:
                return infos
            request.page_token = page.next_page_token

    @operation
    async def put_many(
        self,
        mapping: Mapping[str, Any],
        *,
        prefix: str = "",
        replace: bool = False,
        layout: str | Mapping[str, str] | None = None,
        store_as: str | None = None,
        dtype: Any = None,
        if_version: int | None = None,
        device: Any = None,
        live: bool = False,
        ttl: float | None = None,
        owned: bool = False,
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
    ) -> int:
        """Put all of the arrays at one version, which is returned, or none. Tied arrays are stored once.

        `replace` also deletes the prefix's other names. `if_version` is compared with the `version` that
        `get_many` gives for the prefix, or with no prefix for these names. `layout` may be given by key.
        """
        options = ValueOptions(ttl, owned, metadata, persist)
        upload = uploads.putting(
            options, device, live, store_as, dtype, prefix=prefix, replace=replace, if_version=if_version
        )
        await uploads.declare_many(self._connection, upload, mapping, dtype, layout)
        return (await upload.send(self._connection)).version

    @operation
    async def get_many(
        self,
        prefix: str | Iterable[str],
        *,
        layout: str | None = None,
        dtype: Any = None,
        newer_than: int | None = None,
        timeout: float | None = None,
        if_version: int | None = None,
    ) -> Snapshot:
        """Copies of the tensors under a prefix, or of a list of names, as they all were at one moment.

        With `newer_than`, first wait up to `timeout` for a later version than that.
        """
        wait = _waiting(newer_than, timeout)
        request = await _naming(requests.download, prefix, dtype=dtype, layout=layout, wait=wait, if_version=if_version)
        return Snapshot(*await downloads.copies(self._connection, request), request.prefix)

    @operation
    async def view_many(
        self,
        prefix: str | Iterable[str],
        kind: Kind = "numpy",
        *,
        device: Any = None,
        copy: bool | None = None,
        newer_than: int | None = None,
        timeout: float | None = None,
        if_version: int | None = None,
    ) -> Snapshot:
        """As `get_many`, but views. One that is kept does not keep the others, but for a few small ones."""
        request = await _naming(requests.download, prefix, wait=_waiting(newer_than, timeout), if_version=if_version)
        return Snapshot(*await views.views(self._connection, request, kind, device, copy), request.prefix)

    @operation
    async def delete_many(self, prefix: str | Iterable[str], *, if_version: int | None = None) -> int:
        """Delete a list of names, or all under a prefix that ends in "/", in one commit. Returns how many."""
        request = await _naming(requests.delete_many, prefix, if_version=if_version)
        deleted: int = (await self._connection.call("Commit", request)).deleted
        return deleted

    # Files

    @operation
    async def load(
        self,
        /,
        path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        prefix: str = "",
        name: str | None = None,
        **options: Any,
    ) -> builtins.list[str]:
        """Stream a file, a folder or a list of them into the store in one commit. Returns the tensors' names.

        It reads .safetensors (or a sharded one's index), .npy, .npz, .binaryproto and images; a folder is its
        checkpoint, or its images as one NHWC batch. A lone tensor is named `name`, or else after its file.
        The options are those of `put_many`; `variant`, such as "fp16", which chooses among a folder's checkpoints;
        and `progress`, which is called with the bytes done and in all.
        """
        from tensorhold._files.loading import load

        return (await load(self._connection, path, prefix=prefix, name=name, **options)).names

    @operation
    async def save(
        self, /, path: str | os.PathLike[str], *, prefix: str = "", name: str | None = None, **options: Any
    ) -> int:
        """Write the tensors under a prefix, or the one `name`, as they were at one moment. Returns that version.

        The suffix is .safetensors, .safetensors.index.json (in shards of `max_shard_size`), .npy, .npz or
        .binaryproto. The file appears whole or not at all. It also takes `dtype`, `if_version` and `progress`.
        """
        from tensorhold._files.saving import save

        return (await save(self._connection, path, prefix=prefix, name=name, **options)).version

    # Kernels

    @operation
    async def kernel(self, source: str, name: str, signature: Iterable[Any]) -> KernelType:
        """Compile the function `name`: CUDA C for `cuda` tensors, OpenCL C for the others. Needs `--allow-kernels`.

        The signature has an `In`, `Out`, `InOut` or `Local` for each pointer, and a dtype for each scalar.
        """
        return await self._kernel_type(self._connection, source, name, signature)._compile()

    # The server

    @operation
    async def info(self) -> ServerInfo:
        """The server's devices, their memory, and its limits."""
        return parse_server_info(await self._connection.call("Info", pb.InfoRequest()))

    @operation
    async def flush(self) -> int:
        """Return once every earlier write is on disk, with the version saved.

        It matters under `--sync background`, and for writes through live views.
        """
        version: int = (await self._connection.call("Flush", pb.FlushRequest())).version
        return version

    @operation
    async def close(self) -> None:
        """Hang up, free nameless results, and stop an embedded server. Views stay valid."""
        await self._connection.close()

    async def _look_up(self, request: pb.ListRequest) -> TensorType:
        def ask(transport: Transport, deadline: float) -> Operation[Any]:
            return transport.call(_LIST, request.SerializeToString(), deadline, waits=downloads.waiting(request))

        return self._tensor((await downloads.run_read(self._connection, request, ask)).tensors[0])

    async def _copy(self, src: str, into: tensor_pb2.Target, rename: bool) -> TensorType:
        request = pb.CommitRequest(copies=[pb.CommitRequest.Copy(source=requests.ref(src), into=into, rename=rename)])
        owned = bool(into.attributes.owner)
        return self._owning(owned, (await self._connection.call("Commit", request, owned=owned)).tensor)

    def _owning(self, owned: bool, info: tensor_pb2.TensorInfo) -> TensorType:
        if owned:
            ownership.keep_alive(self._connection)
        return self._tensor(info)

    def _tensor(self, info: tensor_pb2.TensorInfo) -> TensorType:
        return self._tensor_type(CachedInfo(self._connection, info))


def _naming(build: Callable[..., Result], names: str | Iterable[str], **fields: Any) -> Operation[Result]:
    """Build a request for a prefix or for some names. A long list of names takes long enough to stall a loop."""
    return offload(0 if isinstance(names, str) else length_hint(names) * TENSOR_COST, partial(build, names, **fields))


def _waiting(newer_than: int | None, timeout: float | None) -> pb.Wait | None:
    if newer_than is None and timeout is not None:
        raise InvalidArgumentError("timeout is for a wait: give newer_than= too, 0 for any version")
    return None if newer_than is None else requests.wait(newer_than, timeout)
