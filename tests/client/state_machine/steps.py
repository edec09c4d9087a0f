"""What the rules have in common. Each makes a call, and says what that should do to the model."""

from functools import partial, wraps

import numpy as np
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tensorhold as th
from tests.client.state_machine.model import Part, Value

KEYS = ["a", "p/b", "p/c", "p/q/d", "pz", "r/e"]
LAYOUTS = st.sampled_from(["NCHW", "NHWC", "NCHW4c", "CNHW4c", "NHWC2w"])
DTYPES = st.sampled_from(["float32", "float64", "int32"])
LARGE = (4, 4, 128, 132)  # enough to be lent, to be read in pieces, and to have a data file of its own
SHAPES = st.sampled_from([*[(2, 3, 2, 3), (2, 3, 2, 3), (1, 4, 1, 2), (3, 5, 1, 1)] * 3, (2, 1, 0, 3), LARGE])
SMALL = st.integers(-2, 2)
SEEDS = st.integers(0, 9)
RARELY = st.sampled_from([False, False, False, True])
LIFETIMES = st.sampled_from([{}, {}, {}, {}, {"persist": False}, {"ttl": 3600}])
GUARDS = st.sampled_from([None, None, "fresh", "stale"])

RULES = set()


def rule(*, needs_a_tensor=True, **strategies):
    """A Hypothesis rule that is counted."""

    def decorate(function):
        @wraps(function)
        def counted(self, **arguments):
            self.harness.counts[function.__name__] += 1
            function(self, **arguments)

        RULES.add(function.__name__)
        return stateful.precondition(lambda self: self.model.values or not needs_a_tensor)(
            stateful.rule(**strategies)(counted)
        )

    return decorate


def whole_numbers(shape, dtype, seed):
    return np.asarray(np.random.default_rng(seed).integers(-9, 9, shape)).astype(dtype)


def is_exact(array):
    """Whether it is so short in binary that no device can have rounded it, nor can in one more sum."""
    sixteenths = array.astype(np.float64) * 16
    return bool(np.all((abs(sixteenths) < 1 << 16) & (sixteenths == sixteenths.round())))


class Steps(stateful.RuleBasedStateMachine):
    def __init__(self, harness):
        super().__init__()
        self.harness, self.store = harness, harness.store
        self.root, self.model = harness.begin()

    @stateful.initialize(shape=SHAPES, layout=LAYOUTS, live=st.booleans())
    def start(self, shape, layout, live):
        for key, is_live in ("p/b", False), ("p/c", live):
            self.create_zeros(self.root + key, shape, layout, is_live, {})

    @stateful.invariant()
    def agrees(self):
        self.harness.check(self.model)

    def any_name(self, data):
        return self.root + data.draw(st.sampled_from(KEYS))

    def tensor(self, name, diff):
        return self.store[name].diff if diff else self.store[name]

    def pick(self, data, diff=False):
        """An existing name, its Tensor, and a copy of what that should hold."""
        name = self.root + data.draw(st.sampled_from([key for key in KEYS if self.root + key in self.model.values]))
        return name, self.tensor(name, diff), self.model.values[name].part(diff).array.copy()

    def pick_operand(self, data, name):
        """A value with the same extent for each letter as that name has, and its data or diff as Tensor and Part."""
        like, values = self.model.values[name].data, self.model.values
        names = [each for each in sorted(values) if values[each].data.ordered_as(like.layout).shape == like.array.shape]
        name, diff = names[data.draw(st.integers(0, len(names) - 1))], data.draw(RARELY)
        return values[name], self.tensor(name, diff), values[name].part(diff)

    def key(self, data, shape):
        match data.draw(st.sampled_from(["basic", "rows", "mask"])):
            case "rows":
                rows = data.draw(st.lists(st.integers(-shape[0], shape[0] - 1), max_size=4)) if shape[0] else []
                return np.array(rows, int), data.draw(st.slices(shape[1]))
            case "mask":
                return np.array([data.draw(st.booleans()) for _ in range(shape[0])], bool)
        return data.draw(basic_indices(shape, allow_newaxis=True))

    def create_zeros(self, name, shape, layout, live, life):
        create = partial(self.store.create, name, shape, layout=layout, live=live, **life)
        if name in self.model.values:
            self.harness.refused(th.AlreadyExistsError, create)
        else:
            value = Value(Part(np.zeros(shape, np.float32), layout), None, live, not life)
            self.harness.write(self.model, {name: value}, create)

    def write(self, name, diff, array, call):
        if is_exact(array):
            self.harness.write(self.model, {name: self.model.written(name, diff, array)}, call)

    def replace_elements(self, name, diff, part, call):
        value = self.model.values[name]
        value = self.model.written(name, diff, part.array) if value.live else value.with_part(diff, part)
        self.harness.write(self.model, {name: value}, call)

    def transform(self, name, parts, call):
        value = self.model.values[name]
        moves = value.live and parts[0].place is not value.data.place
        changes = {name: Value(*parts, live=value.live, saved=value.saved)}
        self.harness.write(self.model, changes, call, th.FailedPreconditionError if moves else None)

    def guarded(self, data, name, changes, call):
        version = self.model.values[name].version if name in self.model.values else 0
        self.compare_and_swap(data, version, abs(version - 1), changes, call)

    def group_guarded(self, data, prefix, changes, call):
        fresh, stale = self.model.group_version(prefix), self.model.stale_group_version(prefix)
        self.compare_and_swap(data, fresh, stale, changes, call)

    def compare_and_swap(self, data, fresh, stale, changes, call):
        guard = data.draw(GUARDS)
        if guard == "stale":
            self.harness.write(self.model, changes, lambda: call(if_version=stale), th.VersionConflictError)
        else:
            self.harness.write(self.model, changes, lambda: call(if_version=fresh if guard else None))
