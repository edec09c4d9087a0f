"""A buffer over a file that somebody else provides, as the data directory does for a live tensor."""

import os
import threading

import numpy as np
import pytest

from tensorhold._common.errors import OutOfMemoryError
from tensorhold._common.protocol import framing
from tensorhold._common.system.libc import PAGE
from tensorhold_server.devices.base import Slab
from tensorhold_server.devices.cpu import CpuDevice
from tensorhold_server.memory import Memory, Pins, loans

NBYTES = 3 << 20


@pytest.fixture
def slab(tmp_path):
    host = np.memmap(tmp_path / "file", "uint8", "w+", offset=PAGE, shape=NBYTES)
    fd = os.open(tmp_path / "file", os.O_RDWR)
    yield Slab(nbytes=NBYTES, host=host, file=fd, file_offset=PAGE)
    os.close(fd)


def test_it_counts_until_its_last_loan_ends_and_is_lent_without_the_rest_of_its_file(slab):
    memory, freed, fds = Memory([CpuDevice()], NBYTES), threading.Event(), []
    with Pins(memory) as pins:
        (mapping,) = loans.lend_views([pins.adopt(slab, NBYTES, freed.set)], fds).mappings
    assert (mapping.offset, mapping.nbytes) == (PAGE, NBYTES)
    with Pins(memory) as pins, pytest.raises(OutOfMemoryError):
        pins.allocate(memory.host, 1)
    assert not freed.is_set()
    framing.close_all(fds)
    assert freed.wait(20)
    assert memory.usage(memory.host).used == 0


def test_it_can_take_the_place_of_a_buffer_that_fills_the_quota(slab):
    memory = Memory([CpuDevice()], NBYTES)
    with Pins(memory) as pins:
        staged = pins.allocate(memory.host, NBYTES)
        with pytest.raises(OutOfMemoryError):
            pins.adopt(slab, NBYTES, print)
        memory.rename([pins.adopt(slab, NBYTES, print, replacing=staged)], [])
    usage = memory.usage(memory.host)
    assert (usage.used, usage.held) == (NBYTES, NBYTES)
