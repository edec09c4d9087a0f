"""A warm launch of a user's kernel, which may add 1 ms to plain pyopencl's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tensorhold as th
from benchmarks.bench import Bench
from benchmarks.data import Array, numbers, same
from benchmarks.rows import LIMIT, OURS, WITHIN_LIMIT, Figures, Row, Skip
from benchmarks.timing import Side

_SAXPY = """
__kernel void saxpy(__global const float *x, __global float *y, float a, long n) {
    long i = get_global_id(0);
    if (i < n) y[i] += a * x[i];
}
"""
_COUNT = 1024


def rows(bench: Bench) -> list[Row]:
    return [Row(f"saxpy on {_COUNT} float32", partial(_measure, bench), [WITHIN_LIMIT])]


def _measure(bench: Bench) -> Figures:
    try:
        import pyopencl as cl
        import pyopencl.array

        queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    except Exception as error:  # pyopencl's own errors cannot be named where it is missing
        raise Skip(f"needs pyopencl and an OpenCL driver: {error}") from None
    x, y = numbers((_COUNT,)), numbers((_COUNT,))

    def side(launch: Callable[[], Any], read: Callable[[], Array]) -> Side:
        expected = y.copy()
        return Side(
            lambda: launch().wait(), lambda _: same(read(), expected), lambda: np.add(expected, 2 * x, expected)
        )

    plain = cl.Program(queue.context, _SAXPY).build().saxpy
    plain.set_scalar_arg_dtypes([None, None, np.float32, np.int64])
    their_x, their_y = (pyopencl.array.to_device(queue, array) for array in (x, y))
    store = bench.store(allow_kernels=True)
    saxpy = store.kernel(_SAXPY, "saxpy", [th.In("float32"), th.InOut("float32"), "float32", "int64"])
    our_x, our_y = store.put("x", x), store.put("y", y)
    figures = bench.race(
        {
            OURS: side(partial(saxpy, our_x, our_y, 2.0, _COUNT, global_size=_COUNT), our_y.copy_to_host),
            "pyopencl": side(
                partial(plain, queue, (_COUNT,), None, their_x.data, their_y.data, 2.0, _COUNT), their_y.get
            ),
        }
    )
    return figures | {LIMIT: figures["pyopencl"] + 0.001}
