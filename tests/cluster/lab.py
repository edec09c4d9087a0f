"""Hosts made of network namespaces on one bridge, for the tests and the benchmark.

    with Lab(rate="1gbit") as lab:
        first, second = lab.add_hosts(2)
        server = first.server("--memory", "1GiB").start()
        store = server.connect()  # through its local socket, from outside the lab
        second.python("th.connect(sys.argv[1]).info()", server.address).wait()  # over the bridge

The lab has no route out. It has PID and mount namespaces of its own too, whose first process only waits for the end
of a pipe. So everything in the lab ends with the process that made it, even if that is killed.
"""

import contextlib
import ctypes
import functools
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensorhold as th
from tests.servers import COMMAND, Server, eventually

PORT = 7420
RUNTIME = "/run/tensorhold"  # each host sees its own folder here, so that no client finds another host's socket
SOCKET = f"{RUNTIME}/tensorhold.sock"
_ROOT = Path(__file__).parents[2]
_NAMESPACES = ["unshare", "--net", "--mount", "--pid", "--fork"]
_CLONE_NEWPID = 0x20000000

# The old /proc still gives this process's number as it is outside. A new /run keeps `ip netns` names private,
# and names are looked up only within the lab.
_FIRST_PROCESS = f"""
set -e
read -r pid _ < /proc/self/stat
mount -t proc lab /proc
mount -t tmpfs lab /run
mount -t tmpfs lab /dev/shm
mkdir {RUNTIME}
cp /etc/hosts /run/hosts
echo nameserver 127.0.0.1 > /run/resolv.conf
mount --bind /run/hosts /etc/hosts
test -e /etc/resolv.conf && mount --bind /run/resolv.conf /etc/resolv.conf
ip link set lo up
ip link add bridge0 type bridge
ip address add 10.77.0.1/24 dev bridge0
ip link set bridge0 up
echo "$pid"
read -r _ || true
"""


@functools.cache
def missing():
    """What this machine lacks for a lab, or None."""
    if absent := [tool for tool in ("unshare", "nsenter", "ip", "tc") if not shutil.which(tool)]:
        return f"{', '.join(absent)} for a lab of hosts"
    if subprocess.run([*_NAMESPACES, "true"], capture_output=True).returncode:
        return "root, to make network namespaces"
    return None


class Lab:
    """`rate` shapes each host's link both ways, in tc's words, such as "1gbit". A `burst` may pass at any speed."""

    def __init__(self, rate=None, burst="1mb"):
        self.rate, self.burst = rate, burst
        self.token = secrets.token_hex(16)
        self.hosts = []
        self._stack = contextlib.ExitStack()
        self._processes = []

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="lab"))
        command = ["bash", "-c", '"$@"; rm -rf "$0"', self.folder, *_NAMESPACES, "bash", "-c", _FIRST_PROCESS]
        # In a session of its own, it outlives a signal to the caller's group, and so still removes the folder.
        self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        with self._keeper.stdout as output:
            self._pid = int(output.readline())
        # A thread that has entered a PID namespace starts its children there. Unlike with `nsenter --pid`, no
        # process stands between, so a signal to the child reaches the program itself.
        self._starter = ThreadPoolExecutor(1, initializer=self._enter_pid_namespace)
        return self

    def __exit__(self, *_):
        try:
            self._stack.close()
        finally:
            self._keeper.stdin.close()
            for process in self._processes:
                process.wait()
            self._keeper.wait()
            self._starter.shutdown()

    def add_host(self):
        self.hosts.append(Host(self, len(self.hosts)))
        return self.hosts[-1]

    def add_hosts(self, count):
        return [self.add_host() for _ in range(count)]

    def keep(self, context):
        """Enter a context until the lab ends."""
        return self._stack.enter_context(context)

    def popen(self, command, **options):
        """Start a program beside the bridge, at 10.77.0.1."""
        folder = options.pop("cwd", _ROOT)
        command = ["nsenter", f"--target={self._pid}", "--net", "--mount", "env", f"--chdir={folder}", *command]
        process = self._starter.submit(subprocess.Popen, list(map(str, command)), **options).result()
        self._processes.append(process)
        return process

    def configure(self, script):
        process = self.popen(["sh", "-ec", script], stderr=subprocess.PIPE, text=True)
        _, errors = process.communicate()
        assert process.returncode == 0, errors

    def bytes_through(self, link):
        """How many bytes have entered the bridge by that link, and how many have left by it."""
        lines = Path(f"/proc/{self._pid}/net/dev").read_text().splitlines()
        counts = next(line.split()[1:] for line in lines if line.split()[0] == f"{link}:")
        return int(counts[0]), int(counts[8])

    def _enter_pid_namespace(self):
        with open(f"/proc/{self._pid}/ns/pid") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWPID):
                raise OSError(ctypes.get_errno(), "cannot enter the lab's PID namespace")


class Host:
    def __init__(self, lab, number):
        self.lab, self.name, self.ip = lab, f"host{number}", f"10.77.0.{10 + number}"
        self.folder = lab.folder / self.name
        self.folder.mkdir(0o700)
        self.socket = str(self.folder / Path(SOCKET).name)  # as seen from outside the lab
        self.env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | {
            "TENSORHOLD_RUNTIME_DIR": RUNTIME,
            "TENSORHOLD_TOKEN": lab.token,
            "TENSORHOLD_ADDRESS": SOCKET,
            "GLOO_SOCKET_IFNAME": "eth0",
            "TORCH_CPP_LOG_LEVEL": "ERROR",  # or it warns of each peer that has no name in DNS
        }
        lab.configure(f"""
            ip netns add {self.name}
            ip link add {self.name} up master bridge0 type veth peer name eth0 netns {self.name}
            ip -n {self.name} address add {self.ip}/24 dev eth0
            ip -n {self.name} link set eth0 up
            ip -n {self.name} link set lo up
        """)
        self.names, self._unplugged, self._rate = [], False, None
        self.add_name(self.name)
        if lab.rate:
            self.shape(lab.rate)

    def __repr__(self):
        return f"<{self.name} at {self.ip}>"

    def popen(self, command, env=None, **options):
        # `ip netns exec` gives the program a mount namespace of its own.
        entered = [
            "ip",
            "netns",
            "exec",
            self.name,
            "sh",
            "-ec",
            f'mount --bind "$0" {RUNTIME}; exec "$@"',
            self.folder,
        ]
        return self.lab.popen([*entered, *command], env=self.env | (env or {}), **options)

    def entrance(self):
        """Before a command, it gives that command this host's network and nothing else of the lab's."""
        return ["nsenter", f"--net=/proc/{self.lab._pid}/root/run/netns/{self.name}"]

    def python(self, code, *arguments, **options):
        """Start a program that has `sys`, `os`, `np` and `th`, with pipes for its input and output."""
        code = "import os, sys, numpy as np, tensorhold as th\n" + textwrap.dedent(code)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self.popen([sys.executable, "-u", "-c", code, *arguments], **pipes, **options)

    def server(self, *options, env=None):
        """A server on this host, not yet started."""
        server = HostServer(self, *options, env=env)
        self.lab._stack.push(server)
        return server

    def member(self, etcd, *options, cluster="lab"):
        """A server of the cluster that this etcd coordinates, not yet started."""
        joining = [*etcd.server_options(cluster), "--advertise", f"{self.ip}:{PORT}"]
        return self.server(*joining, *options, env=etcd.server_env)

    def add_name(self, name):
        """From now on every host resolves that name to this one."""
        self.lab.configure(f"echo {self.ip} {name} >> /etc/hosts")
        self.names.append(name)

    def unplug(self):
        """Its packets vanish, both ways. It still sees a carrier, and nobody gets a reset."""
        self.lab.configure(f"ip link set {self.name} nomaster")
        self._unplugged = True

    def plug(self):
        # Hosts that gave up on finding each other's hardware address would otherwise wait before they ask again.
        self.lab.configure(
            f"ip link set {self.name} master bridge0; ip -all netns exec ip neigh flush dev eth0 nud all >/dev/null"
        )
        self._unplugged = False

    def cut_off_from(self, other):
        """What it sends to that one host vanishes."""
        self.lab.configure(f"ip -n {self.name} neigh replace {other.ip} lladdr 02:00:00:00:00:01 dev eth0")
        self._unplugged = True

    def shape(self, rate):
        """Limit its link, both ways."""
        self._rate, limit = rate, f"root tbf rate {rate} burst {self.lab.burst} latency 20ms"
        self.lab.configure(
            f"tc -n {self.name} qdisc replace dev eth0 {limit}; tc qdisc replace dev {self.name} {limit}"
        )

    def mend(self):
        """Plug it in, at the lab's own rate."""
        if self._unplugged:
            self.plug()
        if self._rate != self.lab.rate:
            self.shape(self.lab.rate)

    def bytes_sent(self):
        return self.lab.bytes_through(self.name)[0]

    def bytes_received(self):
        return self.lab.bytes_through(self.name)[1]


class HostServer(Server):
    """Other hosts reach it at `address`. `connect` uses its local socket, which works while the host is unplugged."""

    def __init__(self, host, *options, env=None):
        super().__init__(*options)
        if "--tls-cert" not in self.options:
            self.options.append("--plaintext")
        self.host, self.env = host, env
        self.address = f"{host.ip}:{PORT}"

    def launch(self):
        command = [*COMMAND, "serve", "--listen", f"0.0.0.0:{PORT}", "--socket", SOCKET, *self.options]
        self.process = self.host.popen(command, env=self.env, stdout=self._log, stderr=self._log)
        return self.process

    def connect(self, transport="local", **options):
        return th.connect(self.host.socket, transport=transport, **options)


def start_all(servers):
    """Start them at the same time."""
    for server in servers:
        server.launch()
    for server in servers:
        eventually(server._answers, 60)
    return servers
