"""The part of a Tensor that reads and writes its elements."""

from typing import Any, Self

import numpy as np

from tensorhold._api.handle import Handle
from tensorhold._arrays.sources import as_literal
from tensorhold._calls import downloads as _downloads
from tensorhold._calls import requests as _requests
from tensorhold._calls import uploads as _uploads
from tensorhold._common.errors import InvalidArgumentError, OutOfRangeError, attempt
from tensorhold._common.tensor.dtypes import Array
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Index, TensorInfo


class Elements(Handle):
    __slots__ = ()

    def refresh(self) -> Self:
        """Ask the server for the attributes again."""
        return self._seen(self._connection.call("List", pb.ListRequest(tensor=self._ref())).tensors[0])

    def copy_from_host(self, array: Any, *, layout: str | None = None, if_version: int | None = None) -> Self:
        """Replace the elements. The array has the tensor's shape, or with `layout` that layout's storage form.

        It may be a Tensor, whose axes are matched to this one's by letter.
        """
        return self._upload(array, if_version, layout=layout)

    def copy_to_host(
        self, *, layout: str | None = None, dtype: Any = None, out: Any = None, if_version: int | None = None
    ) -> Array:
        """The elements, as the caller's own array: of the tensor's shape, or `layout`'s storage form."""
        return self._download(_requests.download(self._ref(if_version), dtype, layout=layout), out)

    def read(self, index: Any = ..., *, dtype: Any = None, if_version: int | None = None) -> Array:
        """`t[index]`, with options. `np.s_[...]` writes an index."""
        return self._download(_requests.download(self._ref(if_version), dtype, index=self._index("read", index)))

    def assign_(self, index: Any, values: Any, *, if_version: int | None = None) -> Self:
        """`t[index] = values`, with options."""
        return self._upload(values, if_version, index=self._index("write to", index))

    def __getitem__(self, index: Any) -> Any:
        array = self.read(index)
        terms = index if isinstance(index, tuple) else (index,)
        return array if array.ndim or any(term is Ellipsis for term in terms) else array[()]

    def __setitem__(self, index: Any, values: Any) -> None:
        self.assign_(index, values)

    def __iter__(self) -> Any:
        return iter(self.copy_to_host())  # of one version, which a read for each row would not be

    def __contains__(self, value: object) -> bool:
        return value in self.copy_to_host()

    @property
    def at(self) -> "_At":
        """One element, to read or write: `at[n, c, h, w]` or `at[c, h, w]`, in that order in any layout."""
        return _At(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("np.asarray(t) makes a copy: t.view() does not")
        return np.asarray(self.copy_to_host(), dtype)

    def item(self, *position: Any) -> Any:
        """One element as a Python number or string, as `np.asarray(t).item(...)` gives it."""
        return (self.copy_to_host() if position else self._single()).item(*position)

    def __bool__(self) -> bool:
        return bool(self._single())

    def __int__(self) -> int:
        return int(self._single())

    def __float__(self) -> float:
        return float(self._single())

    def __complex__(self) -> complex:
        return complex(self._single())

    def __index__(self) -> int:
        return self._single().__index__()

    def _single(self) -> Array:
        """The array, if it has one element. Otherwise a stand-in that NumPy refuses alike, so that nothing travels."""
        if self.size == 1 or self.refresh().size == 1:
            return self.copy_to_host()
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def _index(self, action: str, key: Any) -> Index:
        return _requests.index(key, lambda count: self._require_rows(action, count))

    def _require_rows(self, action: str, count: int) -> None:
        """The server is sent the rows that a mask picks, so only the client can see that its length is wrong."""
        if self.refresh().shape[:1] != (count,):
            with attempt(action, self._latest.info.name):
                raise OutOfRangeError(f"it has shape {self.shape}, and the mask has {count} values: give one a row")

    def _seen(self, info: TensorInfo) -> Self:
        self._latest.see(info)
        return self

    def _change(self, method: str, request: Any) -> Self:
        return self._seen(self._connection.call(method, request).tensor)

    def _upload(self, array: Any, if_version: int | None, **options: Any) -> Self:
        if isinstance(array, bytes | list | tuple):
            array = as_literal(array, self.dtype)
        upload = _uploads.assigning(self._connection, self._ref(if_version), self.device, array, **options)
        return self._seen(upload.send(self._connection).tensor)

    def _download(self, request: pb.CopyToHostRequest, out: Any = None) -> Array:
        download = _downloads.copies(self._connection, request, out)
        self._seen(download.tensors[0])
        return download.arrays[0]  # type: ignore[no-any-return]


class _At:
    def __init__(self, tensor: Elements) -> None:
        self._tensor = tensor

    def __getitem__(self, key: Any) -> Any:
        tensor = self._tensor
        return tensor._download(_requests.download(tensor._ref(), index=_requests.element(key)))[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._tensor._upload(value, None, index=_requests.element(key))
