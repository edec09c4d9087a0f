"""`show`: a tensor's description, statistics and histogram."""

import math
from typing import Annotated

import numpy as np

from tensorhold._api import words
from tensorhold._api.blocking.tensor import Tensor
from tensorhold._calls.results import parse_info
from tensorhold._cli import output
from tensorhold._cli.options import Json, Name, Server, option
from tensorhold._cli.samples import Histogram, brief, look_at
from tensorhold._files.paths import as_path

_BINS = 16
_EIGHTHS = " ▏▎▍▌▋▊▉"


def show(
    server: Server,
    name: Name,
    png: Annotated[str | None, option("--png", "FILE", "Also draw its channels, as a grid of grey images.")] = None,
    diff: Annotated[bool, option("--diff", None, "Show its gradient instead.")] = False,
    as_json: Json = False,
) -> None:
    """Print a tensor's spec, statistics and histogram."""
    with server.connect() as store:
        tensor = store[name].diff if diff else store[name]
        first, stats, histogram = look_at(tensor, _BINS)
        drawn = None
        if png is not None:
            from tensorhold._cli.grid import draw

            drawn = draw(tensor, as_path(png))
    info = parse_info(tensor._cached.info)
    if as_json:
        output.print_json({"tensor": info, "first": first, "stats": stats, "histogram": histogram})
        return
    output.say((info.name + ".diff" * diff, "bold cyan"))
    facts = words.tensor_facts(info, store._connection)
    facts += [("metadata", f"{key}={text}") for key, text in sorted(info.metadata.items())]
    if first.size:
        facts.append(("values", " ".join(map(brief, first.tolist())) + " ..." * (tensor.size > first.size)))
    if stats:
        facts += [(label, brief(np.asarray(value).item())) for label, value in stats._asdict().items()]
    output.facts(facts)
    if histogram:
        _print_histogram(histogram, tensor)
    if drawn:
        output.lines([[], [f"Drew {drawn} in {png}"]])


def _print_histogram(histogram: Histogram, tensor: Tensor) -> None:
    edges, counts, sampled = histogram
    labels = list(map(brief, edges[:-1]))
    labels = labels if len(set(labels)) == len(labels) else list(map(repr, edges[:-1]))
    left, right = max(map(len, labels)), len(f"{max(counts):,}")
    room = int(max(min(output.width(), 72) - left - right - 4, 1))
    title = f"{sampled:,} of {tensor.size:,} values" if sampled < tensor.size else "all values"
    output.lines([[], [(f"Histogram of {title}", "dim")]])
    output.lines(
        [(label.rjust(left), "dim"), f"  {count:>{right},} ", (_bar(count / max(*counts, 1) * room), "cyan")]
        for label, count in zip(labels, counts, strict=True)
    )


def _bar(length: float) -> str:
    whole, eighths = divmod(math.ceil(length * 8), 8)
    return ("█" * whole + _EIGHTHS[eighths]).rstrip()
