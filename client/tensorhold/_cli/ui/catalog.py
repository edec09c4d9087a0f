"""The store's names and latest commits, kept up to date by one watch. A search costs the server nothing."""

import itertools
import threading
import time
from collections import Counter, deque
from typing import NamedTuple

from sortedcontainers import SortedSet

from tensorhold._api.blocking.store import Store
from tensorhold._calls.results import Commit
from tensorhold._common.errors import TensorholdError
from tensorhold._common.system.threads import start_daemon

_COMMITS_KEPT = 100
_NAMES_KEPT = 4  # of those that a commit changed, and of those that it deleted
_RETRY_SECONDS = 1.0


class SeenCommit(NamedTuple):
    time: float
    version: int
    changed: list[str]  # the first few
    deleted: list[str]
    changed_count: int
    deleted_count: int
    lost: bool


class PrefixContents(NamedTuple):
    folders: list[tuple[str, int]]  # each prefix, and how many names it has
    tensors: list[str]


class Catalog:
    def __init__(self, store: Store) -> None:
        self.revision = 0  # it rises with every change, and is 0 until the names have come
        self._store = store
        self._lock = threading.Lock()
        self._names: SortedSet[str] = SortedSet()
        self._commits: deque[SeenCommit] = deque(maxlen=_COMMITS_KEPT)
        start_daemon("tensorhold catalog", self._follow)

    def commits(self) -> list[SeenCommit]:
        """The newest first."""
        with self._lock:
            return list(self._commits)

    def listing(self, prefix: str, search: str) -> PrefixContents:
        """What lies just under the prefix. With a search, all the names under it that have each word, in any case."""
        with self._lock:
            names = list(itertools.takewhile(lambda name: name.startswith(prefix), self._names.irange(prefix)))
        if words := set(search.casefold().split()):
            for word in words:
                names = [name for name in names if word in name.casefold()]
            return PrefixContents([], names)
        ends = [name.find("/", len(prefix)) + 1 for name in names]
        folders = Counter(name[:end] for name, end in zip(names, ends, strict=True) if end)
        return PrefixContents(list(folders.items()), [name for name, end in zip(names, ends, strict=True) if not end])

    def _follow(self) -> None:
        while True:
            try:
                self._follow_until_commits_are_lost()
            except TensorholdError:  # The page's own calls meet the same error, and show it.
                time.sleep(_RETRY_SECONDS)

    def _follow_until_commits_are_lost(self) -> None:
        """After a loss, or a restart of the server, deletions are unknown. So the names must be fetched again."""
        with self._store.watch("", since=0) as watch:  # its first event has every name
            for place, commit in enumerate(watch):
                with self._lock:
                    if place:
                        self._commits.appendleft(_abridged(commit))
                    else:
                        self._names.clear()
                    self._names.difference_update(commit.deleted)
                    self._names.update(commit.changed)
                    self.revision += 1
                if place and commit.lost:
                    return


def _abridged(commit: Commit) -> SeenCommit:
    changed, deleted = commit.changed, commit.deleted
    some = changed[:_NAMES_KEPT], deleted[:_NAMES_KEPT]
    return SeenCommit(time.time(), commit.version, *some, len(changed), len(deleted), commit.lost)
