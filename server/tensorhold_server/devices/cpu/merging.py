"""Merges the states of a plan's passes and finishes them, a bounded part at a time."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.spec import dense_steps
from tensorhold_server.devices.cpu import states
from tensorhold_server.devices.cpu.states import State
from tensorhold_server.plan.boxes import Walk
from tensorhold_server.plan.reduce import ReducePart, ReducePass, ReducePlan, Step

MOST_STATES = 1 << 18  # of one chunk
_PARTS_AT_ONCE = 8


def reduce_in_parts(plan: ReducePlan, reduce_pass: Callable[[ReducePass], State], results: Sequence[Array]) -> None:
    """`reduce_pass` gives states of shape `(chunks, *shape)`, and `results` are flat."""

    def run_part(part: ReducePart) -> None:
        with np.errstate(all="ignore"):
            state = _merged(part, reduce_pass) if plan.reduced else states.of_nothing(plan.kind, part.outputs)
            for result, values in zip(results, states.finish(plan, state), strict=True):
                result[part.start : part.start + part.outputs] = values

    parts = plan.parts(MOST_STATES)
    while batch := list(itertools.islice(parts, _PARTS_AT_ONCE)):
        parallel.run(run_part, batch)


def _merged(part: ReducePart, reduce_pass: Callable[[ReducePass], State]) -> State:
    merged: State = ()
    for step in part.steps:
        kind, shape = step.reduce_pass.kind, step.reduce_pass.shape
        state = reduce_pass(step.reduce_pass)
        if kind in ("argmin", "argmax"):
            state = state[0], _among_all_reduced(step, state[1])
        reducing = [axis + 1 for axis, stride in enumerate(step.out.strides) if stride == 0]
        state = states.merge(kind, state, (0, *reducing))
        out = Walk(step.out.offset, tuple(stride for stride in step.out.strides if stride))
        kept = tuple(extent for extent, stride in zip(shape, step.out.strides, strict=True) if stride)
        if not merged and math.prod(kept) == part.outputs and out.strides == dense_steps(kept):
            merged = tuple(np.asarray(field).reshape(-1) for field in state)
            continue
        merged = merged or tuple(np.empty(part.outputs, field.dtype) for field in state)
        places = tuple(out.view(field, kept) for field in merged)
        if not step.first:
            state = states.merge(kind, states.stack([places, state]), (0,))
        for place, field in zip(places, state, strict=True):
            place[...] = field
    return merged


def _among_all_reduced(step: Step, positions: Array) -> Array:
    if step.tag_stride != 1 or step.tag.offset:
        positions = positions * step.tag_stride + step.tag.offset
    if any(step.tag.strides):
        for grid, stride in zip(np.indices(step.reduce_pass.shape, sparse=True), step.tag.strides, strict=True):
            positions = positions + grid * stride
    return positions
