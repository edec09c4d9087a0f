"""The `cpu` device: shared memory, and NumPy or a vectorised kernel to work on it."""

import math
import platform
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tensorhold._common.system.parallel import CORES, copy
from tensorhold._common.tensor.dtypes import Array, DType
from tensorhold._common.tensor.spec import Spec
from tensorhold_server.devices.base import Device, DeviceSlab, Span
from tensorhold_server.devices.cpu import general, lanes
from tensorhold_server.devices.cpu.capacity import usable_memory
from tensorhold_server.devices.cpu.jit.calls import run_together
from tensorhold_server.devices.cpu.jit.library import Library
from tensorhold_server.devices.cpu.merging import reduce_in_parts, run_a_few_at_once
from tensorhold_server.devices.cpu.shared_memory import SharedMemory, region
from tensorhold_server.devices.cpu.states import State
from tensorhold_server.devices.cpu.tiling import trimmed
from tensorhold_server.devices.cpu.tuned_map import fit_map
from tensorhold_server.devices.cpu.tuned_reduce import ReduceLaunch, fit_finished, fit_reduce
from tensorhold_server.plan import regroup
from tensorhold_server.plan.map import MapPlan
from tensorhold_server.plan.reduce import ReducePass, ReducePlan


class CpuDevice(Device):
    name = "cpu"
    slab_bytes = 16 << 20
    tuned_from = 1 << 17  # elements in a box or a pass; NumPy runs smaller ones

    def __init__(self) -> None:
        self.description = f"{platform.machine()}, {CORES} cores"
        self.capacity = usable_memory()
        self._memory = SharedMemory()
        self.kernels = Library()

    def allocate(self, nbytes: int) -> DeviceSlab:
        return self._memory.allocate(nbytes)

    def allocate_sparse(self, capacity: int) -> DeviceSlab:
        return self._memory.allocate_sparse(capacity)

    def free(self, slab: DeviceSlab) -> None:
        if slab.unlock:
            slab.unlock()
        self._memory.free(slab)

    def write(self, dst: Span, start: int, data: Array) -> None:
        copy(_bytes(dst)[start : start + len(data)], data)

    def read(self, src: Span, start: int, out: Array) -> None:
        copy(out, _bytes(src)[start : start + len(out)])

    def map(self, plan: MapPlan, src: Span, dst: Span) -> None:
        in_place = src.slab is dst.slab and -src.nbytes < src.offset - dst.offset < dst.nbytes
        rows = 1 if plan.rows is None else len(plan.rows.src)
        calls = []
        for box in (part for whole in plan.boxes for part in trimmed(whole)):
            if (
                rows * math.prod(box.shape) >= self.tuned_from
                and (launch := fit_map(plan, box, in_place=in_place))
                and (kernel := self.kernels.get_if_ready(launch.key))
            ):
                calls.append(launch.call(kernel, plan, region(src), region(dst)))
            else:
                general.map_box(plan, box, _elements(src, plan.src_dtype), _elements(dst, plan.dst_dtype))
        if calls:
            run_together(calls)

    def reduce(self, plan: ReducePlan, src: Span, results: Sequence[Span]) -> None:
        large = plan.src.size >= self.tuned_from
        if large and regroup.pays_to_regroup(plan):
            run_a_few_at_once(partial(self._reduce_piece, plan, src, results), regroup.pieces(plan))
            return
        # With many outputs, states cost more than the pass. So a kernel writes the result itself where it can.
        if not (large and (fitted := fit_finished(plan))):
            _reduce_in_parts(plan, partial(self._run_pass, src), results)
            return
        reduce_pass, launch = fitted
        if kernel := self.kernels.get_if_ready(launch.key):
            address, nbytes = region(results[0])
            assert nbytes >= plan.results[0].nbytes
            launch.write(kernel, reduce_pass, region(src), address, nbytes)
        else:
            _reduce_in_parts(plan, partial(_run_pass_like, launch, src), results)

    def _reduce_piece(self, plan: ReducePlan, src: Span, results: Sequence[Span], ranges: tuple[range, ...]) -> None:
        piece = regroup.plan_piece(plan, ranges)
        matrix, *outputs = map(_scratch, (piece.reduce.src, *piece.reduce.results))
        self.map(piece.gather, src, matrix)
        self.reduce(piece.reduce, matrix, outputs)
        for scatter, output, result in zip(piece.scatters, outputs, results, strict=True):
            self.map(scatter, output, result)

    def _run_pass(self, src: Span, reduce_pass: ReducePass) -> State:
        if reduce_pass.length * math.prod(reduce_pass.shape) < self.tuned_from or not (
            launch := fit_reduce(reduce_pass)
        ):
            return general.reduce(reduce_pass, _elements(src, reduce_pass.dtype))
        if kernel := self.kernels.get_if_ready(launch.key):
            return launch.run(kernel, reduce_pass, region(src))
        return _run_pass_like(launch, src, reduce_pass)


def _run_pass_like(launch: ReduceLaunch, src: Span, reduce_pass: ReducePass) -> State:
    """Run the pass on NumPy, giving the same bits as the launch's kernel will once it is compiled."""
    return lanes.reduce(reduce_pass, _elements(src, reduce_pass.dtype), launch.chunk, launch.key.depth)


def _reduce_in_parts(plan: ReducePlan, reduce_pass: Callable[[ReducePass], State], results: Sequence[Span]) -> None:
    flat = [_elements(span, spec.dtype) for span, spec in zip(results, plan.results, strict=True)]
    reduce_in_parts(plan, reduce_pass, flat)


def _scratch(spec: Spec) -> Span:
    return Span(DeviceSlab(nbytes=spec.nbytes, host=np.empty(spec.nbytes, np.uint8), id=b""), 0, spec.nbytes)


def _bytes(span: Span) -> Array:
    assert span.slab.host is not None
    return span.slab.host[span.offset : span.offset + span.nbytes]


def _elements(span: Span, dtype: DType) -> Array:
    assert span.slab.view is not None
    return np.frombuffer(span.slab.view, dtype, span.nbytes // dtype.itemsize, span.offset)


def open_device(ordinal: int) -> Device:
    return CpuDevice()
