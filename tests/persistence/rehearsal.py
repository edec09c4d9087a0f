"""Running a server on a watched directory, and restarting from what a crash at each instant could have left."""

import os
import random
import threading
from collections import Counter
from contextlib import closing
from operator import itemgetter
from typing import NamedTuple

import tensorhold as th
from tests.persistence.file_operations import intercept, kind_of
from tests.persistence.in_process import restored, serving
from tests.persistence.power import Disk, Pending, lay_out
from tests.persistence.workload import Workload, differences, is_among, observe

SIDES = (9, 20)  # in miniature, either side of the size that gets a file to itself


class LostWriteError(AssertionError):
    pass


class Instant(NamedTuple):
    """Just before a file operation, or just after a "return"."""

    operation: str
    pending: Pending
    oldest: int  # the first and last of the model's states that a restart may find
    newest: int


class Rehearsal:
    def __init__(self, tmp_path, monkeypatch, seed=0, sync="always", forgotten=None):
        """The `forgotten` kind of sync has no effect."""
        self.chance, self.workload = random.Random(seed), Workload(seed, SIDES)
        self.states, self.oldest, self.instants = [{}], 0, []
        self.seen, self.before_operation = Counter(), lambda operation: None
        self.folder, self._image, self._sync, self._forgotten = tmp_path / "data", tmp_path / "image", sync, forgotten
        self._device, self._lock, self._tried = None, threading.RLock(), set()
        for name in ("fsync", "fdatasync"):  # only the model's idea of a sync matters
            monkeypatch.setattr(os, name, lambda fd: None)
        intercept(self.folder, self._before, monkeypatch.setattr)

    def serve(self, pending, work):
        """Start from that directory, do the work, and stop."""
        self.instants = []
        lay_out(self.folder, {})
        with closing(device := Disk(self.folder, pending)):
            self._device = device
            try:
                with serving(self.folder, self._sync) as (self.store, self.disk):
                    found = observe(self.store)
                    assert is_among(found, self.states[self.oldest :])
                    self.states.append(found)
                    self._all_is_durable()
                    work()
                self.oldest = len(self.states) - 1
            finally:
                self._note("return")
                self._device = None

    def write(self, *kinds):
        write = self.workload.next(before := self.states[-1], kinds)
        self.states.append(write.outcome(before))
        self.states[-1] = write.run(self.store, before)
        self.seen[write.kind] += 1
        if self._sync == "always":
            self._all_is_durable()

    def flush(self):
        self.store.flush()
        self._all_is_durable()

    def cut_power(self, instants):
        """At each: once losing all that was not synced, and once a random part of it."""
        for instant in instants:
            for choose in (itemgetter(0), self.chance.choice):
                self._check(instant, instant.pending.after_power_cut(choose).contents())

    def rewind(self, states, instant):
        """Forget the writes that had not begun."""
        self.states, self.oldest = states[instant.oldest : instant.newest + 1], 0
        self._tried.clear()

    def _all_is_durable(self):
        self.oldest = len(self.states) - 1
        self._note("return")

    def _note(self, operation):
        with self._lock:  # a checkpoint may be under way on another thread
            self.seen[operation] += 1
            self.instants.append(Instant(operation, self._device.look(), self.oldest, len(self.states) - 1))

    def _before(self, operation, file):
        if self._device is None:
            return
        described = f"{operation} {kind_of(file)}"
        try:
            self.before_operation(described)
        except OSError:
            if operation == "sync":
                self._device.fail_sync(file)
            raise
        with self._lock:
            self._note(described)
            if operation == "sync" and described != self._forgotten:
                self._device.sync(file)

    def _check(self, instant, contents):
        contents = {
            name: content
            for name, content in contents.items()
            if kind_of(name) not in ("reserve", "version", "unsaved")
        }
        if (key := (frozenset(contents.items()), instant.oldest)) in self._tried:
            return
        self._tried.add(key)
        self.seen["image"] += 1
        lay_out(self._image, contents)
        try:
            with restored(self._image) as store:
                found = observe(store)
        except th.FailedPreconditionError as error:
            raise LostWriteError(f"at {instant.operation}: {error}") from error
        if not is_among(found, allowed := self.states[instant.oldest : instant.newest + 1]):
            raise LostWriteError(f"at {instant.operation}: {[differences(found, each) for each in allowed]}")
