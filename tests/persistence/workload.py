"""Random writes of every kind, each with the state that it must leave, worked out with NumPy alone."""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tensorhold as th


class Held(NamedTuple):
    data: np.ndarray
    diff: np.ndarray | None = None
    metadata: dict | None = None
    live: bool = False
    saved: bool = True
    version: int | None = None  # None until its write has returned


class Write(NamedTuple):
    """One commit."""

    kind: str
    call: Callable[[th.Store], object]
    changes: dict[str, Held | None]

    def outcome(self, state, version=None):
        changes = {name: held and held._replace(version=version) for name, held in self.changes.items()}
        return {name: held for name, held in (state | changes).items() if held}

    def run(self, store, state):
        """Returns the state that it leaves."""
        result = self.call(store)
        return self.outcome(state, getattr(result, "version", result))


def observe(store, prefix=""):
    """The store's state, in the model's terms."""
    arrays, state = store.get_many(prefix), {}
    for info in store.list(prefix):
        diff = store[info.name].diff.copy_to_host() if info.has_diff else None
        state[info.name] = Held(
            arrays[info.name.removeprefix(prefix)], diff, info.metadata, info.live, True, info.version
        )
    return state


def saved_part(state):
    return {name: held for name, held in state.items() if held.saved}


def differences(found, state, torn=False):
    """The names on which a restored state departs from the model's. With `torn`, live elements are not compared."""
    state = saved_part(state)
    return sorted(name for name in found | state if not _agree(found.get(name), state.get(name), torn))


def is_among(found, states):
    """Whether it is one of these states. A crash may tear a live tensor, between values that it had in them."""
    live = [held for state in states for held in state.values() if held.live]
    return any(not differences(found, state, torn=True) for state in states) and all(
        np.any([array == _parts(other)[part] for other in live if other.data.shape == array.shape], axis=0).all()
        for held in found.values()
        if held.live
        for part, array in enumerate(_parts(held))
    )


def _parts(held):
    return held.data, np.zeros_like(held.data) if held.diff is None else held.diff


def _agree(found, held, torn):
    return (
        found is not None
        and held is not None
        and (found.data.shape, found.data.dtype, found.live) == (held.data.shape, held.data.dtype, held.live)
        and (found.metadata or None) == (held.metadata or None)
        and held.version in (None, found.version)
        and ((torn and held.live) or all(map(np.array_equal, _parts(found), _parts(held))))
    )


class Workload:
    """Writes under one prefix. The tensors are float32 squares, of either side, until they are resized."""

    def __init__(self, seed, sides, prefix=""):
        self._chance, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._sides, self._prefix = sides, prefix
        self._names = [prefix + name for name in ("a", "b", "c", "d", "batch/0", "batch/1", "batch/2")]

    def next(self, state, kinds=None):
        """One of those kinds, if the state allows any."""
        tries, made = 0, None
        while not made:
            kind = self._chance.choice(kinds if kinds and (tries := tries + 1) <= 20 else KINDS)
            if kind in _NEW:
                made = getattr(self, kind)(state, self._chance.choice(self._names))
            elif state:
                name = self._chance.choice(sorted(state))
                made = getattr(self, kind)(state, name, state[name])
        return Write(kind, *made)

    def put(self, state, name):
        array, metadata = self._array(), self._chance.choice([None, {"step": str(self._chance.random())}])
        return lambda store: store.put(name, array, metadata=metadata), {name: Held(array, metadata=metadata)}

    def put_unsaved(self, state, name):
        array = self._array()
        return lambda store: store.put(name, array, persist=False), {name: Held(array, saved=False)}

    def put_live(self, state, name):
        array = self._array()
        return lambda store: store.put(name, array, live=True), {name: Held(array, live=True)}

    def create(self, state, name):
        array, live = np.zeros_like(self._array()), self._chance.random() < 0.3
        if name in state:
            return None
        return lambda store: store.create(name, array.shape, live=live), {name: Held(array, live=live)}

    def put_batch(self, state, _):
        prefix, tied = self._prefix + "batch/", self._array()
        keys = self._chance.sample("0123456", self._chance.randint(1, 6))
        arrays = {key: tied if self._chance.random() < 0.3 else self._array(0.15) for key in keys}
        gone = dict.fromkeys(name for name in state if name.startswith(prefix))
        changes = gone | {prefix + key: Held(array) for key, array in arrays.items()}
        return lambda store: store.put_many(arrays, prefix=prefix, replace=True), changes

    def delete(self, state, name, held):
        return lambda store: store.delete(name), {name: None}

    def delete_batch(self, state, name, held):
        prefix = self._prefix + "batch/"
        gone = dict.fromkeys(name for name in state if name.startswith(prefix))
        return gone and (lambda store: store.delete_many(prefix), gone)

    def copy(self, state, name, held):
        other = self._other(name)
        return lambda store: store.copy(name, other), {other: held._replace(live=False, saved=True)}

    def copy_unsaved(self, state, name, held):
        other = self._other(name)
        return lambda store: store.copy(name, other, persist=False), {other: held._replace(live=False, saved=False)}

    def rename(self, state, name, held):
        other = self._other(name)
        return lambda store: store.rename(name, other), {name: None, other: held}

    def put_tensor(self, state, name, held):
        other = self._other(name)
        return lambda store: store.put(other, store[name]), {other: Held(held.data, metadata=held.metadata)}

    def reshape_into(self, state, name, held):
        other, shape = self._other(name), held.data.shape[::-1]
        return lambda store: store[name].reshape(shape, into=other), {other: Held(held.data.reshape(shape))}

    def reorder_into(self, state, name, held):
        other = self._chance.choice(self._names)
        return lambda store: store[name].reorder(axes=(1, 0), scale=-1, into=other), {other: Held(-held.data.T)}

    def reduce_into(self, state, name, held):
        other, result = self._other(name), held.data.max(0, keepdims=True)
        return lambda store: store[name].max(0, keepdims=True, into=other), {other: Held(result)}

    def reorder(self, state, name, held):
        after = held._replace(data=held.data.T + 1, diff=_parts(held)[1].T)
        return not held.live and (lambda store: store[name].reorder_(axes=(1, 0), bias=1), {name: after})

    def resize(self, state, name, held):
        rows, columns = held.data.shape
        shape = (max(rows + self._chance.choice((-1, 1)), 1), columns)
        data, diff = (np.pad(part, ((0, 1), (0, 0)))[: shape[0]] for part in _parts(held))
        after = held._replace(data=data, diff=diff)
        return not held.live and (lambda store: store[name].resize_(shape), {name: after})

    def append(self, state, name, held):
        rows = self._like((self._chance.choice((1, 2, 20)), held.data.shape[1]))
        return self._appending(name, held, rows, lambda _: rows)

    def append_tensor(self, state, name, held):
        alike = [each for each in sorted(state) if state[each].data.shape[1] == held.data.shape[1]]
        other = self._chance.choice(alike)
        return self._appending(name, held, state[other].data, lambda store: store[other])

    def _appending(self, name, held, rows, operand):
        data, diff = _parts(held)
        after = held._replace(data=np.concatenate([data, rows]), diff=np.concatenate([diff, np.zeros_like(rows)]))
        grows = not held.live and len(after.data) <= 3 * max(self._sides)
        return grows and (lambda store: store[name].append_(operand(store)), {name: after})

    def fill(self, state, name, held):
        number = self._chance.randrange(99)
        return self._in_part(name, held, lambda tensor: tensor.fill_(number), lambda old: np.full_like(old, number))

    def scale(self, state, name, held):
        return self._in_part(name, held, lambda tensor: tensor.scale_(-2), lambda old: old * -2)

    def add_array(self, state, name, held):
        array = self._like(held.data.shape)
        return self._in_part(name, held, lambda tensor: tensor.add_(array), lambda old: old + array)

    def overwrite(self, state, name, held):
        array = self._like(held.data.shape)
        return self._in_part(name, held, lambda tensor: tensor.copy_from_host(array), lambda old: array)

    def add_row(self, state, name, held):
        row, values = self._chance.randrange(len(held.data)), self._like((1, held.data.shape[1]))
        mask = np.arange(len(held.data))[:, None] == row
        return self._in_part(
            name, held, lambda tensor: tensor.add_(values, index=[row]), lambda old: np.where(mask, old + values, old)
        )

    def set_row(self, state, name, held):
        row, values = self._chance.randrange(len(held.data)), self._like(held.data.shape[1:])
        mask = np.arange(len(held.data))[:, None] == row
        return self._in_part(
            name, held, lambda tensor: tensor.assign_(row, values), lambda old: np.where(mask, values, old)
        )

    def add_tensor(self, state, name, held):
        other = self._chance.choice([each for each in sorted(state) if state[each].data.shape == held.data.shape])
        after = held._replace(data=held.data + state[other].data)
        return lambda store: store[name].add_(store[other]), {name: after}

    def step(self, state, name, held):
        zero = self._chance.random() < 0.5
        after = held._replace(data=held.data - _parts(held)[1], diff=None if zero else held.diff)
        return lambda store: store[name].update_(1, zero_diff=zero), {name: after}

    def _in_part(self, name, held, write, compute):
        """A write to the data, or else to the diff."""
        data, diff = _parts(held)
        if self._chance.random() < 0.3:
            return lambda store: write(store[name].diff), {name: held._replace(diff=compute(diff))}
        return lambda store: write(store[name]), {name: held._replace(data=compute(data))}

    def _other(self, name):
        return self._chance.choice([each for each in self._names if each != name])

    def _array(self, large=0.5):
        side = self._sides[self._chance.random() < large]
        return self._like((side, side))

    def _like(self, shape):
        return self._numbers.integers(1, 99, shape, np.int8).astype(np.float32)


_NEW = ("put", "put_unsaved", "put_live", "create", "put_batch")
KINDS = (
    *_NEW,
    *("put", "delete", "delete_batch", "copy", "copy_unsaved", "rename", "put_tensor"),
    *("reshape_into", "reorder_into", "reduce_into", "reorder", "resize", "append", "append_tensor"),
    *("fill", "scale", "add_array", "overwrite", "add_row", "set_row", "add_tensor", "add_tensor", "step"),
)
