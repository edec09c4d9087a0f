"""The example runs here, and not with the others, since Ray must have no route out."""

import subprocess

import pytest

from tests import needs
from tests.cluster import ray_nodes
from tests.cluster.etcd import Etcd
from tests.cluster.lab import start_all

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("_needs_etcd")]


def test_ray_actors_follow_a_trainer(lab):
    needs.module("ray")
    hosts = lab.add_hosts(2)
    etcd = lab.keep(Etcd(hosts[:1]))
    start_all([host.member(etcd) for host in hosts])
    ray_nodes.start(hosts)
    run = "import runpy; runpy.run_path('examples/ray_actors_follow.py', run_name='__main__')"
    trainer = ray_nodes.python(hosts, hosts[0], run, stdout=subprocess.PIPE, text=True)
    assert "acted on release 5" in trainer.communicate()[0]
    assert trainer.returncode == 0
