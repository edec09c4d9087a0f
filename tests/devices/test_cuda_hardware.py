"""What the product takes a driver to do. On a real GPU, these also show that the emulator is true to it."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tensorhold import _gpu
from tensorhold._shared.spec import make_spec
from tensorhold_server.devices.base import Span
from tensorhold_server.plan.map import plan_reorder
from tensorhold_server.plan.reduce import plan_reduce
from tests import needs, oracle
from tests.devices.conftest import Rig, opened
from tests.servers import eventually

pytestmark = pytest.mark.gpu

UINT8 = np.dtype(np.uint8)
PATTERN = np.arange(256, dtype=UINT8)
BORROWER = """
import sys, numpy as np
from tensorhold import _gpu
fd, nbytes, uuid = sys.argv[1:]
mapping = _gpu.GpuMapping(int(fd), int(nbytes), bytes.fromhex(uuid), writable=False, pin=None)
x = mapping.array(0, np.dtype("uint8"), (256,), "cupy")
print(int(x.sum()), flush=True)
"""
LENDER = """
import socket, sys, numpy as np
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
    slab = device.allocate(1)
    device.write(Span(slab, 0, 256), 0, PATTERN)
    fd = device.export(slab)
    assert fd is not None, "this driver cannot export memory"
    yield fd, slab.nbytes, device.uuid
    os.close(fd)
    device.free(slab)


def borrow(loan, more="", prefix=()):
    fd, nbytes, uuid = loan
    command = [*prefix, sys.executable, "-c", BORROWER + more, str(fd), str(nbytes), uuid.hex()]
    return subprocess.run(command, pass_fds=[fd], capture_output=True, text=True)


def test_another_process_reads_lent_memory(loan):
    assert borrow(loan).stdout == f"{PATTERN.sum()}\n"


def test_a_process_in_private_namespaces_reads_lent_memory(loan):
    unshare = ["unshare", "--map-root-user", "--pid", "--ipc", "--fork", "--mount-proc"]
    needs.require(not subprocess.run([*unshare, "true"], capture_output=True).returncode, "permission to use unshare")
    assert borrow(loan, prefix=unshare).stdout == f"{PATTERN.sum()}\n"


@pytest.mark.parametrize("kind", ["cupy", pytest.param("torch", marks=pytest.mark.hardware)])
def test_every_dtype_is_written_and_viewed_through_a_mapping(loan, kind):
    if kind == "torch":
        needs.cuda_torch()
    writer, reader = (_gpu.GpuMapping(*loan, writable=writable, pin=None) for writable in (True, False))
    for dtype in oracle.NUMBERS:
        array = oracle.noise((33, 65), dtype)
        writer.copy_in(256, _gpu.from_host(array, kind, 0).T)
        oracle.assert_same_bits(_gpu.to_host(reader.array(256, dtype, (65, 33), kind)), array.T)


@pytest.mark.hardware
def test_torch_takes_lent_memory_from_cupy_by_dlpack(loan):
    torch = needs.cuda_torch()
    x = _gpu.GpuMapping(*loan, writable=False, pin=None).array(0, UINT8, (256,), "cupy")
    tensor = torch.from_dlpack(x)
    assert (tensor.data_ptr(), tensor.tolist()) == (x.data.ptr, PATTERN.tolist())


def test_a_write_to_read_only_memory_harms_only_the_writer(loan):
    writer = borrow(loan, "x += 1; x.device.synchronize()")
    assert "illegal" in writer.stderr.lower()
    assert borrow(loan).stdout == f"{PATTERN.sum()}\n"


def orphaned(device):
    """A mapping of a GiB whose lender has been killed."""
    mine, theirs = socket.socketpair()
    command = [sys.executable, "-c", LENDER, str(theirs.fileno())]
    with mine, theirs, subprocess.Popen(command, pass_fds=[theirs.fileno()]) as lender:
        theirs.close()
        try:
            _, (fd,), _, _ = socket.recv_fds(mine, 1, 1)
            mapping = _gpu.GpuMapping(fd, 1 << 30, device.uuid, writable=False, pin=None)
            os.close(fd)
        finally:
            lender.kill()
    return mapping


def test_lent_memory_outlives_its_killed_lender(device):
    oracle.assert_same_bits(_gpu.to_host(orphaned(device).array(0, UINT8, (256,), "cupy")), PATTERN)


@pytest.mark.alone
def test_the_last_unmap_frees_a_killed_lenders_memory(device):
    runtime, mapping = needs.module("cupy").cuda.runtime, orphaned(device)
    free, _ = runtime.memGetInfo()
    mapping.close()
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
