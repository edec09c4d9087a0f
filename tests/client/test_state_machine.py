"""The store beside a dict of NumPy arrays."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import tensorhold as th
from tests import oracle
from tests.oracle import stored

NAMES = st.sampled_from(["a", "b", "p/c"])
LAYOUTS = st.sampled_from(["NCHW", "NHWC", "NCHW4c", "CNHW4c", "NHWC2w"])
DTYPES = st.sampled_from(["float32", "float64", "int32"])
SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 6), st.integers(0, 2), st.integers(1, 3))
SMALL = st.integers(-2, 2)


@dataclass(frozen=True)
class Model:
    data: np.ndarray
    diff: np.ndarray
    layout: str

    def part(self, diff):
        return self.diff if diff else self.data

    def storage(self, diff=False):
        return stored(self.part(diff), self.layout[:4], self.layout)


def whole_numbers(shape, dtype, seed):
    return np.asarray(np.random.default_rng(seed).integers(-9, 9, shape)).astype(dtype)


class Machine(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        store.delete_many(list(store))
        self.store, self.models, self.views = store, {}, []

    def pick(self, data, diff=False):
        name = data.draw(st.sampled_from(sorted(self.models)))
        return name, self.store[name].diff if diff else self.store[name], self.models[name].part(diff).copy()

    def written(self, name, diff, array):
        self.models[name] = replace(self.models[name], **{"diff" if diff else "data": array})

    def key(self, data, shape):
        if shape[0] and data.draw(st.booleans()):
            rows = data.draw(st.lists(st.integers(-shape[0], shape[0] - 1), max_size=4))
            return np.array(rows, int), data.draw(st.slices(shape[1]))
        return data.draw(basic_indices(shape, allow_newaxis=True))

    @initialize(shape=SHAPES, layout=LAYOUTS)
    def create(self, shape, layout):
        self.store.create("a", shape, layout=layout)
        self.models["a"] = Model(np.zeros(shape, np.float32), np.zeros(shape, np.float32), layout)

    @rule(name=NAMES, shape=SHAPES, layout=LAYOUTS, dtype=DTYPES, seed=st.integers(0, 9))
    def put(self, name, shape, layout, dtype, seed):
        array = whole_numbers(shape, dtype, seed)
        self.store.put(name, array, layout=layout[:4], store_as=layout)
        self.models[name] = Model(array, np.zeros_like(array), layout)

    @rule(name=NAMES)
    def delete(self, name):
        if name not in self.models:
            with pytest.raises(th.NotFoundError):
                self.store.delete(name)
        elif len(self.models) > 1:
            self.store.delete(name)
            del self.models[name]

    @rule(data=st.data(), dst=NAMES, rename=st.booleans())
    def copy(self, data, dst, rename):
        src = self.pick(data)[0]
        (self.store.rename if rename else self.store.copy)(src, dst)
        self.models[dst] = self.models.pop(src) if rename else self.models[src]

    @rule(data=st.data(), layout=LAYOUTS, dtype=DTYPES, into=st.none() | NAMES)
    def reorder(self, data, layout, dtype, into):
        name, tensor, _ = self.pick(data)
        model = self.models[name]
        new, diff = (oracle.cast(stored(x, model.layout[:4], layout[:4]), dtype) for x in (model.data, model.diff))
        tensor.reorder(layout, dtype=dtype, into=into) if into else tensor.reorder_(layout, dtype=dtype)
        self.models[into or name] = Model(new, np.zeros_like(new) if into else diff, layout)

    @rule(data=st.data(), shape=SHAPES)
    def resize(self, data, shape):
        name, tensor, _ = self.pick(data)
        tensor.resize_(shape)
        for diff in (False, True):
            array = self.models[name].part(diff).copy()
            array.resize(shape, refcheck=False)
            self.written(name, diff, array)

    @rule(data=st.data(), diff=st.booleans(), alpha=st.none() | SMALL, seed=st.integers(0, 9))
    def write_elements(self, data, diff, alpha, seed):
        name, tensor, array = self.pick(data, diff)
        key = self.key(data, array.shape)
        np.testing.assert_array_equal(tensor[key], array[key], strict=True)
        values = whole_numbers(array[key].shape, array.dtype, seed)
        if alpha is None:
            tensor[key] = array[key] = values
        else:
            tensor.add_(values, alpha=alpha, index=key if key is not None else (None,))
            if isinstance(key, tuple) and key and isinstance(key[0], np.ndarray):
                np.add.at(array, key, alpha * values)
            else:
                array[key] += alpha * values
        self.written(name, diff, array)

    @rule(data=st.data(), diff=st.booleans(), number=SMALL, how=st.sampled_from(["fill", "scale", "edit"]))
    def write_all(self, data, diff, number, how):
        name, tensor, array = self.pick(data, diff)
        if how == "edit":
            with tensor.edit() as storage:
                storage += number
        else:
            tensor.fill_(number) if how == "fill" else tensor.scale_(number)
        self.written(
            name, diff, {"fill": np.full_like(array, number), "scale": array * number, "edit": array + number}[how]
        )

    @rule(data=st.data(), rate=SMALL, zero_diff=st.booleans())
    def update(self, data, rate, zero_diff):
        name, tensor, array = self.pick(data)
        tensor.update_(rate, zero_diff=zero_diff)
        self.written(name, False, array - rate * self.models[name].diff)
        if zero_diff:
            self.written(name, True, np.zeros_like(array))

    @rule(data=st.data(), op=st.sampled_from(["sum", "sumsq", "asum"]), axes=st.sets(st.integers(0, 3)))
    def reduce(self, data, op, axes):
        _, tensor, array = self.pick(data)
        oracle.assert_close(tensor.reduce(op, list(axes)), oracle.reduce(array, op, tuple(axes)))

    @rule(data=st.data(), diff=st.booleans())
    def take_a_view(self, data, diff):
        name, tensor, _ = self.pick(data, diff)
        self.views.append((tensor.view(), self.models[name].storage(diff)))

    @rule()
    def drop_the_views(self):
        self.views.clear()
        assert all(device.pinned == 0 for device in self.store.info().devices.values())

    @invariant()
    def agrees(self):
        found = self.store.view_many("", copy=True)
        assert list(found) == sorted(self.models)
        for name, model in self.models.items():
            np.testing.assert_array_equal(found[name], model.storage(), strict=True)
            np.testing.assert_array_equal(self.store[name].diff.copy_to_host(), model.diff, strict=True)
        for view, expected in self.views:
            np.testing.assert_array_equal(view, expected, strict=True)

    def teardown(self):
        self.views.clear()


def test_the_store_agrees_with_a_dict_of_arrays(store, settled):
    settled(store)
    run_state_machine_as_test(lambda: Machine(store), settings=settings(max_examples=25, stateful_step_count=25))
