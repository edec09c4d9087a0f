"""Lists on an OpenCL device that does not share the host's memory, for which PoCL stands in."""

import importlib
import os

import numpy as np
import pytest

import tensorhold as th
from tensorhold._common.system import libc
from tensorhold_server.user_kernels.job import Definition, Job, Region
from tests import needs
from tests.user_kernels.twins import IN_OUT

SOURCE = "kernel void f(global float *global *a, global float *b) { a[0][0] += a[1][0]; a[2][1] = b[0]++; }"


@pytest.fixture
def run():
    """Runs `f` on three regions that start with 1, 2 and 3, and gives the first two elements of each."""
    needs.device("opencl:0")
    runner = importlib.import_module("tensorhold_server.user_kernels.opencl").OpenClRunner(0, None)
    runner.on_host = False
    definition = Definition(SOURCE, "f", ((IN_OUT.kind, "float32"),) * 2)
    regions = [Region(0, n * libc.PAGE, libc.PAGE, True, 0) for n in range(3)]
    with os.fdopen(libc.memfd("regions"), "r+b") as file:
        memory = np.memmap(file, "float32", "w+", shape=(3, libc.PAGE // 4))
        memory[:, 0] = 1, 2, 3

        def run(arguments):
            runner.run(runner.build(definition), Job(definition, arguments, regions, [1], [], []), [file.fileno()])
            return memory[:, :2].tolist()

        yield run


def test_a_list_travels_in_shared_virtual_memory(run):
    assert run([[0, 1, 0], 2]) == [[3, 3], [2, 0], [4, 0]]


def test_a_tensor_written_both_in_a_list_and_beside_it_is_refused(run):
    with pytest.raises(th.InvalidArgumentError, match="cannot be written by another argument"):
        run([[0, 1, 0], 1])
