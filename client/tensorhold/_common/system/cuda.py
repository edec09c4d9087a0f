"""The CUDA driver calls that share GPU memory between processes, for the server and the client alike."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import Any

from tensorhold._common.errors import FailedPreconditionError, OutOfMemoryError
from tensorhold._common.sizes import round_up

OUT_OF_MEMORY, UNAVAILABLE = 2, 46  # in the driver's status codes and the runtime's alike
_FIRST_WITH_CONTEXT_EVENTS = 12050
_INIT_CAUSES = {
    3: "CUDA cannot be used in a process forked after it started: use the spawn start method",
    100: "no CUDA GPU is visible",
}


class DriverError(FailedPreconditionError):
    status: int


def _driver() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise FailedPreconditionError(
            "the cuda-bindings package is missing: install tensorhold with the cuda12 or cuda13 extra"
        ) from error


def _call(name: str, *arguments: object) -> Any:
    """The call's output, if it has one. The driver reports a failure by a code, and never raises."""
    status, *outputs = getattr(_driver(), name)(*arguments)
    if status == OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU is out of memory")
    if status:
        hint = ", as it does in exclusive-process mode while another process has the GPU" * (status == UNAVAILABLE)
        error = DriverError(f"the driver's {name} failed with {status.name}{hint}")
        error.status = int(status)
        raise error
    return outputs[0] if outputs else None


def device_count() -> int:
    """At least 1. The error's text is a cause, to follow "since" or a colon."""
    try:
        _call("cuInit", 0)
    except RuntimeError as error:  # the bindings load the driver's library at their first call
        raise FailedPreconditionError("no NVIDIA driver is installed") from error
    except DriverError as error:
        raise FailedPreconditionError(_INIT_CAUSES.get(error.status, str(error))) from error
    count: int = _call("cuDeviceGetCount")
    if not count:
        raise FailedPreconditionError(_INIT_CAUSES[100])
    return count


class Gpu:
    """One GPU, as this process numbers it. Looking at it costs no context; using it does."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._device = _call("cuDeviceGet", ordinal)
        # Before CUDA 13, the call without the suffix gives all MIG instances of a GPU the same UUID.
        get_uuid = "cuDeviceGetUuid_v2" if _driver().CUDA_VERSION < 13000 else "cuDeviceGetUuid"
        self.uuid = bytes(_call(get_uuid, self._device).bytes)
        self.name: str = _call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()

    @property
    def capability(self) -> int:
        """Its compute capability, such as 90 for 9.0."""
        return 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")

    @property
    def is_exclusive(self) -> bool:
        """Whether only one process at a time may use it. Under MPS that process is MPS's own, which all share."""
        if self._attribute("COMPUTE_MODE") != _driver().CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS:
            return False
        try:
            return not self._attribute("MPS_ENABLED")
        except DriverError:  # a driver too old to say
            return True

    def _attribute(self, name: str) -> int:
        attribute = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", attribute, self._device))

    @cached_property
    def _context(self) -> Any:
        return _call("cuDevicePrimaryCtxRetain", self._device)  # the one that CuPy and torch use

    @contextmanager
    def current(self) -> Iterator[None]:
        """Work on this GPU, on any thread, and leave that thread's own choice as it was."""
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    def synchronize(self) -> None:
        """Wait for this process's work on every stream."""
        with self.current():
            _call("cuCtxSynchronize")

    def fence(self) -> Callable[[], None] | None:
        """What waits, on any thread, for the work queued so far on every stream. None if that has ended already.

        Like `synchronize`, this would ruin a graph capture. The wait does not.
        """
        driver = _driver()
        flags = driver.CUevent_flags
        with self.current():
            if min(_call("cuDriverGetVersion"), driver.CUDA_VERSION) < _FIRST_WITH_CONTEXT_EVENTS:
                _call("cuCtxSynchronize")
                return None
            event = _call("cuEventCreate", flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING)
            _call("cuCtxRecordEvent", self._context, event)
            if not driver.cuEventQuery(event)[0]:
                _call("cuEventDestroy", event)
                return None

        def wait() -> None:
            with self.current():
                _call("cuThreadExchangeStreamCaptureMode", driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
                _call("cuEventSynchronize", event)
                _call("cuEventDestroy", event)

        return wait

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        self.start_upload(address, host_address, nbytes)
        self.synchronize()

    def start_upload(self, address: int, host_address: int, nbytes: int) -> None:
        """The host's memory may be reused at once, but the bytes have surely landed only after `synchronize`."""
        with self.current():
            _call("cuMemcpyHtoD", address, host_address, nbytes)

    def create(self, nbytes: int) -> "Mapping":
        """New exportable memory, with any contents, rounded up to the driver's granularity."""
        driver = _driver()
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _descriptor_type()
        self.locate(properties.location)
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        with self.current():
            nbytes = round_up(max(nbytes, 1), _call("cuMemGetAllocationGranularity", properties, minimum))
            return Mapping(self, _call("cuMemCreate", nbytes, properties, 0), nbytes, writable=True)

    def attach(self, fd: int, nbytes: int, *, writable: bool) -> "Mapping":
        """The whole of the memory behind an exported descriptor, which stays the caller's to close."""
        with self.current():
            handle = _call("cuMemImportFromShareableHandle", fd, _descriptor_type())
            return Mapping(self, handle, nbytes, writable=writable)

    def locate(self, location: Any) -> None:
        location.type, location.id = _driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self.ordinal


_gpu = cache(Gpu)


def gpus() -> list[Gpu]:
    return [_gpu(ordinal) for ordinal in range(device_count())]


class Mapping:
    """An allocation at an address. Its memory lasts until every process has closed its mapping."""

    def __init__(self, gpu: Gpu, handle: Any, nbytes: int, *, writable: bool) -> None:
        """Takes over `handle`, even on failure. The GPU must be current."""
        self.gpu, self.nbytes, self._handle = gpu, nbytes, handle
        with ExitStack() as undo:
            undo.callback(_call, "cuMemRelease", handle)
            self.address = int(_call("cuMemAddressReserve", nbytes, 0, 0, 0))
            undo.callback(_call, "cuMemAddressFree", self.address, nbytes)
            _call("cuMemMap", self.address, nbytes, 0, handle, 0)
            undo.callback(_call, "cuMemUnmap", self.address, nbytes)
            self._allow(writable)
            self._undo = undo.pop_all()

    def export(self) -> int:
        """A new descriptor, which the caller closes."""
        with self.gpu.current():
            return int(_call("cuMemExportToShareableHandle", self._handle, _descriptor_type(), 0))

    def freeze(self) -> None:
        """Wait for queued work, then make any later write fault."""
        with self.gpu.current():
            _call("cuCtxSynchronize")
            self._allow(writable=False)

    def close(self) -> None:
        with self.gpu.current(), self._undo:
            _call("cuCtxSynchronize")  # unmapping does not wait for kernels

    def unmap(self) -> None:
        """As `close`, for a caller who knows that no queued work uses it."""
        with self.gpu.current():
            self._undo.close()

    def _allow(self, writable: bool) -> None:
        driver = _driver()
        access, flags = driver.CUmemAccessDesc(), driver.CUmemAccess_flags
        self.gpu.locate(access.location)
        access.flags = flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        _call("cuMemSetAccess", self.address, self.nbytes, [access], 1)


def _descriptor_type() -> Any:
    return _driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
