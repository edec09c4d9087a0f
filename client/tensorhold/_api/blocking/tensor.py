"""The blocking Tensor."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tensorhold._api.blocking import dlpack
from tensorhold._api.blocking.operators import Operators
from tensorhold._api.elements import AtOperations
from tensorhold._arrays.kinds import Kind
from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.dtypes import Array
from tensorhold._drivers.methods import Blocking


class At(AtOperations, Blocking):
    def __setitem__(self, position: Any, value: Any) -> None:
        self.assign_(position, value)


class Tensor(Operators["Tensor"]):
    """A handle on a name. Operations act on the name's current value; attributes come from the last reply.

    Only assignment, `+=` and its kin, `copy_from_host`, `edit` and the methods that end in `_` change the tensor.
    Each is one atomic commit. `if_version` makes a write a compare-and-swap, and guards a read.
    """

    __slots__ = ()

    @property
    def diff(self) -> "Tensor":
        """The gradient: a Tensor of the same spec and version, all zeros until it is written."""
        return self._diff()

    @diff.setter
    def diff(self, array: Any) -> None:
        # `t.diff += x` ends by assigning the diff to itself, when the change has been made already.
        if not (isinstance(array, Tensor) and array._cached is self._cached and array._is_diff):
            self.diff.copy_from_host(array)

    @property
    def at(self) -> At:
        """One element, to read or write: `at[n, c, h, w]` or `at[c, h, w]`, in that order in any layout."""
        return At(self)

    def edit(
        self, kind: Kind = "numpy", *, keep: bool = True, if_version: int | None = None
    ) -> AbstractContextManager[Any]:
        """`with t.edit() as a:` gives a writable array of the storage, which is committed on a clean exit.

        That raises VersionConflictError if someone else wrote meanwhile: for a live tensor, to an element that the
        edit changed. `keep=False` starts from zeros.
        """
        return self._enter(self._editing(kind, keep, if_version))

    def __setitem__(self, index: Any, values: Any) -> None:
        self.assign_(index, values)

    def __iter__(self) -> Any:
        return iter(self.copy_to_host())  # of one version, which a read for each row would not be

    def __contains__(self, value: object) -> bool:
        return value in self.copy_to_host()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("np.asarray(t) makes a copy: t.view() does not")
        return np.asarray(self.copy_to_host(), dtype)

    def __bool__(self) -> bool:
        return bool(self._run(self._single()))

    def __int__(self) -> int:
        return int(self._run(self._single()))

    def __float__(self) -> float:
        return float(self._run(self._single()))

    def __complex__(self) -> complex:
        return complex(self._run(self._single()))

    def __index__(self) -> int:
        return self._run(self._single()).__index__()

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        return dlpack.export(self, self.view, sys._getframe(1), copy, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device(self, sys._getframe(1))
