"""A buffer over a file that somebody else provides, as the data directory does for a live tensor."""

import os
import threading

import numpy as np
import pytest

from tensorhold._common.errors import OutOfMemoryError
from tensorhold._common.protocol import framing
from tensorhold._common.system.libc import PAGE
from tensorhold_server.devices.base import DeviceSlab
from tensorhold_server.devices.cpu import CpuDevice
from tensorhold_server.memory import Allocator, References, loans

NBYTES = 3 << 20


@pytest.fixture
def slab(tmp_path):
    host = np.memmap(tmp_path / "file", "uint8", "w+", offset=PAGE, shape=NBYTES)
    fd = os.open(tmp_path / "file", os.O_RDWR)
    yield DeviceSlab(nbytes=NBYTES, host=host, file=fd, file_offset=PAGE)
    os.close(fd)


def test_it_counts_until_its_last_loan_ends_and_is_lent_without_the_rest_of_its_file(slab):
    memory, freed, fds = Allocator([CpuDevice()], NBYTES), threading.Event(), []
    with References(memory) as references:
        (mapping,) = loans.lend_views([references.adopt(slab, NBYTES, freed.set)], fds).mappings
    assert (mapping.offset, mapping.nbytes) == (PAGE, NBYTES)
    with References(memory) as references, pytest.raises(OutOfMemoryError):
        references.allocate(memory.host, 1)
    assert not freed.is_set()
    framing.close_all(fds)
    assert freed.wait(20)
    assert memory.usage(memory.host).used == 0


def test_it_can_take_the_place_of_a_buffer_that_fills_the_quota(slab):
    memory = Allocator([CpuDevice()], NBYTES)
    with References(memory) as references:
        staged = references.allocate(memory.host, NBYTES)
        with pytest.raises(OutOfMemoryError):
            references.adopt(slab, NBYTES, print)
        memory.rename([references.adopt(slab, NBYTES, print, replacing=staged)], [])
    usage = memory.usage(memory.host)
    assert (usage.used, usage.held) == (NBYTES, NBYTES)
