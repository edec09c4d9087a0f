"""A Ray cluster on a lab's hosts.

Left to itself, Ray reports its usage, asks for cloud metadata, and finds its own address by way of a public DNS
server. The lab has no route out, and these settings keep Ray from trying.
"""

import os
import subprocess
import sys

from tests.cluster.lab import RUNTIME

OFFLINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, on any system it stops the search for an address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
}
_PORT = 6379


def offline_environment(home, token):
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # With this file in $HOME, Ray asks no cloud.
    return {**OFFLINE, "HOME": str(home), "RAY_AUTH_TOKEN": token}


def environment(hosts, host):
    """For a process on `host` that uses the Ray cluster of `hosts`. It must call `use_own_address` first."""
    own = {"LAB_HOST_IP": host.ip, "RAY_ADDRESS": f"{hosts[0].ip}:{_PORT}", "RAY_TMPDIR": RUNTIME}
    return offline_environment(host.folder, host.lab.token) | own


def use_own_address():
    """Allow several nodes again, in this process alone, and tell Ray the address that it would search for."""
    from ray._private import ray_constants, services

    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda *_: os.environ["LAB_HOST_IP"]


def python(hosts, host, code, *arguments, env=None, **options):
    code = f"from {__name__} import use_own_address; use_own_address()\n{code}"
    command = [sys.executable, "-c", code, *arguments]
    return host.popen(command, env=environment(hosts, host) | (env or {}), **options)


def start(hosts, object_store_bytes=80 << 20, env=None):
    """The first host is the head. Nodes that start at the same time would choose the same names for their sockets."""
    for host in hosts:
        head = ["--head", f"--port={_PORT}", "--include-dashboard=false"]
        options = [f"--node-ip-address={host.ip}", "--num-cpus=1", "--num-gpus=0", "--disable-usage-stats"]
        options += [f"--object-store-memory={object_store_bytes}"]
        options += head if host is hosts[0] else [f"--address={hosts[0].ip}:{_PORT}"]
        with open(log := host.folder / "ray.log", "w") as output:
            code = "from ray.scripts.scripts import main; main()"
            node = python(hosts, host, code, "start", *options, env=env, stdout=output, stderr=subprocess.STDOUT)
        assert node.wait() == 0, log.read_text()
