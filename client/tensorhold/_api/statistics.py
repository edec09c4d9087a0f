"""The part of a Tensor that reduces it, where it lies."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorhold._api.elements import Elements, TensorType
from tensorhold._calls import downloads, requests
from tensorhold._calls.requests import AxisLike, ValueOptions
from tensorhold._calls.results import Stats
from tensorhold._common.errors import InvalidArgumentError
from tensorhold._drivers.effects import offload
from tensorhold._drivers.methods import operation
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import TensorInfo

_NUMPY_OPTIONS = ("dtype", "out", "where", "initial", "mean")


class Statistics(Elements[TensorType]):
    __slots__ = ()

    @operation
    async def reduce(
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

        The ops are sum, prod, mean, var, std, min, max, argmin, argmax, asum and sumsq. Each is also a method, with
        these same options.
        """
        options = ValueOptions(ttl, owned, metadata, persist)
        if into is not None:
            request = requests.reduce(*self._deriving(into, options, if_version), op, axis, keepdims, ddof)
            return await self._derive(request.into, partial(self._store_reduction, request))
        if options != ValueOptions():
            raise InvalidArgumentError("ttl, owned, persist and metadata are for a stored result: give into= too")
        request = requests.reduce(self._ref(if_version), None, op, axis, keepdims, ddof)
        (info,), arrays, _ = await downloads.reduced(self._connection, request)
        self._seen(info)
        results = [array[()] for array in arrays]
        return Stats(*results) if request.op == pb.REDUCE_OP_STATS else results[0]

    @operation
    async def stats(
        self, axis: AxisLike | None = None, *, keepdims: bool = False, if_version: int | None = None
    ) -> Stats:
        """The min, max, mean and std of the finite values, and the counts of NaNs and infinities, in one pass."""
        stats: Stats = await Statistics.reduce(self, "stats", axis, keepdims=keepdims, if_version=if_version)
        return stats

    @operation
    async def sum(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The sum over `axis`, or of all elements. It takes `reduce`'s options."""
        return await self._statistic("sum", axis, keepdims, options)

    @operation
    async def prod(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The product over `axis`, or of all elements. It takes `reduce`'s options."""
        return await self._statistic("prod", axis, keepdims, options)

    @operation
    async def mean(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The mean over `axis`, or of all elements. It takes `reduce`'s options."""
        return await self._statistic("mean", axis, keepdims, options)

    @operation
    async def var(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The variance, over the count less `ddof`. It takes `reduce`'s options."""
        return await self._statistic("var", axis, keepdims, options)

    @operation
    async def std(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The standard deviation, over the count less `ddof`. It takes `reduce`'s options."""
        return await self._statistic("std", axis, keepdims, options)

    @operation
    async def min(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The least value, or NaN if there is one. It takes `reduce`'s options."""
        return await self._statistic("min", axis, keepdims, options)

    @operation
    async def max(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The greatest value, or NaN if there is one. It takes `reduce`'s options."""
        return await self._statistic("max", axis, keepdims, options)

    @operation
    async def argmin(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The first position of the least value, row-major over the axes reduced. It takes `reduce`'s options."""
        return await self._statistic("argmin", axis, keepdims, options)

    @operation
    async def argmax(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The first position of the greatest value, row-major over the axes reduced. It takes `reduce`'s options."""
        return await self._statistic("argmax", axis, keepdims, options)

    @operation
    async def asum(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The sum of magnitudes over `axis`, or of all elements. It takes `reduce`'s options."""
        return await self._statistic("asum", axis, keepdims, options)

    @operation
    async def sumsq(self, /, axis: AxisLike | None = None, *, keepdims: bool = False, **options: Any) -> Any:
        """The sum of squares over `axis`, or of all elements. It takes `reduce`'s options."""
        return await self._statistic("sumsq", axis, keepdims, options)

    async def _statistic(self, op: str, axis: AxisLike | None, keepdims: bool, options: dict[str, Any]) -> Any:
        # np.mean(t) and the like call this with NumPy's own options. If one is set, download and let NumPy compute.
        numpy_only = {name: options.pop(name, None) for name in _NUMPY_OPTIONS} if options else {}
        if given := {name: value for name, value in numpy_only.items() if value is not None}:
            if not hasattr(np, op) or isinstance(axis, str):
                raise InvalidArgumentError(f"{', '.join(given)}= is only for NumPy's own ops and axis numbers")
            array = await Elements.copy_to_host(self)
            return await offload(
                array.nbytes, partial(getattr(np, op), keepdims=keepdims, **options, **given), array, axis
            )
        return await Statistics.reduce(self, op, axis, keepdims=keepdims, **options)

    async def _store_reduction(self, request: pb.ReduceRequest) -> TensorInfo:
        return (await downloads.reduced(self._connection, request)).tensors[0]
