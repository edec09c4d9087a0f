"""Turns the operations of a class into blocking or asyncio methods, and tells type checkers which they are."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from tensorhold._drivers import blocking
from tensorhold._drivers.effects import Operation, Result

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned", covariant=True)

_operations: set[Callable[..., Any]] = set()


class Blocking:
    """In a subclass, each inherited `@operation` returns its result."""

    __slots__ = ()

    _run, _enter = staticmethod(blocking.run), staticmethod(blocking.entered)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _drive(cls, _blocking_method)


class Asynchronous:
    """In a subclass, each inherited `@operation` is a coroutine for asyncio."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _drive(cls, _asyncio_method)


class Driven(Protocol[Arguments, Returned]):
    """The type of an `@operation`. On the class that defines it, it is still the bare operation, to be awaited."""

    @overload
    def __get__(self, instance: None, owner: Any, /) -> Callable[..., Operation[Returned]]: ...
    @overload
    def __get__(self, instance: Blocking, owner: Any, /) -> Callable[Arguments, Returned]: ...
    @overload
    def __get__(self, instance: Asynchronous, owner: Any, /) -> Callable[Arguments, Coroutine[Any, Any, Returned]]: ...


def operation(method: Callable[Concatenate[Any, Arguments], Operation[Result]]) -> Driven[Arguments, Result]:
    """Marks a public method that both clients have."""
    _operations.add(method)
    return method


def _drive(cls: type, make: Callable[[Callable[..., Operation[Any]]], Callable[..., Any]]) -> None:
    for name in dir(cls):
        if callable(member := getattr(cls, name, None)) and member in _operations:
            method = functools.wraps(member)(make(member))
            method.__qualname__ = f"{cls.__qualname__}.{name}"
            setattr(cls, name, method)


def _blocking_method(define: Callable[..., Operation[Any]]) -> Callable[..., Any]:
    return lambda self, /, *arguments, **options: self._run(define(self, *arguments, **options))


def _asyncio_method(define: Callable[..., Operation[Any]]) -> Callable[..., Any]:
    from tensorhold._drivers import aio

    async def method(*arguments: Any, **options: Any) -> Any:
        return await aio.run(define(*arguments, **options))

    return method
