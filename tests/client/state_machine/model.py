"""What the store should hold, in plain Python and NumPy: its values, their memory and the versions of its groups."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tests.oracle import stored


@dataclass(frozen=True, eq=False)
class Part:
    """A tensor's data or its diff. Parts that share memory have the same `place`."""

    array: np.ndarray
    layout: str
    place: object = field(default_factory=object)

    @property
    def letters(self):
        return self.layout[:4]

    @cached_property
    def storage(self):
        return stored(self.array, self.letters, self.layout)

    def ordered_as(self, layout):
        return stored(self.array, self.letters, layout[:4])

    def clone(self):
        return Part(self.array, self.layout)

    def becoming(self, array, layout):
        """A conversion that changes nothing takes no new memory."""
        same = (array.shape, array.dtype, layout) == (self.array.shape, self.array.dtype, self.layout)
        return self if same else Part(array, layout)


@dataclass(frozen=True, eq=False)
class Value:
    data: Part
    diff: Part | None = None
    live: bool = False
    saved: bool = True
    version: int = 0

    @property
    def parts(self):
        return [self.data, self.diff] if self.diff else [self.data]

    def part(self, diff):
        return (self.diff or Part(np.zeros_like(self.data.array), self.data.layout)) if diff else self.data

    def with_part(self, diff, part):
        return replace(self, **{"diff" if diff else "data": part})


@dataclass(eq=False)
class View:
    name: str
    array: np.ndarray
    expected: Part
    lent: bool  # whether it is the tensor's own memory, and not a copy or a mirror
    live: bool


@dataclass
class Group:
    last_change: int = 0
    had_unsaved: bool = False  # since the last clean stop
    earlier: list[int] = field(default_factory=lambda: [0])


class Model:
    def __init__(self, prefixes):
        self.values = {}
        self.groups = {prefix: Group() for prefix in prefixes}
        self.views = []

    def members(self, prefix):
        return sorted(name for name in self.values if name.startswith(prefix))

    def group_version(self, prefix):
        return self.groups[prefix].last_change if self.members(prefix) else 0

    def stale_group_version(self, prefix):
        """The latest version that the group has had, other than its present one."""
        present = self.group_version(prefix)
        return next((version for version in self.groups[prefix].earlier[::-1] if version != present), 1)

    def commit(self, changes, version):
        """None deletes a name."""
        for prefix, group in self.groups.items():
            if names := [name for name in changes if name.startswith(prefix)]:
                group.earlier.append(group.last_change)
                group.last_change = version
                group.had_unsaved |= any(changes[name] and not changes[name].saved for name in names)
        self.replace({name: value and replace(value, version=version) for name, value in changes.items()})

    def replace(self, changes):
        """Change values and no version, as a write through a live view does."""
        self.values = self._after(changes)
        live = {part.place: part for value in self.values.values() if value.live for part in value.parts}
        for view in self.views:
            if view.lent:
                view.expected = live.get(view.expected.place, view.expected)

    def written(self, name, diff, array):
        """The value after a write in place, which needs no new memory unless something else can see the old."""
        value = self.values[name]
        old = value.part(diff)
        stays = value.live or self.is_private(old)
        return value.with_part(diff, replace(old, array=array) if stays else Part(array, old.layout))

    def appended(self, name, rows):
        """The value after an append, which needs memory only for the rows unless something else can see the old."""

        def longer(part, rows):
            array = np.concatenate([part.array, rows])
            return replace(part, array=array) if self.is_private(part) or not rows.size else Part(array, part.layout)

        value = self.values[name]
        return replace(value, data=longer(value.data, rows), diff=value.diff and longer(value.diff, rows * 0))

    def is_private(self, part):
        return [each.place for each in self._parts() + self._lent()].count(part.place) == 1

    def stranded_views(self):
        """The live views that a restart cuts off from the store: all but those of saved tensors, which map files."""
        return [view for view in self.views if view.lent and view.live and not self._maps_a_file(view)]

    def _maps_a_file(self, view):
        value = self.values.get(view.name)
        saved = value.parts if value and value.saved and value.data.array.size else []
        return any(part.place is view.expected.place for part in saved)

    def held(self):
        return _nbytes(self._parts())

    def used(self):
        return _nbytes(self._parts() + self._lent())

    def used_during(self, changes):
        """The old values are still there while the new ones are made."""
        return _nbytes(self._parts(changes) + self._parts() + self._lent())

    def used_after(self, changes):
        return _nbytes(self._parts(changes) + self._lent())

    def _after(self, changes):
        return {name: value for name, value in (self.values | changes).items() if value}

    def _parts(self, changes=None):
        return [part for value in self._after(changes or {}).values() for part in value.parts]

    def _lent(self):
        return [view.expected for view in self.views if view.lent]


def _nbytes(parts):
    """A place that has grown counts at its largest."""
    return sum(
        {part.place: part.storage.nbytes for part in sorted(parts, key=lambda part: part.storage.nbytes)}.values()
    )
