import pytest

from tests import needs
from tests.cluster import etcd as etcd_module
from tests.cluster import lab as lab_module
from tests.cluster.fleet import Fleet


@pytest.fixture(scope="session")
def _needs_etcd():
    needs.require(not etcd_module.missing(), etcd_module.missing())
    needs.module("aetcd")


@pytest.fixture(scope="session")
def _needs_lab():
    needs.require(not lab_module.missing(), lab_module.missing())


@pytest.fixture(scope="session")
def etcd(_needs_etcd):
    """One member on loopback. It is shared, so give each cluster a name of its own, and leave it running."""
    with etcd_module.Etcd() as running:
        yield running


@pytest.fixture
def lab(_needs_lab):
    """A lab that has no hosts yet."""
    with lab_module.Lab() as empty:
        yield empty


@pytest.fixture(scope="session")
def _shared_fleet(_needs_lab, _needs_etcd):
    # The links are slow, so that a test can strike in the middle of a transfer.
    with lab_module.Lab("80mbit", "64kb") as hosts:
        yield Fleet(hosts, 5, "--memory", "64MiB", "--cluster-lease", 3)


@pytest.fixture
def fleet(_shared_fleet):
    """Five servers and three members of etcd. Whatever a test does to them is undone afterwards."""
    yield _shared_fleet
    print(logs := _shared_fleet.take_logs())
    _shared_fleet.reset()
    assert "Traceback" not in logs
