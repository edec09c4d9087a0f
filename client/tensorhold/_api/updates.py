"""The part of a Tensor that does arithmetic in place and appends, each change as one commit on the server."""

from numbers import Real
from typing import Any

import numpy as np

from tensorhold._api.elements import Elements, TensorType
from tensorhold._calls import operands, requests
from tensorhold._common.tensor.dtypes import is_number
from tensorhold._drivers.effects import Operation
from tensorhold._drivers.methods import operation
from tensorhold.v1 import store_pb2 as pb

Update = pb.UpdateRequest


class Updates(Elements[TensorType]):
    __slots__ = ()

    @operation
    async def fill_(self, value: Any, *, if_version: int | None = None) -> TensorType:
        """Set every element."""
        if not self._computes_with(value):
            return await self._upload(value, if_version, index=await self._index("write to", ...))
        return await self._update(if_version, fill=requests.scalar(value))

    @operation
    async def scale_(self, factor: float, *, if_version: int | None = None) -> TensorType:
        """`t *= factor`, for a number."""
        return await self._update(if_version, scale=requests.scalar(factor))

    @operation
    async def add_(self, x: Any, *, alpha: float = 1, index: Any = None, if_version: int | None = None) -> TensorType:
        """`t[index] += alpha * x`, for a number, an array or another Tensor. Repeated rows add up."""
        where, times = None if index is None else await self._index("add to", index), requests.scalar(alpha)
        if (stored := await operands.stored_ref(self._connection, x)) is not None:
            return await self._update(if_version, add=Update.Add(tensor=stored, alpha=times, index=where))
        if self._computes_with(x):
            return await self._update(if_version, add=Update.Add(scalar=requests.scalar(x), alpha=times, index=where))
        return await self._upload(x, if_version, index=where, add=times)

    @operation
    async def sub_(self, x: Any, *, if_version: int | None = None) -> TensorType:
        """`t -= x`, for a number, an array or another Tensor."""
        return await self._operate(pb.OPERATOR_SUBTRACT, x, if_version)

    @operation
    async def mul_(self, x: Any, *, if_version: int | None = None) -> TensorType:
        """`t *= x`, for a number, an array or another Tensor."""
        return await self._operate(pb.OPERATOR_MULTIPLY, x, if_version)

    @operation
    async def div_(self, x: Any, *, if_version: int | None = None) -> TensorType:
        """`t /= x`, for a number, an array or another Tensor."""
        return await self._operate(pb.OPERATOR_DIVIDE, x, if_version)

    @operation
    async def update_(self, rate: float = 1, *, zero_diff: bool = False, if_version: int | None = None) -> TensorType:
        """`t -= rate * t.diff`. `zero_diff` clears the diff in the same commit, so that no gradient is lost."""
        return await self._update(if_version, step=Update.Step(rate=requests.scalar(rate), zero_diff=bool(zero_diff)))

    @operation
    async def append_(self, rows: Any, *, if_version: int | None = None) -> TensorType:
        """Add rows to the end of the first axis: an array or a Tensor of several, or of one without that axis.

        It is atomic, and its cost follows the rows. Views stay as they were. A diff gets rows of zeros.
        """
        return await self._upload(rows, if_version, append=True)

    def _update(self, if_version: int | None, **change: Any) -> Operation[TensorType]:
        return self._change("Update", Update(tensor=self._ref(if_version), **change))

    def _computes_with(self, value: Any) -> bool:
        """Whether it is a Python number, which takes the tensor's dtype as it does in NumPy."""
        return isinstance(value, Real) and not isinstance(value, np.generic) and is_number(self.dtype)

    async def _operate(self, code: pb.Operator, x: Any, if_version: int | None = None) -> TensorType:
        if (stored := await operands.stored_ref(self._connection, x)) is not None:
            return await self._update(if_version, arithmetic=Update.Arithmetic(operator=code, tensor=stored))
        if self._computes_with(x) and not isinstance(x, bool):  # a Scalar would make an integer of True
            arithmetic = Update.Arithmetic(operator=code, scalar=requests.scalar(x))
            return await self._update(if_version, arithmetic=arithmetic)
        return await self._upload(x, if_version, operator=code)
