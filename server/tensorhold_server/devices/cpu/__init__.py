"""The `cpu` device: shared memory, and NumPy or a vectorised kernel to work on it."""

import platform

import numpy as np

from tensorhold._shared.dtypes import Array, DType
from tensorhold._shared.parallel import CORES, copy
from tensorhold_server.devices.base import Device, Slab, Span
from tensorhold_server.devices.cpu import general
from tensorhold_server.devices.cpu.shared_memory import SharedMemory, usable_memory
from tensorhold_server.plan.map import MapPlan
from tensorhold_server.plan.reduce import Sweep
from tensorhold_server.plan.states import State


class CpuDevice(Device):
    name = "cpu"
    slab_bytes = 4 << 20
    reduce_states = 1 << 17

    def __init__(self) -> None:
        self.description = f"{platform.machine()}, {CORES} cores"
        self.capacity = usable_memory()
        self._memory = SharedMemory()

    def allocate(self, nbytes: int) -> Slab:
        return self._memory.allocate(nbytes)

    def free(self, slab: Slab) -> None:
        self._memory.free(slab)

    def write(self, dst: Span, start: int, data: Array) -> None:
        copy(_bytes(dst)[start : start + len(data)], data)

    def read(self, src: Span, start: int, out: Array) -> None:
        copy(out, _bytes(src)[start : start + len(out)])

    def map(self, plan: MapPlan, src: Span, dst: Span) -> None:
        for box in plan.boxes:
            general.map_box(plan, box, _elements(src, plan.src_dtype), _elements(dst, plan.dst_dtype))

    def reduce(self, sweep: Sweep, src: Span) -> State:
        return general.reduce(sweep, _elements(src, sweep.dtype))


def _bytes(span: Span) -> Array:
    assert span.slab.host is not None
    return span.slab.host[span.offset : span.offset + span.nbytes]


def _elements(span: Span, dtype: DType) -> Array:
    return np.frombuffer(_bytes(span).data, dtype, span.nbytes // dtype.itemsize)


def open_device(ordinal: int) -> Device:
    return CpuDevice()
