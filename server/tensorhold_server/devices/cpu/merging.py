"""Merges the states of a plan's passes and finishes them, a bounded part at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from tensorhold._common.system import parallel
from tensorhold._common.tensor.dtypes import Array
from tensorhold._common.tensor.spec import Shape, dense_steps
from tensorhold_server.devices.cpu import states
from tensorhold_server.devices.cpu.states import State
from tensorhold_server.plan.boxes import Walk
from tensorhold_server.plan.reduce import ReducePart, ReducePass, ReducePlan, Step

MOST_STATES = 1 << 18  # of one chunk
_PARTS_AT_ONCE = 8

Part = TypeVar("Part")


def reduce_in_parts(plan: ReducePlan, reduce_pass: Callable[[ReducePass], State], results: Sequence[Array]) -> None:
    """`reduce_pass` gives states of shape `(chunks, *shape)`, and `results` are flat."""

    def run_part(part: ReducePart) -> None:
        with np.errstate(all="ignore"):
            state = _merged(part, reduce_pass) if plan.reduced else states.of_nothing(plan.kind, part.outputs)
            for result, values in zip(results, states.finish(plan, state), strict=True):
                result[part.start : part.start + part.outputs] = values

    run_a_few_at_once(run_part, plan.parts(MOST_STATES))


def run_a_few_at_once(work: Callable[[Part], None], parts: Iterator[Part]) -> None:
    """Each part takes working memory, so only so many run in parallel, however many cores there are."""
    while batch := list(itertools.islice(parts, _PARTS_AT_ONCE)):
        parallel.run(work, batch)


def _merged(part: ReducePart, reduce_pass: Callable[[ReducePass], State]) -> State:
    merged: State = ()
    for step in part.steps:
        kind = step.reduce_pass.kind
        state = reduce_pass(step.reduce_pass)
        if kind in ("argmin", "argmax"):
            state = state[0], _among_all_reduced(step, state[1])
        folded, out, kept, dense_outputs = _placing(step)
        state = states.merge(kind, state, folded)
        if not merged and dense_outputs == part.outputs:
            merged = tuple([field.reshape(-1) for field in state])
            continue
        merged = merged or tuple(np.empty(part.outputs, field.dtype) for field in state)
        places = tuple(out.view(field, kept) for field in merged)
        if not step.first:
            state = states.merge(kind, states.stack([places, state]), (0,))
        for place, field in zip(places, state, strict=True):
            place[...] = field
    return merged


@lru_cache(maxsize=1024)
def _placing(step: Step) -> tuple[Shape, Walk, Shape, int]:
    """The axes of its states that merge, where the rest go and their shape, and their count if they go in order."""
    strides = step.out.strides
    folded = (0, *(axis + 1 for axis, stride in enumerate(strides) if stride == 0))
    out = Walk(step.out.offset, tuple(filter(None, strides)))
    kept = tuple(extent for extent, stride in zip(step.reduce_pass.shape, strides, strict=True) if stride)
    return folded, out, kept, math.prod(kept) if out.strides == dense_steps(kept) else 0


def _among_all_reduced(step: Step, positions: Array) -> Array:
    if step.tag_stride != 1 or step.tag.offset:
        positions = positions * step.tag_stride + step.tag.offset
    if any(step.tag.strides):
        for grid, stride in zip(np.indices(step.reduce_pass.shape, sparse=True), step.tag.strides, strict=True):
            positions = positions + grid * stride
    return positions
