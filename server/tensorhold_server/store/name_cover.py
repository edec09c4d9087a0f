"""A set of names in bounded memory. It never loses a name, and as it fills it comes to include others too."""

import itertools
import os
import string
from collections.abc import Iterable
from typing import NamedTuple

_MOST_ITEMS = 256
MOST_CHARACTERS = 8 << 10


class NameCover(NamedTuple):
    """Some names, and all that start with some prefixes."""

    names: frozenset[str] = frozenset()
    prefixes: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.names or self.prefixes)

    def has(self, name: str) -> bool:
        return name in self.names or name.startswith(self.prefixes)

    def union(self, names: Iterable[str], prefixes: Iterable[str] = ()) -> "NameCover":
        cover = NameCover(self.names.union(names), tuple({*self.prefixes, *prefixes}))
        while len(items := cover.names.union(cover.prefixes)) > _MOST_ITEMS or sum(map(len, items)) > MOST_CHARACTERS:
            cover = cover._coarser(sorted(items))
        return cover

    def _coarser(self, items: list[str]) -> "NameCover":
        """Replace the most alike half of the pairs of neighbours by what each pair has in common.

        A prefix drops its last digits, so that it also covers the numbered names that are yet to come.
        """
        common = sorted(map(os.path.commonprefix, itertools.pairwise(items)), key=len)
        merged = {prefix.rstrip(string.digits) for prefix in common[len(common) // 2 :]}
        prefixes: list[str] = []
        for prefix in sorted(merged.union(self.prefixes)):
            if not (prefixes and prefix.startswith(prefixes[-1])):
                prefixes.append(prefix)
        covering = tuple(prefixes)
        return NameCover(frozenset(name for name in self.names if not name.startswith(covering)), covering)


EVERY_NAME = NameCover(prefixes=("",))
