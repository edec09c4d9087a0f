"""Rows that put and get, for any size, dtype and transport."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.data import KIB, MIB, Array, Shape, all_same, noise, prime, same, stamp
from benchmarks.peers import Client, Transport
from benchmarks.rows import OURS, Figures, Row, Target
from benchmarks.timing import Side

_LARGE = 16 * MIB
Batch = Mapping[str, Array]


def transfer_row(bench: Bench, name: str, verb: str, transport: Transport, shape: Shape, dtype: Any = np.uint8) -> Row:
    """A put over an existing name or a get, against the peers and targets for its transport and size."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    large = nbytes >= _LARGE
    if transport == "tcp":
        peers, targets = ["flight", "bare_socket"], [_against_flight(nbytes)]
    elif transport == "grpc" and nbytes <= MIB:
        peers, targets = ["bare_grpc"], [Target(("bare grpcio",), 0.85)]
    elif transport == "grpc":
        peers, targets = ["flight"], [Target(("Flight",), 1 if large else None)]
    elif large:
        peers, targets = [], [Target(("np.copyto",), 0.9 if verb == "put" else None)]
    else:
        peers, targets = ["redis", "bare_socket"], [Target(("Redis",), 2 if verb == "put" else 2.5)]

    def measure() -> Figures:
        array, clients = noise(shape, dtype), bench.clients(transport, *peers)
        sides = (putting if verb == "put" else getting)(clients, array)
        if large and transport == "local":
            sides["np.copyto"] = copying(array)
        if large and verb == "get":
            into = partial(bench.store(transport).get, OURS, out=np.empty_like(array))
            sides["tensorhold with out="] = sides[OURS]._replace(run=into)
            sides[OURS] = sides[OURS]._replace(prepare=partial(prime, 2 * nbytes))  # only it allocates its result
        return bench.race(sides)

    return Row(name, measure, targets)


def _against_flight(nbytes: int) -> Target:
    if nbytes >= _LARGE:
        return Target(("Flight",), 1, 2, "large")
    return Target(("Flight",), 0.9, 1.5, "middling") if nbytes >= 64 * KIB else Target(("Flight",), 2.5)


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
