"""A container's command, run as a plain process on a lab's host. scripts/check_containers.py runs real ones."""

import os
import re
import sys
from pathlib import Path

from tests.cluster.lab import RUNTIME

ROOT = Path(__file__).parents[2]
_IMAGE_ENV = dict(re.findall(r"(TENSORHOLD_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))


def start(host, command, env, mounts, **options):
    """`mounts` maps a path in the container to a folder here. The socket's folder is always the host's own."""
    mounts = {path: folder for path, folder in mounts.items() if path != RUNTIME}
    mounted = re.compile(f"({'|'.join(map(re.escape, mounts))})(?![\\w-])")

    def translated(text):
        return mounted.sub(lambda path: str(mounts[path[0]]), text)

    env = {"TENSORHOLD_TOKEN": "", **_IMAGE_ENV, **env}
    env = {name: translated(value) for name, value in env.items() if value is not None}
    env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TENSORHOLD_DEVICE": "cpu"}
    return host.popen(list(map(translated, command)), env=env, **options)
