"""Tensor: a handle on a name, whose operations run where the elements lie."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

import numpy as np

from tensorhold._api import dlpack as _dlpack
from tensorhold._api.arithmetic import Arithmetic
from tensorhold._api.handle import Latest
from tensorhold._arrays.kinds import Kind, check_kind
from tensorhold._calls import downloads as _downloads
from tensorhold._calls import edits as _edits
from tensorhold._calls import ownership as _ownership
from tensorhold._calls import requests as _requests
from tensorhold._calls import views as _views
from tensorhold._calls.requests import AxisLike, Life, ShapeLike
from tensorhold._calls.results import Stats
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol.messages import NAMELESS
from tensorhold._common.tensor.channels import channel_axis
from tensorhold._common.tensor.dtypes import Array
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Target, TensorInfo, TensorRef

_LONG_TABLE = 4096  # values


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


class Tensor(Arithmetic):
    """A handle on a name. Operations act on the name's current value; attributes come from the last reply.

    Only assignment, `+=` and its kin, `copy_from_host`, `edit` and the methods that end in `_` change the tensor.
    Each is one atomic commit. `if_version` makes a write a compare-and-swap, and guards a read.
    """

    __slots__ = ()

    @property
    def diff(self) -> "Tensor":
        """The gradient: a Tensor of the same spec and version, all zeros until it is written."""
        if self._is_diff:
            raise InvalidArgumentError("a diff has no diff of its own")
        return Tensor(self._latest, is_diff=True)

    @diff.setter
    def diff(self, array: Any) -> None:
        # `t.diff += x` ends by assigning the diff to itself, when the change has been made already.
        if not (isinstance(array, Tensor) and array._latest is self._latest and array._is_diff):
            self.diff.copy_from_host(array)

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
        a mirror that all readers share; `device` numbers the GPUs as this process does. "torch" is on the host if
        this process cannot map the tensor's GPU. Where nothing can be lent, as over gRPC, it is a copy, unless
        `copy=False` makes that an error; `copy=True` always gives a writable copy. A live tensor's view is writable
        and sees every write.
        """
        request = _requests.download(self._ref(if_version))
        (info,), (array,), _ = _views.views(self._connection, request, kind, device, copy)
        self._seen(info)
        return array

    def edit(
        self, kind: Kind = "numpy", *, keep: bool = True, if_version: int | None = None
    ) -> AbstractContextManager[Any]:
        """`with t.edit() as a:` gives a writable array of the storage, which is committed on a clean exit.

        That raises VersionConflictError if someone else wrote meanwhile: for a live tensor, to an element that the
        edit changed. `keep=False` starts from zeros.
        """
        return _edits.edit(self._connection, self._ref(if_version), check_kind(kind), keep, self._seen)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        return _dlpack.export(self, self.view, sys._getframe(1), copy, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.device(self, sys._getframe(1))

    # New forms

    def reshape(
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
    ) -> "Tensor":
        """The same elements in another shape, with `layout` or none. One extent may be -1. No data moves.

        The result is stored as `into`, which `if_version` then applies to, or else lasts as long as its handle.
        """
        request = _requests.reshape(
            *self._deriving(into, Life(ttl, owned, metadata, persist), if_version), shape, layout, False
        )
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
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
        if_version: int | None = None,
    ) -> "Tensor":
        """`x * scale + bias`, in another layout (or order of `axes`), dtype and device, in one pass.

        `scale` and `bias` are numbers, or one for each channel; on integers they need `dtype`. The result is
        stored as `reshape`'s is.
        """
        places = self._deriving(into, Life(ttl, owned, metadata, persist), if_version)
        request = _requests.reorder(*places, layout, axes, dtype, *self._channel_tables(scale, bias), device)
        return self._transform("Reorder", request)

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
        tables = self._channel_tables(scale, bias)
        request = _requests.reorder(self._ref(if_version), None, layout, axes, dtype, *tables, device)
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
        persist: bool = True,
        metadata: Mapping[str, str] | None = None,
        if_version: int | None = None,
    ) -> Any:
        """A statistic over axes given as numbers or letters, by default all: a NumPy value, or with `into` a Tensor.

        The ops are sum, prod, mean, var, std, min, max, argmin, argmax, asum and sumsq.
        """
        life = Life(ttl, owned, metadata, persist)
        if into is not None:
            request = _requests.reduce(*self._deriving(into, life, if_version), op, axis, keepdims, ddof)
            return self._derive(request.into, lambda: _downloads.reduced(self._connection, request).tensors[0])
        if life != Life():
            raise InvalidArgumentError("ttl, owned, persist and metadata are for a stored result: give into= too")
        request = _requests.reduce(self._ref(if_version), None, op, axis, keepdims, ddof)
        (info,), arrays, _ = _downloads.reduced(self._connection, request)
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

    def _channel_tables(self, scale: Any, bias: Any) -> tuple[Array, Array]:
        """A long list is slow to send, so one of the wrong length is refused here."""
        with attempt("reorder", self._latest.info.name):
            tables = _requests.per_channel(scale), _requests.per_channel(bias)
            if max(map(len, tables)) > _LONG_TABLE:
                channel_axis(self.refresh()._spec, *map(len, tables))
        return tables

    def _deriving(self, into: str | None, life: Life, if_version: int | None) -> tuple[TensorRef, Target]:
        if into is None:
            return self._ref(if_version), _requests.target(None, None, life._replace(owned=True))
        return self._ref(), _requests.target(into, if_version, life)

    def _derive(self, into: Target, make: Callable[[], TensorInfo]) -> "Tensor":
        latest = Latest(self._connection, TensorInfo(name=into.name))
        # Before the call, which may succeed on the server and yet be interrupted here.
        drop = latest.free_when_dropped() if into.name.startswith(NAMELESS) else None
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
