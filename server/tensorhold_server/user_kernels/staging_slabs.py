"""GPU memory for copies of a launch's small tensors, which a worker keeps mapped from one launch to the next."""

import itertools
import os
from collections.abc import Mapping
from contextlib import suppress

from tensorhold._common.errors import OutOfMemoryError
from tensorhold._common.sizes import format_size
from tensorhold_server.devices.base import Device, DeviceLostError

_MOST_KEPT_BYTES = 16 << 20  # of one staging slab. An idle worker holds this outside the quota
_PAGE = 2 << 20  # of a GPU. No slab is a whole page larger than it must be, so that a stray index still faults

_numbers = itertools.count(1)


class StagingSlab:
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


class StagingSlabs:
    """One worker's staging slabs: one writable and one read-only, since a GPU protects a slab only as a whole."""

    def __init__(self) -> None:
        self._slabs: dict[bool, StagingSlab] = {}

    def fit(self, device: Device, sizes: Mapping[bool, int]) -> Mapping[bool, StagingSlab]:
        """A slab of each size, with any contents. The keys say which is writable. Any other slab is freed."""
        for writable, staging in list(self._slabs.items()):
            if writable not in sizes or not 0 <= staging.slab.nbytes - sizes[writable] < _PAGE:
                self._slabs.pop(writable).close()
        for writable in sizes.keys() - self._slabs.keys():
            self._slabs[writable] = StagingSlab(device, sizes[writable])
        return self._slabs

    def trim(self) -> None:
        """After a launch, give up those that are too large to keep."""
        for writable in [writable for writable, staging in self._slabs.items() if not staging.number]:
            self._slabs.pop(writable).close()

    def close(self) -> None:
        while self._slabs:
            self._slabs.popitem()[1].close()
