"""Rows that put and get, for any size, dtype and door."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.data import MIB, Array, Shape, all_same, noise, same, stamp
from benchmarks.peers import Client, Door
from benchmarks.rows import OURS, Figures, Row, Target
from benchmarks.timing import Side

_LARGE = 16 * MIB
Batch = Mapping[str, Array]


def transfer_row(bench: Bench, name: str, verb: str, door: Door, shape: Shape, dtype: Any = np.uint8) -> Row:
    """A put over an existing name or a get, against the peers and targets for its door and size."""
    large = np.prod(shape) * np.dtype(dtype).itemsize >= _LARGE
    if door == "grpc":
        peers, targets = ["flight", "bare_socket"], [Target(("Flight",), 1, 1.5) if large else Target(("Flight",), 0.7)]
    elif large:
        peers, targets = [], [Target(("np.copyto",), 0.9 if verb == "put" else None)]
    else:
        peers, targets = ["redis", "bare_socket"], [Target(("Redis",), 1)]

    def measure() -> Figures:
        array, clients = noise(shape, dtype), bench.clients(door, *peers)
        sides = (putting if verb == "put" else getting)(clients, array)
        if large and door == "local":
            sides["np.copyto"] = copying(array)
        if large and verb == "get":
            into = partial(bench.store(door).get, OURS, out=np.empty_like(array))
            sides["tensorhold with out="] = sides[OURS]._replace(run=into)
        return bench.race(sides)

    return Row(name, measure, targets)


def putting(clients: Mapping[str, Client], array: Array) -> dict[str, Side]:
    def side(client: Client) -> Side:
        return Side(partial(client.put, "x", array), lambda _: same(client.get("x"), array), partial(stamp, array))

    return {label: side(client) for label, client in clients.items()}


def getting(clients: Mapping[str, Client], array: Array) -> dict[str, Side]:
    def check(result: Array) -> bool:
        right = same(result, array)
        if result.flags.writeable and result.nbytes >= _LARGE:
            stamp(result)  # it may be the next call's output too
        return right

    for label, client in clients.items():
        client.put(label, array)
    return {label: Side(partial(client.get, label), check) for label, client in clients.items()}


def round_trip(client: Client, array: Array) -> Side:
    def run() -> Array:
        client.put("x", array)
        return client.get("x")

    return Side(run, partial(same, expected=array), partial(stamp, array))


def copying(array: Array) -> Side:
    """The floor: one memcpy into memory that is already there."""
    out = np.ones_like(array)
    return Side(partial(np.copyto, out, array), lambda _: same(out, array), partial(stamp, out))


def putting_many(clients: Mapping[str, Client], arrays: Batch) -> dict[str, Side]:
    def side(client: Client) -> Side:
        put, change = partial(client.put_many, "batch/", arrays), partial(stamp, *arrays.values())
        return Side(put, lambda _: all_same(client.get_many("batch/"), arrays), change)

    return {label: side(client) for label, client in clients.items()}


def getting_many(clients: Mapping[str, Client], arrays: Batch) -> dict[str, Side]:
    for client in clients.values():
        client.put_many("batch/", arrays)
    check = partial(all_same, expected=arrays)
    return {label: Side(partial(client.get_many, "batch/"), check) for label, client in clients.items()}


BatchSides = Callable[[Mapping[str, Client], Batch], dict[str, Side]]
