"""A stored tensor as the operand of a write, and the matching of an operand's axes by letter."""

import itertools
from contextlib import suppress

import numpy as np

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.tensor.index import Index
from tensorhold._common.tensor.spec import Spec, make_spec
from tensorhold_server.engine import moves
from tensorhold_server.engine.moves import Operand
from tensorhold_server.memory import References
from tensorhold_server.service.upload_stream import HostArray


def as_declared(references: References, source: Operand, array: HostArray, like: Spec | None = None) -> Operand:
    """A stored tensor in the layout that the upload declares for it."""
    if not (array.layout or array.shape):
        return source
    reordered = None
    with suppress(InvalidArgumentError):  # it has no layout, or other letters
        reordered = source.spec.with_layout(array.layout)
    if reordered is not None:
        return moves.reorder(references, source, reordered, temporary=True)
    plain, buffer = logical(references, source)
    spec = array._replace(plain=plain).spec(like)
    if spec.split_axis is not None:  # what becomes padding must be zeroed, and not in the source
        buffer = moves.clone(references, buffer, temporary=True)
        moves.clear_padding(references, Operand(spec, buffer))
    return Operand(spec, buffer)


def logical(references: References, operand: Operand) -> Operand:
    """The operand in logical order, with no blocks. Only a blocked one is copied."""
    spec = operand.spec.logical()
    if operand.spec.split_axis is None:
        return Operand(spec, operand.buffer)
    return moves.reorder(references, operand, spec, temporary=True)


def same_letters(one: Spec, other: Spec) -> bool:
    return one.layout is not None and other.layout is not None and set(one.layout.axes) == set(other.layout.axes)


def matched(references: References, operand: Operand, tensor: Spec, index: Index | None) -> Operand:
    """The operand with its axes reordered to match those of `tensor[index]` by letter.

    It is left as it is if it has an axis, longer than 1, that the selection lacks.
    """
    spec = operand.spec
    if spec.layout is None or tensor.layout is None:
        return operand
    if index is None and same_letters(spec, tensor) and 1 not in spec.shape:
        return operand  # the patch reorders it as it writes, with no copy
    letters = _selected_letters(tensor.layout.axes, index or ())
    extents = dict(zip(spec.layout.axes, spec.shape, strict=True))
    spare = [letter for letter in extents if letter not in letters]
    if any(extents[letter] != 1 for letter in spare):
        return operand
    order = "".join(spare + [letter for letter in letters if letter in extents])
    if order != str(spec.layout):
        operand = moves.reorder(references, operand, spec.with_layout(order), temporary=True)
    return Operand(make_spec(spec.dtype, tuple(extents.get(letter, 1) for letter in letters)), operand.buffer)


def _selected_letters(axes: str, index: Index) -> list[str]:
    """The letter of each axis of `tensor[index]`, or "" for an axis that the index adds."""
    unreached = max(len(axes) - sum(term is not None and term is not ... for term in index), 0)
    rest, letters = iter(axes), list[str]()
    for term in index:
        if term is None:
            letters.append("")
        elif term is ...:
            letters += itertools.islice(rest, unreached)
        else:
            letter = next(rest, "")
            rank = term.ndim if isinstance(term, np.ndarray) else int(isinstance(term, slice))
            letters += [letter] if rank == 1 else [""] * rank
    return [*letters, *rest]
