"""The test kernels: one signature for both dialects."""

from pathlib import Path

import tensorhold as th
from tensorhold_server.devices.cpu import CpuDevice

OPENCL, CUDA = (Path(__file__).with_suffix(suffix).read_text() for suffix in (".cl", ".cu"))

LENT = CpuDevice.slab_bytes // 16 + 1  # the fewest float32s that have a slab to themselves, and so are not staged

IN, OUT, IN_OUT = th.In("float32"), th.Out("float32"), th.InOut("float32")
SCALARS = ["int8", "uint8", "int16", "uint32", "int64", "uint64", "float32", "float64", "complex64"]
SIGNATURES = {
    "saxpy": [IN, IN_OUT, "float32", "int64"],
    "stencil": [IN, OUT, "int32", "int32", th.Local],
    "ids": [th.Out("int32"), "int32", "int32"],
    "total": [IN, "int32", IN_OUT],
    "bump_each": [IN_OUT],
    "scalars": [th.Out("float64"), *SCALARS],
    "poke": [IN_OUT, IN_OUT, "int64"],
    "peek": [IN, OUT, "int64"],
    "mark": [th.Out("bool")],
    "spin": [IN_OUT],
    "await_gate": [IN, IN_OUT],
}


def twin(store, name, signature=None):
    """In the dialect of the store's default device."""
    source = CUDA if next(iter(store.info().devices)).startswith("cuda") else OPENCL
    return store.kernel(source, name, signature or SIGNATURES[name])
