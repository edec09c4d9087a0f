"""The lab does what the other tests rely on."""

import os
import subprocess

import numpy as np
import psutil
import pytest

from tests.cluster.etcd import Etcd
from tests.servers import eventually, python

pytestmark = pytest.mark.cluster

REACH = """
    import socket
    try:
        socket.create_connection((sys.argv[1], 7420), timeout=0.3)
        print("reached")
    except OSError as error:
        print(type(error).__name__)
"""


def test_a_host_reaches_another_unless_it_is_unplugged_and_has_no_route_out(lab):
    first, second = lab.add_hosts(2)
    server = first.server().start()
    with server.connect() as store:
        store.put("ones", np.ones(1_000_000, np.uint8))
    reader = second.python("print(th.connect(sys.argv[1]).get('ones').sum())", server.address)
    assert reader.communicate()[0] == "1000000\n"
    assert 1_000_000 < first.bytes_sent() < 1_100_000
    assert second.bytes_sent() < 100_000 < second.bytes_received()

    first.unplug()
    assert second.python(REACH, first.ip).communicate()[0] == "TimeoutError\n"
    first.plug()
    assert second.python(REACH, first.ip).communicate()[0] == "reached\n"
    routes = second.popen(["ip", "route"], stdout=subprocess.PIPE, text=True).communicate()[0]
    assert [route.split()[0] for route in routes.splitlines()] == ["10.77.0.0/24"]


@pytest.mark.usefixtures("_needs_lab")
def test_a_lab_is_gone_once_its_maker_is_killed():
    with python("""
        from tests.cluster.lab import Lab
        lab = Lab("1gbit").__enter__()
        print(lab.add_host().popen(["sleep", "60"]).pid, lab.folder)
        input()
    """) as maker:
        pid, folder = maker.stdout.readline().split()
        sleeper = psutil.Process(int(pid))
        maker.kill()
    eventually(lambda: not sleeper.is_running() and not os.path.exists(folder))


@pytest.mark.usefixtures("_needs_etcd")
def test_etcd_with_tls_and_a_password_outlives_its_leader(lab):
    etcd = lab.keep(Etcd(lab.add_hosts(3), tls=True, password="secret"))
    etcd.members[0].control("put", "key", "value")
    first = etcd.leader()
    first.kill()
    assert etcd.leader() is not first
    etcd.start()
    assert etcd.keys() == ["key"]
    etcd.password = "wrong"
    assert not first.serves()
