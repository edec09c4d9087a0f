"""The part of a Store that keeps nested values."""

from functools import partial
from typing import Any

from tensorhold._api.elements import TensorType
from tensorhold._api.store.base import StoreBase
from tensorhold._arrays.kinds import Kind
from tensorhold._calls import requests, uploads, views
from tensorhold._calls.results import Snapshot
from tensorhold._common.errors import attempt
from tensorhold._drivers.effects import Offload
from tensorhold._drivers.methods import operation
from tensorhold._models import trees


class TreeOperations(StoreBase[TensorType]):
    @operation
    async def put_tree(self, /, prefix: str, tree: Any, **options: Any) -> int:
        """Replace all under a prefix that ends in "/" by a nested value, at one version, which is returned.

        A tree is dicts with string or integer keys, lists and tuples, of arrays, numbers, strings and None. Each array
        becomes a tensor named after its path. The options are `put_many`'s `if_version`, `device`, `live`, `ttl`,
        `owned`, `persist` and `metadata`, and a `dtype` for the arrays of floats. That leaves out those with no
        axes, such as an optimizer's step.
        """
        with attempt("put the tree", requests.text(prefix, "a prefix")):
            arrays = await Offload(partial(trees.flatten, tree))
            scalars = {name for name, array in arrays.items() if getattr(array, "shape", None) == ()}
            return await uploads.replace_prefix(self._connection, "tree", prefix, arrays, scalars, **options)

    @operation
    async def get_tree(
        self,
        prefix: str,
        kind: Kind = "numpy",
        *,
        view: bool = False,
        device: Any = None,
        newer_than: int | None = None,
        timeout: float | None = None,
        with_version: bool = False,
    ) -> Any:
        """What `put_tree` stored, as it was at one moment. Its arrays are writable copies, or with `view` views.

        With `newer_than`, first wait up to `timeout` for a later version. `with_version` gives `(tree, version)`.
        """
        request = requests.download(requests.text(prefix, "a prefix"), wait=requests.wait_if_asked(newer_than, timeout))
        with attempt("get the tree", prefix):
            arrays = Snapshot(
                *await views.views(self._connection, request, kind, device, None if view else True), prefix
            )
            tree = await Offload(partial(trees.unflatten, arrays, prefix))
        return (tree, arrays.version) if with_version else tree
