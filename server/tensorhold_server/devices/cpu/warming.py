"""The kernels that a long-lived server readies before anybody asks."""

from collections.abc import Iterator

import numpy as np

from tensorhold._common.tensor.dtypes import FLOAT16, FLOAT32, UINT8
from tensorhold._common.tensor.index import select
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.devices.cpu.jit.kernel_keys import KernelKey
from tensorhold_server.devices.cpu.merging import MOST_STATES
from tensorhold_server.devices.cpu.tuned_map import fit_map
from tensorhold_server.devices.cpu.tuned_reduce import fit_reduce
from tensorhold_server.plan.map import Affine, plan_reorder, plan_scatter
from tensorhold_server.plan.reduce import plan_reduce


def common_keys() -> Iterator[KernelKey]:
    """The kernels of a vision pipeline and of float32 weights.

    Reductions come first, since NumPy is slowest at them.
    """
    frames = make_spec(UINT8, (64, 224, 224, 3), "NHWC")
    inputs = frames.with_dtype(FLOAT32).with_layout("NCHW")
    for spec, axes in ((inputs, (0, 2, 3)), (frames, (0, 1, 2))):
        for op in ("sum", "var", "stats", "max", "min", "argmax"):
            part = next(plan_reduce(spec, op, axes).parts(MOST_STATES))
            yield from (launch.key for step in part.steps if (launch := fit_reduce(step.reduce_pass)))

    ones = np.ones(3, FLOAT32)
    features = make_spec(FLOAT32, (64, 64, 56, 56), "NCHW")
    maps = [
        plan_reorder(frames, inputs.with_dtype(dtype).with_layout(layout), None, Affine(ones, ones), channel)
        for dtype in (FLOAT32, FLOAT16)
        for layout in ("NCHW", "NCHW4c")
        for channel in (3, None)
    ]
    bgr_to_rgb = select(frames.shape, np.s_[..., ::-1])  # a crop of it needs no other kernel
    maps += [
        plan_reorder(frames, inputs, None, Affine(ones, ones), 3, bgr_to_rgb),
        plan_reorder(frames, frames.with_layout("NCHW")),
        plan_reorder(features, features.with_layout("NHWC")),
        plan_reorder(features, features.with_layout("NCHW4c")),
        plan_reorder(features, features.with_dtype(FLOAT16)),
        plan_scatter(features, features, select(features.shape), Affine(ones[:1], None)),
    ]
    for plan in maps:
        yield from (move.key for box in plan.boxes if (move := fit_map(plan, box)))
