"""What a torch module holds besides its parameters and buffers."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

_EVERY_MODULES = frozenset(vars(torch.nn.Module()))
_SEARCHED = (torch.Tensor, list, tuple, dict)
_COMMONEST = frozenset({bool, int, float, str, type(None)})  # ruled out first, since isinstance is slow to say no
_SAVING_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")


class LooseTensor(NamedTuple):
    """A tensor that is a plain attribute, or lies in the lists, tuples and dicts of one."""

    tensor: Any
    name: str
    holder: Any
    key: Any
    recomputed: bool  # whether a pre-hook may compute it anew for each pass, as pruning's does

    @property
    def replaceable(self) -> bool:
        return type(self.holder) in (list, dict, OrderedDict)


def loose_tensors(modules: Sequence[tuple[str, Any]]) -> Iterator[LooseTensor]:
    """`modules` each come with what goes before the names of their attributes."""
    seen: set[int] = set()
    for path, module in modules:
        attributes = vars(module)
        for key in attributes.keys() - _EVERY_MODULES:
            if type(value := attributes[key]) in _COMMONEST or not isinstance(value, _SEARCHED):
                continue
            if isinstance(value, torch.Tensor):
                yield LooseTensor(value, path + key, attributes, key, bool(module._forward_pre_hooks))
            elif not _COMMONEST.issuperset(map(type, _values(value))):
                yield from _within(value, path + key, seen)


def _within(container: Any, name: str, seen: set[int]) -> Iterator[LooseTensor]:
    pending = [(container, name)]
    while pending:
        holder, name = pending.pop()
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        if not any(issubclass(kind, _SEARCHED) for kind in set(map(type, _values(holder)))):
            continue  # so that a vocabulary is not walked in Python
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, torch.Tensor):
                yield LooseTensor(value, f"{name}[{key}]", holder, key, False)
            elif isinstance(value, _SEARCHED):
                pending.append((value, f"{name}[{key}]"))


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def has_custom_state(modules: Sequence[tuple[str, Any]]) -> bool:
    """Whether state_dict() might give more than parameters and buffers. This is far quicker than calling it."""
    kinds = {type(module) for _, module in modules}
    return any(module._state_dict_hooks for _, module in modules) or any(
        getattr(kind, method) is not getattr(torch.nn.Module, method) for kind in kinds for method in _SAVING_METHODS
    )
