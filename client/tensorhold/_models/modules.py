"""A torch module's parameters and buffers: their names, and how views take their places."""

import operator
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorhold._common.errors import InvalidArgumentError, NotFoundError, quote

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_COMPILED = "_orig_mod"  # the child under which torch.compile keeps the module that it was given
_NAMES_SHOWN = 3


@dataclass(slots=True)
class _Weight:
    """One parameter or buffer. A tied one has several names, and stands in several places."""

    tensor: Any
    names: list[str] = field(default_factory=list)
    places: list[tuple[MutableMapping[str, Any], str]] = field(default_factory=list)
    in_checkpoints: bool = False  # False for a buffer that is not persistent, which the module's constructor computes

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, torch.nn.Parameter)

    @property
    def needs_value(self) -> bool:
        return self.in_checkpoints or self.tensor.is_meta


class Weights:
    """All of a module's parameters and buffers, under the names that they have outside any wrapper."""

    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InvalidArgumentError(f"a model is a torch.nn.Module, not a {type(module).__name__}")
        self._module, self._submodules = module, list(_walk(module, ""))
        weights: dict[int, _Weight] = {}
        for path, submodule in self._submodules:
            for table in (submodule._parameters, submodule._buffers):
                for key, tensor in table.items():
                    if tensor is not None:
                        weight = weights.get(id(tensor)) or weights.setdefault(id(tensor), _Weight(tensor))
                        weight.names.append(path + key)
                        weight.places.append((table, key))
                        weight.in_checkpoints |= key not in getattr(submodule, "_non_persistent_buffers_set", ())
        self._weights = list(weights.values())
        if not weights:
            raise InvalidArgumentError(f"this {type(module).__name__} has no parameters or buffers")
        if lazy := [weight.names[0] for weight in self._weights if torch.nn.parameter.is_lazy(weight.tensor)]:
            raise InvalidArgumentError(f"there is no shape yet for {_some(lazy)}. Run the module once first")
        self._spellings = self._possible_spellings()

    def by_name(self) -> dict[str, Any]:
        if blank := [weight.names[0] for weight in self._weights if weight.tensor.is_meta]:
            raise InvalidArgumentError(f"there are no values in {_some(blank)}, on the meta device")
        return {name: weight.tensor for weight in self._weights for name in weight.names}

    def stored_names(self, prefix: str) -> set[str]:
        """Every name that `attach` might look for."""
        return {prefix + name for spelling in self._spellings for names in spelling for name in names}

    def devices(self) -> set[Any]:
        """Where the parameters lie, or with none the buffers. It is empty for a skeleton on the meta device."""
        weights = [weight for weight in self._weights if weight.is_parameter] or self._weights
        return {weight.tensor.device for weight in weights if not weight.tensor.is_meta}

    def prepare(self, views: Mapping[str, Any], *, stay: bool) -> list[Any]:
        """What each weight is to become. With `stay`, those that have a device keep it. The module is not changed."""
        self._refuse_meta_attributes()
        spelling = min(self._spellings, key=lambda spelling: len(self._missing(spelling, views)))
        if missing := self._missing(spelling, views):
            raise NotFoundError(_why_missing(missing, bool(views)))
        tensors, home = [], next((view.device for view in views.values()), None)
        for weight, names in zip(self._weights, spelling, strict=True):
            found = {name: views[name] for name in names if name in views}
            value = _fitted(weight, found) if found else weight.tensor
            device = weight.tensor.device if stay and not weight.tensor.is_meta else value.device if found else home
            if device is not None and device != value.device:
                value = value.to(device)
            tensors.append(torch.nn.Parameter(value, requires_grad=False) if weight.is_parameter else value)
        return tensors

    def swap(self, tensors: list[Any]) -> None:
        """Put what `prepare` gave into the module."""
        changes = [
            (table, key, tensor)
            for weight, tensor in zip(self._weights, tensors, strict=True)
            for table, key in weight.places
        ]
        # In training mode BatchNorm would write to its views, and dropout would change the outputs.
        if any(submodule.training for _, submodule in self._submodules):
            self._module.eval()
        # This loop runs no bytecode and frees nothing, so neither Ctrl-C nor another thread can come halfway through.
        deque(map(operator.setitem, *zip(*changes, strict=True)), maxlen=0)

    def _possible_spellings(self) -> list[list[list[str]]]:
        """Each way that a checkpoint may name the weights, with their own names first.

        transformers keeps a model's trunk under `base_model_prefix` only if it has a head, and loads a checkpoint of
        either form into the other.
        """
        own = [weight.names for weight in self._weights]
        trunks = (getattr(each, "base_model_prefix", "") for path, each in self._submodules if not path)
        if not (trunk := next(filter(None, trunks), "")):
            return [own]
        if any(names[0].startswith(f"{trunk}.") for names in own):
            return [own, [[name.removeprefix(f"{trunk}.") for name in names] for names in own]]
        return [own, [[f"{trunk}.{name}" for name in names] for names in own]]

    def _missing(self, spelling: list[list[str]], views: Mapping[str, Any]) -> list[_Weight]:
        pairs, stored = zip(self._weights, spelling, strict=True), views.keys()
        return [weight for weight, names in pairs if stored.isdisjoint(names) and weight.needs_value]

    def _refuse_meta_attributes(self) -> None:
        """A tensor that is a plain attribute is never stored. A pre-hook may compute it anew, as pruning's does."""
        for path, submodule in self._submodules:
            for key, value in () if submodule._forward_pre_hooks else vars(submodule).items():
                if type(value) is torch.Tensor and value.is_meta:
                    raise InvalidArgumentError(
                        f"{quote(path + key)} is on the meta device, and is neither a parameter nor a buffer, so it "
                        "would have no value. Build the module under th.torch.meta_parameters()"
                    )


def _walk(module: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, module
    for key, child in module._modules.items():
        if child is not None:
            yield from _walk(child, path if key == _COMPILED or isinstance(module, _WRAPPERS) else f"{path}{key}.")


def _fitted(weight: _Weight, found: Mapping[str, Any]) -> Any:
    """The one value of a weight, from the views that were found under its names."""
    (name, view), *others = found.items()
    own = weight.tensor
    if view.shape != own.shape:
        raise InvalidArgumentError(f"{quote(name)} has shape {tuple(view.shape)}, and the module's {tuple(own.shape)}")
    for other_name, other in others:
        if not _same(view, other):
            raise InvalidArgumentError(
                f"the module ties {quote(name)} to {quote(other_name)}, and their stored values differ. "
                "Delete one of them, or build the module without the tie"
            )
    if view.dtype == own.dtype or (view.is_floating_point() and own.is_floating_point()):
        return view
    if weight.is_parameter or own.is_floating_point() or own.is_complex():
        raise InvalidArgumentError(f"{quote(name)} is {view.dtype}, and the module's is {own.dtype}")
    return view.to(own.dtype)  # a mask or a count, which was cast with the rest of a checkpoint


def _same(one: Any, other: Any) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    if one.data_ptr() == other.data_ptr():
        return True
    return bool(torch.equal(*(each.to(one.device).reshape(-1).view(torch.uint8) for each in (one, other))))


def _why_missing(missing: list[_Weight], found_some: bool) -> str:
    names = _some([weight.names[0] for weight in missing])
    if not found_some:
        return f"it has none of the module's names: {names}. See what store.list() has, and check the prefix"
    if any(weight.in_checkpoints for weight in missing):
        return f"it has no value for {names}"
    return (
        f"it has no value for {names}. Checkpoints leave out such buffers, and on the meta device they are not "
        "computed. Build the module under th.torch.meta_parameters(), or publish it with put_model"
    )


def _some(names: list[str]) -> str:
    shown = list(map(quote, names[:_NAMES_SHOWN]))
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")
