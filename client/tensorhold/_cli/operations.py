"""`reshape`, `reorder` and `reduce`, which run where the tensor lies."""

from typing import Annotated, Any

import typer

from tensorhold._api import words
from tensorhold._api.blocking.tensor import Tensor
from tensorhold._calls.results import Stats, parse_info
from tensorhold._cli import output, spellings
from tensorhold._cli.options import Device, Dtype, IfVersion, Json, Name, Server, option
from tensorhold._common.errors import InvalidArgumentError

Into = Annotated[str | None, option("--into", "NAME", "Store the result under this name, and leave the tensor be.")]


def reshape(
    server: Server,
    name: Name,
    shape: Annotated[str, typer.Argument(metavar="SHAPE", help="Such as 2x3x4 or 2,3,4. One extent may be -1.")],
    layout: Annotated[str | None, option("--layout", "LAYOUT", "Names for the new axes, such as NCHW.")] = None,
    resize: Annotated[bool, option("--resize", None, "Allow another count: cut it short, or add zeros.")] = False,
    into: Into = None,
    if_version: IfVersion = None,
    as_json: Json = False,
) -> None:
    """Give a tensor's elements another shape."""
    extents = spellings.parse_shape(shape)
    if resize and (layout or into is not None):
        raise InvalidArgumentError("--resize changes the tensor itself, and takes neither --layout nor --into")
    with server.connect() as store:
        if resize:
            result = store[name].resize_(extents, if_version=if_version)
        elif into is None:
            result = store[name].reshape_(extents, layout=layout, if_version=if_version)
        else:
            result = store[name].reshape(extents, layout=layout, into=into, if_version=if_version)
    _print_tensor(result, as_json)


def reorder(
    server: Server,
    name: Name,
    layout: Annotated[str | None, typer.Argument(metavar="LAYOUT", help="Such as NCHW, nhwc or NC4HW4.")] = None,
    axes: Annotated[str | None, option("--axes", "AXES", "Instead of a layout: a permutation, as in 1,0.")] = None,
    index: Annotated[str | None, option("--index", "INDEX", "Crop or flip first, as in :,8:232,8:232,::-1.")] = None,
    dtype: Dtype = None,
    scale: Annotated[str | None, option("--scale", "X", "Multiply by this, such as 1/255, or one a channel.")] = None,
    bias: Annotated[str | None, option("--bias", "X", "Then add this, or one a channel.")] = None,
    mean: Annotated[str | None, option("--mean", "X", "Then subtract this, or one a channel.")] = None,
    std: Annotated[str | None, option("--std", "X", "Then divide by this, or one a channel.")] = None,
    device: Device = None,
    into: Into = None,
    if_version: IfVersion = None,
    as_json: Json = False,
) -> None:
    """Crop and normalise a tensor, and change its layout, type and device, in one pass."""
    changes: dict[str, Any] = {
        "axes": spellings.parse_axes(axes),
        "index": None if index is None else spellings.parse_index(index),
        "dtype": dtype,
        "scale": spellings.parse_numbers(scale),
        "bias": spellings.parse_numbers(bias),
        "mean": spellings.parse_numbers(mean),
        "std": spellings.parse_numbers(std),
        "device": device,
        "if_version": if_version,
    }
    with server.connect() as store:
        tensor = store[name]
        result = tensor.reorder_(layout, **changes) if into is None else tensor.reorder(layout, into=into, **changes)
    _print_tensor(result, as_json)


def reduce(
    server: Server,
    name: Name,
    op: Annotated[
        str,
        typer.Argument(metavar="OP", help="sum, prod, mean, var, std, min, max, argmin, argmax, asum, sumsq or stats."),
    ],
    axis: Annotated[str | None, option("--axis", "AXES", "Such as NHW or 0,2,3. By default all.", "--axes")] = None,
    keepdims: Annotated[bool, option("--keepdims", None, "Keep the reduced axes, with extent 1.")] = False,
    ddof: Annotated[float, option("--ddof", "N", "var and std divide by the count less this.")] = 0,
    into: Annotated[str | None, option("--into", "NAME", "Store the result, rather than print it.")] = None,
    if_version: IfVersion = None,
    as_json: Json = False,
) -> None:
    """Compute a statistic."""
    axes = spellings.parse_axes(axis)
    with server.connect() as store:
        result = store[name].reduce(op, axes, keepdims=keepdims, ddof=ddof, into=into, if_version=if_version)
    if isinstance(result, Tensor):
        _print_tensor(result, as_json)
    elif as_json:
        output.print_json(result)
    elif isinstance(result, Stats):
        output.facts([(label, " ".join(str(values).split())) for label, values in result._asdict().items()])
    else:
        output.print_values(result)


def _print_tensor(tensor: Tensor, as_json: bool) -> None:
    info = parse_info(tensor._cached.info)
    output.answer(
        as_json, info, (info.name, "cyan"), f" is {words.spec_text(info)} on {info.device}, at version {info.version}"
    )
