"""CuPy's calls to the CUDA runtime, as the device and the workers of users' kernels both make them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy

from tensorhold._common.system import cuda

ERRORS = (cuda.DriverError, cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)  # each has a `status`


@contextmanager
def using(gpu: cuda.Gpu, translate: Callable[[Any], None]) -> Iterator[None]:
    """Work on that GPU. `translate` is given any error of the driver's, and may raise another in its place."""
    try:
        # The previous device is not restored. That would create a context on GPU 0, where new threads start.
        cupy.cuda.runtime.setDevice(gpu.ordinal)
        yield
    except ERRORS as error:
        translate(error)
        raise


def start_copy(dst: int, src: int, nbytes: int, stream: Any) -> None:
    cupy.cuda.runtime.memcpyAsync(dst, src, nbytes, cupy.cuda.runtime.memcpyDefault, stream.ptr)
