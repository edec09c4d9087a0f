"""Stand-ins for the CUDA driver and CuPy, on host memory, so that the code above them runs without a GPU.

Allocations are memfds and mappings are real ones, with their protections. Queued work runs only when
somebody waits for it, so a missing wait gives a wrong answer.
"""

import ctypes
import itertools
import mmap
import os
from contextlib import suppress
from types import SimpleNamespace

import numpy as np

from tensorhold._shared import cuda, libc
from tests import needs

GRANULARITY = 2 << 20
UUIDS = [bytes(range(16)), bytes(range(16, 32))]
_CONTEXT_FREE = ("cuInit", "cuDevice", "cuCtxPushCurrent")


def bindings():
    needs.module("cuda")
    return needs.module("cuda.bindings.driver")


def protect(address, nbytes, protection):
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), protection)


class Driver:
    """Takes the place of `cuda.bindings.driver`, whose real types it keeps."""

    def __init__(self, monkeypatch):
        self.real = bindings()
        self.calls, self.failures, self.queued = [], {}, []
        self.contexts, self.handles, self.reserved, self.mapped = [], {}, {}, {}
        self.gpus = len(UUIDS)
        self._numbers = itertools.count(1)
        try:
            self.real.cuDriverGetVersion()
            self._dry = False
        except RuntimeError:
            self._dry = True
        monkeypatch.setattr(cuda, "_driver", lambda: self)
        monkeypatch.setattr(cuda, "_gpu", cuda.cache(cuda.Gpu))

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(self.real, name)

        def call(*arguments):
            if self._dry:  # the real binding checks the arguments' types before it misses the driver
                with suppress(RuntimeError):
                    getattr(self.real, name)(*arguments)
            assert self.contexts or name.startswith(_CONTEXT_FREE), f"{name} needs a current context"
            self.calls.append(name)
            if self.failures.get(name):
                return self.real.CUresult(self.failures[name].pop(0)), None
            output = getattr(self, f"_{name}")(*arguments)
            return (self.real.CUresult(0),) if output is None else (self.real.CUresult(0), output)

        return call

    def memory_calls(self):
        return [name for name in self.calls if name.startswith(("cuMem", "cuCtxSynchronize"))]

    def holds_nothing(self):
        return not (self.contexts or self.handles or self.reserved or self.mapped)

    def run_queued(self):
        while self.queued:
            self.queued.pop(0)()

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGetCount(self):
        return self.gpus

    def _cuDeviceGet(self, ordinal):
        return self.real.CUdevice(ordinal)

    def _cuDeviceGetUuid(self, device):
        return SimpleNamespace(bytes=UUIDS[int(device)])

    def _cuDeviceGetName(self, length, device):
        return b"Stand-in\0".ljust(length)

    def _cuDevicePrimaryCtxRetain(self, device):
        return self.real.CUcontext(100 + int(device))

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(int(context) - 100)

    def _cuCtxPopCurrent(self):
        self.contexts.pop()

    def _cuCtxSynchronize(self):
        self.run_queued()

    def _cuMemGetAllocationGranularity(self, properties, option):
        return GRANULARITY

    def _cuMemCreate(self, nbytes, properties, flags):
        assert (nbytes % GRANULARITY, flags, properties.location.id) == (0, 0, self.contexts[-1])
        assert properties.location.type.name == "CU_MEM_LOCATION_TYPE_DEVICE"
        assert properties.type.name == "CU_MEM_ALLOCATION_TYPE_PINNED"
        assert properties.requestedHandleTypes.name == "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"
        fd = libc.memfd("gpu")
        os.ftruncate(fd, nbytes)
        return self._handle(fd)

    def _handle(self, fd):
        self.handles[number := next(self._numbers)] = fd
        return self.real.CUmemGenericAllocationHandle(number)

    def _cuMemExportToShareableHandle(self, handle, kind, flags):
        return os.dup(self.handles[int(handle)])

    def _cuMemImportFromShareableHandle(self, fd, kind):
        return self._handle(os.dup(fd))

    def _cuMemRelease(self, handle):
        os.close(self.handles.pop(int(handle)))

    def _cuMemAddressReserve(self, nbytes, alignment, wanted, flags):
        address = libc.map_file(-1, 0, nbytes, libc.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.reserved[address] = nbytes
        return self.real.CUdeviceptr(address)

    def _cuMemAddressFree(self, address, nbytes):
        assert address not in self.mapped
        assert self.reserved.pop(address) == nbytes
        libc.unmap(address, nbytes)

    def _cuMemMap(self, address, nbytes, offset, handle, flags):
        fd = self.handles[int(handle)]
        assert (offset, nbytes, nbytes) == (0, self.reserved[address], os.fstat(fd).st_size)
        libc.remap_file(address, fd, 0, nbytes, libc.MAP_SHARED)
        self._allow(address, nbytes, 0)

    def _cuMemSetAccess(self, address, nbytes, accesses, count):
        (access,) = accesses
        assert (count, access.location.id) == (1, self.contexts[-1])
        self._allow(address, nbytes, int(access.flags))  # CUDA's flags have mprotect's values

    def _allow(self, address, nbytes, protection):
        self.mapped[address] = protection
        protect(address, nbytes, protection)

    def _cuMemUnmap(self, address, nbytes):
        del self.mapped[address]
        protect(address, nbytes, 0)

    def _cuMemcpyHtoD(self, address, source, nbytes):
        staged = ctypes.string_at(source, nbytes)
        self.queued.append(lambda: ctypes.memmove(address, staged, nbytes))


class _Stream:
    def __init__(self, streams):
        self.ptr, self.work, self.finished = len(streams), [], 0
        streams.append(self)

    def synchronize(self, until=None):
        while self.finished < (len(self.work) if until is None else until):
            work, self.work[self.finished] = self.work[self.finished], None
            self.finished += 1
            work()


class _Event:
    def __init__(self, disable_timing):
        self.synchronize = lambda: None

    def record(self, stream):
        until = len(stream.work)
        self.synchronize = lambda: stream.synchronize(until)


class ServerCuPy:
    """The part of CuPy that the device uses. `run(name, blocks, arguments)` carries out a launch."""

    def __init__(self, run):
        self.run, self.streams, self.sizes, self.locked = run, [], {}, {}
        self.pinned, self.pool_trims, self.device, self.failure = [], 0, None, None
        runtime = SimpleNamespace(
            setDevice=self._set_device,
            memGetInfo=lambda: (8 << 30, 16 << 30),
            memcpyAsync=self._copy,
            memcpyDefault=4,
            hostRegister=lambda address, nbytes, flags: self.locked.update({address: nbytes}),
            hostUnregister=self.locked.pop,
            pointerGetAttributes=self._attributes,
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            Device=lambda ordinal: SimpleNamespace(compute_capability="90"),
            Stream=lambda non_blocking: _Stream(self.streams),
            Event=_Event,
            Module=lambda: SimpleNamespace(load=self._load, get_function=self._function),
            Memory=self._allocate,
            alloc=self._allocate,
            alloc_pinned_memory=self._pin,
        )

    def get_default_memory_pool(self):
        return self

    def free_all_blocks(self):
        self.pool_trims += 1

    def _set_device(self, ordinal):
        if self.failure:
            raise self.failure
        self.device = ordinal

    def _allocate(self, nbytes):
        memory = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
        self.sizes[memory.ctypes.data] = nbytes
        return SimpleNamespace(ptr=memory.ctypes.data, size=nbytes, memory=memory)

    def _attributes(self, address):
        return SimpleNamespace(type=int(any(0 <= address - start < size for start, size in self.locked.items())))

    def _pin(self, nbytes):
        self.pinned.append(nbytes)
        return mmap.mmap(-1, nbytes)

    def _copy(self, dst, src, nbytes, kind, stream):
        self.streams[stream].work.append(lambda: ctypes.memmove(dst, src, nbytes))

    def _load(self, cubin):
        assert cubin.startswith(b"\x7fELF")

    def _function(self, name):
        return lambda grid, block, arguments, stream: stream.work.append(lambda: self.run(name, *grid, arguments))


def client_cupy(driver):
    """The part of CuPy that the client uses, over NumPy."""

    class ndarray:
        def __init__(self, shape, dtype, pointer, host=None):
            self.host = np.ndarray(shape, dtype, pointer.memory) if host is None else host
            self.data, self.dtype, self.shape = pointer, self.host.dtype, self.host.shape
            self.itemsize, self.strides = self.host.itemsize, self.host.strides

        def over(self, host):
            return ndarray(None, None, self.data, host)

        def view(self, dtype):
            return self.over(self.host.view(dtype))

        def get(self, order):
            return self.host.copy(order)

        def set(self, data):
            staged = data.copy()
            driver.queued.append(lambda: np.copyto(self.host, staged))

        def copy(self):
            copy = empty(self.shape, self.dtype)
            copy.host[...] = self.host
            return copy

    def pointer(memory, ordinal):
        return SimpleNamespace(memory=memory, ptr=memory.ctypes.data, device_id=ordinal)

    def empty(shape, dtype):
        nbytes = np.empty(shape, dtype).nbytes
        return ndarray(shape, dtype, pointer(np.zeros(nbytes, np.uint8), current[0]))

    def copyto(dst, src):
        assert dst.data.device_id == src.data.device_id == current[0]
        assert "float8" not in src.dtype.name, "CuPy has no kernels for float8"
        driver.queued.append(lambda: np.copyto(dst.host, src.host))

    class Device:
        def __init__(self, ordinal):
            self.ordinal, self.synchronize = ordinal, driver.run_queued

        def __enter__(self):
            current.insert(0, current[0] if self.ordinal is None else self.ordinal)

        def __exit__(self, *error):
            current.pop(0)

    current = [0]
    return SimpleNamespace(
        ndarray=ndarray,
        empty=empty,
        copyto=copyto,
        asarray=lambda foreign: foreign.array,
        from_dlpack=lambda foreign: foreign.array,
        cuda=SimpleNamespace(
            is_available=lambda: True,
            Device=Device,
            UnownedMemory=lambda at, nbytes, owner, gpu: (libc.bytes_at(at, nbytes, owner=owner), gpu),
            MemoryPointer=lambda memory, offset: pointer(*memory),
        ),
    )
