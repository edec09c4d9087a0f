"""What a group's version needs to know of the names that have gone, in bounded memory.

The names under a prefix lie together in sorted order. So if a name goes from a group that still has members, one of
its two neighbours is a member too. Each neighbour gets a *mark*: the length of the prefix that they shared, and the
commit's version. A group's version is the highest among its members and their marks of at least the prefix's length.
A name needs no marks once it is written or deleted itself, since that gives all of its groups a later version.

A group that is a list of names has no such order, so the latest deletions are also remembered by name.

After a crash, some of the names that were lost may be known only by a prefix. Every group that could have had such a
name counts as changed.
"""

import bisect
import os
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import NotRequired, TypeAlias, TypedDict

from sortedcontainers import SortedList

from tensorhold_server.store.name_cover import NameCover

_REMEMBERED = 1024  # names
_MOST_LOST_PREFIXES = 256

_Marks: TypeAlias = tuple[tuple[int, int], ...]  # (length, version); the longer, the older


class SavedDeletions(TypedDict):
    """It can pass through JSON."""

    marks: Mapping[str, Iterable[Iterable[int]]]
    latest: Mapping[str, int]
    forgotten: int
    lost: NotRequired[Mapping[str, int]]


class Deletions:
    def __init__(self, names: "SortedList[str]") -> None:
        self._names = names  # that exist
        self._marks: dict[str, _Marks] = {}
        self._latest: OrderedDict[str, int] = OrderedDict()
        self._forgotten = 0  # the version of the last deletion that is not among those
        self._lost: dict[str, int] = {}  # prefixes, each with the version at which any name under it may have gone

    def last_under(self, prefix: str, members: Iterable[str]) -> int:
        """The version of the last deletion under the prefix, unless a member has been written since."""
        marks = filter(None, map(self._marks.get, members)) if self._marks else ()
        last = max((version for each in marks for length, version in each if length >= len(prefix)), default=0)
        for lost, version in self._lost.items():
            if version > last and (lost.startswith(prefix) or prefix.startswith(lost)):
                last = version
        return last

    def last_of(self, name: str) -> int:
        """The latest version at which a name that does not exist may have gone."""
        lost = (version for prefix, version in self._lost.items() if name.startswith(prefix))
        return max([self._latest.get(name, self._forgotten), *lost])

    def record(self, version: int, written: Collection[str], deleted: list[str]) -> None:
        """Note a commit, once the sorted names show it. `written` may include the deleted names."""
        if self._marks:
            for name in written:
                self._marks.pop(name, None)
        if deleted:
            deleted = sorted(deleted)
            self._mark_neighbours(version, written, deleted)
            self._remember(version, deleted)

    def record_lost(self, version: int, lost: NameCover) -> None:
        """Note names that may have existed before a crash. One that exists now was saved by a later write."""
        self.record(version, (), [name for name in lost.names if name not in self._names])
        self._lost = {prefix: at for prefix, at in self._lost.items() if not prefix.startswith(lost.prefixes)}
        self._lost |= dict.fromkeys(lost.prefixes, version)
        if len(self._lost) > _MOST_LOST_PREFIXES:
            self._lost = {"": version}

    @property
    def last(self) -> int:
        """The version of the last deletion of any name."""
        return max([next(reversed(self._latest.values()), self._forgotten), *self._lost.values()])

    def save(self) -> SavedDeletions:
        return SavedDeletions(
            marks=self._marks.copy(), latest=dict(self._latest), forgotten=self._forgotten, lost=self._lost.copy()
        )

    def restore(self, saved: SavedDeletions, version: int) -> None:
        """A name that was saved with marks and is not there now counts as deleted at this version."""
        self._marks = {name: tuple((n, v) for n, v in marks) for name, marks in saved["marks"].items()}
        self._latest = OrderedDict(sorted(saved["latest"].items(), key=lambda item: (item[1], item[0])))
        self._forgotten, self._lost = saved["forgotten"], dict(saved.get("lost", {}))
        missing = [name for name in self._marks if name not in self._names]
        self.record(version, set(missing), missing)

    def _mark_neighbours(self, version: int, written: Collection[str], deleted: list[str]) -> None:
        """Of a run of names that went from between the same neighbours, the two at its ends share most with them."""
        start = 0
        while start < len(deleted):
            before = next(self._names.irange(maximum=deleted[start], reverse=True), None)
            after = next(self._names.irange(minimum=deleted[start]), None)
            end = len(deleted) if after is None else bisect.bisect(deleted, after, start)
            for neighbour, name in ((before, deleted[start]), (after, deleted[end - 1])):
                if neighbour is not None and neighbour not in written:
                    length = len(os.path.commonprefix((neighbour, name)))  # noqa: RUF071 (they are not paths)
                    longer = [mark for mark in self._marks.get(neighbour, ()) if mark[0] > length]
                    self._marks[neighbour] = (*longer, (length, version))
            start = end

    def _remember(self, version: int, deleted: list[str]) -> None:
        latest = self._latest
        for name in deleted[-_REMEMBERED - 1 :]:  # one too many, so that `_forgotten` stands for the rest
            latest[name] = version
            latest.move_to_end(name)
        while len(latest) > _REMEMBERED:
            self._forgotten = latest.popitem(last=False)[1]
