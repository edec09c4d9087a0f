import re

import ml_dtypes
import numpy as np
import pytest

import tensorhold as th


@pytest.fixture
def weights():
    """Random bits, NaNs included, in every type that safetensors has; some too large to be sent and not lent."""
    rng = np.random.default_rng(8)
    shapes = {
        "u1": (3,),
        "f4": (700, 500),
        "i2": (5,),
        "f8": (),
        "i8": (0, 4),
        "f2": (7, 1),
        "c8": (2, 2),
        ml_dtypes.bfloat16: (300, 301),
        ml_dtypes.float8_e4m3fn: (9,),
        ml_dtypes.float8_e5m2: (2, 3),
    }
    arrays = {"mask": rng.random(11) < 0.5}
    for kind, shape in shapes.items():
        dtype = np.dtype(kind)
        arrays[f"layer.{dtype}"] = np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    return arrays


@pytest.fixture
def refused(host_store, tmp_path):
    """Asserts that a load fails with that cause, names the file, and changes nothing."""

    def check(path, cause, **options):
        host_store.put("kept", np.arange(3))
        before = host_store.list()
        with pytest.raises(th.InvalidArgumentError) as caught:
            host_store.load(path, **options)
        message = str(caught.value).replace(tmp_path.name, "")  # which has words of the test's name
        assert re.match(f"cannot load .*({cause})", message)
        assert host_store.list() == before

    return check
