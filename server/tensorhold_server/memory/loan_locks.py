"""How the server knows that a loan has ended: the OS holds a file lock for as long as any process maps the memory.

A loan is a description of the slab's file, with a lock on a byte that stands for that loan. Once the server has
closed its own descriptor, the lock lasts exactly as long as some process holds or maps it, through fork and kill.

The kernel keeps a file's locks in a list, and walks it for every lock and every close. So once a file has many,
new views of it share descriptions: those of one large buffer, or those of up to 2 MiB of small ones.
"""

import itertools
import os
import threading
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from tensorhold._common.system import locks
from tensorhold_server.process.peers import Peer

NEIGHBOUR_BYTES = 2 << 20  # that one view may keep in use besides its own
_SMALL_VIEW = NEIGHBOUR_BYTES // 8
_MANY_LOCKS = 256  # on one file
_MOST_JOINABLE = 64  # each costs the server a descriptor

_bytes = itertools.count()
_mutex = threading.Lock()
_views: dict[int, deque["LoanLock"]] = {}  # for each file, the locks of views that were held when last asked
_joinable: dict[Hashable, "_Joinable"] = {}  # oldest first


@dataclass(eq=False, slots=True)
class LoanLock:
    file: int
    byte: int
    temporary: bool  # its borrower only copies, and then lets go
    key: Hashable = None  # in `_joinable`, while more views may join it
    held: bool = True  # when last asked
    borrowers: dict[Peer, float] = field(default_factory=dict)  # who was sent it, and when by time.monotonic()

    def is_held(self) -> bool:
        """Ask the OS. The caller must hold a buffer in the file, to keep it open. A joinable lock counts as held."""
        self.held = self.held and locks.is_held(self.file, self.byte, 1)
        return self.held


@dataclass(slots=True)
class _Joinable:
    lock: LoanLock
    fd: int
    lent: set[Hashable] = field(default_factory=set)
    nbytes: int = 0


def take(file: int, *, writable: bool, temporary: bool) -> tuple[LoanLock, int]:
    """A new lock, and the descriptor that holds it."""
    lock = LoanLock(file, next(_bytes), temporary)
    fd = os.open(f"/proc/self/fd/{file}", os.O_RDWR if writable else os.O_RDONLY)
    try:
        locks.share(fd, lock.byte, 1)
    except OSError:
        os.close(fd)
        raise
    return lock, fd


def take_for_view(file: int, sizes: Mapping[Hashable, int], *, writable: bool) -> tuple[LoanLock, int]:
    """As `take`, for a view of the buffers that have these sizes. The lock may be one that other views hold too."""
    with _mutex:
        views = _views.setdefault(file, deque())
        if len(views) >= _MANY_LOCKS // 2:
            _forget_ended(views, 2)
        if len(views) < _MANY_LOCKS:
            lock, fd = take(file, writable=writable, temporary=False)
            views.append(lock)
            return lock, fd
        small = sum(sizes.values()) <= _SMALL_VIEW
        key = (file, writable, None if small else frozenset(sizes))
        if key not in _joinable:
            if len(_joinable) == _MOST_JOINABLE:
                _seal(next(iter(_joinable)))
            lock, fd = take(file, writable=writable, temporary=False)
            lock.key, _joinable[key] = key, _Joinable(lock, fd)
            views.append(lock)
        joined = _joinable[key]
        try:
            fd = os.dup(joined.fd)
        except OSError:
            _seal(key)  # no buffer may be keeping its file open
            raise
        joined.nbytes += sum(nbytes for buffer, nbytes in sizes.items() if buffer not in joined.lent)
        joined.lent.update(sizes)
        if small and joined.nbytes > NEIGHBOUR_BYTES - _SMALL_VIEW:
            _seal(key)
        return joined.lock, fd


def settle(nbytes: int, loans: list[LoanLock]) -> None:
    """Let no more views join the loans of a buffer of that size, if it is large, so that `is_held` is exact.

    A small one is cheaper to copy than to ask about: a program that views and overwrites it in turn would
    otherwise have a lock for each view again.
    """
    if _joinable and nbytes > _SMALL_VIEW:
        with _mutex:
            for lock in loans:
                if lock.key:
                    _seal(lock.key)


def settle_all(*, even_busy_files: bool) -> None:
    """Let no more views join any lock. Unless `even_busy_files`, skip files with many locks, as `settle` explains."""
    with _mutex:
        for key, joined in list(_joinable.items()):
            views = _views[joined.lock.file]
            _forget_ended(views, _MANY_LOCKS // 16)
            if even_busy_files or len(views) < _MANY_LOCKS:
                _seal(key)


def _seal(key: Hashable) -> None:
    joined = _joinable.pop(key)
    joined.lock.key = None
    os.close(joined.fd)


def _forget_ended(views: deque[LoanLock], most_held: int) -> None:
    """Drop ended locks, oldest first, and stop once `most_held` have been found to be still held."""
    while views and most_held:
        if (lock := views.popleft()).is_held():
            views.append(lock)
            most_held -= 1
