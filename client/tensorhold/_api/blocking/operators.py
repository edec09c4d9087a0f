"""Python's operators on a blocking Tensor: in place as one commit, and otherwise as on its NumPy array."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from tensorhold._api.elements import TensorType
from tensorhold._api.tensor import TensorOperations
from tensorhold._arrays.sources import as_numpy
from tensorhold._calls.handle import Handle
from tensorhold._common.errors import InvalidArgumentError, VersionConflictError, attempt
from tensorhold._common.tensor.dtypes import Array, is_number
from tensorhold._common.tensor.spec import Spec
from tensorhold._drivers.methods import Blocking
from tensorhold.v1 import store_pb2 as pb

Operator: TypeAlias = Callable[[Any, Any], Any]
Changed = TypeVar("Changed", bound="Operators[Any]")

_EDIT_TRIES = 100


def _unary(operation: Callable[[Array], Any]) -> Callable[["Operators[Any]"], Any]:
    return lambda self: operation(self.copy_to_host())


def _binary(operation: Operator) -> Callable[["Operators[Any]", Any], Any]:
    return lambda self, x: operation(self.copy_to_host(), np.asarray(x) if isinstance(x, Handle) else x)


def _reflected(operation: Operator) -> Callable[["Operators[Any]", Any], Any]:
    return lambda self, x: operation(x, self.copy_to_host())


def _in_place(operation: Operator, code: pb.Operator | None = None) -> Callable[[Changed, Any], Changed]:
    """`code` names the operation to the server, if it has it."""

    def method(self: Changed, x: Any) -> Changed:
        if not (code and is_number(self.dtype)):
            return self._operate_in_an_edit(operation, x)
        self._run(self._operate(code, x))
        return self

    return method


class Operators(TensorOperations[TensorType], Blocking):
    __slots__ = ()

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

    def _operate_in_an_edit(self, operation: Operator, x: Any) -> Self:
        """Apply an operator that the server lacks in an edit, and try again if another write comes between."""
        with attempt("write to", self._cached.info.name):
            for _ in range(_EDIT_TRIES):
                editing = self._enter(self._editing("numpy", True, None))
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


def _apply(operation: Operator, storage: Array, spec: Spec, x: Any) -> None:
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
