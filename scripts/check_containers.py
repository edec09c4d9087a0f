"""Builds the Dockerfile and runs docker-compose.yml's CPU services, with no Docker engine and no image registry.

    sudo python -m scripts.check_containers [--cluster] [--cuda] [--base FOLDER]

It needs buildah, debootstrap, ip and docker-compose on PATH. Each container runs as its image's user, with
no capabilities, in PID, IPC, network and mount namespaces of its own. Those of the cluster use the network of a host
in the tests' lab.
"""

import argparse
import json
import os
import shutil
import signal
import ssl
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from tests.cluster.lab import Host, Lab

ROOT = Path(__file__).resolve().parent.parent
BASE = "localhost/tensorhold-base"
ISOLATED = ["unshare", "--pid", "--ipc", "--mount", "--fork", "--mount-proc", "--kill-child"]
ONLY_LOOPBACK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def output(*command: Any) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def expect(claim: str, holds: object) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        raise SystemExit(1)


class Engine:
    """As much of an engine as these services need. All that it makes lies in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._buildah = ["buildah", "--root", folder / "root", "--runroot", folder / "run", "--storage-driver", "vfs"]

    def import_base(self, tree: Path) -> None:
        if not tree.exists():
            output(
                "debootstrap", "--variant=minbase", "--include=python3,python3-venv,ca-certificates", "bookworm", tree
            )
        container = output(*self._buildah, "from", "scratch")
        output(*self._buildah, "add", "--quiet", container, tree, "/")
        # The build trusts what this host trusts, in case packages come through a mirror.
        trusted = ssl.get_default_verify_paths().cafile
        output(*self._buildah, "add", "--quiet", container, trusted, "/etc/pip-ca.pem")
        output(
            *self._buildah, "config", "--env", "PIP_CERT=/etc/pip-ca.pem", "--env", "PATH=/usr/sbin:/usr/bin", container
        )
        output(*self._buildah, "commit", "--quiet", "--rm", container, BASE)

    def build(self, target: str) -> None:
        options = ["--isolation", "chroot", "--format", "docker", "--pull-never", "--build-arg", f"BASE_IMAGE={BASE}"]
        output(*self._buildah, "bud", *options, "--target", target, "--tag", f"localhost/tensorhold-{target}", ROOT)

    def container(self, service: dict[str, Any], host: Host | None = None) -> "Container":
        image = f"localhost/tensorhold-{service['build']['target']}"
        config = json.loads(output(*self._buildah, "inspect", "--type", "image", image))["Docker"]["config"]
        peers = [f"--add-host={name}:{each.ip}" for each in (host.lab.hosts if host else ()) for name in each.names]
        name = output(*self._buildah, "from", "--pull-never", *peers, image)
        tree = Path(output(*self._buildah, "mount", name))
        for path in config["Volumes"]:  # or buildah would mount its own over ours
            output(*self._buildah, "config", "--volume", f"{path}-", name)
        options = ["--isolation", "chroot", "--cap-drop", "all"]
        for volume in service["volumes"]:
            source = volume["source"] if volume["type"] == "bind" else self._volume(volume, tree)
            options += ["--volume", f"{source}:{volume['target']}:{'ro' if volume.get('read_only') else 'rw'}"]
        for variable, value in service.get("environment", {}).items():
            options += ["--env", f"{variable}={value}"] if value is not None else []
        network = host.entrance() if host else ONLY_LOOPBACK
        return Container([*network, *ISOLATED, *self._buildah, "run", *options, name, "--"], service, config)

    def _volume(self, volume: dict[str, Any], tree: Path) -> Path:
        """As in Docker, a new volume starts as a copy of the image's folder."""
        path = self._folder / f"volume-{volume['source']}"
        if not path.exists():
            output("cp", "--archive", tree / volume["target"].lstrip("/"), path)
        return path


class Container:
    def __init__(self, run: list[Any], service: dict[str, Any], config: dict[str, Any]) -> None:
        self._run, self._config = run, config
        words = [*(service.get("entrypoint") or config["Entrypoint"]), *service["command"]]
        self.command = [*run, *(word.replace("$$", "$") for word in words)]

    def output(self, *command: str) -> str:
        return output(*self._run, *command)

    def is_healthy(self) -> bool:
        _, check = self._config["Healthcheck"]["Test"]
        return subprocess.run([*self._run, "sh", "-c", check], capture_output=True).returncode == 0


class Server:
    def __init__(self, container: Container) -> None:
        self._outer = subprocess.Popen(container.command)
        deadline = time.monotonic() + 120
        while not container.is_healthy() and self._outer.poll() is None and time.monotonic() < deadline:
            time.sleep(0.5)
        self.healthy = container.is_healthy()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._outer.kill()
        self._outer.wait()

    @property
    def process(self) -> psutil.Process:
        return next(each for each in psutil.Process(self._outer.pid).children(True) if each.name() == "tensorhold")

    def stop(self) -> int:
        self.process.send_signal(signal.SIGTERM)
        return self._outer.wait(120)


def check_sharing(engine: Engine, services: dict[str, Any]) -> None:
    server, producer, consumer = (engine.container(services[name]) for name in ("server", "producer", "consumer"))
    expect("the health check fails while no server runs", not server.is_healthy())
    with Server(server) as running:
        expect("the health check passes", running.healthy)
        expect("the server is not root", 0 not in running.process.uids())
        for namespace in ("pid", "ipc", "net", "mnt"):
            ours, its = (os.readlink(f"/proc/{pid}/ns/{namespace}") for pid in ("self", running.process.pid))
            expect(f"the server has its own {namespace} namespace", ours != its)
        print(output(*producer.command))
        print(said := output(*consumer.command))
        expect("another container views the tensor", "without a copy" in said)
        producer.output("python", "-c", "import tensorhold as th; th.connect().put('saved', 7)")  # the frames are not
        kernels = ("find", "/var/cache/tensorhold", "-name", "kernel_*")
        deadline = time.monotonic() + 120
        while not server.output(*kernels) and time.monotonic() < deadline:
            time.sleep(1)
        expect("SIGTERM stops the server cleanly", running.stop() == 0)
    successor = engine.container(services["server"])
    expect("a new container finds the compiled kernels", successor.output(*kernels))
    with Server(successor):
        restored = consumer.output("python", "-c", "import tensorhold as th; print(th.connect().get('saved'))")
        expect("a new container restores a saved tensor", restored == "7")


def check_cluster(engine: Engine, services: dict[str, Any]) -> None:
    output(*engine.container(services["token"]).command)
    with Lab() as lab, ExitStack() as running:
        hosts = {name: lab.add_host() for name in ("etcd", "server-1", "server-2", "server-3")}
        for name, host in hosts.items():
            host.add_name(name)
        for name, host in hosts.items():
            container = engine.container(services[name], host)
            expect(f"{name} is healthy", running.enter_context(Server(container)).healthy)
        publisher, follower = (engine.container(services[name]) for name in ("publisher", "follower"))
        print(output(*publisher.command))
        expect("a follower on another server views the last release", "step 5" in output(*follower.command))
        expect("`tensorhold cluster` names every server", "server-1" in container.output("tensorhold", "cluster"))


def check_cuda_image(engine: Engine, services: dict[str, Any]) -> None:
    container = engine.container(services["server-gpu"])
    compiles = (
        "import cupy; from cuda.bindings import nvrtc\n"
        "_, program = nvrtc.nvrtcCreateProgram(b'__global__ void k() {}', b'k.cu', 0, [], [])\n"
        "print(int(nvrtc.nvrtcCompileProgram(program, 1, [b'-arch=sm_90'])[0]))"
    )
    expect("the CUDA image imports CuPy and compiles a kernel", container.output("python", "-c", compiles) == "0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cluster", action="store_true", help="also run the cluster profile")
    parser.add_argument("--cuda", action="store_true", help="also build the CUDA image")
    parser.add_argument("--base", type=Path, help="keep the debootstrap tree here, or reuse it")
    options = parser.parse_args()
    if missing := [tool for tool in ("buildah", "debootstrap", "ip", "docker-compose") if not shutil.which(tool)]:
        parser.error(f"not on PATH: {', '.join(missing)}")
    compose = ["docker-compose", "--project-directory", ROOT, "--profile", "*", "config", "--format", "json"]
    services = json.loads(output(*compose))["services"]
    with tempfile.TemporaryDirectory(prefix="tensorhold-containers") as folder:
        engine = Engine(Path(folder))
        engine.import_base(options.base or Path(folder, "base"))
        engine.build("cpu")
        check_sharing(engine, services)
        if options.cluster:
            engine.build("etcd")
            check_cluster(engine, services)
        if options.cuda:
            engine.build("cuda")
            check_cuda_image(engine, services)


if __name__ == "__main__":
    main()
