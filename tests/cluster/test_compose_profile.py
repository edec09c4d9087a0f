"""The commands of docker-compose.yml's cluster work together."""

import subprocess

import pytest

from tests.cluster import containers
from tests.deployment.test_compose import services
from tests.servers import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("_needs_etcd")]


def test_the_follower_views_what_the_publisher_put_on_another_server(lab):
    found = services("--profile", "cluster")
    hosts = {name: lab.add_host() for name in ("etcd", "server-1", "server-2", "server-3")}
    for name, host in hosts.items():
        host.add_name(name)

    def start(name, host, entrypoint=None, command=None, **options):
        service = found[name]
        mounts = {volume["target"]: lab.folder / volume["source"] for volume in service["volumes"]}
        for folder in mounts.values():
            folder.mkdir(exist_ok=True)
        words = [*(entrypoint or service["entrypoint"]), *(command or service["command"])]
        words = [word.replace("$$", "$") for word in words]
        return containers.start(host, words, service.get("environment", {}), mounts, **options)

    def owner_of_socket(client):
        (socket,) = (volume["source"] for volume in found[client]["volumes"] if volume["type"] == "volume")
        return next(hosts[name] for name in hosts if socket in [each["source"] for each in found[name]["volumes"]])

    start("etcd", hosts["etcd"], ["etcd", "--data-dir=/var/lib/etcd"], stderr=subprocess.DEVNULL)
    assert start("token", hosts["etcd"]).wait() == 0
    servers = {name: start(name, hosts[name]) for name in hosts if name != "etcd"}
    for name in servers:
        eventually(lambda name=name: start(name, hosts[name], ["tensorhold"], ["health"]).wait() == 0, 60)

    assert owner_of_socket("publisher") is not owner_of_socket("follower")
    clients = [
        start(name, owner_of_socket(name), stdout=subprocess.PIPE, text=True) for name in ("publisher", "follower")
    ]
    published, viewed = (client.communicate()[0] for client in clients)
    assert "step 5 as release 5, and every follower has it" in published
    assert "step 5 as release 5, and every value is right" in viewed
