"""Rules that write, read and view the elements of a tensor."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import strategies as st

import tensorhold as th
from tests import oracle
from tests.client.state_machine.harness import assert_same
from tests.client.state_machine.model import Part, View
from tests.client.state_machine.steps import (
    LAYOUTS,
    RARELY,
    SEEDS,
    SMALL,
    Steps,
    is_exact,
    rule,
    whole_numbers,
)

IN_PLACE = st.sampled_from([operator.iadd, operator.isub, operator.imul, operator.itruediv])
MOST_VIEWS = 3


class ElementRules(Steps):
    @rule(data=st.data(), diff=st.booleans(), alpha=st.none() | SMALL, seed=SEEDS)
    def write_elements(self, data, diff, alpha, seed):
        name, tensor, array = self.pick(data, diff)
        key = self.key(data, array.shape)
        assert_same(tensor[key], array[key])
        values = whole_numbers(array[key].shape, array.dtype, seed)
        if alpha is None:
            array[key] = values
            self.write(name, diff, array, lambda: operator.setitem(tensor, key, values))
        else:
            positions = np.arange(array.size).reshape(array.shape)[key]  # among which a row may come twice
            np.add.at(array.reshape(-1), positions, alpha * values)
            index = (None,) if key is None else key
            self.write(name, diff, array, lambda: tensor.add_(values, alpha=alpha, index=index))

    @rule(data=st.data(), diff=st.booleans(), number=SMALL, fill=st.booleans())
    def fill_or_scale(self, data, diff, number, fill):
        name, tensor, array = self.pick(data, diff)
        if is_exact(array := np.full_like(array, number) if fill else array * number):
            call = partial(tensor.fill_ if fill else tensor.scale_, number)
            self.guarded(data, name, {name: self.model.written(name, diff, array)}, call)

    @rule(data=st.data(), diff=RARELY, how=IN_PLACE, kind=st.sampled_from(["number", "row", "stored"]))
    def operate(self, data, diff, how, kind):
        name, tensor, array = self.pick(data, diff)
        if kind == "stored" and how is not operator.itruediv:
            _, x, part = self.pick_operand(data, name)
            same = part.ordered_as(tensor.layout)
        elif kind == "row":
            x = same = np.resize(np.array([2, -1, 4], array.dtype), array.shape[-1])
        else:
            x = same = data.draw(st.sampled_from([2, -1, 0.5]))
        through_the_store = not diff and data.draw(st.booleans())

        def call():
            assert how(tensor, x) is tensor
            if through_the_store:  # how `store[name] += x` ends
                self.store[name] = tensor

        try:
            how(array, same)
        except TypeError:
            self.harness.refused(th.InvalidArgumentError, call)
        else:
            self.write(name, diff, array, call)

    @rule(data=st.data(), diff=st.booleans(), how=st.sampled_from(["copy", "assign", "add"]))
    def write_a_stored_tensor(self, data, diff, how):
        name, tensor, array = self.pick(data, diff)
        source, x, part = self.pick_operand(data, name)
        same = part.ordered_as(tensor.layout)
        if not np.can_cast(same.dtype, array.dtype, "same_kind"):
            if array.size:
                self.harness.refused(th.InvalidArgumentError, lambda: tensor.copy_from_host(x))
        elif how == "add":
            self.write(name, diff, (array - 2 * same).astype(array.dtype), lambda: tensor.add_(x, alpha=-2))
        elif how == "assign":
            array[::-1] = same
            self.write(name, diff, array, lambda: tensor.assign_(np.s_[::-1], x))
        else:
            new = part.becoming(same.astype(array.dtype), tensor.layout)
            self.replace_elements(name, diff, new.clone() if source.live else new, lambda: tensor.copy_from_host(x))

    @rule(data=st.data(), count=st.sampled_from([0, 1, 1, 3, None]), seed=SEEDS)
    def append(self, data, count, seed):
        """With no count, the rows are a stored tensor."""
        name, tensor, array = self.pick(data)
        value = self.model.values[name]
        if count is None:
            _, rows, part = self.pick_operand(data, name)
            same = part.ordered_as(tensor.layout)
        else:
            rows = same = whole_numbers((count, *array.shape[1:]), array.dtype, seed)
        if value.live or tensor.layout == "CNHW4c":
            error = th.FailedPreconditionError if value.live else th.InvalidArgumentError
            self.harness.refused(error, lambda: tensor.append_(rows))
        elif np.can_cast(same.dtype, array.dtype, "same_kind") and array.size < 1 << 19:
            viewed = any(view.lent for view in self.model.views)
            if viewed:  # whether a viewed tensor grows where it lies, or is copied, is the store's choice
                self.harness.leave_room(None)
            longer = self.model.appended(name, same.astype(array.dtype))
            self.guarded(data, name, {name: longer}, partial(tensor.append_, rows))
            if viewed:
                self.harness.check(self.model)
                self.harness.drop_views()

    @rule(data=st.data(), rate=SMALL, zero_diff=st.booleans())
    def update(self, data, rate, zero_diff):
        name, tensor, array = self.pick(data)
        value = self.model.values[name]
        if value.diff:
            if not is_exact(array := array - rate * value.diff.array):
                return
            value = self.model.written(name, False, array)
            if zero_diff:
                value = replace(value, diff=replace(value.diff, array=np.zeros_like(array)) if value.live else None)
        self.harness.write(self.model, {name: value}, lambda: tensor.update_(rate, zero_diff=zero_diff))

    @rule(data=st.data(), diff=RARELY, keep=st.booleans(), number=SMALL)
    def edit(self, data, diff, keep, number):
        name, tensor, array = self.pick(data, diff)

        def call():
            with tensor.edit(keep=keep) as storage:
                storage += number  # the padding too, which the store must not take

        self.replace_elements(name, diff, Part(array * keep + number, tensor.layout), call)

    @rule(data=st.data(), keep=st.booleans(), overtaken=st.booleans())
    def fail_an_edit(self, data, keep, overtaken):
        name, tensor, array = self.pick(data)
        self.harness.leave_room(None)
        overtaken = overtaken and array.size

        def call():
            with tensor.edit(keep=keep) as storage:
                storage[...] = 1 << 20  # no element has that value, so each one changes
                if not overtaken:
                    raise InterruptedError
                array[0, 0, 0, 0] += 1
                value = self.model.written(name, False, array)
                self.harness.write(self.model, {name: value}, lambda: tensor.add_(1, index=(0, 0, 0, 0)))

        self.harness.refused(th.VersionConflictError if overtaken else InterruptedError, call)

    # Reads and views

    @rule(data=st.data(), diff=RARELY, op=st.sampled_from(["sum", "sumsq", "asum"]), axes=st.sets(st.integers(0, 3)))
    def reduce(self, data, diff, op, axes):
        _, tensor, array = self.pick(data, diff)
        terms = {"sum": np.positive, "sumsq": np.square, "asum": np.abs}[op](array.astype(np.float64))
        error = 1e-5 * abs(terms).sum(tuple(axes))
        assert np.all(abs(tensor.reduce(op, list(axes)) - terms.sum(tuple(axes))) <= error)

    @rule(data=st.data(), diff=RARELY, layout=LAYOUTS, number=SMALL)
    def read(self, data, diff, layout, number):
        name, tensor, array = self.pick(data, diff)
        _, x, part = self.pick_operand(data, name)
        converted = oracle.stored(array, tensor.layout[:4], layout).astype(np.float64)
        assert_same(tensor.copy_to_host(layout=layout, dtype="float64"), converted)
        assert_same(tensor == number, array == number)
        assert_same(number - tensor, number - array)
        if part.letters == tensor.layout[:4]:
            assert_same(tensor < x, array < part.array)

    @rule(data=st.data(), diff=RARELY)
    def take_a_view(self, data, diff):
        name, tensor, _ = self.pick(data)
        value = self.model.values[name]
        diff = diff and bool(value.diff)
        if value.live and self.store.transport == "local" and not self.harness.lends:
            self.harness.refused(th.FailedPreconditionError, tensor.view)  # a mirror would miss later writes
        elif len(self.model.views) < MOST_VIEWS:
            view = (tensor.diff if diff else tensor).view()
            self.model.views.append(View(name, view, value.part(diff), self.harness.lends, value.live))

    @rule(data=st.data(), number=SMALL)
    def write_through_a_live_view(self, data, number):
        names = [name for name, value in sorted(self.model.values.items()) if value.live]
        if names and self.harness.lends:
            name = data.draw(st.sampled_from(names))
            value = self.model.written(name, False, self.model.values[name].data.array + number)
            self.store.view(name)[...] = value.data.storage
            self.model.replace({name: value})
            self.harness.counts["a write through a view"] += 1

    @rule(needs_a_tensor=False)
    def drop_the_views(self):
        self.harness.drop_views()

    @rule(needs_a_tensor=False, room=st.sampled_from([0, 144, 600, 3000, None]))
    def fill_the_store(self, room):
        self.harness.leave_room(room)
