"""Kernel: a compiled function that checks each call against its signature."""

import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Generic, Self, TypeAlias, TypeVar

import numpy as np

from tensorhold._calls import requests
from tensorhold._calls.handle import Handle
from tensorhold._calls.requests import ShapeLike
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol import launches, wire
from tensorhold._drivers.methods import operation
from tensorhold._transport.connection import Connection, calling
from tensorhold._user_kernels import events
from tensorhold._user_kernels.events import EventOperations
from tensorhold._user_kernels.signature import (
    Local,
    Parameter,
    Pointer,
    parameter_message,
    parse_parameter,
    scalar_bytes,
)
from tensorhold.v1 import kernel_pb2 as pb

EventType = TypeVar("EventType", bound=EventOperations)
_Passed: TypeAlias = list[tuple[int, Pointer, Handle]]  # each tensor, with its parameter and that one's position


class KernelOperations(Generic[EventType]):
    _event_type: type[EventType]

    def __init__(self, connection: Connection, source: str, name: str, signature: Iterable[Any]) -> None:
        self._connection = connection
        with attempt("compile", requests.text(name)):
            self._signature, self._message = _definition(source, name, signature)
        self._lists: frozenset[int] = frozenset()  # the positions of the parameters that take lists

    async def _compile(self) -> Self:
        self._lists = frozenset((await self._connection.call("Launch", pb.LaunchRequest(kernel=self._message))).lists)
        return self

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, {list(self._signature)})"

    @property
    def name(self) -> str:
        """The name of its function."""
        return self._message.name

    @property
    def source(self) -> str:
        """Its source code, as it was given."""
        return self._message.source

    @property
    def signature(self) -> tuple[Parameter, ...]:
        """Its parameters, with each scalar as a NumPy dtype."""
        return self._signature

    @operation
    async def __call__(
        self,
        *arguments: Any,
        global_size: ShapeLike,
        local_size: ShapeLike | None = None,
        offset: ShapeLike | None = None,
        after: EventOperations | Iterable[EventOperations] | None = None,
    ) -> EventType:
        """Start a launch, and return at once. Sizes count work items, in up to three dimensions.

        It runs after this Store's earlier launches and after the events in `after`, and fails if one of those
        events did. The Store's next other call waits for it, and raises its error unless `wait` already has.
        """
        with attempt("launch", self.name):
            request, passed = self._request(arguments, global_size, local_size, offset)
            try:
                _check_tensors(request, passed)
            except InvalidArgumentError:  # the handles may only be out of date
                for *_, tensor in passed:
                    await tensor._look_up()
                _check_tensors(request, passed)
            work = partial(self._launch, request, [tensor for *_, tensor in passed])
            events.submit(self._connection, event := self._event_type(self.name), work, _events(after))
            return event

    @requests.builder
    def _request(
        self, arguments: Sequence[Any], items: ShapeLike, group: ShapeLike | None, offset: ShapeLike | None
    ) -> tuple[pb.LaunchRequest, _Passed]:
        request = pb.LaunchRequest(
            kernel=self._message,
            global_size=_sizes("global_size", items),
            local_size=_sizes("local_size", group),
            offset=_sizes("offset", offset),
        )
        launches.check_range(request)
        passed: _Passed = []
        for position, (parameter, value) in enumerate(zip(self._signature, self._completed(arguments), strict=True)):
            if isinstance(parameter, Pointer):
                is_list = isinstance(value, list | tuple)
                tensors = [self._tensor(position, each) for each in (value if is_list else [value])]
                launches.check_listing(position, position in self._lists, is_list)
                passed += [(position, parameter, tensor) for tensor in tensors]
                if is_list:
                    request.arguments.add(list={"tensors": [tensor._ref() for tensor in tensors]})
                else:
                    request.arguments.add(tensor=value._ref())
            elif isinstance(parameter, np.dtype):
                request.arguments.add(scalar=scalar_bytes(position, parameter, value))
            elif isinstance(value, Local):
                request.arguments.add(local_bytes=value.nbytes)
            else:
                raise InvalidArgumentError(
                    f"parameter {position + 1} takes a th.Local(nbytes), not a {type(value).__name__}"
                )
        launches.check_count(len(passed))
        return request, passed

    def _completed(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, with the signature's `Local` sizes filled in if the call left them out."""
        values = list(arguments)
        if len(values) < len(self._signature):
            for position, parameter in enumerate(self._signature):
                if isinstance(parameter, Local):
                    values.insert(position, parameter)
        if len(values) != len(self._signature):
            needed = sum(not isinstance(parameter, Local) for parameter in self._signature)
            raise InvalidArgumentError(
                f"it takes {needed} arguments, not {len(arguments)}: its signature is {list(self._signature)}"
            )
        return values

    def _tensor(self, position: int, value: Any) -> Handle:
        if not isinstance(value, Handle):
            raise InvalidArgumentError(
                f"parameter {position + 1} takes a stored Tensor, not a {type(value).__name__}. store.put makes one"
            )
        ours, theirs = self._connection, value._connection
        same_instance = ours.server.instance and ours.server.instance == theirs.server.instance
        if ours.endpoint.address != theirs.endpoint.address and not same_instance:
            raise InvalidArgumentError(f"the tensor for parameter {position + 1} is on another server")
        return value

    async def _launch(self, request: pb.LaunchRequest, tensors: Sequence[Handle]) -> float:
        """Returns the seconds that the kernel ran. Holding the handles keeps nameless tensors alive until then."""
        launch = calling(wire.METHODS["Launch"], request)
        response: pb.LaunchResponse = await self._connection.attempt(launch, repeatable=False)
        infos = {info.name: info for info in response.tensors}
        for tensor in tensors:
            if info := infos.get(tensor._cached.info.name):
                tensor._cached.see(info)
        return response.elapsed_seconds


@requests.builder
def _definition(source: str, name: str, signature: Iterable[Any]) -> tuple[tuple[Parameter, ...], pb.Kernel]:
    if isinstance(signature, str) or not isinstance(signature, Iterable):
        raise InvalidArgumentError("a signature is a list, such as [th.InOut('float32'), 'int64']")
    parameters = tuple(map(parse_parameter, signature))
    source = requests.text(source, "a kernel's source")
    message = pb.Kernel(source=source, name=name, parameters=map(parameter_message, parameters))
    launches.check_kernel(message)
    return parameters, message


def _sizes(label: str, sizes: ShapeLike | None) -> list[int]:
    if sizes is None:
        return []
    counts = [operator.index(size) for size in (sizes if isinstance(sizes, Iterable) else (sizes,))]
    if any(count < 0 for count in counts):
        raise InvalidArgumentError(f"{label} cannot be negative, as {sizes} is")
    return counts


def _check_tensors(request: pb.LaunchRequest, passed: _Passed) -> None:
    for position, parameter, tensor in passed:
        launches.check_dtype(position, parameter.dtype, tensor._cached.info.name, tensor.dtype)
    launches.check_devices({tensor.device for *_, tensor in passed}, request.offset)


def _events(after: EventOperations | Iterable[EventOperations] | None) -> list[EventOperations]:
    found = [] if after is None else list(after) if isinstance(after, Iterable) else [after]
    if not all(isinstance(event, EventOperations) for event in found):
        raise InvalidArgumentError("after= takes the events of earlier launches")
    return found
