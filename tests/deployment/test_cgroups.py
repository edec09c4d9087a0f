"""Limits are found in each way that systemd, Docker and Kubernetes lay out control groups."""

import math

import pytest

from tensorhold._common.system import cgroups
from tests.deployment.peers import PatchedServer

GIB = 1 << 30
UNLIMITED = 9223372036854771712  # as version 1 writes it


def process(folder, memberships, mounts, files):
    """A stand-in for /proc/self. Each mount is its root, its place within the folder, its type and its options."""
    (folder / "cgroup").write_text("".join(f"{line}\n" for line in memberships))
    lines = ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw,memory,cpu"]
    for root, place, kind, options in mounts:
        point = str(folder / place).replace(" ", "\\040")
        lines.append(f"30 22 0:26 {root} {point} rw,nosuid shared:4 master:2 - {kind} cgroup {options}")
    (folder / "mountinfo").write_text("".join(f"{line}\n" for line in lines))
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f"{text}\n")
    return folder


V2 = [("/", "fs", "cgroup2", "rw,nsdelegate")]
LAYOUTS = {
    "v2 with no limits": (
        (["0::/a"], V2, {"fs/a/cpu.max": "max 100000", "fs/a/memory.max": "max", "fs/a/memory.high": "max"}),
        (math.inf, math.inf),
    ),
    "v2 in a namespace": ((["0::/"], V2, {"fs/cpu.max": "150000 100000", "fs/memory.max": GIB}), (1.5, GIB)),
    "v2 with a tighter parent and a sibling": (
        (
            ["0::/pod/a"],
            V2,
            {"fs/pod/a/cpu.max": "400000 100000", "fs/pod/cpu.max": "100000 50000", "fs/pod/b/cpu.max": "1000 100000"}
            | {"fs/pod/a/memory.max": 4 * GIB, "fs/pod/memory.high": 2 * GIB, "fs/pod/b/memory.max": GIB},
        ),
        (2, 2 * GIB),
    ),
    "v1 with controllers mounted together": (
        (
            ["4:cpuacct,cpu:/a:b", "3:blkio,memory:/m", "2:cpuset:/other", "0::/"],
            [("/", "cpu and more", "cgroup", "rw,cpu,cpuacct"), ("/", "both", "cgroup", "rw,blkio,memory"), *V2],
            {"cpu and more/a:b/cpu.cfs_quota_us": 50000, "cpu and more/a:b/cpu.cfs_period_us": 100000}
            | {"cpu and more/cpu.cfs_quota_us": -1, "cpu and more/cpu.cfs_period_us": 100000}
            | {"cpu and more/other/cpu.cfs_quota_us": 1000, "cpu and more/other/cpu.cfs_period_us": 100000}
            | {"both/m/memory.limit_in_bytes": GIB, "both/memory.limit_in_bytes": UNLIMITED},
        ),
        (0.5, GIB),
    ),
    "v1 with only the container's group mounted": (
        (
            ["4:cpu:/docker/1/inner", "3:memory:/docker/1/inner"],
            [("/docker/1", "cpu", "cgroup", "rw,cpu"), ("/docker/1", "memory", "cgroup", "rw,memory")],
            {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}
            | {"memory/memory.limit_in_bytes": 2 * GIB, "memory/inner/memory.limit_in_bytes": GIB},
        ),
        (3, GIB),
    ),
    "nothing mounted": ((["0::/a"], [], {}), (math.inf, math.inf)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_tightest_limits_are_found(tmp_path, name):
    layout, limits = LAYOUTS[name]
    folder = process(tmp_path, *layout)
    assert (cgroups.cpu_quota(folder), cgroups.memory_limit(folder)) == limits


def test_there_are_no_limits_without_proc(tmp_path):
    assert (cgroups.cpu_quota(tmp_path), cgroups.memory_limit(tmp_path)) == (math.inf, math.inf)


def test_a_server_sizes_its_pool_and_its_quota_by_its_group(tmp_path):
    process(tmp_path, ["0::/"], V2, {"fs/cpu.max": "50000 100000", "fs/memory.high": GIB})
    patch = f"""
        import pathlib
        read = pathlib.Path.read_bytes
        pathlib.Path.read_bytes = lambda path: read(pathlib.Path(str(path).replace("/proc/self", "{tmp_path}")))
    """
    with PatchedServer(patch) as server, server.connect() as store:
        cpu = store.info().devices["cpu"]
    assert ", 1 core" in cpu.description
    assert GIB // 4 < cpu.limit < GIB
