"""Releases that have several writers: tiling, following them whole or split, and reading them in place."""

import itertools
import pickle
import secrets

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_st

import tensorhold as th
from tests import needs
from tests.cluster.hosts import TOKEN, bytes_sent, give_up_everything, hosts, release_info, same_bits
from tests.servers import eventually, free_port, python

pytestmark = pytest.mark.cluster

METRICS = free_port()


@pytest.fixture(scope="module")
def three(etcd):
    with hosts(etcd, ("--metrics", METRICS), (), ()) as started:
        yield started


@pytest.fixture
def prefix(three):
    yield f"{secrets.token_hex(4)}/"
    give_up_everything(three)


def publish_parts(three, prefix, parts, tag="tag", **options):
    """Part i goes through host i, round and round. Returns each one's result."""
    return [
        three[index % 3].store.publish_part(prefix, part, tag=tag, part=index, parts=len(parts), **options)
        for index, part in enumerate(parts)
    ]


def shard(whole, *slices):
    return th.Shard(whole[slices], offset=[each.start or 0 for each in slices], shape=whole.shape)


def by_rows(whole, count):
    edges = np.linspace(0, len(whole), count + 1).astype(int)
    return [{"t": shard(whole, slice(a, b), slice(None))} for a, b in itertools.pairwise(edges)]


def chunk(array, axis, rank, ranks):
    run = -(-array.shape[axis] // ranks)
    return array.take(range(array.shape[axis])[rank * run : (rank + 1) * run], axis)


def used(three):
    return [host.store.info().devices["cpu"].used for host in three]


@st.composite
def tilings(draw, box, depth=3):
    """Cuts that go across one piece at a time, so that they make no grid. A piece may be empty."""
    if not depth or not draw(st.integers(0, 4)):
        return [box]
    axis = draw(st.integers(0, len(box) - 1))
    cut = draw(st.integers(box[axis].start, box[axis].stop))
    halves = (slice(box[axis].start, cut), slice(cut, box[axis].stop))
    return [piece for half in halves for piece in draw(tilings((*box[:axis], half, *box[axis + 1 :]), depth - 1))]


@settings(max_examples=40)
@given(st.data())
def test_any_tiling_gives_numpys_values_whole_split_and_in_place(three, data):
    shape = data.draw(arrays_st.array_shapes(max_dims=3, max_side=12) | st.sampled_from([(900, 701), (3, 400, 500)]))
    dtype = data.draw(st.sampled_from(["u1", "u2", "u4", "u8"]))
    boxes = data.draw(tilings(tuple(slice(0, extent) for extent in shape)))
    boxes += data.draw(st.lists(st.sampled_from(boxes), max_size=2))  # replicated
    axis, ranks = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.integers(1, 5))
    rank, prefix, rng = data.draw(st.integers(0, ranks - 1)), f"{secrets.token_hex(4)}/", np.random.default_rng(0)
    follows = {(1, "whole/"): {}, (1, "cut/"): (cut := {"split": {"t*": axis}, "rank": rank, "ranks": ranks})}
    follows[2, "cut/"] = cut
    for (host, into), options in follows.items():
        three[host].store.follow(prefix, into=prefix + into, **options)

    whole = rng.integers(0, 250, shape).astype(dtype)
    for tag in "ab":
        whole = whole + (rng.random(shape) < 0.03)
        parts = [{"t": (piece := shard(whole, *box)), "tied": piece, "bias": np.arange(3)} for box in boxes]
        publish_parts(three, prefix, parts, tag)[0].wait(30)
        for (host, into), options in follows.items():
            expected = chunk(whole, axis, rank, ranks) if options else whole
            same_bits(
                three[host].store.get_many(prefix + into), {"t": expected, "tied": expected, "bias": np.arange(3)}
            )

    with three[data.draw(st.integers(0, 2))].connect(data.draw(st.sampled_from(["local", "tcp", "grpc"]))) as store:
        rows = arrays_st.arrays(
            np.int64, arrays_st.array_shapes(max_dims=2, min_side=0), elements=st.integers(-shape[0], shape[0] - 1)
        )
        keys = arrays_st.basic_indices(shape, allow_newaxis=True) | st.tuples(rows, *map(st.slices, shape[1:]))
        with store.open_release(prefix) as release:
            for key in [*data.draw(st.lists(keys, min_size=3, max_size=3)), rng.random(shape[0]) < 0.5]:
                same_bits({"t": release["t"][key]}, {"t": whole[key]})
    assert not any("wrong hash" in host.log for host in three)
    give_up_everything(three)


def test_only_a_ranks_slice_travels_and_then_only_its_changes(three, prefix):
    def cost(whole, tag):
        before = bytes_sent(METRICS)
        for index, part in enumerate(by_rows(whole, 2)):
            release = three[0].store.publish_part(prefix, part, tag=tag, part=index, parts=2)
        release.wait(30)
        same_bits(three[1].store.get_many(prefix), {"t": chunk(whole, 1, 2, 4)})
        return (bytes_sent(METRICS) - before) / whole.nbytes

    rng = np.random.default_rng(0)
    whole = rng.random((4000, 1000), np.float32)
    three[1].store.follow(prefix, split={"t": 1}, rank=2, ranks=4)
    assert 0.25 < cost(whole, "a") < 0.26
    assert cost(whole + (rng.random(whole.shape) < 0.01), "b") < 0.25 * 0.02


WHOLE = np.arange(24).reshape(6, 4)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (shard(WHOLE, slice(2, 6), slice(None)), r"shards of 't' overlap: part 0 has \[0:3, 0:4\], part 1 has \[2:6"),
        (shard(WHOLE, slice(4, 6), slice(None)), r"4 elements of 't', .* are missing: part 0 has \[0:3, 0:4\], part 1"),
        (shard(WHOLE + 1, slice(0, 3), slice(None)), r"parts 0 and 1 both have \[0:3, 0:4\] of 't', with different"),
        (
            shard(WHOLE * 1.0, slice(3, 6), slice(None)),
            r"'t' is int64 .* in part 0, and float64 .* in part 1",
        ),
    ],
)
def test_shards_that_do_not_tile_are_an_error_for_every_writer_and_change_nothing(three, prefix, second, words):
    publish_parts(three, prefix, by_rows(WHOLE, 2))[0].wait(30)
    before = used(three)
    first = three[0].store.publish_part(prefix, by_rows(WHOLE, 2)[0], tag="next", part=0, parts=2)
    with pytest.raises(th.InvalidArgumentError, match=words):
        three[1].store.publish_part(prefix, {"t": second}, tag="next", part=1, parts=2)
    with pytest.raises(th.InvalidArgumentError, match=words):
        first.wait(30)
    assert release_info(three[2].store, prefix).number == 1
    eventually(lambda: used(three) == before)


@pytest.mark.parametrize(
    ("value", "options", "words"),
    [
        (th.Shard(WHOLE, offset=(1, 0), shape=(6, 4)), {}, r"at offset \(1, 0\) does not lie within"),
        (th.Shard(WHOLE, offset=(0,), shape=(6, 4)), {}, "does not lie within"),
        (th.Shard(WHOLE, offset="ab", shape=(6, 4)), {}, "wrong type"),
        (WHOLE, {"part": 2}, "no part 2 of 2"),
        (WHOLE, {"tag": ""}, "a tag has from 1"),
        (WHOLE, {"ttl": 0}, "ttl must be a positive"),
    ],
)
def test_a_bad_part_is_refused_at_once(three, prefix, value, options, words):
    with pytest.raises(th.InvalidArgumentError, match=words):
        three[0].store.publish_part(prefix, {"t": value}, **{"tag": "a", "part": 0, "parts": 2} | options)


def test_writers_must_agree_on_how_many_they_are(three, prefix):
    three[0].store.publish_part(prefix, {"t": WHOLE}, tag="a", part=0, parts=2)
    with pytest.raises(th.InvalidArgumentError, match="part 0 is one of 2, and part 2 one of 3"):
        three[1].store.publish_part(prefix, {"t": WHOLE}, tag="a", part=2, parts=3)


def test_an_unfinished_tag_is_freed_when_it_expires_or_is_overtaken_or_sent_again(three, prefix):
    store, parts, before = three[0].store, by_rows(WHOLE, 3), used(three)
    expiring = store.publish_part(prefix, parts[1], tag="a", part=1, parts=3, replicas=2, ttl=2)
    assert (expiring.number, store.cluster().unfinished) == (None, [th.UnfinishedTag(prefix, "a", 3, [0, 2])])
    with pytest.raises(th.DeadlineError, match="of its 3 parts these are not held: 0, 2"):
        expiring.wait(0)
    with pytest.raises(th.FailedPreconditionError, match="'a' expired"):
        expiring.wait()
    eventually(lambda: used(three) == before)

    overtaken = store.publish_part(prefix, parts[0], tag="b", part=0, parts=3)
    replaced = store.publish_part(prefix, by_rows(WHOLE + 1, 3)[1], tag="c", part=1, parts=3)
    three[1].store.publish_part(prefix, parts[1], tag="c", part=1, parts=3)
    store.publish_part(prefix, parts[0], tag="c", part=0, parts=3)
    assert store.publish_part(prefix, parts[2], tag="c", part=2, parts=3).number == 1
    with pytest.raises(th.FailedPreconditionError, match="release 1 has overtaken 'b'"):
        overtaken.wait(30)
    with pytest.raises(th.FailedPreconditionError, match="part 1 of 'c' was published again"):
        replaced.wait(30)
    with store.open_release(prefix) as release:
        np.testing.assert_array_equal(release["t"], WHOLE)


def test_replicas_of_the_parts_are_spread_over_the_hosts(three, prefix):
    publish_parts(three, prefix, by_rows(np.arange(3e6).reshape(-1, 10), 3), replicas=2)
    info = release_info(three[0].store, prefix)
    assert (info.tag, info.copies, info.nbytes) == ("tag", 2, 24e6)
    assert sorted(host for part in info.parts for host in part.hosts) == sorted(host.address for host in three * 2)


def test_an_open_release_stays_until_it_is_closed(three, prefix, transport):
    whole = np.arange(3e6).reshape(-1, 10)
    publish_parts(three, prefix, by_rows(whole, 3))
    with three[0].connect(transport) as store:
        with store.open_release(prefix) as release:
            before, table = used(three), release["t"]
            assert publish_parts(three, prefix, by_rows(whole + 1, 3))[2].number == 2
            assert (release.number, table.shape, table.dtype) == (1, whole.shape, whole.dtype)
            np.testing.assert_array_equal(table[::-7, 3], whole[::-7, 3])
            with pytest.raises(th.OutOfRangeError, match=f"cannot read '{prefix}t': index 300000 is out of range"):
                table[[300_000]]
            with pytest.raises(th.NotFoundError, match="has no tensor 'u'"):
                release["u"]
        eventually(lambda: all(now <= then for now, then in zip(used(three), before, strict=True)))
        with pytest.raises(th.FailedPreconditionError, match="closed"):
            table[0]


def test_a_split_that_cannot_apply_shows_in_the_wait(three, prefix):
    store = three[1].store
    release = three[0].store.publish_part(prefix, {"t": WHOLE}, tag="a", part=0, parts=1)
    for split, words in (({"t": 2}, "cannot split 't': axis 2 is out of range"), ({"u": 0}, "no pattern")):
        store.follow(prefix, split=split, rank=0, ranks=2)
        with pytest.raises(th.FailedPreconditionError, match=words):
            release.wait()
        store.unfollow(prefix)


def test_dask_chunks_follow_the_shards(three, prefix, monkeypatch):
    needs.module("dask")
    monkeypatch.setenv("TENSORHOLD_TOKEN", TOKEN)
    whole = np.random.default_rng(0).random((50, 8))
    pieces = [(slice(0, 20), slice(0, 8)), (slice(20, 50), slice(0, 3)), (slice(20, 50), slice(3, 8))]
    publish_parts(
        three, prefix, [{"t": shard(whole, *each), "one": np.float32(1), "none": np.ones((0, 2))} for each in pieces]
    )
    with three[0].store.open_release(prefix) as release:
        array = pickle.loads(pickle.dumps(release["t"].to_dask()))
        assert array.chunks == ((20, 30), (3, 5))
        np.testing.assert_allclose(array.mean(axis=0).compute(), whole.mean(axis=0))
        assert (release["one"].to_dask().compute(), release["none"].to_dask().compute().shape) == (1, (0, 2))


DTENSORS = """
    import torch, torch.distributed as dist
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    store, whole = th.connect(sys.argv[1]), torch.arange(35, dtype=torch.bfloat16).reshape(5, 7)
    cases = {
        "grid": (whole, [Shard(0), Shard(1)]),
        "twice": (whole, [Shard(1), Shard(1)]),
        "replicated": (whole, [Replicate(), Shard(0)]),
        "everywhere": (whole, [Replicate(), Replicate()]),
        "short": (whole[:1], [Shard(0), Shard(0)]),
        "fsdp_over_tp": (whole[:4], [_StridedShard(0, split_factor=2), Shard(0)]),
    }
    for rank in range(4):  # one process plays each rank in turn, since nothing here communicates
        dist.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
        mesh = init_device_mesh("cpu", (2, 2))
        part = {name: distribute_tensor(t, mesh, places, src_data_rank=None) for name, (t, places) in cases.items()}
        store.publish_part(sys.argv[2], part, tag="a", part=rank, parts=4)
        try:
            unreduced = DTensor.from_local(whole, mesh, [Partial(), Replicate()])
            store.publish_part(sys.argv[2], {"t": unreduced}, tag="b", part=rank, parts=4)
        except th.InvalidArgumentError as error:
            print(error)
        dist.destroy_process_group()
"""


def test_dtensors_of_any_placement_are_put_together(three, prefix):
    needs.module("torch")
    with python(DTENSORS, three[0].address, prefix) as program:
        assert program.stdout.read().count("cannot publish 't': it is a DTensor that has yet to be reduced") == 4
    whole = np.arange(35).reshape(5, 7).astype(ml_dtypes.bfloat16)
    expected = dict.fromkeys(("grid", "twice", "replicated", "everywhere"), whole)
    three[1].store.follow(prefix)
    found = three[1].store.get_many(prefix, newer_than=0, timeout=30)
    same_bits(found, expected | {"short": whole[:1], "fsdp_over_tp": whole[:4]})


def test_a_tag_with_no_tensors_makes_no_release(three, prefix):
    with pytest.raises(th.InvalidArgumentError, match="none of its parts has a tensor"):
        three[0].store.publish_part(prefix, {}, tag="a", part=0, parts=1)


def test_a_tag_that_is_used_again_takes_no_part_of_the_last_release(three, prefix):
    parts = by_rows(WHOLE, 2)
    three[1].store.publish_part(prefix, parts[1], tag="x", part=1, parts=2)
    assert three[0].store.publish_part(prefix, parts[0], tag="x", part=0, parts=2).number == 1
    again = three[0].store.publish_part(prefix, by_rows(WHOLE + 1, 2)[0], tag="x", part=0, parts=2, ttl=0.3)
    with pytest.raises(th.FailedPreconditionError, match="these are not held: 1"):
        again.wait(30)


def test_a_part_that_loses_a_keeper_gets_another_before_it_is_released(etcd):
    with hosts(etcd, (), (), ()) as three:
        parts, store = by_rows(WHOLE, 2), three[0].store
        store.publish_part("t/", parts[0], tag="a", part=0, parts=2, replicas=2)
        keeper = next(host for host in three[1:] if host.store.info().devices["cpu"].used)
        assert keeper.stop() == 0
        store.publish_part("t/", parts[1], tag="a", part=1, parts=2, replicas=2).wait(30)
        assert release_info(store, "t/").copies == 2

        with three[0].connect("tcp") as reader, reader.open_release("t/") as release:
            three[0].kill()
            np.testing.assert_array_equal(release["t"], WHOLE)
