"""The part of a Store that works on many tensors at one version: those under a prefix, or a list of names."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import length_hint
from typing import Any

from tensorhold._api.elements import TensorType
from tensorhold._api.store.base import StoreBase
from tensorhold._arrays.kinds import Kind
from tensorhold._calls import downloads, ownership, requests, uploads, views
from tensorhold._calls.requests import ValueOptions
from tensorhold._calls.results import Snapshot, TensorInfo, parse_info
from tensorhold._drivers.effects import TENSOR_COST, Operation, Result, in_slices, offload
from tensorhold._drivers.methods import operation
from tensorhold.v1 import store_pb2 as pb


class GroupOperations(StoreBase[TensorType]):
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
        A value may be a Tensor, which then shares its memory as a `copy` does.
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
        wait = requests.wait_if_asked(newer_than, timeout)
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
        """As `get_many`, but views. One that is kept does not keep the others, but for a few small ones.

        Text under a prefix comes as NumPy arrays, whatever the `kind`.
        """
        request = await _naming(
            requests.download, prefix, wait=requests.wait_if_asked(newer_than, timeout), if_version=if_version
        )
        return Snapshot(*await views.views(self._connection, request, kind, device, copy), request.prefix)

    @operation
    async def delete_many(self, prefix: str | Iterable[str], *, if_version: int | None = None) -> int:
        """Delete a list of names, or all under a prefix that ends in "/", in one commit. Returns how many."""
        request = await _naming(requests.delete_many, prefix, if_version=if_version)
        deleted: int = (await self._connection.call("Commit", request)).deleted
        return deleted

    @operation
    async def copy_many(
        self,
        src: str,
        dst: str,
        *,
        replace: bool = False,
        if_version: int | None = None,
        ttl: float | None = None,
        owned: bool = False,
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
    ) -> int:
        """`copy` everything under one prefix to another, at one version, which is returned. No bytes move.

        `replace` also deletes the other names under `dst`. `if_version` is compared with the version of `dst`.
        """
        options = ValueOptions(ttl, owned, metadata, persist)
        request = requests.copy_many(src, dst, if_version, options, rename=False, replace=replace)
        return await self._copy_prefix(request, owned)

    @operation
    async def rename_many(self, src: str, dst: str, *, replace: bool = False, if_version: int | None = None) -> int:
        """As `copy_many`, but the values move, with their lifetimes. `src` must end in "/"."""
        request = requests.copy_many(src, dst, if_version, ValueOptions(), rename=True, replace=replace)
        return await self._copy_prefix(request, False)

    async def _copy_prefix(self, request: pb.CommitRequest, owned: bool) -> int:
        response: pb.CommitResponse = await self._connection.call("Commit", request, owned=owned)
        if owned:
            ownership.keep_alive(self._connection)
        return response.version


def _naming(build: Callable[..., Result], names: str | Iterable[str], **fields: Any) -> Operation[Result]:
    """Build a request for a prefix or for some names. A long list of names takes long enough to stall a loop."""
    return offload(0 if isinstance(names, str) else length_hint(names) * TENSOR_COST, partial(build, names, **fields))
