import contextlib
import gc
import os
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import tensorhold as th
from tests import cuda_emulator, kernel_cache, needs
from tests.servers import eventually, nothing_is_pinned

pytest_plugins = ["tests.asyncio_driver", "tests.cuda_emulator.plugin", "tests.no_skips"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    """Compiled kernels stay out of the user's caches. This comes before collection, which imports compilers."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of servers would compile all of its modules
    if not cuda_emulator.running():  # which has a cache of its own
        os.environ.update(kernel_cache.environment())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leaves out the pairs of device and transport that would run no code that the others do not.

    Over a network the server treats all GPUs alike, so OpenCL skips gRPC wherever CUDA does not. There the client
    treats all devices alike, so the asyncio driver needs no GPU.
    """

    def case(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return item.nodeid.partition("[")[0], parameters.get("device"), parameters.get("transport")

    repeated = ("tcp", "grpc") if config.getoption("asyncio") else ("grpc",)
    on_cuda = {(test, transport) for test, device, transport in map(case, items) if device == "cuda:0"}
    repeats = {(test, "opencl:0", transport) for test, transport in on_cuda if transport in repeated}
    items[:] = [item for item in items if case(item) not in repeats]


_frozen_modules = 0


def pytest_runtest_setup():
    """Many tests collect garbage. That would take most of their time if it had to walk every test, and all of torch."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 300:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_environment():
    """No test may find the user's own server, or leave files among its."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="th") as folder:
        for name in list(os.environ):
            if name.startswith("TENSORHOLD_") and not name.startswith("TENSORHOLD_TEST_"):
                patch.delenv(name)
        patch.setenv("TENSORHOLD_RUNTIME_DIR", folder)
        patch.setenv("XDG_DATA_HOME", folder)
        yield


@pytest.fixture(scope="session")
def server_on(_private_environment):
    """The address of a shared server whose default is that device."""
    addresses = {}
    with contextlib.ExitStack() as stack:

        def address(device):
            if device not in addresses:
                addresses[device] = stack.enter_context(th.embedded(device=needs.device(device))).address
            return addresses[device]

        yield address


@pytest.fixture(params=["local", "tcp", "grpc"])
def transport(request):
    return request.param


@pytest.fixture(params=needs.DEVICES)
def device(request):
    return needs.device(request.param)


@contextlib.contextmanager
def _emptied(address, transport):
    with th.connect(address, transport=transport) as store:
        store.delete_many(list(store))
        yield store
    with th.connect(address) as store:
        store.delete_many(list(store))


@pytest.fixture
def store(server_on, device, transport):
    """An empty store, on every device and through every transport."""
    with _emptied(server_on(device), transport) as store:
        yield store


@pytest.fixture
def host_store(server_on, transport):
    """An empty store on the CPU, through every transport."""
    with _emptied(server_on("cpu"), transport) as store:
        yield store


@pytest.fixture
def local_store(server_on):
    """An empty store on the CPU, through the local socket."""
    with _emptied(server_on("cpu"), "local") as store:
        yield store


@pytest.fixture
def settled():
    """Waits until a store's bytes in use equal its bytes held."""

    def wait(store):
        gc.collect()
        eventually(lambda: nothing_is_pinned(store))

    return wait
