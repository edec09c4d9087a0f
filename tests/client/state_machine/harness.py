"""A real server beside the models of what it should hold."""

import itertools
from collections import Counter

import numpy as np
import pytest

import tensorhold as th
from tests.client.state_machine.model import Model
from tests.servers import eventually, nothing_is_pinned

QUOTA = 32 << 20
BALLAST = "ballast"
PREFIXES = ["", "p", "p/", "p/q/", "r/"]


def assert_same(found, expected):
    """NumPy's own assertion is slow, so it only words the failure."""
    if found.dtype != expected.dtype or not np.array_equal(found, expected):
        np.testing.assert_array_equal(found, expected, strict=True)


class Harness:
    """Each example has a prefix and a model of its own. Its tensors stay, so that one restart checks many examples."""

    def __init__(self, server, store, device):
        self.server, self.store, self.device = server, store, device
        self.lends = device == "cpu" and store.transport == "local"  # whether a view is the tensor's own memory
        self.counts = Counter()
        self._models = {}  # by prefix, oldest first
        self._numbers = itertools.count()
        self._ballast = 0
        self._version = store.info().version

    def begin(self):
        """The prefix and the model of a new example, which finds most of the quota free."""
        self.leave_room(None)
        self.drop_views()
        while sum(model.held() for model in self._models.values()) > QUOTA // 8:
            self.store.delete_many(oldest := next(iter(self._models)))
            del self._models[oldest]
        self._version = self.store.info().version
        root = f"{next(self._numbers)}/"
        self._models[root] = Model([root + prefix for prefix in PREFIXES])
        return root, self._models[root]

    def leave_room(self, nbytes):
        """Fill the store but for that many bytes, or with None, stop filling it."""
        self.store.delete(BALLAST, missing_ok=True)
        self._ballast = 0
        if nbytes is not None:
            self._ballast = self._free() - nbytes
            self.store.create(BALLAST, self._ballast, "uint8", persist=False)
        self._version = self.store.info().version

    def drop_views(self):
        for model in self._models.values():
            model.views.clear()
        eventually(lambda: nothing_is_pinned(self.store))

    def write(self, model, changes, call, error=None):
        """Make a call that should commit these changes, or else raise `error`. It may lack room if they do not fit."""
        room = self._free() + model.used()
        try:
            self.refused(error, call) if error else call()
        except th.OutOfMemoryError as shortage:
            assert model.used_during(changes) > room, f"it fits, and yet: {shortage}"  # noqa: PT017
            self.counts["a refusal for memory"] += 1
            return
        if changes and not error:
            assert model.used_after(changes) <= room, "the store took more than its quota"
            self.committed(model, changes, self.store.info().version)

    def committed(self, model, changes, version):
        assert version > self._version, "a commit took no new version"
        self._version = version
        model.commit(changes, version)

    def refused(self, error, call):
        """That it changed nothing is for the next `check` to see."""
        with pytest.raises(error):
            call()
        self.counts[error.__name__] += 1

    def restart(self, *, crash):
        if crash:
            self.server.kill()
        else:
            assert self.server.stop() == 0, self.server.log
        self.server.start()
        self.counts["a crash" if crash else "a clean stop"] += 1
        if any(model.stranded_views() for model in self._models.values()):
            self.refused(th.FailedPreconditionError, self.store.info)  # which tells of them, once
        self._ballast, before, self._version = 0, self._version, self.store.info().version
        assert self._version >= before, "the store's version went back"
        for model in self._models.values():
            self._lose_unsaved(model, crash, before)
        for model in self._models.values():
            self.check(model)
        assert len(self.store) == sum(len(model.values) for model in self._models.values())

    def check(self, model):
        for prefix in model.groups:
            self._check_group(model, prefix)
        for view in model.views:
            assert_same(view.array, view.expected.storage)
        info = self.store.info()
        held = self._ballast + sum(each.held() for each in self._models.values())
        assert info.devices[self.device].held == held, f"{info.devices[self.device]}, and the model holds {held}"
        assert info.version == self._version, "there was a commit that nobody asked for"

    def _check_group(self, model, prefix):
        found, version = self.store.view_many(prefix, copy=True), model.group_version(prefix)
        assert [prefix + key for key in found] == model.members(prefix), f"{prefix!r} has {list(found)}"
        assert found.version == version, f"{prefix!r} is at version {found.version}, and not {version}"
        if prefix in self._models:
            for key, info in found.infos.items():
                self._check_value(model.values[info.name], info, found[key])

    def _check_value(self, value, info, storage):
        expected = value.version, value.data.layout, value.live, bool(value.diff)
        assert (info.version, info.layout, info.live, info.has_diff) == expected, f"{info} is not {expected}"
        assert_same(storage, value.data.storage)
        if value.diff:
            assert_same(self.store[info.name].diff.copy_to_host(), value.diff.array)

    def _free(self):
        return QUOTA - self._ballast - sum(model.used() for model in self._models.values())

    def _lose_unsaved(self, model, crash, before):
        stranded = model.stranded_views()
        model.views = [view for view in model.views if view not in stranded]
        unsaved = [name for name, value in model.values.items() if not value.saved]
        model.replace(dict.fromkeys(unsaved))
        self.counts["an unsaved value lost"] += len(unsaved)
        for view in model.views:
            view.lent &= view.live  # the rest is the old server's memory
        for prefix, group in model.groups.items():
            lost_some = any(name.startswith(prefix) for name in unsaved)
            if model.members(prefix) and (lost_some or (crash and group.had_unsaved)):
                version = self.store.get_many(prefix).version
                # After a crash, a group may advance for an unsaved member that had gone already.
                assert before < version <= self._version or (version == group.last_change and not lost_some), (
                    f"{prefix!r} is at version {version}, and was {group}"
                )
                group.last_change = version
            group.had_unsaved &= crash
