"""A torch module's parameters and buffers: their names, and how views take their places."""

import operator
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tensorhold._common.errors import InvalidArgumentError, NotFoundError, quote
from tensorhold._models import attributes, parameters

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_COMPILED = "_orig_mod"  # the child under which torch.compile keeps the module that it was given
_LAZY = torch.nn.parameter.UninitializedTensorMixin
_BATCH_COUNT = "num_batches_tracked"  # which older checkpoints lack, and torch then starts from 0
_NAMES_SHOWN = 3


@dataclass(slots=True)
class _Weight:
    """One parameter or buffer. A tied one has several names, and stands in several places."""

    tensor: Any
    is_parameter: bool
    in_checkpoints: bool  # False for a buffer that is not persistent, which the module's constructor computes
    names: list[str]
    places: list[tuple[Any, Any]]  # each a dict or a list, with the key in it

    @property
    def needs_value(self) -> bool:
        optional = not self.is_parameter and self.places[0][1] == _BATCH_COUNT
        return not optional and (self.in_checkpoints or self.tensor.is_meta)


class Weights:
    """All of a module's parameters and buffers, under the names that they have outside any wrapper."""

    def __init__(self, module: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InvalidArgumentError(f"a model is a torch.nn.Module, not a {type(module).__name__}")
        self._module, self._submodules = module, _walk(module, "", [])
        self._weights = _weights_of(self._submodules)
        if attributes.has_custom_state(self._submodules):
            self._refuse_other_state()
        if not self._weights:
            raise InvalidArgumentError(f"this {type(module).__name__} has no parameters or buffers")
        if lazy := [weight.names[0] for weight in self._weights if isinstance(weight.tensor, _LAZY)]:
            raise InvalidArgumentError(f"there is no shape yet for {_some(lazy)}. Run the module once first")
        self._spellings = self._possible_spellings()

    def by_name(self) -> dict[str, Any]:
        if blank := [weight.names[0] for weight in self._weights if weight.tensor.is_meta]:
            raise InvalidArgumentError(f"there are no values in {_some(blank)}, on the meta device")
        return {name: weight.tensor for weight in self._weights for name in weight.names}

    def computed_names(self) -> set[str]:
        """Those of the buffers that are not persistent."""
        return {name for weight in self._weights if not weight.in_checkpoints for name in weight.names}

    def stored_names(self, prefix: str) -> set[str]:
        """Every name that `attach` might look for."""
        return {prefix + name for spelling in self._spellings for names in spelling for name in names}

    def devices(self) -> set[Any]:
        """Where the parameters lie, or with none the buffers. It is empty for a skeleton on the meta device."""
        weights = [weight for weight in self._weights if weight.is_parameter] or self._weights
        return {weight.tensor.device for weight in weights if not weight.tensor.is_meta}

    def prepare(self, views: Mapping[str, Any], *, stay: bool) -> list[Any]:
        """What each weight is to become. With `stay`, those that have a device keep it. The module is not changed."""
        tensors, home = [], next((view.device for view in views.values()), None)
        kept, replaced = self._place_loose_tensors(), []
        for weight, names in zip(self._weights, self._spelling_in(views), strict=True):
            if found := list(filter(views.__contains__, names)):
                value = _fitted(weight, found, views)
                replaced.append(weight)
            elif weight.tensor.is_meta:  # a count of batches, since any other has been found missing
                value = torch.zeros_like(weight.tensor, device=home)
            else:
                value = kept[weight.names[0]] = weight.tensor
            if stay and not weight.tensor.is_meta:
                value = value.to(weight.tensor.device)
            elif not found:
                value = value.to(home)
            tensors.append(parameters.like(weight.tensor, value, requires_grad=False) if weight.is_parameter else value)
        if kept:
            _refuse_stale_views(kept, replaced)
        return tensors

    def swap(self, tensors: list[Any]) -> None:
        """Put what `prepare` gave into the module."""
        changes = [
            (table, key, tensor)
            for weight, tensor in zip(self._weights, tensors, strict=True)
            for table, key in weight.places
        ]
        # This loop runs no bytecode and frees nothing, so neither Ctrl-C nor another thread can come halfway through.
        deque(map(operator.setitem, *zip(*changes, strict=True)), maxlen=0)
        # In training mode BatchNorm would write to its views, and dropout would change the outputs.
        if any(submodule.training for _, submodule in self._submodules):
            self._module.eval()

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

    def _spelling_in(self, views: Mapping[str, Any]) -> list[list[str]]:
        """The first under which no value is missing."""
        failures, stored = [], views.keys()
        for spelling in self._spellings:
            pairs = zip(self._weights, spelling, strict=True)
            if not (missing := [weight for weight, names in pairs if stored.isdisjoint(names) and weight.needs_value]):
                return spelling
            failures.append(missing)
        raise NotFoundError(_why_missing(min(failures, key=len), bool(views)))

    def _refuse_other_state(self) -> None:
        """Only the module's own code can load what else it saves, such as a quantized layer's packed weights."""
        tensors = {id(weight.tensor) for weight in self._weights}
        names = {name for weight in self._weights for name in weight.names}
        state = self._module.state_dict(keep_vars=True).items()
        saved = (
            key.replace(f"{_COMPILED}.", "") for key, value in state if value is not None and id(value) not in tensors
        )
        if others := [name for name in saved if name not in names]:
            raise InvalidArgumentError(
                f"its state_dict has {_some(others)} besides parameters and buffers, and only those can be shared. "
                "Quantize it after attaching, or store its state_dict with put_tree and use load_state_dict"
            )

    def _place_loose_tensors(self) -> dict[str, Any]:
        """Where a weight stands in a plain attribute too, add that to its places. Returns the other tensors there."""
        if not (found := list(attributes.loose_tensors(self._submodules))):
            return {}
        weights, others = {id(weight.tensor): weight for weight in self._weights}, {}
        for loose in found:
            weight = weights.get(id(loose.tensor)) or weights.get(id(parameters.stand_in(loose.tensor)))
            if weight and loose.replaceable:
                weight.places.append((loose.holder, loose.key))
            elif weight:
                raise InvalidArgumentError(
                    f"{quote(loose.name)} is {quote(weight.names[0])} in a {type(loose.holder).__name__}, where it "
                    "would keep its old value. Use a list or a dict"
                )
            elif loose.recomputed:
                continue
            elif loose.tensor.is_meta:
                raise InvalidArgumentError(
                    f"{quote(loose.name)} is on the meta device, and is neither a parameter nor a buffer, so it "
                    "would have no value. Build the module under th.torch.meta_parameters(), or make it a buffer"
                )
            else:
                others[loose.name] = loose.tensor
        return others


def _walk(module: Any, path: str, found: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Add the module and all within it to `found`, each with what goes before the names of its weights."""
    found.append((path, module))
    for key, child in module._modules.items():
        if child is not None:
            _walk(child, path if key == _COMPILED or isinstance(module, _WRAPPERS) else f"{path}{key}.", found)
    return found


def _weights_of(modules: list[tuple[str, Any]]) -> list[_Weight]:
    weights: dict[int, _Weight] = {}
    for path, module in modules:
        for table, is_parameter in ((module._parameters, True), (module._buffers, False)):
            for key, tensor in table.items():
                if tensor is None:
                    continue
                persistent = is_parameter or key not in module._non_persistent_buffers_set
                if tied := weights.get(id(tensor)):
                    tied.in_checkpoints |= persistent
                    tied.names.append(path + key)
                    tied.places.append((table, key))
                else:
                    weights[id(tensor)] = _Weight(tensor, is_parameter, persistent, [path + key], [(table, key)])
    return list(weights.values())


def _refuse_stale_views(kept: Mapping[str, Any], replaced: list[_Weight]) -> None:
    """A tensor that gets no stored value must not be a view of one that does."""
    storages = {weight.tensor.untyped_storage() for weight in replaced if weight.tensor.layout is torch.strided}
    for name, tensor in kept.items():
        if tensor.layout is torch.strided and (
            (storage := tensor.untyped_storage()) in storages or storage in parameters.replaced_storages
        ):
            raise InvalidArgumentError(
                f"{quote(name)} is a view of a parameter or a buffer, and is not stored, so it would keep the old "
                "values. Take the view in forward(), or make it a buffer and publish the module with put_model"
            )


def _fitted(weight: _Weight, found: list[str], views: Mapping[str, Any]) -> Any:
    """The one value of a weight, from the views of those of its names that were `found`."""
    view, own = views[name := found[0]], weight.tensor
    if view.shape != own.shape:
        raise InvalidArgumentError(f"{quote(name)} has shape {tuple(view.shape)}, and the module's {tuple(own.shape)}")
    for other in found[1:]:
        if not _same(view, views[other]):
            raise InvalidArgumentError(
                f"the module ties {quote(name)} to {quote(other)}, and their stored values differ. "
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
