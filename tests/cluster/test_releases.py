"""Publishing and following, among servers on loopback."""

import asyncio
import json
import secrets
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tensorhold as th
from tensorhold._common import limits
from tests import needs
from tests.cluster.certificates import Authority
from tests.cluster.etcd import Etcd
from tests.cluster.hosts import TOKEN, Host, bytes_sent, give_up_everything, hosts, release_info, same_bits
from tests.cluster.releases import small
from tests.servers import COMMAND, eventually, free_port, python, scrape

pytestmark = pytest.mark.cluster

METRICS = free_port()


@pytest.fixture(scope="module")
def three(etcd):
    """The last has no data port, so what it sends goes over gRPC."""
    with hosts(etcd, ("--metrics", METRICS), (), ("--no-data-port",)) as started:
        yield started


@pytest.fixture
def prefix(three):
    yield f"{secrets.token_hex(4)}/"
    give_up_everything(three)


def model(seed=0):
    rng = np.random.default_rng(seed)
    return {
        "embedding": rng.normal(size=(3001, 700)).astype(ml_dtypes.bfloat16),
        "wide": rng.normal(size=(2, 300_001)).astype(np.float32),
        "bytes": rng.integers(0, 256, 1_500_000, np.uint8),
        "steps": np.array(seed),
        "empty": np.zeros((0, 3), np.float64),
        "words": np.array(["a", f"seed {seed}"]),
        "complex": rng.normal(size=9) * 1j,
    }


def changed(arrays, share, seed=1):
    """With that share of each large array's elements given other bits, NaNs among them."""
    rng, result = np.random.default_rng(seed), dict(arrays)
    for name in ("embedding", "wide", "bytes"):
        bits = arrays[name].view(f"u{arrays[name].itemsize}").copy()
        picked = rng.random(bits.shape) < share
        bits[picked] = ~bits[picked]
        result[name] = bits.view(arrays[name].dtype)
    return result


def published(store, prefix, arrays, **options):
    store.put_many(arrays, prefix=prefix, replace=True)
    release = store.publish(prefix, **options)
    assert release.wait(30) == release.number
    return release.number


@pytest.mark.parametrize("source", [0, 2])
def test_followers_get_each_release_bit_for_bit(three, prefix, transport, source):
    followers = [host for host in three if host is not three[source]]
    with three[source].connect(transport if source == 0 else "grpc") as store:
        for host in followers:
            host.store.follow(prefix)
        seen, arrays = 0, model()
        for number, share in enumerate((1, 0.01, 0.6, 0), 1):
            arrays = changed(arrays, share, number)
            assert published(store, prefix, arrays) == number
            weights = followers[0].store.view_many(prefix, newer_than=seen, timeout=0)
            assert (weights.release, weights.infos["wide"].release) == (number, number)
            same_bits(weights, arrays)
            same_bits(followers[1].store.get_many(prefix), arrays)
            seen = weights.version
        assert store.view_many(prefix).release is None


def test_layouts_metadata_and_ties_travel_and_dropped_names_go(three, prefix):
    source, follower = three[0].store, three[1].store
    image, table = np.arange(2 * 5 * 3 * 3, dtype=np.float32).reshape(2, 5, 3, 3), np.ones(1 << 20, np.int8)
    follower.follow(prefix, into="here/")
    source.put(prefix + "image", image, layout="NCHW", store_as="NCHW4c", metadata={"unit": "m"})
    source.put(prefix + "live", image, live=True)
    source.put_many({"head": table, "tied": table, "equal": table.copy()}, prefix=prefix)
    source.publish(prefix).wait(30)
    source[prefix + "live"].view()[:] = 0
    tensor = follower["here/image"]
    assert (tensor.layout, tensor.metadata, follower["here/live"].live) == ("NCHW4c", {"unit": "m"}, False)
    same_bits(follower.get_many("here/"), {"image": image, "live": image, "head": table, "tied": table, "equal": table})
    assert follower.info().devices["cpu"].used // table.nbytes == 2

    source.delete(prefix + "live")
    source.publish(prefix).wait(30)
    assert "here/live" not in follower


def test_only_changes_travel_and_unchanged_tensors_keep_their_buffer(three, prefix):
    source, follower, arrays = three[0].store, three[1].store, model()
    nbytes = sum(array.nbytes for array in arrays.values())
    follower.follow(prefix)
    costs = []
    for share in (1, 0.01, 0):
        old, before = follower.view_many(prefix), bytes_sent(METRICS)
        published(source, prefix, arrays := changed(arrays, share))
        costs.append((bytes_sent(METRICS) - before) / nbytes)
    assert 1 < costs[0] < 1.01
    assert costs[1] < 0.03
    assert costs[2] < 0.001
    assert old.release == 2
    eventually(lambda: follower.info().devices["cpu"].used == nbytes)


def test_a_release_is_not_changed_by_later_writes_to_its_prefix(three, prefix):
    source, follower = three[0].store, three[1].store
    table = source.put(prefix + "t", np.ones((1000, 100)))
    release = source.publish(prefix)
    table += 1
    table.append_(np.zeros(100))
    follower.follow(prefix)
    release.wait(30)
    same_bits(follower.get_many(prefix), {"t": np.ones((1000, 100))})


def test_if_release_is_a_compare_and_swap_across_hosts(three, prefix):
    def attempt(host):
        host.store.put(prefix + "by", np.array([host.address]))
        try:
            return host.store.publish(prefix, if_release=last).number
        except th.VersionConflictError:
            return None

    with ThreadPoolExecutor() as threads:
        for last in range(4):
            numbers = list(threads.map(attempt, three))
            assert sorted(numbers, key=bool) == [None, None, last + 1]
            with three[0].store.open_release(prefix) as release:
                assert release["by"][0] == three[numbers.index(last + 1)].address
    three[0].store.unpublish(prefix)
    with pytest.raises(th.VersionConflictError, match="it has no release, and release 4 was required"):
        three[0].store.publish(prefix, if_release=4)
    assert three[0].store.publish(prefix, if_release=0).number == 5


def test_a_followed_prefix_refuses_every_local_write_until_it_is_unfollowed(three, prefix):
    store = three[1].store
    store.follow(prefix, into="a/b/")
    published(three[0].store, prefix, {"t": np.zeros(4)})
    tensor, other = store["a/b/t"], store.put("other", np.ones(4))
    for write in (
        lambda: store.put("a/b/new", 1),
        lambda: store.create("a/b/new", 4),
        lambda: tensor.add_(1),
        lambda: tensor.append_([1.0]),
        lambda: tensor.diff.fill_(1),
        lambda: other.reorder(dtype="float32", into="a/b/t"),
        lambda: store.rename("a/b/t", "mine"),
        lambda: store.delete_many("a/"),
        lambda: store.put_many({}, prefix="a/", replace=True),
        lambda: store.rename_many("a/", "c/"),
    ):
        with pytest.raises(th.FailedPreconditionError, match="a prefix that this server follows"):
            write()
    store.copy_many("a/b/", "mine/")
    store["mine/t"] += 1
    assert (tensor[:].tolist(), store.view_many("mine/").release) == ([0] * 4, None)

    store.unfollow(prefix)
    tensor += 2
    assert (tensor[:].tolist(), store.view_many("a/b/").release) == ([2] * 4, None)
    with pytest.raises(th.FailedPreconditionError, match="would replace this server's own tensors, such as 'a/b/t'"):
        store.follow(prefix, into="a/b/")


def test_replicas_are_held_before_publish_returns(three, prefix):
    store = three[0].store
    store.put_many(model(), prefix=prefix)
    with pytest.raises(th.FailedPreconditionError, match="it needs 4 hosts, and 3 can hold it"):
        store.publish(prefix, replicas=4)
    three[2].store.follow(prefix)
    assert store.publish(prefix, replicas=2).number == 1
    info = release_info(store, prefix)
    assert (info.replicas, info.copies, info.parts[0].hosts) == (2, 2, sorted([three[0].address, three[2].address]))
    store.publish(prefix, replicas=3).wait(30)
    assert list(three[1].store) == []
    assert [holder.reason for holder in three[1].store.holders()][:1] == ["releases"]
    metrics = scrape(METRICS)
    assert metrics["tensorhold_release_copies", prefix] == metrics["tensorhold_release_copies_wanted", prefix] == 3


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda store: store.publish("model"), th.InvalidArgumentError, "ends in '/'"),
        (lambda store: store.publish("nothing/"), th.NotFoundError, "no tensor's name starts with it"),
        (lambda store: store.publish("a/", replicas=0), th.InvalidArgumentError, "at least 1"),
        (lambda store: store.publish(3), th.InvalidArgumentError, "wrong type"),
        (lambda store: store.unpublish("nothing/"), th.NotFoundError, "has no release"),
        (lambda store: store.open_release("nothing/"), th.NotFoundError, "has no release"),
        (lambda store: store.unfollow("nothing/"), th.NotFoundError, "does not follow it"),
        (lambda store: store.follow("a/", device="cuda:7"), th.InvalidArgumentError, "no device cuda:7"),
        (lambda store: store.follow("a/", split={"*": 0}), th.InvalidArgumentError, "go together"),
        (lambda store: store.follow("a/", split={"*": 0}, rank=2, ranks=2), th.InvalidArgumentError, "rank 2 of 2"),
        (lambda store: [store.follow("a/"), store.follow("b/", into="a/b/")], th.FailedPreconditionError, "already"),
    ],
)
def test_bad_input_is_refused_with_its_cause(three, prefix, call, error, words):
    with pytest.raises(error, match=words):
        call(three[0].store)


def test_a_limited_token_reaches_only_its_own_releases(three, prefix):
    store = three[0].store
    for name in (prefix, "secret/"):
        published(three[1].store, name, {"t": np.arange(5)})
    with three[0].connect(token=store.create_token(prefix[:-1], read_only=True, prefixes=[prefix])) as guest:
        assert [release.prefix for release in guest.cluster().releases] == [prefix]
        with guest.open_release(prefix) as release:  # no other host knows the token, so its own server relays
            assert release["t"][::-2].tolist() == [4, 2, 0]
        for call in (
            guest.publish,
            guest.unpublish,
            guest.follow,
            guest.unfollow,
            lambda _: guest.open_release("secret/"),
        ):
            with pytest.raises(th.ForbiddenError):
                call(prefix)
        with pytest.raises(th.ForbiddenError):
            guest.publish_part(prefix, {}, tag="t", part=0, parts=1)


def test_the_asyncio_client_does_the_same(three, prefix, transport):
    async def main():
        async with await th.aio.connect(three[0].address, token=TOKEN, transport=transport) as store:
            await store.follow(prefix, into="own/")
            release = await store.publish_part(prefix, {"t": rows}, tag="1", part=0, parts=1)
            assert await release.wait(30) == (await store.view_many("own/")).release == 1
            three[1].store.put(prefix + "t", rows + 1)
            three[1].store.publish(prefix)
            await store.unfollow("own/")
            async with await store.open_release(prefix) as opened:
                np.testing.assert_array_equal(await opened["t"][::-1], rows[::-1] + 1)
            assert len((await store.cluster()).hosts) == 3

    rows = np.arange(3 << 20).reshape(-1, 64)
    asyncio.run(main())


def test_the_command_line_publishes_follows_and_reports(three, prefix):
    def command(host, *words):
        done = subprocess.run([*COMMAND, *words, "--address", host.address], capture_output=True, text=True, check=True)
        return done.stdout

    three[0].store.put(prefix + "w", np.arange(6).reshape(2, 3))
    command(three[1], "follow", prefix, "--into", "half/", "--split", "w = -1", "--rank", "1", "--ranks", "2")
    assert json.loads(command(three[0], "publish", prefix, "--wait", "--json")) == {"prefix": prefix, "release": 1}
    assert three[1].store.get("half/w").tolist() == [[2], [5]]
    lines = [line.split() for line in command(three[2], "cluster").splitlines()]
    assert [three[1].address, prefix, "into", "half/", "1", "0"] in lines
    assert [prefix, "1", "-", "48", "B", "1", three[0].address] in lines
    command(three[1], "unfollow", "half/")
    command(three[2], "unpublish", prefix)
    state = json.loads(command(three[2], "cluster", "--json"))
    assert (state["releases"], [host["follows"] for host in state["hosts"]]) == ([], [[], [], []])


def test_a_restart_keeps_follows_and_the_publishers_unchanged_release(etcd, tmp_path):
    with hosts(etcd, ("--data-dir", tmp_path / "a"), ("--data-dir", tmp_path / "b")) as (source, follower):
        follower.store.follow("m/")
        published(source.store, "m/", arrays := model())
        assert follower.stop() == 0
        assert sum(file.stat().st_size for file in (tmp_path / "b").glob("*.safetensors")) == 0
        source.kill()
        source.start()
        follower.start()
        same_bits(follower.store.view_many("m/", newer_than=0, timeout=30), arrays)

        follower.kill()
        source.store["m/steps"] += 1
        source.kill()
        source.start()
        eventually(lambda: release_info(source.store, "m/").copies == 0)
        with pytest.raises(th.FailedPreconditionError, match="every copy of release 1 is lost"):
            source.store.open_release("m/")


@pytest.mark.usefixtures("_needs_etcd")
def test_servers_and_etcd_speak_mutual_tls(tmp_path):
    authority = Authority(tmp_path)
    certificate, key = authority.issue("host", "127.0.0.1")
    options = ("--tls-cert", certificate, "--tls-key", key, "--tls-client-ca", authority.certificate)
    options += ("--cluster-ca", authority.certificate)
    with Etcd(1, tls=True, password="secret") as etcd, hosts(etcd, options, (*options, "--follow", "m/")) as both:
        published(both[0].store, "m/", arrays := model())
        same_bits(both[1].store.get_many("m/"), arrays)
        both[1].store.unfollow("m/")
        with both[1].store.open_release("m/") as release:  # its client has no certificate, so the server relays
            same_bits({name: np.asarray(tensor) for name, tensor in release.items()}, arrays)


@pytest.mark.usefixtures("_needs_etcd")
def test_a_renewed_certificate_for_etcd_needs_no_restart(tmp_path):
    stranger = Authority(tmp_path).issue("client")
    with Etcd(1, tls=True) as etcd:
        files = "--etcd-cert", stranger.certificate, "--etcd-key", stranger.key
        with Host(etcd, "renewal", *files) as host:
            assert not host.store.cluster().connected
            for accepted, refused in zip(etcd.client, stranger, strict=True):
                shutil.copy(accepted, refused)
            eventually(lambda: host.store.cluster().connected)


@pytest.mark.parametrize("gpu", ["opencl:0", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_releases_travel_to_and_from_a_gpu(etcd, gpu):
    options = ("--device", needs.device(gpu))
    with hosts(etcd, options, options) as (source, follower):
        follower.store.follow("m/")
        follower.store.follow("m/", into="host/", device="cpu")
        follower.store.follow("m/", into="half/", split={"wide": 1, "embedding": 1}, rank=1, ranks=2)
        arrays = model()
        for share in (1, 0.01):
            published(source.store, "m/", arrays := changed(arrays, share))
            halves = arrays | {"wide": arrays["wide"][:, 150_001:], "embedding": arrays["embedding"][:, 350:]}
            for into, device, expected in (("m/", gpu, arrays), ("host/", "cpu", arrays), ("half/", gpu, halves)):
                same_bits(follower.store.get_many(into), expected)
                assert {info.device for info in follower.store.list(into)} == {device}
        with source.store.open_release("m/") as release:
            assert release["wide"][[1], 5:9].tobytes() == arrays["wide"][[1], 5:9].tobytes()
        assert "wrong hash" not in follower.log


def test_the_same_hosts_keep_each_release(three, prefix):
    holders = set()
    for seed in (0, 1, 1, 2):
        published(three[0].store, prefix, model(seed), replicas=2)
        holders.add(tuple(release_info(three[0].store, prefix).parts[0].hosts))
    assert [len(each) for each in holders] == [2]


def test_a_name_that_is_no_longer_tied_keeps_its_buffer(three, prefix):
    table = np.ones(1 << 20, np.int8)
    three[1].store.follow(prefix)
    published(three[0].store, prefix, {"a": table, "b": table})
    before = bytes_sent(METRICS)
    published(three[0].store, prefix, arrays := {"a": table + (np.arange(1 << 20) == 5).view(np.int8), "b": table})
    same_bits(three[1].store.get_many(prefix), arrays)
    assert bytes_sent(METRICS) - before < 2000


def test_full_hosts_refuse_replicas_and_fail_only_the_release_that_does_not_fit(etcd):
    full = ("--memory", "4MiB")
    with hosts(etcd, (), full, full) as (source, follower, _):
        source.store.put_many(model(), prefix="m/")
        with pytest.raises(th.FailedPreconditionError, match=r"it needs 2 hosts, and 1 can hold it; at .* it needs"):
            source.store.publish("m/", replicas=2)
        follower.store.follow("m/")
        for seed in range(3):
            source.store.put_many(model(seed), prefix="m/")
            with pytest.raises(th.FailedPreconditionError, match=f"cannot reach {follower.address} .it needs"):
                source.store.publish("m/").wait()
            source.store.put_many({"t": np.array(seed)}, prefix="m/", replace=True)
            assert source.store.publish("m/").wait() == follower.store.view_many("m/").release


@pytest.mark.usefixtures("_needs_etcd")
def test_a_stall_of_etcd_past_every_lease_drops_nothing_and_hides_no_follower():
    with Etcd() as etcd, hosts(etcd, (), ("--memory", "4MiB")) as (source, follower):
        published(source.store, "m/", arrays := model())
        follower.store.follow("m/")
        with follower.store.open_release("m/") as opened:
            source.store.put_many(model(1), prefix="m/")
            release = source.store.publish("m/")
            etcd.members[0].freeze()
            time.sleep(5.5)
            etcd.members[0].thaw()
            with pytest.raises(th.FailedPreconditionError, match="release 2 cannot reach"):
                release.wait()
            assert opened["bytes"][:].tobytes() == arrays["bytes"].tobytes()


@pytest.mark.usefixtures("_needs_etcd")
def test_after_etcd_has_lost_its_data_follows_are_put_back_and_take_the_next_release():
    with Etcd() as etcd, hosts(etcd, (), ("--follow", "m/")) as (source, follower):
        follower.store.follow("m/", into="saved/")
        for seed in range(2):
            published(source.store, "m/", small(seed))
        follows = f"/tensorhold/{source.store.cluster().name}/follows/"
        etcd.lose_data()
        eventually(lambda: etcd.keys(follows) == [f"{follows}{follower.address}/saved/"])
        eventually(lambda: len(source.store.cluster().hosts) == 2)
        assert published(source.store, "m/", small(2)) == 1
        same_bits(follower.store.get_many("m/"), small(2))
        follower.kill()
        same_bits(follower.start().store.get_many("saved/", newer_than=0, timeout=30), small(2))


def test_a_follow_that_has_failed_can_be_repeated_at_the_limit(etcd):
    into = "x" * (limits.NAME_BYTES - 2) + "/"
    with hosts(etcd, [f"--follow=p{n}/" for n in range(255)]) as (host,):
        host.store.follow("m/", into=into)
        host.store.put("m/too long", 1)
        with pytest.raises(th.FailedPreconditionError, match="cannot reach"):
            host.store.publish("m/").wait()
        host.store.follow("m/", into=into)
        with pytest.raises(th.FailedPreconditionError, match="at most 256 prefixes"):
            host.store.follow("another/")
        assert published(host.store, "m/", {"t": np.ones(1)}) == 2


def test_a_follow_on_the_command_line_overrides_a_saved_one_only_for_that_start(etcd):
    with hosts(etcd, ()) as (host,):
        host.store.follow("m/", into="here/")
        usual = host.options
        for options, followed in (([*usual, "--follow", "here/"], "here/"), (usual, "m/")):
            host.kill()
            host.options = options
            host.start().store.follow("other/")  # which returns once etcd has all of its follows
            (info,) = host.store.cluster().hosts
            assert {each.into: each.prefix for each in info.follows} == {"here/": followed, "other/": "other/"}


def test_servers_of_one_name_refuse_a_follow_that_they_could_not_save(etcd):
    name = secrets.token_hex(4)
    with Host(etcd, name, "--host-name", "a") as one, Host(etcd, name, "--host-name", "a"):
        eventually(lambda: sum(key.endswith("/host") for key in etcd.keys(f"/tensorhold/{name}/")) == 2)
        with pytest.raises(th.FailedPreconditionError, match="another server is named 'a' too"):
            one.store.follow("m/")


def test_a_commit_that_has_to_wait_delays_no_other_prefix(etcd):
    program = """
        from tensorhold_server.server import running
        from tensorhold_server.settings import parse_settings

        options = {"cluster": sys.argv[1], "listen": "127.0.0.1:0", "token": "t", "device": "cpu"}
        with running(parse_settings(options, str, saves=False)) as server:
            store = th.connect(server.address, timeout=20)
            for into in ("slow/", "quick/"):
                store.follow("m/", into=into)
            store.put("m/t", 1)
            with server.store.registry.write_lock(prefix="slow/"):
                seen = 0
                for _ in range(2):
                    release = store.publish("m/")
                    seen = (weights := store.view_many("quick/", newer_than=seen, timeout=20)).version
                    print(weights.release, store.view_many("slow/").release)
            release.wait(20)
            print(store.view_many("slow/").release)
    """
    with python(program, etcd.url(secrets.token_hex(4))) as process:
        assert process.stdout.read().splitlines() == ["1 None", "2 None", "2"]


def test_follows_and_copies_outlast_a_change_of_every_hosts_address(etcd):
    metrics = free_port()
    with hosts(etcd, ("--host-name", "a", "--metrics", metrics), ("--host-name", "b")) as (source, follower):
        follower.store.follow("m/")
        published(source.store, "m/", arrays := model(), replicas=2)
        greetings = scrape(metrics)["tensorhold_calls_total", "OK", "grpc", "Info"]
        published(source.store, "m/", arrays := model(1), replicas=2)
        assert scrape(metrics)["tensorhold_calls_total", "OK", "grpc", "Info"] == greetings  # it stays connected
        for host in (source, follower):
            host.kill()
            host.address = f"127.0.0.1:{free_port()}"
            store = host.start().connect("local")
            eventually(lambda: host.address in release_info(store, "m/").parts[0].hosts)  # noqa: B023
        same_bits(store.get_many("m/", newer_than=0, timeout=30), arrays)
        assert [(each.name, each.address) for each in store.cluster().hosts] == [
            ("a", source.address),
            ("b", follower.address),
        ]
