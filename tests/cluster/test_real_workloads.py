"""A real model from a trainer to a fleet, whole and in shards, and a table that fits no host."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest

import tensorhold as th
from tests import needs
from tests.cluster.fleet import Fleet
from tests.cluster.remote import Remote, call_all
from tests.cluster.workloads import MODEL, FsdpRank, TableReader, Trainer, bits

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("_needs_etcd")]


@pytest.fixture
def _needs_model():
    for module in ("torch", "transformers"):
        needs.require(find_spec(module), f"the {module} package")
    for file in ("config.json", "model.safetensors"):
        needs.model_file(MODEL, file)


def bits_of(weights):
    return {name: bits(array) for name, array in weights.items()}


@pytest.mark.usefixtures("_needs_model")
def test_each_adamw_step_arrives_bit_for_bit_on_four_hosts_and_later_ones_as_deltas(lab):
    fleet = Fleet(lab, 5, "--sync", "background")
    source, followers = fleet.servers[0].host, fleet.stores[1:]
    trainer = Remote(source, Trainer)
    for store in followers:
        store.follow("policy/")
    steps, sent = [], []
    for _ in range(3):
        before = source.bytes_sent()
        number, expected = trainer.call("step_and_publish", "policy/")
        sent.append(source.bytes_sent() - before)
        assert expected not in steps
        steps.append(expected)
        for store in followers:
            weights = store.view_many("policy/")
            assert weights.release == number
            assert bits_of(weights) == expected
    nbytes = sum(array.nbytes for array in weights.values())
    assert nbytes < sent[0] < 1.05 * nbytes
    assert max(sent[1:]) < 0.1 * nbytes


@pytest.mark.usefixtures("_needs_model")
def test_fsdp2_on_four_hosts_is_followed_as_two_tensor_parallel_halves(lab):
    fleet = Fleet(lab, 6, "--sync", "background")
    writers = [server.host for server in fleet.servers[:4]]
    ranks = [Remote(host, FsdpRank, rank, [each.ip for each in writers]) for rank, host in enumerate(writers)]
    # The vocabulary's 50,257 rows divide by neither four nor two.
    axes = {"c_attn.weight": 1, "c_fc.weight": 1, "c_fc.bias": 0, "c_proj.weight": 0, "wte.weight": 0, "head.weight": 0}
    for rank, store in enumerate(fleet.stores[4:]):
        store.follow("policy/", into="tp/", split={f"*{end}": axis for end, axis in axes.items()}, rank=rank, ranks=2)
    call_all(ranks, "publish", "policy/", "step-0")
    for rank, (server, store) in enumerate(zip(fleet.servers[4:], fleet.stores[4:], strict=True)):
        half = store.view_many("tp/", newer_than=0, timeout=60)
        assert bits_of(half) == ranks[0].call("chunks", axes, rank, 2)
        assert server.host.bytes_received() < 1.05 * sum(array.nbytes for array in half.values())


def test_a_table_that_fits_no_host_is_gathered_from_and_averaged_before_and_after_a_host_is_killed(lab):
    needs.require(find_spec("distributed"), "the distributed package")
    memory, parts = 16 << 20, 8
    fleet = Fleet(lab, parts, "--memory", memory, "--cluster-lease", 3)
    random = np.random.default_rng(0)
    table = random.random((3 * memory // 1024, 256), np.float32)
    for part, (store, rows) in enumerate(zip(fleet.stores, np.split(table, parts), strict=True)):
        shard = th.Shard(rows, offset=(part * len(rows), 0), shape=table.shape)
        release = store.publish_part("embeddings/", {"table": shard}, tag="only", part=part, parts=parts, replicas=2)
    release.wait(timeout=60)

    first, *workers = (server.host for server in fleet.servers[:3])
    reader = Remote(first, TableReader, first.ip, "embeddings/")
    for host in workers:
        options = ["--host", host.ip, "--nthreads=2", "--no-nanny", "--no-dashboard"]
        host.popen([sys.executable, "-m", "distributed.cli.dask_worker", f"tcp://{first.ip}:8786", *options])
    reader.call("wait_for_workers", len(workers))

    def check():
        rows = random.integers(len(table), size=5000)
        np.testing.assert_array_equal(reader.call("gather", rows), table[rows])
        np.testing.assert_allclose(reader.call("mean"), table.mean(axis=0, dtype=np.float64), rtol=1e-12)

    reader.call("open")
    check()
    fleet.servers[-1].kill()
    check()
    reader.call("open")
    check()
