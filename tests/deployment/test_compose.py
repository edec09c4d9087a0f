"""docker-compose.yml, as Compose itself reads it. scripts/check_containers.py builds and runs it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import needs


def services(*options):
    needs.require(shutil.which("docker-compose"), "docker-compose")
    command = ["docker-compose", *options, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))["services"]


@pytest.mark.parametrize(("options", "suffix", "target"), [((), "", "cpu"), (("--profile", "gpu"), "-gpu", "cuda")])
def test_a_profile_runs_one_server_on_loopback_and_two_unprivileged_clients(options, suffix, target):
    found = services(*options)
    assert set(found) == {name + suffix for name in ("server", "producer", "consumer")}
    server = found["server" + suffix]
    assert [(port["host_ip"], port["published"]) for port in server["ports"]] == [
        ("127.0.0.1", "7420"),
        ("127.0.0.1", "7421"),
    ]
    assert {volume["source"] for volume in server["volumes"]} == {"data", "kernels", "socket"}
    assert server["stop_grace_period"] == "2m0s"
    for service in found.values():
        assert service["build"]["target"] == target
        assert ("nvidia" in str(service.get("deploy"))) == (target == "cuda")
        assert not service.keys() & {"privileged", "ipc", "pid", "cap_add", "user"}


def test_the_cluster_is_unprivileged_and_cannot_be_reached_from_outside():
    found = services("--profile", "cluster")
    assert set(found) == {"etcd", "token", "server-1", "server-2", "server-3", "publisher", "follower"}
    for service in found.values():
        assert service["cap_drop"] == ["ALL"]
        assert service.get("network_mode") == "none" or set(service["networks"]) == {"cluster"}
        assert not service.keys() & {"ports", "privileged", "ipc", "pid", "cap_add", "user"}
