"""Writing some elements of a live tensor, while other processes write the rest."""

import numpy as np

from tensorhold._common.tensor import changes
from tensorhold._common.tensor.dtypes import Array, raw_bytes
from tensorhold._common.tensor.index import select
from tensorhold._common.tensor.spec import make_spec
from tensorhold_server.engine.moves import Operand
from tensorhold_server.engine.transfers import host_bytes
from tensorhold_server.memory import Buffer, References
from tensorhold_server.plan.map import plan_scatter


class ElementWriter:
    """It takes all of its memory when it is made, so that a write cannot stop half way."""

    def __init__(self, references: References, tensor: Operand) -> None:
        spec, self._buffer = tensor
        self._flat = make_spec(spec.dtype, (spec.nbytes // spec.dtype.itemsize,))
        self._bits, self._piece = changes.bits_dtype(spec.dtype.itemsize), changes.piece_size(spec.dtype.itemsize)
        nbytes = min(spec.nbytes, self._piece * self._bits.itemsize)
        self._scratch = references.allocate(self._buffer.pool, nbytes, temporary=True)

    def write(self, positions: Array, values: Array) -> None:
        """At most a piece of elements, at rising positions in storage."""
        if count := len(positions):
            first, last, device = int(positions[0]), int(positions[-1]), self._buffer.device
            picked = select(self._flat.shape, (slice(first, last + 1) if last - first < count else positions,))
            device.write(self._scratch, 0, raw_bytes(values))
            plan = plan_scatter(make_spec(self._flat.dtype, (count,)), self._flat, picked)
            device.map(plan, self._scratch, self._buffer)

    def write_differences(self, before: Buffer, after: Buffer) -> None:
        """The elements of `after` whose bits are not those that they have in `before`."""
        for start in range(0, self._flat.size, self._piece):
            changed = (new := self._read(after, start)) != self._read(before, start)
            if changed.all():
                self._buffer.device.write(self._buffer, start * new.itemsize, raw_bytes(new))
            elif self._buffer.slab.host is None:
                self.write(start + np.flatnonzero(changed), new[changed])
            elif changed.any():
                np.copyto(self._read(self._buffer, start), new, where=changed)

    def _read(self, buffer: Buffer, start: int) -> Array:
        """A piece of its elements: its own memory on the host, and otherwise a copy."""
        if (host := host_bytes(buffer)) is not None:
            return host.view(self._bits)[start : start + self._piece]
        piece = np.empty(min(self._piece, self._flat.size - start), self._bits)
        buffer.device.read(buffer, start * piece.itemsize, raw_bytes(piece))
        return piece
