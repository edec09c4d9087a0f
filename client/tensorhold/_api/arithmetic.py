"""The part of a Tensor that does arithmetic: in place as one commit, and otherwise as its NumPy array would."""

import operator
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from tensorhold._api.elements import Elements
from tensorhold._api.handle import Handle
from tensorhold._arrays.sources import as_numpy
from tensorhold._calls import edits as _edits
from tensorhold._calls import operands as _operands
from tensorhold._calls import requests as _requests
from tensorhold._common.errors import InvalidArgumentError, VersionConflictError, attempt
from tensorhold._common.tensor.dtypes import Array, is_number
from tensorhold._common.tensor.spec import Spec
from tensorhold.v1 import store_pb2 as pb

Operation: TypeAlias = Callable[[Any, Any], Any]
Changed = TypeVar("Changed", bound="Arithmetic")

_EDIT_TRIES = 100


def _unary(operation: Callable[[Array], Any]) -> Callable[["Arithmetic"], Any]:
    return lambda self: operation(self.copy_to_host())


def _binary(operation: Operation) -> Callable[["Arithmetic", Any], Any]:
    return lambda self, x: operation(self.copy_to_host(), np.asarray(x) if isinstance(x, Handle) else x)


def _reflected(operation: Operation) -> Callable[["Arithmetic", Any], Any]:
    return lambda self, x: operation(x, self.copy_to_host())


def _in_place(operation: Operation, code: pb.Operator | None = None) -> Callable[[Changed, Any], Changed]:
    """`code` names the operation to the server, if it has it."""

    def method(self: Changed, x: Any) -> Changed:
        return self._operate(code, x) if code and is_number(self.dtype) else self._operate_in_an_edit(operation, x)

    return method


class Arithmetic(Elements):
    __slots__ = ()

    def fill_(self, value: Any, *, if_version: int | None = None) -> Self:
        """Set every element."""
        if not self._computes_with(value):
            return self.assign_(..., value, if_version=if_version)
        return self._update(if_version, fill=_requests.scalar(value))

    def scale_(self, factor: float, *, if_version: int | None = None) -> Self:
        """`t *= factor`, for a number."""
        return self._update(if_version, scale=_requests.scalar(factor))

    def add_(self, x: Any, *, alpha: float = 1, index: Any = None, if_version: int | None = None) -> Self:
        """`t[index] += alpha * x`, for a number, an array or another Tensor. Repeated rows add up."""
        where, times = None if index is None else self._index("add to", index), _requests.scalar(alpha)
        if (stored := _operands.stored_ref(self._connection, x)) is not None:
            return self._update(if_version, add=pb.UpdateRequest.Add(tensor=stored, alpha=times, index=where))
        if self._computes_with(x):
            add = pb.UpdateRequest.Add(scalar=_requests.scalar(x), alpha=times, index=where)
            return self._update(if_version, add=add)
        return self._upload(x, if_version, index=where, add=times)

    def update_(self, rate: float = 1, *, zero_diff: bool = False, if_version: int | None = None) -> Self:
        """`t -= rate * t.diff`. `zero_diff` clears the diff in the same commit, so that no gradient is lost."""
        return self._update(
            if_version, step=pb.UpdateRequest.Step(rate=_requests.scalar(rate), zero_diff=bool(zero_diff))
        )

    # Every operator has a form in place. Without one, Python would rebind `t` to an array and leave the store alone.
    __iadd__ = _in_place(operator.iadd, pb.OPERATOR_ADD)
    __isub__ = _in_place(operator.isub, pb.OPERATOR_SUBTRACT)
    __imul__ = _in_place(operator.imul, pb.OPERATOR_MULTIPLY)
    __itruediv__ = _in_place(operator.itruediv, pb.OPERATOR_DIVIDE)
    __ifloordiv__, __imod__ = _in_place(operator.ifloordiv), _in_place(operator.imod)
    __ipow__, __imatmul__ = _in_place(operator.ipow), _in_place(operator.imatmul)
    __iand__, __ior__, __ixor__ = _in_place(operator.iand), _in_place(operator.ior), _in_place(operator.ixor)
    __ilshift__, __irshift__ = _in_place(operator.ilshift), _in_place(operator.irshift)

    __add__, __radd__ = _binary(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _binary(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod), _reflected(operator.mod)
    __divmod__, __rdivmod__ = _binary(divmod), _reflected(divmod)
    __pow__, __rpow__ = _binary(operator.pow), _reflected(operator.pow)
    __matmul__, __rmatmul__ = _binary(operator.matmul), _reflected(operator.matmul)
    __and__, __rand__ = _binary(operator.and_), _reflected(operator.and_)
    __or__, __ror__ = _binary(operator.or_), _reflected(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor), _reflected(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift), _reflected(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift), _reflected(operator.rshift)

    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)

    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __hash__ = object.__hash__

    def _update(self, if_version: int | None, **op: Any) -> Self:
        return self._change("Update", pb.UpdateRequest(tensor=self._ref(if_version), **op))

    def _computes_with(self, value: Any) -> bool:
        """Whether it is a Python number, which takes the tensor's dtype as it does in NumPy."""
        return isinstance(value, Real) and not isinstance(value, np.generic) and is_number(self.dtype)

    def _operate(self, code: pb.Operator, x: Any) -> Self:
        if (stored := _operands.stored_ref(self._connection, x)) is not None:
            return self._update(None, arithmetic=pb.UpdateRequest.Arithmetic(operator=code, tensor=stored))
        if self._computes_with(x) and not isinstance(x, bool):  # a Scalar would make an integer of True
            return self._update(None, arithmetic=pb.UpdateRequest.Arithmetic(operator=code, scalar=_requests.scalar(x)))
        return self._upload(x, None, operator=code)

    def _operate_in_an_edit(self, operation: Operation, x: Any) -> Self:
        """For what the server does not compute. If another write comes between, it is done again."""
        with attempt("write to", self._latest.info.name):
            for _ in range(_EDIT_TRIES):
                editing = _edits.edit(self._connection, self._ref(), "numpy", True, self._seen)
                with suppress(VersionConflictError):
                    with editing as storage:
                        _apply(operation, storage, self._spec, _matched(x, self._spec))
                    return self
            raise VersionConflictError(f"other writes came between its read and its write {_EDIT_TRIES} times")


def _matched(x: Any, spec: Spec) -> Any:
    """The operand for NumPy. As on the server, a Tensor whose letters the spec all has is matched by letter."""
    if type(x) in (bool, int, float, complex, str, bytes):
        return x
    array = as_numpy(x)
    own = x._spec.layout if isinstance(x, Handle) else None
    if not (own and spec.layout and set(own.axes) <= set(spec.layout.axes)):
        return array
    places = [spec.layout.axes.index(letter) for letter in own.axes]
    padded = array.reshape(array.shape + (1,) * (len(spec.shape) - array.ndim))
    return np.moveaxis(padded, range(array.ndim), places)


def _apply(operation: Operation, storage: Array, spec: Spec, x: Any) -> None:
    """Run an operator in place on the logical elements of a tensor's storage."""
    try:
        if (axis := spec.split_axis) is None:
            operation(storage, x)
            return
        blocks = np.moveaxis(storage, -1, axis + 1)
        padded = blocks.reshape(*spec.shape[:axis], blocks.shape[axis] * storage.shape[-1], *spec.shape[axis + 1 :])
        operation(padded[tuple(map(slice, spec.shape))], x)
        blocks[...] = padded.reshape(blocks.shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"it is {spec}, and NumPy refuses the operation: {error}") from None
