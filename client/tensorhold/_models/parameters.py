"""Parameters that take the place of others, and the hook that puts them on the meta device as a module is built."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.weak import WeakTensorKeyDictionary

_stand_ins = WeakTensorKeyDictionary()  # one for each parameter, which keeps ties
replaced_storages: WeakSet[Any] = WeakSet()  # of the parameters that have stand-ins


class _Switch(threading.local):
    on = False


_switch = _Switch()


def like(parameter: Any, data: Any, *, requires_grad: bool) -> Any:
    """A parameter over `data`, with the class and the attributes of this one."""
    if not issubclass(kind := type(parameter), torch.nn.Parameter):  # then its class says how its data is stored
        return torch.nn.Parameter(data, requires_grad)
    new = torch.Tensor._make_subclass(kind, data, requires_grad)  # a subclass's constructor may take anything
    new.__dict__ = parameter.__dict__
    return new


def stand_in(tensor: Any) -> Any:
    """What a module was given in place of this tensor, or else the tensor."""
    return _stand_ins.get(tensor, tensor)


@contextmanager
def on_meta() -> Iterator[None]:
    """Modules that this thread builds meanwhile get stand-ins on the meta device for their parameters."""
    before, _switch.on = _switch.on, True
    try:
        yield
    finally:
        _switch.on = before


def _to_meta(module: Any, name: str, parameter: Any) -> Any:
    if not _switch.on or parameter.is_meta or torch.nn.parameter.is_lazy(parameter):
        return None
    if parameter.layout is torch.strided:
        replaced_storages.add(parameter.untyped_storage())
    blank = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    return _stand_ins.setdefault(parameter, like(parameter, blank, requires_grad=parameter.requires_grad))


# Once and for good, since torch's table of hooks must not change while any thread builds a module.
torch.nn.modules.module.register_module_parameter_registration_hook(_to_meta)
