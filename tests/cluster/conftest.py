import pytest

from tests import needs
from tests.cluster import etcd as etcd_module
from tests.cluster import lab as lab_module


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
