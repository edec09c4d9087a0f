"""Partial states of reductions: how they merge, and how a merged one becomes a result."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tensorhold._common.tensor.dtypes import FLOAT64, INT64, Array
from tensorhold._common.tensor.spec import Shape
from tensorhold_server.plan.reduce import Kind, ReducePass, ReducePlan, state_types

State: TypeAlias = tuple[Array, ...]
"""Equally shaped arrays. By the kind of pass:

sum, prod, asum, sumsq   (value,)
min, max                 (value,), NaN if any element is
argmin, argmax           (value, position): the first NaN, else the first extreme; along the whole pass
moments                  (count, mean, m2), where m2 is the sum of squared distances from the mean
stats                    (count, mean, m2, min, max) of the finite elements, then the number of NaNs.
                         With none finite: 0, 0, 0, +inf, -inf

`plan.reduce.state_types` gives their types.
"""


def empty_state(reduce_pass: ReducePass, chunks: int) -> State:
    """Room for the states of that many chunks. The fields lie evenly spaced in one array, as a kernel writes them."""
    dtypes = state_types(reduce_pass.kind, reduce_pass.wide)
    fields = np.empty((len(dtypes), chunks, *reduce_pass.shape), INT64)
    return tuple(field.view(dtype) for field, dtype in zip(fields, dtypes, strict=True))


def stack(states: Sequence[State]) -> State:
    """Several states as one, along a new first axis."""
    return tuple(np.stack(fields) for fields in zip(*states, strict=True))


def merge(kind: Kind, state: State, axes: Shape) -> State:
    """Fold the states that lie along `axes` into one."""
    if all(state[0].shape[axis] == 1 for axis in axes):
        return tuple(field.squeeze(axes) for field in state)
    match kind:
        case "sum" | "asum" | "sumsq":
            return (state[0].sum(axes),)
        case "prod":
            return (state[0].prod(axes),)
        case "min":
            return (state[0].min(axes),)
        case "max":
            return (state[0].max(axes),)
        case "argmin" | "argmax":
            values, positions = state
            best = (np.min if kind == "argmin" else np.max)(values, axes, keepdims=True)
            winners = (values == best) | (values != values)
            return best.squeeze(axes), positions.min(axes, where=winners, initial=np.iinfo(np.int64).max)
        case "moments":
            counts, means, m2 = state
            count = counts.sum(axes, keepdims=True)
            mean = (means * (counts / np.maximum(count, 1))).sum(axes, keepdims=True)
            between = np.where(counts > 0, counts * np.square(means - mean), 0)
            return count.squeeze(axes), mean.squeeze(axes), (m2 + between).sum(axes)
        case "stats":
            least, most, nans = state[3:]
            return (*merge("moments", state[:3], axes), least.min(axes), most.max(axes), nans.sum(axes))


def finish(plan: ReducePlan, state: State) -> State:
    """One array for each of the plan's results, not yet in that result's dtype."""
    match plan.op:
        case "mean":
            return (state[0] / plan.divisor,)
        case "var" | "std":
            variance = state[2] / plan.divisor
            return (variance if plan.op == "var" else np.sqrt(variance),)
        case "argmin" | "argmax":
            return state[1:]
        case "stats":
            count, mean, m2, least, most, nans = state
            if not count.all():
                least, most, mean = (np.where(count > 0, field, np.nan) for field in (least, most, mean))
            return least, most, mean, np.sqrt(m2 / count), nans, plan.reduced - count - nans
    return state


def of_nothing(kind: Kind, outputs: int) -> State:
    """The state of no elements, for the kinds that have one."""
    zeros = np.zeros(outputs)
    return (zeros + 1,) if kind == "prod" else (zeros,) * len(state_types(kind, FLOAT64))
