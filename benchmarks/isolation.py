"""A network namespace with only loopback, since Ray looks for the internet whatever its settings."""

import os
import shutil
import socket
import subprocess
import sys

_TRIED = "BENCHMARKS_TRIED_UNSHARE"


def only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def rerun_isolated() -> None:
    """Replace this process with the same command in a new namespace. Returns if it is in one, or cannot be."""
    if only_loopback() or _TRIED in os.environ or not shutil.which("unshare"):
        return
    as_root = ["--map-root-user"] if os.geteuid() else []
    script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
    unshare = ["unshare", *as_root, "--net", "sh", "-c", script, "sh"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
        os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], {**os.environ, _TRIED: "1"})
