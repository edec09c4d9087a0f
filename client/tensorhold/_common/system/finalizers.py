"""Clean-up that Ctrl-C cannot cut short.

CPython runs a signal handler, which may raise, only where a Python function begins, where a loop jumps back, and just
after a call returns. So a `finally` block, a `__del__` method and a `weakref.finalize` can each be stopped before they
have done anything. Iterators that call C functions, driven from C, pass none of those places.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, starmap
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


def step(function: Callable[..., Item], *arguments: Any) -> Iterator[Item]:
    """A call of a C function, which is made when the iterator is advanced.

    No interrupt can come between the call and the assignment in `(fd,) = step(os.dup, 1)`, and lose the result.
    """
    return starmap(function, (arguments,))


class Finalizer:
    """Runs its steps once: when it is called, or else when the last reference to it goes.

    A step is a lazy iterator of C calls, such as `map(os.close, fds)`, which closes what the list holds by then. So a
    resource can have its owner before it exists.
    """

    __slots__ = ("__del__",)  # a slot, so that each instance supplies a C callable in place of a method

    def __init__(self, *steps: Iterable[object]) -> None:
        self.__del__: Callable[[], object] = partial(deque, chain(*steps), 0)

    def __call__(self) -> None:
        self.__del__()


class WeakSet(Generic[Item]):
    """Unlike `weakref.WeakSet`, it runs no Python when a member goes, so it swallows no interrupt."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[Item]] = set()

    def __iter__(self) -> Iterator[Item]:
        return (item for reference in list(self._references) if (item := reference()) is not None)

    def add(self, item: Item) -> None:
        self._references.add(weakref.ref(item, self._references.discard))
