"""Rules that give names new values or take them away, singly and in groups."""

from dataclasses import replace
from functools import partial

from hypothesis import strategies as st

import tensorhold as th
from tests import oracle
from tests.client.state_machine.harness import PREFIXES
from tests.client.state_machine.model import Part, Value
from tests.client.state_machine.steps import (
    DTYPES,
    KEYS,
    LAYOUTS,
    LIFETIMES,
    RARELY,
    SEEDS,
    SHAPES,
    Steps,
    rule,
    whole_numbers,
)

FOLDERS = ["", "p/", "p/q/", "r/"]


class NameRules(Steps):
    @rule(needs_a_tensor=False, data=st.data(), shape=SHAPES, layout=LAYOUTS, live=st.booleans(), life=LIFETIMES)
    def create(self, data, shape, layout, live, life):
        self.create_zeros(self.any_name(data), shape, layout, live, life)

    @rule(needs_a_tensor=False, data=st.data(), shape=SHAPES, layout=LAYOUTS, dtype=DTYPES, live=RARELY, life=LIFETIMES)
    def put(self, data, shape, layout, dtype, live, life):
        name, array = self.any_name(data), whole_numbers(shape, dtype, data.draw(SEEDS))
        put = partial(self.store.put, name, array, layout=layout[:4], store_as=layout, live=live, **life)
        self.guarded(data, name, {name: Value(Part(array, layout), None, live, not life)}, put)

    @rule(data=st.data(), diff=RARELY, live=RARELY, life=LIFETIMES)
    def put_a_stored_tensor(self, data, diff, live, life):
        (source, tensor, _), name = self.pick(data, diff), self.any_name(data)
        value = self.model.values[source]
        part = value.part(diff).clone() if live or value.live else value.part(diff)
        put = partial(self.store.put, name, tensor, live=live, **life)
        self.guarded(data, name, {name: Value(part, None, live, not life)}, put)

    @rule(data=st.data(), rename=st.booleans(), life=LIFETIMES)
    def copy(self, data, rename, life):
        source, name = self.pick(data)[0], self.any_name(data)
        value = self.model.values[source]
        if rename:
            self.guarded(data, name, {source: None, name: value}, partial(self.store.rename, source, name))
            return
        if not value.live:
            value = replace(value, saved=not life)
        elif name != source:
            value = Value(*(part.clone() for part in value.parts), saved=not life)
        self.guarded(data, name, {name: value}, partial(self.store.copy, source, name, **life))

    @rule(needs_a_tensor=False, data=st.data())
    def delete(self, data):
        if (name := self.any_name(data)) in self.model.values:
            self.guarded(data, name, {name: None}, partial(self.store.delete, name))
        else:
            self.harness.refused(th.NotFoundError, lambda: self.store.delete(name))

    @rule(needs_a_tensor=False, data=st.data(), shape=SHAPES, overwritten=st.booleans())
    def expire(self, data, shape, overwritten):
        """Nothing here depends on whether the value expires before the next call, or after."""
        name, array = self.any_name(data), whole_numbers(shape, "float32", 0)
        self.harness.leave_room(None)
        version = self.store.put(name, array, ttl=0.01).version
        self.harness.committed(self.model, {name: Value(Part(array, "NCHW"), saved=False)}, version)
        if overwritten:
            version = self.store.put(name, array, layout="NCHW").version
            self.harness.committed(self.model, {name: Value(Part(array, "NCHW"))}, version)
            name = "witness"  # once it has gone, the first value's time has passed too
            version = self.store.put(name, 0, ttl=0.01).version
        with self.store.watch(name, since=version) as commits:
            expiry = next(commits)
        assert expiry.deleted == [name], expiry
        self.harness.committed(self.model, {name: None}, expiry.version)

    # Groups

    @rule(needs_a_tensor=False, data=st.data(), shape=SHAPES, tied=RARELY, replace=st.booleans(), life=LIFETIMES)
    def put_many(self, data, shape, tied, replace, life):
        folder = data.draw(st.sampled_from(FOLDERS))
        keys = data.draw(st.sets(st.sampled_from([key for key in KEYS if key.startswith(folder)]), min_size=1))
        parts = [Part(whole_numbers(shape, "float32", seed), "NHWC") for seed in range(len(keys))]
        tied = tied and parts[0].array.size
        values = {self.root + key: Value(parts[0 if tied else n], saved=not life) for n, key in enumerate(sorted(keys))}
        prefix = self.root + folder
        arrays = {name.removeprefix(prefix): value.data.array for name, value in values.items()}
        put = partial(self.store.put_many, arrays, prefix=prefix, replace=replace, layout="NHWC", **life)
        self.group_guarded(data, prefix, dict.fromkeys(self.model.members(prefix) if replace else ()) | values, put)

    @rule(data=st.data(), folder=st.sampled_from(FOLDERS[1:]))
    def delete_many(self, data, folder):
        prefix = self.root + folder
        changes = dict.fromkeys(self.model.members(prefix))
        self.group_guarded(data, prefix, changes, partial(self.store.delete_many, prefix))

    @rule(data=st.data())
    def wait_for_a_group(self, data):
        prefix = self.root + data.draw(st.sampled_from(PREFIXES))
        get = partial(self.store.get_many, prefix)
        version, stale = self.model.group_version(prefix), self.model.stale_group_version(prefix)
        assert get(if_version=version).version == version
        self.harness.refused(th.VersionConflictError, lambda: get(if_version=stale))
        self.harness.refused(th.DeadlineError, lambda: get(newer_than=version, timeout=0))
        if version:
            assert get(newer_than=version - 1, timeout=0).version == version

    # New forms

    @rule(data=st.data(), layout=LAYOUTS, dtype=DTYPES, into=st.booleans(), life=LIFETIMES)
    def reorder(self, data, layout, dtype, into, life):
        name, tensor, _ = self.pick(data)
        value = self.model.values[name]
        parts = [part.becoming(oracle.cast(part.ordered_as(layout), dtype), layout) for part in value.parts]
        if into:
            name, part = self.any_name(data), parts[0].clone() if value.live else parts[0]
            reorder = partial(tensor.reorder, layout, dtype=dtype, into=name, **life)
            self.guarded(data, name, {name: Value(part, saved=not life)}, reorder)
        else:
            self.transform(name, parts, lambda: tensor.reorder_(layout, dtype=dtype))

    @rule(data=st.data(), shape=SHAPES)
    def resize(self, data, shape):
        name, tensor, _ = self.pick(data)
        parts = []
        for part in self.model.values[name].parts:
            (array := part.array.copy()).resize(shape, refcheck=False)
            is_blocked = part.layout != part.letters
            shrinks = array.size < part.array.size and self.model.is_private(part) and not self.model.values[name].live
            stays = not is_blocked and (shrinks or array.size == part.array.size)
            parts.append(replace(part, array=array) if stays else part.becoming(array, part.layout))
        self.transform(name, parts, lambda: tensor.resize_(shape))
