"""What each panel of the page shows. A method gives the variables of the template that has its name."""

import base64
import io
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

from tensorhold._api import words
from tensorhold._api.blocking.store import Store
from tensorhold._api.blocking.tensor import Tensor
from tensorhold._calls.results import TensorInfo, parse_info
from tensorhold._cli import grid, samples
from tensorhold._cli.ui.catalog import Catalog
from tensorhold._common.errors import InvalidArgumentError, NotFoundError
from tensorhold._common.sizes import ceil_div

Query: TypeAlias = Mapping[str, str]
Variables: TypeAlias = dict[str, Any]

PAGE_ROWS = 50
_BINS = 48
_PICTURE_PIXELS = 1024
_MOST_ROWS = 50  # of prefixes, and of holders


class Panels:
    NAMES = ("status", "names", "tensor", "devices", "usage", "holders", "commits", "cluster")

    def __init__(self, store: Store, prompt_store: Store) -> None:
        """`prompt_store` has a short timeout. It makes the small calls, one of which precedes each large one."""
        self._store, self._prompt_store, self._catalog = store, prompt_store, Catalog(store)
        self._lookups = ThreadPoolExecutor(8)  # so that a distant server costs a few round trips, and not one a row
        self._read_once = lru_cache(8)(self._read)  # or each letter of a search would reduce the chosen tensor again

    def stamp(self, panel: str, query: Query) -> str:
        """For the panels that are costly to make: a text that is the same while they are. Otherwise it is empty."""
        if panel in ("names", "commits"):
            return str(self._catalog.revision)
        if panel == "tensor" and (info := self._info(query.get("name", ""))) and not (info.live or info.ttl):
            return str(info.version)
        return ""

    def status(self, query: Query) -> Variables:
        return {"server": self._prompt_store.info()}

    def devices(self, query: Query) -> Variables:
        return self.status(query)

    def names(self, query: Query) -> Variables:
        prefix, search, is_loaded = query.get("prefix", ""), query.get("search", "").strip(), self._catalog.revision > 0
        folders, tensors = self._catalog.listing(prefix, search)
        total = len(folders) + len(tensors)
        pages = max(ceil_div(total, PAGE_ROWS), 1)
        page = min(max(_number(query.get("page", "")), 1), pages)
        start, stop = (page - 1) * PAGE_ROWS, page * PAGE_ROWS
        shown = tensors[max(start - len(folders), 0) : max(stop - len(folders), 0)]
        return {
            "is_loaded": is_loaded,
            "prefix": prefix,
            "search": search,
            "folders": folders[start:stop],
            "tensors": list(filter(None, self._lookups.map(self._info, shown))),
            "rows": (start + 1, min(stop, total), total),
            "page": page,
            "pages": pages,
        }

    def tensor(self, query: Query) -> Variables:
        if not (name := query.get("name")):
            return {"info": None}
        info = self._describe(name)
        look, picture = (self._read if info.live else self._read_once)(name, bool(query.get("diff")), info.version)
        return {
            "info": info,
            "facts": words.tensor_facts(info, self._store._connection),
            "look": look,
            "picture": picture,
        }

    def usage(self, query: Query) -> Variables:
        entries = self._answering_store().usage(prefix := query.get("prefix", ""))
        return {"prefix": prefix, "entries": entries[:_MOST_ROWS], "rest": entries[_MOST_ROWS:]}

    def holders(self, query: Query) -> Variables:
        holders = self._answering_store().holders()
        return {"holders": holders[:_MOST_ROWS], "rest": holders[_MOST_ROWS:]}

    def commits(self, query: Query) -> Variables:
        return {"commits": self._catalog.commits()}

    def cluster(self, query: Query) -> Variables:
        return {"cluster": self._answering_store().cluster()}

    def _read(self, name: str, diff: bool, version: int) -> tuple[samples.Look, tuple[str, str] | None]:
        """`version` is only for the cache's key."""
        tensor = self._store[name].diff if diff else self._store[name]
        return samples.look_at(tensor, _BINS), _picture(tensor)

    def _answering_store(self) -> Store:
        self._prompt_store.info()
        return self._store

    def _describe(self, name: str) -> TensorInfo:
        return parse_info(self._prompt_store[name]._cached.info)

    def _info(self, name: str) -> TensorInfo | None:
        with suppress(NotFoundError):  # It was deleted just now, which the catalog is about to learn.
            return self._describe(name)
        return None


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 12 else 0


def _picture(tensor: Tensor) -> tuple[str, str] | None:
    """A PNG as a URL, and what it shows in words. None for a tensor that has no planes of real numbers."""
    try:
        image, caption = grid.picture(tensor, _PICTURE_PIXELS)
    except InvalidArgumentError:
        return None
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", caption
