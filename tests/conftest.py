import contextlib
import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tensorhold as th
from tests import cuda_emulator, needs
from tests.servers import eventually, nothing_is_pinned

pytest_plugins = ["tests.asyncio_driver", "tests.cuda_emulator.plugin", "tests.no_skips"]

KERNEL_CACHE = Path(__file__).parents[1] / "build/test-cache"  # kept between runs, so that reruns are quick

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    """Compiled kernels stay out of the user's caches. This comes before collection, which imports compilers."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of servers would compile all of its modules
    if not cuda_emulator.running():  # which has a cache of its own
        os.environ.update(cuda_emulator.cache_environment(KERNEL_CACHE))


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
