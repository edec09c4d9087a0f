"""A real etcd, on loopback or on a lab's hosts.

with Etcd() as etcd:  # or Etcd(3), Etcd(lab.add_hosts(3)), Etcd(tls=True, password="secret")
    Server(*etcd.server_options("prod"), env=etcd.server_env)
    etcd.leader().kill()
"""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.cluster.certificates import Authority
from tests.servers import eventually, free_port

USER = "root"


def missing():
    """What this machine lacks to run etcd, or None."""
    absent = [tool for tool in ("etcd", "etcdctl", "openssl") if not shutil.which(tool)]
    return ", ".join(absent) or None


class _Loopback:
    ip = "127.0.0.1"
    popen = staticmethod(subprocess.Popen)


class Member:
    """Killed and started again, it keeps its data."""

    def __init__(self, etcd, name, host):
        self._etcd, self.name, self.host = etcd, name, host
        port, peer_port = (free_port(), free_port()) if host is _Loopback else (2379, 2380)
        self.address, self.peer_url = f"{host.ip}:{port}", f"http://{host.ip}:{peer_port}"
        self.url = f"{'https' if etcd.tls else 'http'}://{self.address}"
        self.process = None

    @property
    def log(self):
        return (self._etcd.folder / f"{self.name}.log").read_text()

    def launch(self):
        etcd = self._etcd
        options = {
            "name": self.name,
            "data-dir": etcd.folder / self.name,
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": ",".join(f"{member.name}={member.peer_url}" for member in etcd.members),
            "pre-vote": "true",  # A member that comes back then deposes no leader, as is the default from etcd 3.5.
            "bcrypt-cost": 4,
            "logger": "zap",
        }
        if etcd.tls:
            certificate, key = etcd.authority.issue(self.name, self.host.ip)
            options |= {"cert-file": certificate, "key-file": key}
            options |= {"client-cert-auth": "true", "trusted-ca-file": etcd.authority.certificate}
        command = ["etcd", *(f"--{name}={value}" for name, value in options.items()), *etcd.options]
        with open(etcd.folder / f"{self.name}.log", "a") as log:
            self.process = self.host.popen(command, stdout=log, stderr=log)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def control(self, *arguments):
        """What etcdctl answers on this member's host, or None if it fails."""
        etcd = self._etcd
        command = [
            "etcdctl",
            f"--endpoints={self.url}",
            "--write-out=json",
            "--dial-timeout=1s",
            "--command-timeout=2s",
        ]
        if etcd.tls:
            command += [f"--cacert={etcd.authority.certificate}"]
            command += [f"--cert={etcd.client.certificate}", f"--key={etcd.client.key}"]
        if etcd.asks_for_password:
            command += [f"--user={USER}", f"--password={etcd.password}"]
        process = self.host.popen([*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        output, _ = process.communicate()
        return None if process.returncode else output

    def serves(self):
        """Whether it answers a linearizable read, for which it needs a quorum."""
        assert self.process.poll() is None, self.log
        return self.control("get", "nothing") is not None

    def leads(self):
        if self.process.poll() is not None or not (answer := self.control("endpoint", "status")):
            return False
        status = json.loads(answer)[0]["Status"]
        return status.get("leader") == status["header"]["member_id"]


class Etcd:
    """`members` is how many to run on loopback, or the hosts to run them on. With `tls`, clients need a certificate."""

    def __init__(self, members=1, *, tls=False, password=None, options=()):
        self.tls, self.password, self.options = tls, password, options
        self.asks_for_password = False
        hosts = [_Loopback] * members if isinstance(members, int) else members
        self.members = [Member(self, f"etcd{number}", host) for number, host in enumerate(hosts)]
        self.folder = Path(tempfile.mkdtemp(prefix="etcd", dir=getattr(hosts[0], "folder", None)))
        if tls:
            self.authority = Authority(self.folder)
            self.client = self.authority.issue("client")

    def __enter__(self):
        try:
            self.start()
            if self.password:
                for words in (["user", "add", f"{USER}:{self.password}"], ["auth", "enable"]):
                    assert self.members[0].control(*words) is not None, self.members[0].log
                self.asks_for_password = True
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        """Start the members that do not run, and wait until all serve."""
        for member in self.members:
            if not member.process or member.process.poll() is not None:
                member.launch()
        for member in self.members:
            eventually(member.serves, 60)

    def kill(self):
        for member in self.members:
            member.kill()

    def lose_data(self):
        self.kill()
        for member in self.members:
            shutil.rmtree(self.folder / member.name)
        self.start()

    def leader(self):
        return eventually(lambda: next(filter(Member.leads, self.members), None))

    def keys(self, prefix=""):
        return self.members[0].control("get", "--prefix", prefix, "--keys-only", "--write-out=simple").split()

    def compact(self):
        """Forget every earlier revision, so that no watch can resume from one."""
        revision = json.loads(self.members[0].control("get", "nothing"))["header"]["revision"]
        assert self.members[0].control("compact", "--physical", str(revision)) is not None

    def url(self, name):
        """What `--cluster` takes."""
        addresses = ",".join(member.address for member in self.members)
        return f"{'etcds' if self.tls else 'etcd'}://{f'{USER}@' if self.password else ''}{addresses}/{name}"

    def server_options(self, name):
        """The options with which a server joins the cluster of that name."""
        options = ["--cluster", self.url(name)]
        if self.tls:
            options += ["--etcd-ca", self.authority.certificate]
            options += ["--etcd-cert", self.client.certificate, "--etcd-key", self.client.key]
        return options

    @property
    def server_env(self):
        return {"TENSORHOLD_ETCD_PASSWORD": self.password} if self.password else {}
