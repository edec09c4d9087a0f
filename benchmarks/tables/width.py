"""Width: fresh cases, drawn from the seed.

Each has the peers and the target of its kind and size. There is none for a kernel under 64 MiB, a large get on
the same host or the command line, and a transfer under 16 MiB is held to the target for 1 KiB.
"""

import itertools
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.bench import Bench
from benchmarks.compute.reduce import Reduce
from benchmarks.data import GIB, KIB, MIB, noise, same, size
from benchmarks.drawing import NUMBERS, Draw, drawn_reorder
from benchmarks.many_clients import CALLS, many_clients
from benchmarks.peers import Transport
from benchmarks.rows import OURS, Figures, Row, Target
from benchmarks.selections import Selection
from benchmarks.timing import Side
from benchmarks.transfers import transfer_row
from tests import oracle

_TRANSPORTS: list[Transport] = ["local", "tcp", "grpc"]


def rows(bench: Bench) -> Iterator[Row]:
    kinds = [_reorder, _reduce, _transfer, _reorder, _reduce, _selection, _reorder, _reduce, _transfer, _rarer]
    draw = Draw(bench.seed)
    for number, kind in zip(range(1, 11 if bench.quick else 31), itertools.cycle(kinds)):
        row = kind(bench, draw)
        yield row._replace(name=f"#{number} {row.name}")


def _reorder(bench: Bench, draw: Draw) -> Row:
    return drawn_reorder(draw, bench.quick).row(bench)


def _reduce(bench: Bench, draw: Draw) -> Row:
    dtype, layout = draw.choice(NUMBERS), draw.choice(["NCHW", "NHWC"])
    extents = dict(zip("NCHW", draw.images(draw.nbytes(64 * MIB, 128 * MIB), dtype), strict=True))
    over = draw.choice(["NCHW", "NHW", "HW", "CHW", "N", *["C"] * (extents["C"] > 1)])
    shape, axes = tuple(extents[letter] for letter in layout), tuple(sorted(map(layout.index, over)))
    return Reduce(draw.choice(oracle.OPS), f"over {over} of {layout}", shape, dtype, axes).row(bench)


def _transfer(bench: Bench, draw: Draw) -> Row:
    verb, transport, dtype = (
        draw.choice(["put", "get"]),
        draw.choice(_TRANSPORTS),
        draw.choice([*NUMBERS, "complex128"]),
    )
    shape = draw.images(draw.spread(KIB, 64 * MIB if bench.quick else GIB), dtype)
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    return transfer_row(bench, f"{verb} {size(nbytes)} of {dtype}, {transport}", verb, transport, shape, dtype)


def _selection(bench: Bench, draw: Draw) -> Row:
    verb = draw.choice(["gather", "scatter", "read", "write"])
    nbytes, step = draw.spread(16 * MIB, GIB if bench.quick else 4 * GIB), draw.randint(1, 3)
    form = (
        draw.choice(_TRANSPORTS),
        draw.spread(1, 512),
        draw.choice(NUMBERS),
        step if verb in ("read", "write") else 1,
    )
    return Selection(verb, draw.spread(1, 300), nbytes, *form).row(bench)


def _rarer(bench: Bench, draw: Draw) -> Row:
    if draw.random() < 0.3:
        verb, nbytes = draw.choice(["put", "get"]), draw.spread(KIB, 256 * MIB)
        measure = partial(_command, bench, verb, nbytes)
        return Row(f"tensorhold {verb} with a .npy of {size(nbytes)}", measure, [Target(("a script",))])
    transport, count = draw.choice(_TRANSPORTS), draw.spread(1, 32)
    peer, target = ("redis", Target(("Redis",), 1)) if transport == "local" else ("flight", Target(("Flight",), 2))

    def race() -> Figures:
        clients = itertools.islice(bench.clients(transport, peer).items(), 2)  # at this size its settings are all alike
        return bench.race({label: many_clients(bench, client, count) for label, client in clients})

    return Row(f"{count} clients × {CALLS} puts and gets of 1 KiB, {transport}", race, [target])


def _command(bench: Bench, verb: str, nbytes: int) -> Figures:
    """Against the shortest Python program that does the same."""
    store, path, array = bench.store(), bench.folder() / "x.npy", noise((nbytes,))
    start = "import sys, numpy, tensorhold; store = tensorhold.connect(); "
    if verb == "put":
        np.save(path, array)
        command, script = ["put", path], "store.put('x', numpy.load(sys.argv[1], 'r'))"
        read, forget = partial(store.get, "x"), partial(store.delete, "x", missing_ok=True)
    else:
        store.put("x", array)
        command, script = ["get", "x", path], "numpy.save(sys.argv[1], store.view('x'))"
        read, forget = partial(np.load, path), partial(path.unlink, missing_ok=True)

    def side(*arguments: object) -> Side:
        environment = {**os.environ, "TENSORHOLD_ADDRESS": store.address}
        run = partial(subprocess.check_output, [sys.executable, *map(str, arguments)], env=environment)
        return Side(run, lambda _: same(read(), array), forget)

    return bench.race({OURS: side("-m", "tensorhold_server", *command), "a script": side("-c", start + script, path)})
