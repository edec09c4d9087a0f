"""The chart, installed in a real kube-apiserver. No kubelet runs, so its pods' commands are run on a lab's hosts."""

import base64
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.cluster import containers
from tests.cluster.certificates import Authority
from tests.cluster.etcd import Etcd
from tests.cluster.lab import Lab
from tests.servers import eventually

pytestmark = pytest.mark.cluster

CHART = containers.ROOT / "deploy/helm"
MANUAL = (containers.ROOT / "docs/cluster-deployment.md").read_text()
REQUIRED = {"image": "tensorhold:test", "cluster": "etcd://etcd:2379/prod"}


class Kubernetes:
    def __init__(self, lab):
        self.lab, self.host = lab, lab.add_host()
        folder, etcd, authority = self.host.folder, lab.keep(Etcd([self.host])), Authority(self.host.folder)
        own, admin = authority.issue("apiserver", self.host.ip), authority.issue("admin")
        options = {
            "etcd-servers": etcd.members[0].url,
            "advertise-address": self.host.ip,
            "tls-cert-file": own.certificate,
            "tls-private-key-file": own.key,
            "client-ca-file": authority.certificate,
            "service-account-issuer": "lab",
            "service-account-key-file": own.certificate,
            "service-account-signing-key-file": own.key,
            "service-cluster-ip-range": "10.77.1.0/24",
            "disable-admission-plugins": "ServiceAccount",  # It waits for accounts that a controller would make.
        }
        self._log, command = folder / "log", ["kube-apiserver", *(f"--{name}={each}" for name, each in options.items())]
        with open(self._log, "w") as log:
            self._process = self.host.popen(command, stderr=log)
        cluster = {"server": f"https://{self.host.ip}:6443", "certificate-authority": authority.certificate}
        config = {
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"client-certificate": admin.certificate, "client-key": admin.key}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
        (folder / "config").write_text(json.dumps(config))
        (folder / "config").chmod(0o600)
        eventually(self._serves, 60)

    def _serves(self):
        assert self._process.poll() is None, self._log.read_text()
        return self.attempt("kubectl get namespace default || { sleep 0.3; false; }").returncode == 0

    def attempt(self, script, text=""):
        env = {"KUBECONFIG": str(self.host.folder / "config"), "HOME": str(self.host.folder)}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = self.host.popen(["bash", "-ec", script], env=env, cwd=self.host.folder, text=True, **pipes)
        outputs = process.communicate(text)
        return subprocess.CompletedProcess(script, process.returncode, *outputs)

    def run(self, script, text=""):
        done = self.attempt(script, text)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def check(self, manifest):
        self.run("kubectl apply --dry-run=server --validate=strict -f -", manifest)

    def secret(self, namespace, name):
        found = json.loads(self.run(f"kubectl get -n {namespace} secret {name} -o json"))
        return {key: base64.b64decode(value) for key, value in found["data"].items()}


@pytest.fixture(scope="module")
def kubernetes(_needs_lab, _needs_etcd):
    for tool in ("helm", "kubectl", "kube-apiserver"):
        needs.require(shutil.which(tool), tool)
    with Lab() as lab:
        yield Kubernetes(lab)


def start_pod(kubernetes, namespace, pod, host):
    """What a kubelet and the cluster's DNS would do for the server's container."""
    host.add_name(f"{host.ip.replace('.', '-')}.{namespace}.pod.cluster.local")
    (container,) = pod["containers"]
    for volume in pod["volumes"]:
        (folder := host.folder / volume["name"]).mkdir()
        if "secret" in volume:
            for key, content in kubernetes.secret(namespace, volume["secret"]["secretName"]).items():
                (folder / key).write_bytes(content)

    def value_of(variable):
        if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
            return kubernetes.secret(namespace, secret["name"])[secret["key"]].decode()
        fields = {"status.podIP": host.ip, "spec.nodeName": host.folder.name}
        return variable.get("value") or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]

    env = {variable["name"]: value_of(variable) for variable in container["env"]}
    mounts = {mount["mountPath"]: host.folder / mount["name"] for mount in container["volumeMounts"]}
    containers.start(host, [*container["command"], *container["args"]], env, mounts)
    probe = container["startupProbe"]["exec"]["command"]
    return lambda: containers.start(host, probe, env, mounts).wait() == 0


def test_the_manuals_commands_install_servers_that_publish_to_each_other_over_mutual_tls(kubernetes):
    lab = kubernetes.lab
    etcd = lab.keep(Etcd([lab.add_host()], tls=True, password="secret"))
    kubernetes.run(re.search(r"```sh\n(kubectl create namespace.*?)helm install", MANUAL, re.DOTALL)[1])
    kubernetes.run(f"""
        kubectl create -n ml secret generic etcd --from-literal=password={etcd.password} \\
            --from-file=ca.crt={etcd.authority.certificate},tls.crt={etcd.client.certificate},tls.key={etcd.client.key}
    """)
    secrets = dict.fromkeys(["caSecret", "clientSecret", "passwordSecret"], "etcd")
    values = REQUIRED | {"cluster": etcd.url("prod"), "etcd": secrets, "tls": {"mutual": True}}
    kubernetes.run(f"helm install tensorhold {CHART} --namespace ml --values -", json.dumps(values))
    installed = json.loads(kubernetes.run("kubectl get -n ml daemonset tensorhold -o json"))
    pod = installed["spec"]["template"]["spec"]
    kubernetes.check(json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "server"}, "spec": pod}))

    hosts = lab.add_hosts(2)
    for is_ready in [start_pod(kubernetes, "ml", pod, host) for host in hosts]:
        eventually(is_ready, 60)
    weight = np.random.default_rng(0).random(300_000)
    with th.connect(hosts[0].socket) as publisher, th.connect(hosts[1].socket) as follower:
        follower.follow("policy/")
        publisher.put("policy/weight", weight)
        publisher.publish("policy/").wait(timeout=30)
        np.testing.assert_array_equal(follower.get("policy/weight"), weight)


def test_every_other_value_and_the_manuals_pod_are_valid(kubernetes):
    values = REQUIRED | {
        "tls": {"enabled": False},
        "follow": ["policy/", 'odd: "name"/'],
        "extraArgs": ["--cluster-lease", 5],
        "extraEnv": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}],
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"gpu": "true"},
        "tolerations": [{"operator": "Exists"}],
        "podAnnotations": {"team": "ml"},
        "priorityClassName": "high",
        "runtimeClassName": "nvidia",
    }
    kubernetes.run(f"helm lint --strict {CHART} --values -", json.dumps(values))
    kubernetes.check(kubernetes.run(f"helm template other {CHART} --values -", json.dumps(values)))
    kubernetes.check(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("values", "named"),
    [({"image": ""}, "`image`"), ({"cluster": ""}, "`cluster`"), ({"tls": {"mutal": True}}, "mutal")],
)
def test_a_missing_or_misspelt_value_is_named(values, named):
    needs.require(shutil.which("helm"), "helm")
    command = ["helm", "template", "tensorhold", CHART, "--values", "-"]
    done = subprocess.run(command, input=json.dumps(REQUIRED | values), capture_output=True, text=True)
    assert done.returncode
    assert named in done.stderr
