"""Store: one server's named tensors."""

import builtins
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from tensorhold._api.handle import Latest
from tensorhold._api.tensor import Tensor
from tensorhold._api.watch import Watch
from tensorhold._arrays.kinds import Kind
from tensorhold._calls import downloads as _downloads
from tensorhold._calls import ownership as _ownership
from tensorhold._calls import requests as _requests
from tensorhold._calls import uploads as _uploads
from tensorhold._calls import views as _views
from tensorhold._calls.requests import Life, ShapeLike
from tensorhold._calls.results import ServerInfo, Snapshot, TensorInfo, parse_info, parse_server_info
from tensorhold._common.errors import InvalidArgumentError, NotFoundError, attempt
from tensorhold._common.protocol import wire
from tensorhold._common.tensor.dtypes import Array
from tensorhold._transport import Transport
from tensorhold._transport.connection import Connection, unary
from tensorhold._transport.dial import make_endpoint
from tensorhold._user_kernels import Kernel
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1 import tensor_pb2


def connect(
    address: str | os.PathLike[str] | None = None,
    *,
    token: str | None = None,
    tls: Any = None,
    timeout: float | None = None,
    transport: Literal["auto", "grpc", "local"] = "auto",
) -> "Store":
    """Connect to `host:port` or a local socket's path; by default `$TENSORHOLD_ADDRESS`, then localhost:7420.

    `token` defaults to the one that this user's server at that address made, then `$TENSORHOLD_TOKEN`. `tls`
    is True, a CA file or gRPC credentials. `timeout` bounds each call, apart from waits, and is how long to
    wait for a server that is not up yet. `transport="auto"` takes the local socket where it can.
    """
    connection = Connection(make_endpoint(address, token, tls, timeout, transport))
    connection.attempt(lambda _: None, repeatable=True, patience=timeout or 0)
    return Store(connection)


class Store:
    """A server's tensors, by name. It is thread-safe, and survives fork, pickling and a server's restart.

    `if_version` makes a write a compare-and-swap (0: the name must not exist), and guards a read. `ttl` is in
    seconds. An `owned` value goes when this process does. One with `persist=False` costs no disk, and goes when the
    server stops.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __repr__(self) -> str:
        return f"Store({self.address!r}{', closed' * self._connection.closed})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        """What another process passes to `connect`."""
        return self._connection.endpoint.address

    @property
    def transport(self) -> str:
        """Which is in use: "local" or "grpc"."""
        return self._connection.transport_name()

    # One tensor

    def create(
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
    ) -> Tensor:
        """A tensor of zeros, with its memory reserved. With `exist_ok`, an existing one of this spec will do."""
        with attempt("create", _requests.text(name)):
            request = _requests.create(
                name, shape, dtype, layout, device, live, Life(ttl, owned, metadata, persist), exist_ok
            )
        return self._owning(owned, self._connection.call("Create", request, owned=owned).tensor)

    def put(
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
    ) -> Tensor:
        """Create or replace a tensor whole, keeping nothing of the old value.

        `layout` describes the array; `store_as` and `dtype` convert it on the way in. `shape` is the logical
        shape of an array that arrives blocked. A Tensor brings its layout and, unless new is given, its metadata.
        """
        upload = _uploads.putting(Life(ttl, owned, metadata, persist), device, live, store_as, dtype)
        _uploads.declare_one(self._connection, upload, name, array, dtype, layout, shape, if_version)
        return Tensor(Latest(self._connection, upload.send(self._connection).tensor))

    def get(
        self,
        name: str,
        *,
        layout: str | None = None,
        dtype: Any = None,
        out: Any = None,
        if_version: int | None = None,
    ) -> Array:
        """`store[name].copy_to_host(...)`, in one round trip."""
        request = _requests.download(_requests.ref(name, False, if_version), dtype, layout=layout)
        array: Array = _downloads.copies(self._connection, request, out).arrays[0]
        return array

    def view(
        self,
        name: str,
        kind: Kind = "numpy",
        *,
        device: Any = None,
        copy: bool | None = None,
        if_version: int | None = None,
    ) -> Any:
        """`store[name].view(...)`, in one round trip."""
        request = _requests.download(_requests.ref(name, False, if_version))
        return _views.views(self._connection, request, kind, device, copy).arrays[0]

    def __getitem__(self, name: str) -> Tensor:
        return self._look_up(pb.ListRequest(tensor=_requests.ref(name)))

    def __setitem__(self, name: str, array: Any) -> None:
        # `store[name] += x` ends by assigning the tensor to its own name, when the change has been made already.
        own = isinstance(array, Tensor) and array._connection is self._connection
        if not (own and array._ref() == _requests.ref(name)):
            self.put(name, array)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __contains__(self, name: object) -> bool:
        try:
            return isinstance(name, str) and self[name] is not None
        except NotFoundError:
            return False

    def wait(self, name: str, *, newer_than: int = 0, timeout: float | None = None) -> Tensor:
        """Block until the name has a version above `newer_than`, or raise DeadlineError."""
        return self._look_up(pb.ListRequest(tensor=_requests.ref(name), wait=_requests.wait(newer_than, timeout)))

    def delete(self, name: str, *, if_version: int | None = None, missing_ok: bool = False) -> None:
        """Remove a name. Views of its value stay valid."""
        deletes = [_requests.ref(name, False, if_version)]
        self._connection.call("Commit", pb.CommitRequest(deletes=deletes, missing_ok=bool(missing_ok)))

    def copy(
        self,
        src: str,
        dst: str,
        *,
        if_version: int | None = None,
        ttl: float | None = None,
        owned: bool = False,
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
    ) -> Tensor:
        """Replace `dst`, which `if_version` applies to, in constant time: they share memory until one is written."""
        return self._copy(
            src, _requests.target(_requests.text(dst), if_version, Life(ttl, owned, metadata, persist)), False
        )

    def rename(self, src: str, dst: str, *, if_version: int | None = None) -> Tensor:
        """Move a value to `dst`, which `if_version` applies to, replacing what was there."""
        return self._copy(src, _requests.target(_requests.text(dst), if_version, Life()), True)

    # Many tensors

    def __len__(self) -> int:
        return self.info().tensors

    def __bool__(self) -> bool:
        return True  # even when it is empty

    def __iter__(self) -> Iterator[str]:
        return (info.name for info in self.list())

    def list(self, prefix: str = "") -> builtins.list[TensorInfo]:
        """The tensors whose names start with `prefix`, in order."""
        request, infos = _requests.listing(prefix), builtins.list[TensorInfo]()
        while True:
            page = self._connection.call("List", request)
            infos += map(parse_info, page.tensors)
            if not page.next_page_token:
                return infos
            request.page_token = page.next_page_token

    def put_many(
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
        life = Life(ttl, owned, metadata, persist)
        upload = _uploads.putting(
            life, device, live, store_as, dtype, prefix=prefix, replace=replace, if_version=if_version
        )
        _uploads.declare_many(self._connection, upload, mapping, dtype, layout)
        return upload.send(self._connection).version

    def get_many(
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
        request = _requests.download(prefix, dtype, layout=layout, wait=wait, if_version=if_version)
        return Snapshot(*_downloads.copies(self._connection, request), request.prefix)

    def view_many(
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
        request = _requests.download(prefix, wait=_waiting(newer_than, timeout), if_version=if_version)
        return Snapshot(*_views.views(self._connection, request, kind, device, copy), request.prefix)

    def delete_many(self, prefix: str | Iterable[str], *, if_version: int | None = None) -> int:
        """Delete a list of names, or all under a prefix that ends in "/", in one commit. Returns how many."""
        deleted: int = self._connection.call("Commit", _requests.delete_many(prefix, if_version)).deleted
        return deleted

    def watch(self, prefix: str = "", *, since: int | None = None) -> Watch:
        """Iterate over the commits under a prefix, from now or from after version `since`."""
        return Watch(self._connection, _requests.watch(prefix, since))

    # Files

    def load(
        self,
        path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        prefix: str = "",
        name: str | None = None,
        **options: Any,
    ) -> builtins.list[str]:
        """Stream a file, a folder or a list of them into the store in one commit. Returns the tensors' names.

        It reads .safetensors (or a sharded one's index), .npy, .npz, .binaryproto and images; a folder is its
        checkpoint, or its images as one NHWC batch. A lone tensor is named `name`, or else after its file.
        The options are those of `put_many`, and `progress`, which is called with the bytes done and in all.
        """
        from tensorhold._files.loading import load

        return load(self._connection, path, prefix=prefix, name=name, **options).names

    def save(self, path: str | os.PathLike[str], *, prefix: str = "", name: str | None = None, **options: Any) -> int:
        """Write the tensors under a prefix, or the one `name`, as they were at one moment. Returns that version.

        The suffix is .safetensors, .safetensors.index.json (in shards of `max_shard_size`), .npy, .npz or
        .binaryproto. The file appears whole or not at all. It also takes `dtype`, `if_version` and `progress`.
        """
        from tensorhold._files.saving import save

        return save(self._connection, path, prefix=prefix, name=name, **options).version

    def _repr_html_(self) -> str:
        from tensorhold._api.notebook import store_html

        return store_html(self._connection)

    # Kernels

    def kernel(self, source: str, name: str, signature: Iterable[Any]) -> Kernel:
        """Compile the function `name`: CUDA C for `cuda` tensors, OpenCL C for the others. Needs `--allow-kernels`.

        The signature has an `In`, `Out`, `InOut` or `Local` for each pointer, and a dtype for each scalar.
        """
        return Kernel(self._connection, source, name, signature)

    # The server

    def info(self) -> ServerInfo:
        """The server's devices, their memory, and its limits."""
        return parse_server_info(self._connection.call("Info", pb.InfoRequest()))

    def flush(self) -> int:
        """Return once every earlier write is on disk, with the version saved.

        It matters under `--sync background`, and for writes through live views.
        """
        version: int = self._connection.call("Flush", pb.FlushRequest()).version
        return version

    def close(self) -> None:
        """Hang up, free nameless results, and stop an embedded server. Views stay valid."""
        self._connection.close()

    def _look_up(self, request: pb.ListRequest) -> Tensor:
        def ask(transport: Transport) -> Any:
            return unary(transport, wire.METHODS["List"], request, waits=_downloads.waiting(request))

        found = _downloads.patiently(self._connection, request, ask)
        return Tensor(Latest(self._connection, found.tensors[0]))

    def _copy(self, src: str, into: tensor_pb2.Target, rename: bool) -> Tensor:
        request = pb.CommitRequest(copies=[pb.CommitRequest.Copy(source=_requests.ref(src), into=into, rename=rename)])
        owned = bool(into.attributes.owner)
        return self._owning(owned, self._connection.call("Commit", request, owned=owned).tensor)

    def _owning(self, owned: bool, info: tensor_pb2.TensorInfo) -> Tensor:
        if owned:
            _ownership.keep_alive(self._connection)
        return Tensor(Latest(self._connection, info))


def _waiting(newer_than: int | None, timeout: float | None) -> pb.Wait | None:
    if newer_than is None and timeout is not None:
        raise InvalidArgumentError("timeout is for a wait: give newer_than= too, 0 for any version")
    return None if newer_than is None else _requests.wait(newer_than, timeout)
