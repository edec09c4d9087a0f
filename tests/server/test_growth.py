"""Buffers that grow on a GPU which is nearly full, and while they are lent."""

import os

import numpy as np
import pytest

import tensorhold as th
from tensorhold_server.devices import open_device
from tensorhold_server.devices.base import Device, DeviceSlab
from tensorhold_server.memory import Allocator, References, loans
from tests.oracle import noise

MIB = 1 << 20
VALUES = noise((6 * MIB,), "uint8")


class SmallGpu(Device):
    """Another program takes all of its free memory for the next `refusals` allocations after the table's is freed."""

    name, description, capacity, slab_bytes = "cuda:0", "", 10 * MIB, MIB
    map = reduce = None

    def __init__(self, nbytes=10 * MIB, refusals=0):
        self.nbytes, self.refusals, self.taken, self.contents = nbytes, refusals, 0, {}

    def allocate(self, nbytes):
        self.taken -= 1
        if self.taken >= 0 or nbytes + sum(map(len, self.contents.values())) > self.nbytes:
            raise MemoryError
        self.contents[slab := DeviceSlab(nbytes=nbytes)] = np.zeros(nbytes, np.uint8)
        return slab

    def free(self, slab):
        if len(self.contents.pop(slab)) >= len(VALUES):
            self.taken = self.refusals

    def write(self, dst, start, data):
        self.contents[dst.slab][dst.offset + start :][: len(data)] = data

    def read(self, src, start, out):
        out[:] = self.contents[src.slab][src.offset + start :][: len(out)]


def grow_by_a_mib(gpu, host_used=0):
    """Returns the error, if any, having checked that nothing is lost or leaked."""
    memory, error = Allocator([gpu, open_device("cpu")], 10 * MIB), None
    with References(memory) as work:
        work.allocate(memory.host, host_used, temporary=True)
        gpu.write(buffer := work.allocate(memory.default, len(VALUES)), 0, VALUES)
        try:
            assert work.grow(buffer, len(VALUES) + MIB)
        except th.OutOfMemoryError as refusal:
            error = str(refusal)
        gpu.read(buffer, 0, found := np.empty_like(VALUES))
        assert np.array_equal(found, VALUES)
        assert memory.default.used == buffer.nbytes == len(VALUES) + (0 if error else MIB)
        assert (memory.default.slabs.reserved, list(gpu.contents)) == (buffer.slab.nbytes, [buffer.slab])
        assert memory.host.used == host_used
    return error


@pytest.mark.parametrize("nbytes", [10 * MIB, 7 * MIB])
def test_a_buffer_that_does_not_fit_twice_moves_by_way_of_the_host(nbytes):
    assert grow_by_a_mib(SmallGpu(nbytes)) is None


@pytest.mark.parametrize("refusals", [1, 2])
def test_nothing_is_lost_if_another_program_takes_the_memory_during_the_move(refusals):
    assert "more than the device can give now" in grow_by_a_mib(SmallGpu(refusals=refusals))


def test_a_refusal_names_its_cause():
    assert "needs 1.0 MiB on cuda:0" in grow_by_a_mib(SmallGpu(len(VALUES)))
    assert "by way of the host it needs 6.0 MiB on cpu" in grow_by_a_mib(SmallGpu(), host_used=70 * MIB)
    (gpu := SmallGpu()).largest_slab = len(VALUES)
    assert "has at most 6.0 MiB" in grow_by_a_mib(gpu)


@pytest.mark.emulated(memory_mib=256)
def test_a_table_of_over_half_of_a_gpu_grows():
    rows = noise((4, MIB // 16), "uint8")
    with th.embedded(device="cuda:0", memory="200MiB") as store:
        table = store.put("t", np.resize(rows, (140 * 16, MIB // 16)))
        for _ in range(6):
            table.append_(rows)
        assert (table[:].reshape(140 * 4 + 6, *rows.shape) == rows).all()


def test_growing_does_not_go_through_the_loans_and_each_keeps_its_own_size():
    class Unsearchable(list):
        __iter__ = __reversed__ = None

    memory, fds, sizes = Allocator([open_device("cpu")]), [], [4 * MIB, 5 * MIB, 6 * MIB]
    with References(memory) as work:
        buffer = work.allocate_growing(memory.host, sizes[0])
        for size in sizes:
            loans.lend_views([buffer], fds)
            locks = buffer.loans
            buffer.loans = locks if size == sizes[0] else Unsearchable(locks)
            assert work.grow(buffer, size + MIB)
            buffer.loans = locks
        assert sorted(map(buffer.lent_size, locks)) == sizes
        for fd in fds:
            os.close(fd)
        assert (buffer.loan(), buffer.lent_sizes) == (None, {})
