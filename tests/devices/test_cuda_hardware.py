"""What the product takes a driver to do. On a real GPU, these also show that the emulator is true to it."""

import os
import socket
import subprocess
from contextlib import closing

import numpy as np
import pytest

from tensorhold._common.system import cuda
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices.base import Span
from tensorhold_server.plan.map import plan_reorder
from tensorhold_server.plan.reduce import plan_reduce
from tests import needs, oracle
from tests.devices.conftest import Rig, opened
from tests.servers import eventually, python

pytestmark = pytest.mark.gpu

UINT8 = np.dtype(np.uint8)
PATTERN = np.arange(256, dtype=UINT8)
BORROWER = """
import cupy
from tensorhold._common.system import cuda
mapping = cuda.gpus()[0].attach(int(sys.argv[1]), int(sys.argv[2]), writable=False)
x = cupy.ndarray(256, "uint8", cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(mapping.address, 256, mapping, 0), 0))
print(int(x.sum()))
"""
LENDER = """
    import socket
    from tensorhold_server.devices import open_device
    from tensorhold_server.devices.base import Span
    device, peer = open_device("cuda:0"), socket.socket(fileno=int(sys.argv[1]))
    slab = device.allocate(1 << 30)
    device.write(Span(slab, 0, 256), 0, np.arange(256, dtype="uint8"))
    socket.send_fds(peer, [b"."], [device.export(slab)])
    peer.recv(1)
"""


@pytest.fixture
def device():
    return opened(needs.device("cuda:0"))


@pytest.fixture
def loan(device):
    """A descriptor, and the size of its memory."""
    slab = device.allocate(1)
    device.write(Span(slab, 0, 256), 0, PATTERN)
    fd = device.export(slab)
    assert fd is not None, "this driver cannot export memory"
    yield fd, slab.nbytes
    os.close(fd)
    device.free(slab)


@pytest.fixture
def orphan(device):
    """A mapping of a GiB whose lender has been killed."""
    mine, theirs = socket.socketpair()
    with mine, theirs, python(LENDER, theirs.fileno(), pass_fds=[theirs.fileno()]) as lender:
        theirs.close()
        try:
            _, (fd,), _, _ = socket.recv_fds(mine, 1, 1)
            mapping = cuda.gpus()[0].attach(fd, 1 << 30, writable=False)
            os.close(fd)
        finally:
            lender.kill()
    with closing(mapping):
        yield mapping


def first_bytes(mapping):
    cupy = needs.module("cupy")
    memory = cupy.cuda.UnownedMemory(mapping.address, 256, mapping, 0)
    return cupy.ndarray(256, UINT8, cupy.cuda.MemoryPointer(memory, 0))


def borrow(loan, more="", prefix=()):
    """All that another process prints, having mapped the loan."""
    with python(BORROWER + more, *loan, prefix=prefix, pass_fds=loan[:1], stderr=subprocess.STDOUT) as borrower:
        return borrower.stdout.read()


def test_another_process_reads_lent_memory(loan):
    assert str(PATTERN.sum()) in borrow(loan).splitlines()


def test_a_process_in_private_namespaces_reads_lent_memory(loan):
    unshare = ["unshare", "--map-root-user", "--pid", "--ipc", "--fork", "--mount-proc"]
    needs.require(not subprocess.run([*unshare, "true"], capture_output=True).returncode, "permission to use unshare")
    assert str(PATTERN.sum()) in borrow(loan, prefix=unshare).splitlines()


@pytest.mark.hardware
def test_torch_takes_lent_memory_from_cupy_by_dlpack(loan):
    torch = needs.cuda_torch()
    with closing(cuda.gpus()[0].attach(*loan, writable=False)) as mapping:
        tensor = torch.from_dlpack(first_bytes(mapping))
        assert (tensor.data_ptr(), tensor.tolist()) == (mapping.address, PATTERN.tolist())


def test_a_write_to_read_only_memory_harms_only_the_writer(loan):
    assert "illegal" in borrow(loan, "x += 1; x.device.synchronize()").lower()
    assert str(PATTERN.sum()) in borrow(loan).splitlines()


def test_lent_memory_outlives_its_killed_lender(orphan):
    oracle.assert_same_bits(first_bytes(orphan).get(), PATTERN)


@pytest.mark.alone
def test_the_last_unmap_frees_a_killed_lenders_memory(orphan):
    runtime = needs.module("cupy").cuda.runtime
    free, _ = runtime.memGetInfo()
    orphan.close()
    eventually(lambda: runtime.memGetInfo()[0] - free >= 1 << 29)


@pytest.mark.hardware  # the emulator would take minutes
@pytest.mark.alone
def test_a_tensor_of_over_2_to_the_32_elements_is_transposed_and_reduced(device):
    src, dst = make_spec(UINT8, (65552, 65536)), make_spec(UINT8, (65536, 65552))
    needs.require(device.capacity >= 2 * src.nbytes, "9 GiB of GPU memory")
    source, target = (Span(device.allocate(src.nbytes), 0, src.nbytes) for _ in range(2))
    data = np.zeros(src.shape, UINT8)
    data[-1, -2] = 9
    device.write(source, 0, data.reshape(-1))
    device.map(plan_reorder(src, dst, (1, 0)), source, target)
    (position,) = Rig(device).reduce(plan_reduce(dst, "argmax"), target)
    assert position == dst.size - 1 - dst.shape[1]
    device.free(source.slab)
    device.free(target.slab)
