"""Tensor: a handle on a name, whose operations run where the elements lie."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any, Protocol, Self

import numpy as np

from tensorhold import _downloads, _edits, _ownership, _requests, _uploads
from tensorhold._handle import Handle, Latest
from tensorhold._kinds import Kind, check_kind, on_gpu
from tensorhold._records import Stats
from tensorhold._requests import AxisLike, Life, ShapeLike
from tensorhold._shared.dtypes import Array, is_extended, is_number, is_packed
from tensorhold._shared.errors import InvalidArgumentError
from tensorhold._shared.messages import UNNAMED, scalar_message
from tensorhold._sources import as_literal
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Target, TensorInfo, TensorRef


class _Reduction(Protocol):
    def __call__(self, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any: ...


def _reduction(op: str, meaning: str) -> _Reduction:
    def method(self: "Tensor", axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        # np.mean(t) and its kin pass their own options along. Any that is set, only NumPy can honour.
        numpy_only = {name: options.pop(name, None) for name in ("dtype", "out", "where", "initial", "mean")}
        if given := {name: value for name, value in numpy_only.items() if value is not None}:
            if not hasattr(np, op) or isinstance(axis, str):
                raise InvalidArgumentError(f"{', '.join(given)}= is only for NumPy's own ops and axis numbers")
            return getattr(np, op)(self.copy_to_host(), axis, keepdims=keepdims, **options, **given)
        return self.reduce(op, axis, keepdims=keepdims, **options)

    method.__name__, method.__qualname__ = op, f"Tensor.{op}"
    method.__doc__ = f"{meaning} The options are those of `reduce`."
    return method  # type: ignore[return-value]  # once bound


class Tensor(Handle):
    """A handle on a name. Operations act on the name's current value; attributes come from the last reply.

    Only assignment, `copy_from_host`, `edit` and the methods that end in `_` change the tensor. Each is one
    atomic commit. `if_version` makes a write a compare-and-swap, and guards a read.
    """

    __slots__ = ()

    def refresh(self) -> Self:
        """Ask the server for the attributes again."""
        return self._seen(self._connection.call("List", pb.ListRequest(tensor=self._ref())).tensors[0])

    @property
    def diff(self) -> "Tensor":
        """The gradient: a Tensor of the same spec and version, all zeros until it is written."""
        if self._is_diff:
            raise InvalidArgumentError("a diff has no diff of its own")
        return Tensor(self._latest, is_diff=True)

    # Elements in and out

    def copy_from_host(self, array: Any, *, layout: str | None = None, if_version: int | None = None) -> Self:
        """Replace the elements. The array has the tensor's shape, or with `layout` that layout's storage form."""
        return self._upload(array, if_version, layout=layout)

    def copy_to_host(
        self, *, layout: str | None = None, dtype: Any = None, out: Any = None, if_version: int | None = None
    ) -> Array:
        """The elements, as the caller's own array: of the tensor's shape, or `layout`'s storage form."""
        return self._download(_requests.download(self._ref(if_version), dtype, layout=layout), out)

    def read(self, index: Any = ..., *, dtype: Any = None, if_version: int | None = None) -> Array:
        """`t[index]`, with options. `np.s_[...]` writes an index."""
        return self._download(_requests.download(self._ref(if_version), dtype, index=_requests.index(index)))

    def assign_(self, index: Any, values: Any, *, if_version: int | None = None) -> Self:
        """`t[index] = values`, with options."""
        return self._upload(values, if_version, index=_requests.index(index))

    def __getitem__(self, index: Any) -> Any:
        array = self.read(index)
        terms = index if isinstance(index, tuple) else (index,)
        return array if array.ndim or any(term is Ellipsis for term in terms) else array[()]

    def __setitem__(self, index: Any, values: Any) -> None:
        self.assign_(index, values)

    def __iter__(self) -> Any:
        return iter(self.copy_to_host())  # of one version, which a read for each row would not be

    @property
    def at(self) -> "_Elements":
        """One element, to read or write: `at[n, c, h, w]` or `at[c, h, w]`, in that order in any layout."""
        return _Elements(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("np.asarray(t) makes a copy: t.view() does not")
        return np.asarray(self.copy_to_host(), dtype)

    # Without a copy

    def view(
        self,
        kind: Kind = "numpy",
        *,
        device: Any = None,
        copy: bool | None = None,
        if_version: int | None = None,
    ) -> Any:
        """A read-only snapshot of the storage: "numpy" on the host, "cupy" on a GPU, "torch" where it lies.

        It stays valid and unchanged while anything references it. On another device than the tensor's it is
        a mirror that all readers share. Over gRPC it is a copy, unless `copy=False` makes that an error;
        `copy=True` always gives a writable copy. A live tensor's view is writable and sees every write.
        """
        request = _requests.download(self._ref(if_version))
        (info,), (array,) = _downloads.views(self._connection, request, kind, device, copy)
        self._seen(info)
        return array

    def edit(
        self, kind: Kind = "numpy", *, keep: bool = True, if_version: int | None = None
    ) -> AbstractContextManager[Any]:
        """`with t.edit() as a:` gives a writable array of the storage, which is committed on a clean exit.

        That raises VersionConflictError if someone else wrote meanwhile. `keep=False` starts from zeros.
        """
        return _edits.edit(self._connection, self._ref(if_version), check_kind(kind), keep, self._seen)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        # Only a framework's own array can say bfloat16 or float8, or be writable for a consumer that insists.
        if "torch" in sys.modules and (
            self._dlpack_on_gpu() or is_extended(self.dtype) or is_packed(self.dtype) or not options.get("max_version")
        ):
            return self.view("torch", device=None if self._dlpack_on_gpu() else "cpu", copy=copy).__dlpack__(**options)
        kind: Kind = "cupy" if self._dlpack_on_gpu() else "numpy"
        versioned = kind == "cupy" or options.get("max_version")
        return self.view(kind, copy=copy if versioned or copy is False else True).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        if not self._dlpack_on_gpu():
            return 1, 0
        device: tuple[int, int] = self.view("torch" if "torch" in sys.modules else "cupy").__dlpack_device__()
        return device

    def _dlpack_on_gpu(self) -> bool:
        return on_gpu(self.device) and self._connection.transport_name() == "local"

    # New forms

    def reshape(
        self,
        shape: ShapeLike,
        *,
        layout: str | None = None,
        into: str | None = None,
        ttl: float | None = None,
        owned: bool = False,
        metadata: Mapping[str, str] | None = None,
        if_version: int | None = None,
    ) -> "Tensor":
        """The same elements in another shape, with `layout` or none. One extent may be -1. No data moves.

        The result is stored as `into`, which `if_version` then applies to, or else lasts as long as its handle.
        """
        request = _requests.reshape(*self._deriving(into, Life(ttl, owned, metadata), if_version), shape, layout, False)
        return self._transform("Reshape", request)

    def reshape_(self, shape: ShapeLike, *, layout: str | None = None, if_version: int | None = None) -> Self:
        """`reshape`, in place. The diff follows."""
        return self._change("Reshape", _requests.reshape(self._ref(if_version), None, shape, layout, False))

    def resize_(self, shape: ShapeLike, *, if_version: int | None = None) -> Self:
        """Reshape to any count: leading elements stay, and new ones are zero. The layout stays if the rank does."""
        return self._change("Reshape", _requests.reshape(self._ref(if_version), None, shape, None, True))

    def reorder(
        self,
        layout: str | None = None,
        *,
        axes: AxisLike | None = None,
        dtype: Any = None,
        scale: Any = None,
        bias: Any = None,
        device: Any = None,
        into: str | None = None,
        ttl: float | None = None,
        owned: bool = False,
        metadata: Mapping[str, str] | None = None,
        if_version: int | None = None,
    ) -> "Tensor":
        """`x * scale + bias`, in another layout (or order of `axes`), dtype and device, in one pass.

        `scale` and `bias` are numbers, or one for each channel; on integers they need `dtype`. The result is
        stored as `reshape`'s is.
        """
        places = self._deriving(into, Life(ttl, owned, metadata), if_version)
        return self._transform("Reorder", _requests.reorder(*places, layout, axes, dtype, scale, bias, device))

    def reorder_(
        self,
        layout: str | None = None,
        *,
        axes: AxisLike | None = None,
        dtype: Any = None,
        scale: Any = None,
        bias: Any = None,
        device: Any = None,
        if_version: int | None = None,
    ) -> Self:
        """`reorder`, in place. The diff follows, without the scale and bias."""
        request = _requests.reorder(self._ref(if_version), None, layout, axes, dtype, scale, bias, device)
        return self._change("Reorder", request)

    # Statistics

    def reduce(
        self,
        op: str,
        axis: AxisLike | None = None,
        *,
        keepdims: bool = False,
        ddof: float = 0,
        into: str | None = None,
        ttl: float | None = None,
        owned: bool = False,
        metadata: Mapping[str, str] | None = None,
        if_version: int | None = None,
    ) -> Any:
        """A statistic over axes given as numbers or letters, by default all: a NumPy value, or with `into` a Tensor.

        The ops are sum, prod, mean, var, std, min, max, argmin, argmax, asum and sumsq.
        """
        life = Life(ttl, owned, metadata)
        if into is not None:
            request = _requests.reduce(*self._deriving(into, life, if_version), op, axis, keepdims, ddof)
            return self._derive(request.into, lambda: _downloads.reduced(self._connection, request).tensors[0])
        if life != Life():
            raise InvalidArgumentError("ttl, owned and metadata are for a stored result: give into= too")
        request = _requests.reduce(self._ref(if_version), None, op, axis, keepdims, ddof)
        (info,), arrays = _downloads.reduced(self._connection, request)
        self._seen(info)
        results = [array[()] for array in arrays]
        return Stats(*results) if request.op == pb.REDUCE_OP_STATS else results[0]

    def stats(self, axis: AxisLike | None = None, *, keepdims: bool = False, if_version: int | None = None) -> Stats:
        """The min, max, mean and std of the finite values, and the counts of NaNs and infinities, in one pass."""
        stats: Stats = self.reduce("stats", axis, keepdims=keepdims, if_version=if_version)
        return stats

    sum = _reduction("sum", "The sum.")
    prod = _reduction("prod", "The product.")
    mean = _reduction("mean", "The mean.")
    var = _reduction("var", "The variance, over the count less `ddof`.")
    std = _reduction("std", "The standard deviation, over the count less `ddof`.")
    min = _reduction("min", "The least value, or NaN if there is one.")
    max = _reduction("max", "The greatest value, or NaN if there is one.")
    argmin = _reduction("argmin", "The first position of the least value, row-major over the axes reduced.")
    argmax = _reduction("argmax", "The first position of the greatest value, row-major over the axes reduced.")
    asum = _reduction("asum", "The sum of magnitudes.")
    sumsq = _reduction("sumsq", "The sum of squares.")

    # Arithmetic in place

    def fill_(self, value: Any, *, if_version: int | None = None) -> Self:
        """Set every element."""
        if not self._computes_with(value):
            return self.assign_(..., value, if_version=if_version)
        return self._change("Update", pb.UpdateRequest(tensor=self._ref(if_version), fill=scalar_message(value)))

    def scale_(self, factor: float, *, if_version: int | None = None) -> Self:
        """`t *= factor`."""
        return self._change("Update", pb.UpdateRequest(tensor=self._ref(if_version), scale=scalar_message(factor)))

    def add_(self, x: Any, *, alpha: float = 1, index: Any = None, if_version: int | None = None) -> Self:
        """`t[index] += alpha * x`, for a number, an array or another Tensor. Repeated rows add up."""
        where, times = None if index is None else _requests.index(index), scalar_message(alpha)
        if isinstance(x, Tensor) and x._connection.endpoint.address == self._connection.endpoint.address:
            add = pb.UpdateRequest.Add(tensor=x._ref(), alpha=times, index=where)
        elif self._computes_with(x):
            add = pb.UpdateRequest.Add(scalar=scalar_message(x), alpha=times, index=where)
        else:
            return self._upload(x, if_version, index=where, add=times)
        return self._change("Update", pb.UpdateRequest(tensor=self._ref(if_version), add=add))

    def update_(self, rate: float = 1, *, zero_diff: bool = False, if_version: int | None = None) -> Self:
        """`t -= rate * t.diff`. `zero_diff` clears the diff in the same commit, so that no gradient is lost."""
        step = pb.UpdateRequest.Step(rate=scalar_message(rate), zero_diff=bool(zero_diff))
        return self._change("Update", pb.UpdateRequest(tensor=self._ref(if_version), step=step))

    def _computes_with(self, value: Any) -> bool:
        """Whether it is a Python number, which takes the tensor's dtype as it does in NumPy."""
        return isinstance(value, Real) and not isinstance(value, np.generic) and is_number(self.dtype)

    def _seen(self, info: TensorInfo) -> Self:
        self._latest.see(info)
        return self

    def _change(self, method: str, request: Any) -> Self:
        return self._seen(self._connection.call(method, request).tensor)

    def _upload(self, array: Any, if_version: int | None, **options: Any) -> Self:
        if isinstance(array, bytes | list | tuple):
            array = as_literal(array, self.dtype)
        upload = _uploads.assigning(self._ref(if_version), self.device, array, **options)
        return self._seen(upload.send(self._connection).tensor)

    def _download(self, request: pb.CopyToHostRequest, out: Any = None) -> Array:
        (info,), (array,) = _downloads.copies(self._connection, request, out)
        self._seen(info)
        return array  # type: ignore[no-any-return]

    def _deriving(self, into: str | None, life: Life, if_version: int | None) -> tuple[TensorRef, Target]:
        if into is None:
            return self._ref(if_version), _requests.target(None, None, life._replace(owned=True))
        return self._ref(), _requests.target(into, if_version, life)

    def _derive(self, into: Target, make: Callable[[], TensorInfo]) -> "Tensor":
        latest = Latest(self._connection, TensorInfo(name=into.name))
        # Before the call, which may succeed on the server and yet be interrupted here.
        drop = latest.free_when_dropped() if into.name.startswith(UNNAMED) else None
        try:
            latest.see(make())
        except BaseException:
            if drop:
                drop()
            raise
        if into.attributes.owner:
            _ownership.keep_alive(self._connection)
        return Tensor(latest)

    def _transform(self, method: str, request: pb.ReshapeRequest | pb.ReorderRequest) -> "Tensor":
        owned = bool(request.into.attributes.owner)
        return self._derive(request.into, lambda: self._connection.call(method, request, owned=owned).tensor)


class _Elements:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, key: Any) -> Any:
        tensor = self._tensor
        return tensor._download(_requests.download(tensor._ref(), index=_requests.element(key)))[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._tensor._upload(value, None, index=_requests.element(key))
