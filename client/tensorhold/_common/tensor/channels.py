"""What a reorder works on: the elements that its index picks, and the axis that its tables of numbers run along."""

from collections.abc import Mapping, Sized

import numpy as np

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.index import Index, Selection, select
from tensorhold._common.tensor.layout import Layout
from tensorhold._common.tensor.spec import Spec, make_spec


def cropped(spec: Spec, index: Index) -> tuple[Spec, Selection]:
    """What a basic index picks, as a tensor of its own. The axes that remain keep their letters and their blocks."""
    if any(isinstance(term, np.ndarray) for term in index):
        raise InvalidArgumentError(
            "its index takes integers, slices and ..., but no list, array or mask. To turn BGR into RGB, use ::-1"
        )
    picked, layout = select(spec.shape, index), spec.layout
    if layout is not None:
        kept = "".join(letter for letter, axis in zip(layout.axes, picked.result_axes, strict=True) if axis is not None)
        if len(kept) < len(picked.shape):
            raise InvalidArgumentError(
                f"it has layout {layout}, with no letter for the axis that None adds: reshape it"
            )
        layout = None if not kept else layout._replace(axes=kept) if layout.split in kept else Layout(kept)
    return make_spec(spec.dtype, picked.shape, layout), picked


def channel_axis(spec: Spec, tables: Mapping[str, Sized]) -> int | None:
    """The axis that these named tables run along, or None if all are scalars. Refuses lengths that fit neither."""
    axis = None
    for role, table in tables.items():
        if len(table) <= 1:
            continue
        axis = spec.axis("C") if spec.layout else 1
        if axis >= len(spec.shape):
            raise InvalidArgumentError(f"shape {spec.shape} has no channels, so {role} must be one number")
        if len(table) != spec.shape[axis]:
            raise InvalidArgumentError(
                f"it has {spec.shape[axis]} channels, and {role} has {len(table)} values: give one, or one each"
            )
    return axis
