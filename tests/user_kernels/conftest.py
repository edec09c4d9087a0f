import contextlib
import functools
import os

import pytest

import tensorhold as th
from tests import needs
from tests.user_kernels.twins import LENT, twin


@pytest.fixture(scope="session", autouse=True)
def _shared_compile_cache(_private_environment):
    """PoCL's usual one, in place of one for each worker, so that a replacement compiles nothing again."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POCL_CACHE_DIR", os.environ.get("POCL_CACHE_DIR", f"{caches}/pocl/kcache"))
        yield


@pytest.fixture(scope="session")
def server_on(_shared_compile_cache):
    """As the fixture that it overrides, with kernels allowed."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def address(device):
            needs.device("opencl:0" if device == "cpu" else device)
            return stack.enter_context(th.embedded(device=device, allow_kernels=True)).address

        yield address


@pytest.fixture
def gated(local_store):
    """Starts a launch that adds 1 to `y[0]`, but not until `open()` is called."""
    with th.connect(local_store.address) as other:
        gate = other.create("gate", LENT, live=True)  # a staged copy would never open
        view = gate.view()

        def launch(store, y):
            kernel = twin(store, "await_gate")
            return kernel(store["gate"], y, global_size=1)

        launch.open = lambda: view.fill(1)
        yield launch
        launch.open()
