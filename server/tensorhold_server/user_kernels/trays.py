"""GPU memory for copies of a launch's small tensors, which a worker keeps mapped from one launch to the next."""

import itertools
import os
from collections.abc import Mapping
from contextlib import suppress

from tensorhold._common.errors import OutOfMemoryError
from tensorhold._common.sizes import format_size
from tensorhold_server.devices.base import Device, DeviceLostError

_MOST_KEPT_BYTES = 16 << 20  # of one tray. An idle worker holds this outside the quota
_PAGE = 2 << 20  # of a GPU. A tray is never a page larger than it must be, so that a stray index faults as early

_numbers = itertools.count(1)


class Tray:
    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        try:
            self.slab = device.allocate(nbytes)
        except MemoryError:
            raise OutOfMemoryError(
                f"copies of its tensors need {format_size(nbytes)} more than {device.name} can give now"
            ) from None
        try:
            fd = device.export(self.slab)
        except BaseException:
            device.free(self.slab)
            raise
        assert fd is not None
        self.fd = fd
        self.number = next(_numbers) if self.slab.nbytes <= _MOST_KEPT_BYTES else 0  # 0 is not kept

    def close(self) -> None:
        os.close(self.fd)
        with suppress(DeviceLostError):
            self._device.free(self.slab)


class Trays:
    """Those of one worker: one that it may write and one that it may not, since a GPU maps a whole slab one way."""

    def __init__(self) -> None:
        self._trays: dict[bool, Tray] = {}

    def fit(self, device: Device, sizes: Mapping[bool, int]) -> Mapping[bool, Tray]:
        """A tray of each size, with any contents. The keys say which is writable. Any other tray is given up."""
        for writable, tray in list(self._trays.items()):
            if writable not in sizes or not 0 <= tray.slab.nbytes - sizes[writable] < _PAGE:
                self._trays.pop(writable).close()
        for writable in sizes.keys() - self._trays.keys():
            self._trays[writable] = Tray(device, sizes[writable])
        return self._trays

    def trim(self) -> None:
        """After a launch, give up those that are too large to keep."""
        for writable in [writable for writable, tray in self._trays.items() if not tray.number]:
            self._trays.pop(writable).close()

    def close(self) -> None:
        while self._trays:
            self._trays.popitem()[1].close()
