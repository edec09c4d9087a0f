"""A server that cannot restore everything does not start, says how to go on, and changes nothing."""

import io
import itertools
import os
import shutil

import numpy as np
import pytest

import tensorhold as th
from tensorhold_server.persistence.log_format import FRAME, scan
from tests import needs
from tests.persistence.disk import MIB, data_files, fingerprint, noise
from tests.persistence.in_process import restored, serving
from tests.persistence.workload import differences, observe
from tests.servers import Server

pytestmark = pytest.mark.usefixtures("manual")


def refusal(folder, error=th.FailedPreconditionError, memory=None):
    (folder / "tensorhold-0123456789abcdef.safetensors").write_text("left by a crash, and not swept up")
    before = fingerprint(folder)
    with pytest.raises(error) as raised, serving(folder, memory=memory):
        pass
    assert fingerprint(folder) == before
    return str(raised.value)


def alter_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.unlink, "is missing"),
        (lambda path: os.truncate(path, 9), "has 9 bytes"),
        (alter_last_byte, "does not match"),
    ],
    ids=["missing", "truncated", "altered"],
)
def test_a_damaged_data_file_is_named(format_1, damage, cause):
    name = min(data_files(format_1))
    damage(format_1 / name)
    message = refusal(format_1)
    assert f"{name} {cause}" in message
    assert "--skip-damaged" in message


def test_a_missing_manifest_is_not_taken_for_an_empty_store(format_1):
    (format_1 / "manifest.json").unlink()
    assert "manifest.json is missing" in refusal(format_1)


def test_another_programs_manifest_is_not_overwritten(folder):
    folder.mkdir()
    (folder / "manifest.json").write_text('{"name": "a web app"}')
    assert "another program's" in refusal(folder)


def test_a_newer_format_asks_for_an_upgrade(format_1):
    (format_1 / "manifest.json").write_text('{"tensorhold_format": 3}')
    assert "format 3, and this tensorhold reads up to format 2. Upgrade" in refusal(format_1)


def test_a_second_server_is_refused(saving, folder):
    assert "another server is using it" in refusal(folder)


def test_a_file_in_the_directorys_place_is_refused(folder):
    folder.write_text("mine")
    with pytest.raises(th.FailedPreconditionError, match="Not a directory"):
        th.embedded(data_dir=folder, device="cpu")


def test_too_little_memory_is_refused_with_an_amount_that_works(folder):
    with serving(folder) as (store, _):
        store.put("a", noise(5 * MIB + 1))
        store.copy("a", "shared")
    assert "Start with --memory 6MiB or more" in refusal(folder, th.OutOfMemoryError, memory=4 * MIB)
    with serving(folder, memory=6 * MIB) as (store, _):
        assert list(store) == ["a", "shared"]


@pytest.mark.slow
def test_a_missing_device_is_named_and_its_tensors_can_be_restored_to_another_for_good(folder):
    with Server("--data-dir", folder, "--device", needs.device("opencl:0")) as server:
        with server.connect() as store:
            store.put_many({"untouched": [1.0], "changed": [2.0]})
        server.stop()
        with server.start().connect() as store:
            store.put("live", [3.0], live=True)
            store["changed"].diff.copy_from_host([4.0])
    message = refusal(folder)
    assert "was saved on opencl:0" in message
    assert "Start with --device opencl:0, or with --restore-to cpu" in message
    with Server("--data-dir", folder, "--restore-to", "cpu") as server, server.connect() as store:
        store["changed"].update_(1)
        store.view("live")[0] = 5
    with restored(folder) as store:
        assert {name: array.item() for name, array in store.get_many("").items()} == {
            "untouched": 1,
            "changed": -2,
            "live": 5,
        }


def each_byte_altered(path, places):
    with path.open("r+b", 0) as file:
        content = file.read()
        for place in places:
            os.pwrite(file.fileno(), bytes([content[place] ^ 1]), place)
            yield place
            os.pwrite(file.fileno(), content[place : place + 1], place)


def outcome(folder):
    """The state that a restart finds, or the cause of its refusal."""
    try:
        with restored(folder) as store:
            return observe(store)
    except th.FailedPreconditionError as error:
        return str(error)


def logs(folder):
    """Each file of the log, with its frames' places."""
    return [
        (path, scan(io.BytesIO(path.read_bytes()), int(path.stem[-16:], 16))) for path in sorted(folder.glob("*.log"))
    ]


def test_a_change_to_any_byte_of_format_1_is_refused(format_1):
    for path in list(format_1.iterdir()):
        for _ in each_byte_altered(path, range(path.stat().st_size)):
            assert "Nothing was changed" in outcome(format_1)
    assert len(outcome(format_1)) == 7


def test_a_change_to_a_file_that_only_the_log_lists_is_refused(format_2):
    manifest = (format_2 / "manifest.json").read_text()
    logged = {name: size for name, size in data_files(format_2).items() if name not in manifest}
    assert len(logged) == 3
    for name, size in logged.items():
        is_live = b'"data":{' in (format_2 / name).read_bytes()  # then views change its array
        for _ in each_byte_altered(format_2 / name, range(0, 4096 if is_live else size, 97)):
            assert name in outcome(format_2)


def test_a_change_to_any_byte_of_the_log_before_its_last_frame_is_refused(format_2):
    (sealed, first), (last, second) = logs(format_2)
    for path, end in ((sealed, first.end), (last, second.last)):
        for _ in each_byte_altered(path, range(end)):
            assert f"{path.name} is " in outcome(format_2)
    for _ in each_byte_altered(last, [second.last - 1]):
        assert f"{last.name} is damaged at byte" in refusal(format_2)


def test_a_torn_last_frame_is_dropped_and_the_log_goes_on_from_there(format_2, tmp_path):
    whole, (path, frames) = outcome(format_2), logs(format_2)[-1]
    content = path.read_bytes()
    for torn in range(frames.last, len(content[: frames.end].rstrip(b"\0")), 5):
        path.write_bytes(content[:torn].ljust(len(content), b"\0"))
        assert differences(outcome(format_2), whole) == ["last"]
    with serving(format_2) as (store, _):
        store.put("x", np.int8(1))  # its frame is the shorter
        assert differences(outcome(shutil.copytree(format_2, tmp_path / "copy")), whole) == ["last", "x"]


def test_a_log_that_is_cut_short_or_missing_is_refused(format_2):
    for path, frames in logs(format_2):
        content = path.read_bytes()
        ends = itertools.accumulate(FRAME.size + len(body) for body in frames.bodies)
        for length in (*range(0, frames.end, 37), *ends):
            path.write_bytes(content[:length])
            assert f"{path.name} is cut short" in outcome(format_2)
        path.unlink()
        assert f"{path.name} is missing" in refusal(format_2)
        path.write_bytes(content)
