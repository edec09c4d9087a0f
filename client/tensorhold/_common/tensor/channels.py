"""The axis that a scale or a bias for each channel runs along."""

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.spec import Spec


def channel_axis(spec: Spec, *counts: int) -> int | None:
    """The axis that tables of these lengths run along, or None for scalars. Refuses lengths that fit neither."""
    if max(counts) <= 1:
        return None
    axis = spec.axis("C") if spec.layout else 1
    if axis >= len(spec.shape):
        raise InvalidArgumentError(f"shape {spec.shape} has no channels, so scale and bias must be scalars")
    for count in counts:
        if count not in (0, 1, spec.shape[axis]):
            raise InvalidArgumentError(
                f"it has {spec.shape[axis]} channels, and scale or bias has {count} values: give one, or one each"
            )
    return axis
