"""Usage: memory by prefix and device."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensorhold.v1.usage_pb2 import UsageEntry, UsageRequest, UsageResponse
from tensorhold_server.memory import Buffer
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.value import Value

_MOST_GROUPS = 2000  # so that the response fits in one message


class _UsageKey(NamedTuple):
    kind: "UsageEntry.Kind"
    name: str
    device: str


class _Tally:
    __slots__ = ("nbytes", "values")

    def __init__(self) -> None:
        self.nbytes = 0
        self.values: list[Value] = []

    def add(self, value: Value, counted: set[Buffer]) -> None:
        self.values.append(value)
        for buffer in value.buffers:
            if buffer not in counted:
                counted.add(buffer)
                self.nbytes += buffer.nbytes

    def entry(self, key: _UsageKey) -> UsageEntry:
        inside = Counter(buffer for value in self.values for buffer in value.buffers if buffer.names > 1)
        shared = sum(buffer.nbytes for buffer, names in inside.items() if buffer.names > names)
        return UsageEntry(**key._asdict(), tensors=len(self.values), nbytes=self.nbytes, shared=shared)


def usage(store: ServerState, call: Call, request: UsageRequest) -> bytes:
    store.memory.collect_loans()
    census = store.registry.census(prefixes := call.visible(request.prefix))
    counted: set[Buffer] = set()
    groups = _largest(_by_prefix(census.values, request.prefix, request.depth, counted), request.prefix)
    if is_whole := prefixes == ("",):
        for value in census.nameless.values():
            groups[_UsageKey(UsageEntry.KIND_NAMELESS, "", value.data.device.name)].add(value, counted)
    entries = [group.entry(key) for key, group in groups.items()]
    for device, memory in census.usage.items() if is_whole else ():
        tensors = sum(entry.nbytes for entry in entries if entry.device == device)
        entries += _unnamed(device, memory.held - tensors, memory.mirrored, memory.pinned)
    entries.sort(key=lambda entry: -entry.nbytes)
    return UsageResponse(entries=entries).SerializeToString()


def _by_prefix(
    values: Mapping[str, Value], prefix: str, depth: int, counted: set[Buffer]
) -> Mapping[_UsageKey, _Tally]:
    groups: defaultdict[_UsageKey, _Tally] = defaultdict(_Tally)
    for name, value in values.items():
        *parts, rest = name[len(prefix) :].split("/", depth)
        if len(parts) < depth:
            key = _UsageKey(UsageEntry.KIND_TENSOR, name, value.data.device.name)
        else:
            key = _UsageKey(UsageEntry.KIND_PREFIX, name[: len(name) - len(rest)], value.data.device.name)
        groups[key].add(value, counted)
    return groups


def _largest(groups: Mapping[_UsageKey, _Tally], prefix: str) -> defaultdict[_UsageKey, _Tally]:
    """The largest groups, and on each device one more for all the others."""
    ordered = sorted(groups.items(), key=lambda item: -item[1].nbytes)
    kept = defaultdict(_Tally, ordered[:_MOST_GROUPS])
    for key, group in ordered[_MOST_GROUPS:]:
        rest = kept[_UsageKey(UsageEntry.KIND_REST, prefix, key.device)]
        rest.nbytes += group.nbytes
        rest.values += group.values
    return kept


def _unnamed(device: str, names: int, mirrored: int, pinned: int) -> Iterator[UsageEntry]:
    """`names` is what is left of the bytes held. That is below 0 if an append has come since they were counted."""
    amounts = {UsageEntry.KIND_NAMES: names, UsageEntry.KIND_MIRRORED: mirrored, UsageEntry.KIND_PINNED: pinned}
    return (UsageEntry(kind=kind, device=device, nbytes=nbytes) for kind, nbytes in amounts.items() if nbytes > 0)
