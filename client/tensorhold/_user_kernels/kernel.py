"""Kernel: a compiled function that checks each call against its signature."""

import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensorhold._api.tensor import Tensor
from tensorhold._calls import requests as _requests
from tensorhold._calls.requests import ShapeLike
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._common.protocol import launches, wire
from tensorhold._transport.connection import Connection, unary
from tensorhold._user_kernels import events
from tensorhold._user_kernels.events import Event
from tensorhold._user_kernels.signature import (
    Local,
    Parameter,
    Pointer,
    parameter_message,
    parse_parameter,
    scalar_bytes,
)
from tensorhold.v1 import kernel_pb2 as pb

_Passed: TypeAlias = list[tuple[int, Pointer, Tensor]]  # each tensor, with its parameter and that one's position


class Kernel:
    """A user's kernel, from `Store.kernel`. Like its Store, it is thread-safe and survives fork and pickling."""

    def __init__(self, connection: Connection, source: str, name: str, signature: Iterable[Any]) -> None:
        self._connection = connection
        with attempt("compile", _requests.text(name)):
            self._signature, self._message = _definition(source, name, signature)
        self._lists = frozenset(connection.call("Launch", pb.LaunchRequest(kernel=self._message)).lists)

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, {list(self._signature)})"

    @property
    def name(self) -> str:
        """Of its function."""
        return self._message.name

    @property
    def source(self) -> str:
        """As it was given."""
        return self._message.source

    @property
    def signature(self) -> tuple[Parameter, ...]:
        """Its parameters, with each scalar as a NumPy dtype."""
        return self._signature

    def __call__(
        self,
        *arguments: Any,
        global_size: ShapeLike,
        local_size: ShapeLike | None = None,
        offset: ShapeLike | None = None,
        after: Event | Iterable[Event] | None = None,
    ) -> Event:
        """Start a launch, and return at once. Sizes count work items, in up to three dimensions.

        It runs after this Store's earlier launches and after the events in `after`, and fails if one of those
        events did. The Store's next other call waits for it, and raises its error unless `wait` already has.
        """
        with attempt("launch", self.name):
            request, passed = self._request(arguments, global_size, local_size, offset)
            try:
                _check_tensors(request, passed)
            except InvalidArgumentError:  # the handles may only be out of date
                _check_tensors(request, [(at, parameter, tensor.refresh()) for at, parameter, tensor in passed])
            work = partial(self._launch, request, [tensor for *_, tensor in passed])
            return events.submit(self._connection, self.name, work, _events(after))

    @_requests.builder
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
        """With the signature's own local sizes, unless the call gives its own."""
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

    def _tensor(self, position: int, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            raise InvalidArgumentError(
                f"parameter {position + 1} takes a stored Tensor, not a {type(value).__name__}. store.put makes one"
            )
        ours, theirs = self._connection, value._connection
        same_instance = ours.server.instance and ours.server.instance == theirs.server.instance
        if ours.endpoint.address != theirs.endpoint.address and not same_instance:
            raise InvalidArgumentError(f"the tensor for parameter {position + 1} is on another server")
        return value

    def _launch(self, request: pb.LaunchRequest, tensors: Sequence[Tensor]) -> float:
        """Holding the handles keeps nameless tensors alive."""
        response: pb.LaunchResponse = self._connection.attempt(
            lambda transport: unary(transport, wire.METHODS["Launch"], request), repeatable=False
        )
        infos = {info.name: info for info in response.tensors}
        for tensor in tensors:
            if info := infos.get(tensor._latest.info.name):
                tensor._seen(info)
        return response.elapsed_seconds


@_requests.builder
def _definition(source: str, name: str, signature: Iterable[Any]) -> tuple[tuple[Parameter, ...], pb.Kernel]:
    if isinstance(signature, str) or not isinstance(signature, Iterable):
        raise InvalidArgumentError("a signature is a list, such as [th.InOut('float32'), 'int64']")
    parameters = tuple(map(parse_parameter, signature))
    source = _requests.text(source, "a kernel's source")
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
        launches.check_dtype(position, parameter.dtype, tensor._latest.info.name, tensor.dtype)
    launches.check_devices({tensor.device for *_, tensor in passed}, request.offset)


def _events(after: Event | Iterable[Event] | None) -> list[Event]:
    found = [] if after is None else list(after) if isinstance(after, Iterable) else [after]
    if not all(isinstance(event, Event) for event in found):
        raise InvalidArgumentError("after= takes the events of earlier launches")
    return found
