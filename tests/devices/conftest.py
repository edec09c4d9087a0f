import functools

import numpy as np
import pytest

from tensorhold_server.devices import open_device
from tensorhold_server.devices.base import ALIGNMENT, Span
from tests import needs

GUARD = 0xA5


class Rig:
    """Runs plans on one device, between guard bytes that show any stray write."""

    def __init__(self, device):
        self.device = device
        self._slabs = []

    def upload(self, array):
        guard = np.full(ALIGNMENT, GUARD, np.uint8)
        data = np.concatenate([guard, np.frombuffer(array.tobytes(), np.uint8), guard])
        self._slabs.append(self.device.allocate(len(data)))
        self.device.write(Span(self._slabs[-1], 0, len(data)), 0, data)
        return Span(self._slabs[-1], ALIGNMENT, array.nbytes)

    def download(self, span, dtype, shape):
        data = np.empty(span.nbytes + 2 * ALIGNMENT, np.uint8)
        self.device.read(Span(span.slab, 0, len(data)), 0, data)
        assert (data[:ALIGNMENT] == GUARD).all()
        assert (data[-ALIGNMENT:] == GUARD).all()
        return data[ALIGNMENT:-ALIGNMENT].view(dtype).reshape(shape)

    def map(self, plan, src, dst):
        """`dst` is an array to write over, a spec to fill, or None to work in place."""
        if hasattr(dst, "storage_shape"):
            dst = np.full(dst.nbytes, GUARD, np.uint8).view(dst.dtype).reshape(dst.storage_shape)
        source = self.upload(src)
        target, like = (source, src) if dst is None else (self.upload(dst), dst)
        self.device.map(plan, source, target)
        return self.download(target, like.dtype, like.shape)

    def reduce(self, plan, src):
        """`src` is an array, or a span that holds one."""
        results = [self.upload(np.full(spec.nbytes, GUARD, np.uint8)) for spec in plan.results]
        self.device.reduce(plan, src if isinstance(src, Span) else self.upload(src), results)
        return [self.download(span, spec.dtype, spec.shape) for span, spec in zip(results, plan.results, strict=True)]

    def release(self):
        while self._slabs:
            self.device.free(self._slabs.pop())


def waiting(queue):
    """In place of the queue's `get_if_ready`, this makes every call run the compiled kernel."""
    get_if_ready = queue.get_if_ready

    def get(key):
        get_if_ready(key) or queue.wait()
        return queue.ready[key]

    return get


opened = functools.cache(open_device)


@pytest.fixture(params=needs.DEVICES)
def rig(request):
    rig = Rig(opened(needs.device(request.param)))
    yield rig
    rig.release()
