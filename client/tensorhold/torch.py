"""PyTorch modules, published once and attached to by any number of processes.

th.torch.put_model(store, "gpt2/", model)
th.torch.attach_model(store, "gpt2/", skeleton)

With an AsyncStore, both are awaited.
"""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from tensorhold._api.blocking.store import Store
from tensorhold._api.store.base import StoreBase
from tensorhold._calls import requests, uploads, views
from tensorhold._calls.results import Snapshot
from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold._drivers import aio
from tensorhold._drivers.effects import Offload, Operation
from tensorhold._models import parameters
from tensorhold._models.modules import Weights

if TYPE_CHECKING:
    from tensorhold._api.aio import AsyncStore

__all__ = ["attach_model", "meta_parameters", "put_model"]


@overload
def put_model(store: Store, prefix: str, module: Any, **options: Any) -> int: ...
@overload
def put_model(store: "AsyncStore", prefix: str, module: Any, **options: Any) -> Coroutine[Any, Any, int]: ...
def put_model(store: StoreBase[Any], prefix: str, module: Any, **options: Any) -> Any:
    """Replace all under a prefix that ends in "/" by the module's parameters and buffers. Returns the version.

    Buffers that are not persistent go too, and tied tensors take memory once. The options are `put_many`'s
    `if_version`, `device`, `live`, `ttl`, `owned`, `persist` and `metadata`, and a `dtype` for the floats.
    That leaves out buffers that are not persistent, such as a rotary embedding's frequencies.
    """

    async def put() -> int:
        with attempt("put the model", requests.text(prefix, "a prefix")):
            weights = Weights(module)
            tensors, uncast = weights.by_name(), weights.computed_names()
            return await uploads.replace_prefix(store._connection, "model", prefix, tensors, uncast, **options)

    return _drive(store, put)


@overload
def attach_model(
    store: Store,
    prefix: str,
    module: Any,
    *,
    device: Any = None,
    newer_than: int | None = None,
    timeout: float | None = None,
) -> int: ...
@overload
def attach_model(
    store: "AsyncStore",
    prefix: str,
    module: Any,
    *,
    device: Any = None,
    newer_than: int | None = None,
    timeout: float | None = None,
) -> Coroutine[Any, Any, int]: ...
def attach_model(
    store: StoreBase[Any],
    prefix: str,
    module: Any,
    *,
    device: Any = None,
    newer_than: int | None = None,
    timeout: float | None = None,
) -> Any:
    """Make the module's parameters and buffers views of one version, which is returned, and put it in eval mode.

    It changes all of the module or none of it. Ties are kept, and stored tensors that the module lacks are passed
    over. The module goes to `device`, or else stays where it is; one on the meta device goes where the tensors lie.
    With `newer_than`, first wait up to `timeout` for a later version than that.
    """

    async def attach() -> int:
        request = requests.download(requests.text(prefix, "a prefix"), wait=requests.wait_if_asked(newer_than, timeout))
        with attempt("attach to", prefix):
            weights = Weights(module)
            homes = weights.devices() if device is None else set()
            place = _where_to_view(homes) if homes else device
            found = await views.views(store._connection, request, "torch", place, None, weights.stored_names(prefix))
            # On another thread, since it may have to compare or copy large tensors.
            weights.swap(await Offload(partial(weights.prepare, Snapshot(*found, prefix), stay=bool(homes))))
        return found.version

    return _drive(store, attach)


@contextmanager
def meta_parameters() -> Iterator[None]:
    """In this block, modules are built with their parameters on the meta device, and with real buffers.

    Use it in place of `torch.device("meta")` for a model that computes buffers which its checkpoint lacks.
    """
    with parameters.on_meta():
        yield


def _where_to_view(homes: set[Any]) -> Any:
    """The store lends only host and CUDA memory, so a module elsewhere, or on several devices, copies from the host."""
    home, *others = homes
    return home if home.type == "cuda" and not others else "cpu"


def _drive(store: object, operation: Callable[[], Operation[int]]) -> Any:
    """Run it as the store runs its own methods: now, or when the result is awaited."""

    async def awaited() -> int:
        return await aio.run(operation())

    if not isinstance(store, StoreBase):
        raise InvalidArgumentError(f"the first argument is a Store or an AsyncStore, not a {type(store).__name__}")
    return store._run(operation()) if isinstance(store, Store) else awaited()
