"""What comes back after a stop, or a kill."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

import tensorhold as th
from scripts import kill_test
from tensorhold_server.persistence import unsaved_names
from tensorhold_server.persistence.log_format import Kind
from tensorhold_server.service import replay
from tests import needs
from tests.deployment.peers import PatchedServer
from tests.persistence.disk import MIB, bits, data_files, noise, saved
from tests.persistence.in_process import restored, serving
from tests.persistence.launched import Launched
from tests.persistence.log_mutations import logged_records
from tests.persistence.workload import differences, observe
from tests.servers import Server, eventually

DTYPES = [
    *(f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128", "S3"),
]
ODD_NAMES = ["../../escape", "/etc/x", "__metadata__", 'quo"te\\\n\x00', "naïve 🙂", "manifest.json", "n" * 1024]


@pytest.mark.parametrize("device", needs.DEVICES)
def test_a_clean_stop_keeps_every_tensor_and_all_about_it(folder, device):
    arrays = {f"dtype/{name}": noise(96).view(name).reshape(2, -1) for name in DTYPES}
    arrays |= {name: np.array([place]) for place, name in enumerate(ODD_NAMES)}
    arrays |= {"flags": noise(9) > 99, "text": np.array(["é", "abc"]), "scalar": np.array(2.5)}
    arrays |= {"empty": np.zeros((0, 3)), "large": noise(9 * MIB + 1)}
    image = np.arange(2 * 3 * 2 * 2, dtype=np.float32).reshape(2, 3, 2, 2)
    with th.embedded(data_dir=folder, device=needs.device(device)) as store:
        store.put_many(arrays)
        store.put("image", image, layout="NCHW", store_as="NC4HW4", metadata={"é": '"\n'}).diff.fill_(7)
        store.put("host", image, device="cpu")
        store.put("live", image, live=True)
        store.copy("large", "alias").reshape_((1, -1))
        infos, held = store.list(), store.info().devices[device].held
    assert bits(saved(folder)).items() >= bits(arrays).items()
    assert list(folder.parent.iterdir()) == [folder]
    files = data_files(folder)

    with th.embedded(data_dir=folder, device=device) as store:
        assert store.list() == infos
        assert bits(store.get_many(list(arrays))) == bits(arrays)
        assert bits(store.get_many(["image", "host", "live"])) == bits(dict.fromkeys(["image", "host", "live"], image))
        assert np.array_equal(store["image"].diff.copy_to_host(), np.full_like(image, 7))
        assert store.info().devices[device].held == held  # the alias still shares its buffer
        assert data_files(folder) == files
        store["alias"].fill_(0)
        assert np.array_equal(store.get("large"), arrays["large"])
    assert sum(size for name, size in data_files(folder).items() if name not in files) < 10 * MIB


def check_format_1(store):
    assert list(store) == ["counter", "image", "labels", "model/half", "model/tied", "model/weight", "nothing"]
    weight, image = store["model/weight"], store["image"]
    assert (weight.dtype, weight.device, weight.version) == (np.float32, "cpu", 1798894279093459)
    assert weight.metadata == {"step": "12"}
    assert weight.copy_to_host().tolist() == [[1.5, -2, 3], [4, 5, 6.25]]
    assert weight.diff.copy_to_host().tolist() == [[0.5] * 3] * 2
    assert store.get("model/tied").tolist() == [1.5, -2, 3, 4, 5, 6.25]
    assert store.get("model/half").dtype == ml_dtypes.bfloat16
    assert store.get("model/half").tolist() == [1, -0.5]
    assert (image.layout, image.shape) == ("NCHW4c", (1, 3, 1, 2))
    assert image.view().ravel().tolist() == [1, 3, 5, 0, 2, 4, 6, 0]
    assert store.get("labels").tolist() == ["cat", "héron"]
    assert store.get("nothing").shape == (0, 4)
    assert store["counter"].live
    assert store.info().devices["cpu"].held == 24 + 24 + 4 + 8 + 40 + 8


def test_the_committed_format_1_directory_opens_whole_and_goes_on_as_format_2(format_1):
    with Server("--data-dir", format_1) as server:
        with server.connect() as store:
            check_format_1(store)
            counter = store.view("counter")
            assert counter.tolist() == [41]
            counter += 1
            store["model/weight"].update_(2)
            store.rename("labels", "classes")
            store.delete("nothing")
            infos = store.list()
        for end in (server.kill, server.stop):
            end()
            counter += 1
            with server.start().connect() as store:
                assert store.list() == infos
                assert store.get("counter") == counter
                assert store.get("model/weight").tolist() == [[0.5, -3, 2], [3, 4, 5.25]]
                assert store.get("model/tied").tolist() == [1.5, -2, 3, 4, 5, 6.25]
    assert json.loads((format_1 / "manifest.json").read_text())["tensorhold_format"] == 2
    assert saved(format_1)["classes"].tolist() == ["cat", "héron"]
    assert saved(format_1)["counter"].tolist() == [44]


def test_the_committed_format_2_directory_opens_whole(format_2, manual):
    ramp = np.arange(300, dtype=np.float32)
    with serving(format_2) as (store, _):
        assert bits(store.get_many("")) == bits(
            {
                "weight": np.float32([[-1.5, 2], [-2.5, 3]]),
                "tied": np.float32([1, 2, 3, 4]),
                "turned": np.float32([[2, 6], [4, 8]]),
                "table": np.stack([ramp[:150], np.full(150, 9, np.float32)]),
                "large": ramp * 2 + 1,
                "zeros": np.zeros(3, np.int8),
                "counter": np.int64([42]),
                "last": np.array(["héron"]),
                **{f"batch/{number}": ramp[:32] + number for number in range(9)},
            }
        )
        assert store["weight"].diff.copy_to_host().tolist() == [[0.5] * 2] * 2
        assert (store["weight"].metadata, store["counter"].live) == ({"step": "12"}, True)
        assert store["last"].version == 1798922262407771


def test_the_committed_log_has_every_kind_of_record_request_and_source(format_2):
    found = [(Kind(record.kind), json.loads(bytes(record.head))) for _, record in logged_records(format_2)]
    assert {kind for kind, _ in found} == set(Kind)
    assert {head["method"] for kind, head in found if kind == Kind.REQUEST} == replay._REQUESTS.keys()
    sources = {source[2] for kind, head in found if kind <= Kind.REQUEST for source in head["buffers"]}
    assert sources == {"same", "zeros", "inline", "file"}


@pytest.mark.slow
@pytest.mark.parametrize("device", needs.DEVICES)
def test_random_kills_under_mixed_writers_lose_nothing(folder, device):
    counts = kill_test.run(folder, kills=2, count=16, device=needs.device(device), miniature=True, seed=2)
    assert counts["writes returned"] > 16
    assert counts["writes under way"] > 0


def test_a_live_tensor_that_is_no_file_is_saved_when_a_view_has_changed_it_and_only_then(folder):
    """As on a GPU."""
    with Launched(folder, INTERVAL_SECONDS=0.05, _MOST_FILES=0) as server, server.connect() as store:
        counter = store.create("counter", (1,), "int64", live=True).view()
        eventually(lambda: _saved_now(folder) == {"counter": [0]})
        counter[0] = 5
        eventually(lambda: _saved_now(folder) == {"counter": [5]})
        counter[0] = 6
        store.flush()
        assert _saved_now(folder) == {"counter": [6]}
        with server.fault("watch all"):
            store.flush()
        assert server.steps == []


def _saved_now(folder):
    try:
        return {name: array.tolist() for name, array in saved(folder).items()}
    except FileNotFoundError:  # a checkpoint replaced a file meanwhile
        return None


@pytest.mark.slow
def test_a_live_view_and_the_store_agree_after_a_kill_and_after_a_stop(folder):
    with Server("--data-dir", folder) as server, server.connect() as store:
        tensor = store.create("live", (MIB // 2,), "int32", live=True)
        views = tensor.view(), tensor.diff.view()
        for turn, end in enumerate((server.kill, server.stop)):
            end()
            for view in views:
                view[turn] = 7
            server.start()
            for view, part in zip(views, (tensor.refresh(), tensor.diff), strict=True):
                part[-1 - turn] = 8
                assert (part[turn], view[-1 - turn]) == (7, 8)
        store.delete("live")
        assert sum(data_files(folder).values()) < MIB
        assert views[0].sum() == 30


def test_group_versions_survive_a_stop_and_a_crash(folder, manual, tmp_path):
    groups = ("", "a/", "b/", "c/")

    def versions(store):
        return [store.get_many(group).version for group in groups]

    with serving(folder) as (store, disk):
        store.put_many({f"{group}/{number}": [number] for group in "abc" for number in range(3)})
        store.delete("a/1")
        disk.checkpoints.make()
        store.rename("b/1", "elsewhere")
        with restored(shutil.copytree(folder, tmp_path / "crashed")) as crashed:
            assert versions(crashed) == versions(store)
        disk.checkpoints.make()
        store.put("c/unsaved", [1], persist=False)
        store.delete("c/unsaved")
        before = versions(store)
    with serving(folder) as (store, _):
        assert versions(store) == before
        member = store.put("c/unsaved", [1], persist=False)
    with serving(folder) as (store, _):
        assert store.get_many("c/").version > member.version
        assert versions(store)[1:3] == before[1:3]


@pytest.mark.slow
def test_a_crash_advances_the_groups_that_had_unsaved_members_and_no_others(folder):
    groups = ("present/", "first/", "gone/", "replaced/", "saved/")
    with Server("--data-dir", folder) as server, server.connect() as store:
        store.put("first/u", [1], ttl=600)
        store.put_many({f"{group}a": [1] for group in groups} | {"replaced/u": [1]})
        for group in ("gone/", "replaced/", "present/"):
            store.put(f"{group}u", [2], persist=False)
        store.delete("gone/u")
        before, last = {group: store.get_many(group).version for group in groups}, store.info().version
        for _ in range(2):  # the second comes before any checkpoint
            server.kill()
            server.start()
            after = {group: store.get_many(group).version for group in groups}
            assert [after[group] > last for group in groups] == [True, True, True, True, False]
            assert after["saved/"] == before["saved/"]
        with pytest.raises(th.VersionConflictError):
            store.put_many({"u": [3]}, prefix="first/", if_version=before["first/"])
        with pytest.raises(th.VersionConflictError):
            store.put_many({"first/a": [3], "first/u": [3]}, if_version=before["first/"])
        for end in (server.stop, server.kill):
            end()
            server.start()
            assert {group: store.get_many(group).version for group in groups} == after


@pytest.mark.parametrize("has_unsaved", [False, True])
def test_a_power_cut_advances_every_group_only_if_any_value_was_unsaved(folder, manual, monkeypatch, has_unsaved):
    with serving(folder) as (store, _):
        saved_at = store.put("saved/a", [1]).version
        store.put("other", [1], persist=not has_unsaved)
        crashed = shutil.copytree(folder, folder.with_name("crashed"))
    monkeypatch.setattr(unsaved_names, "_boot_id", lambda: "a later boot")
    with serving(crashed) as (store, _):
        assert (store.get_many("saved/").version > saved_at) == has_unsaved
    with serving(folder) as (store, _):  # which was stopped cleanly
        assert store.get_many("saved/").version == saved_at


@pytest.mark.slow
def test_live_tensors_leave_most_descriptors_free_under_any_limit(folder):
    def limited(count):
        patch = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({count}, {count}))"
        return PatchedServer(patch, "--data-dir", folder)

    def check(store, total):
        assert sum(store.get_many("live/").values()) == total
        assert store.put("large", noise(2 * MIB)).size == 2 * MIB

    with limited(1024) as server, server.connect() as store:  # which can map them all
        store.put_many({str(number): [1] for number in range(200)}, prefix="live/", live=True)
        server.kill()
    for total in (200, 402):
        with limited(128) as server, server.connect() as store:
            check(store, total)
            store.put_many({f"{total}/{number}": [1] for number in range(200)}, prefix="live/", live=True)
            for name in ("live/0", "live/199"):
                store[name].add_(1)
            check(store, total + 202)
            server.kill()
    with limited(1024) as server, server.connect() as store:
        check(store, 604)


def test_versions_rise_past_unsaved_commits_when_the_clock_is_set_back(folder):
    with Launched(folder, _HEADROOM=200) as server, server.connect() as store:
        kept = store.put("kept", [1]).version
        last = max(store.put("unsaved", [n], persist=False).version for n in range(500))
        eventually(lambda: int((folder / "tensorhold-version").read_text()) > last)
        server.kill()
        server.env["CLOCK_BACK_DAYS"] = "400"
        with server.start().connect() as store:
            assert [(info.name, info.version) for info in store.list()] == [("kept", kept)]
            assert store.put("next", [2]).version > last
            with store.watch(since=last) as watch:
                assert next(watch).lost


def test_replay_fits_in_the_memory_that_the_writes_had(folder, manual, tmp_path):
    memory, table = 13 * MIB, np.ones((1024, 1024), np.float32)
    with serving(folder, memory=memory) as (store, _):
        for turn in range(3):
            a = store.put("a", table)
            a.reorder(axes=(1, 0), scale=2, into="b").add_(table)
            store.copy("a", "shared")
            a.add_(store["b"])
            store.copy("a", "unsaved", persist=False)
            for number in range(4):
                store.copy("unsaved", f"copy/{number}")
            store.delete_many(["shared", "unsaved"])
            if turn < 2:
                store.delete_many(list(store))
        store.create("rest", (MIB,), live=True)
        state, crashed = observe(store), shutil.copytree(folder, tmp_path / "crashed")
    with restored(crashed, memory) as store:
        assert not differences(observe(store), state)
