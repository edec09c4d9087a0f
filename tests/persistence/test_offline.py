"""Reading a directory with no server finds what a restart would, and past damage it finds nothing wrong."""

import errno
import io
import os
import random
import shutil
import tracemalloc

import numpy as np
import pytest

from tensorhold._common.protocol.messages import parse_spec
from tensorhold_server.persistence import directory, lazy_loading, log_format, offline, scratch
from tensorhold_server.service import redo
from tests.persistence.disk import MIB, fingerprint, noise
from tests.persistence.in_process import restored, serving
from tests.persistence.workload import Held, Workload, differences, observe, saved_part


def read(folder):
    """The state, the names that are left out, the damage, and the bytes with shared ones counted once."""
    with offline.read_directory(folder, redo) as contents:
        moment, damage = contents.checked("", None)
        data = {each: b"".join(each.pieces()) for each in moment.contents()}
    state = {}
    for info, parts in moment.tensors:
        spec = parse_spec(info.spec)
        arrays = [np.frombuffer(data[part], spec.dtype).reshape(spec.shape) for part in parts]
        state[info.name] = Held(*[*arrays, None][:2], dict(info.metadata), info.live, True, info.version)
    return state, moment.left_out, damage, sum(map(len, data.values()))


def killed(folder, seed, writes=60):
    """A directory with a checkpoint and a log, and each state that the store went through."""
    workload, states = Workload(seed, (3, 20)), [{}]
    with serving(running := folder.with_name("running")) as (store, disk):
        for step in range(writes):
            states.append(workload.next(states[-1]).run(store, states[-1]))
            if step in (writes // 3, writes // 2):
                disk.checkpoints.make()
        store.flush()
        shutil.copytree(running, folder)
    return states


@pytest.mark.parametrize("seed", range(4))
def test_a_killed_servers_directory_reads_as_a_restart_finds_it(folder, miniature, seed):
    states, before = killed(folder, seed), fingerprint(folder)
    state, left_out, damage, nbytes = read(folder)
    assert (differences(state, states[-1]), left_out, damage) == ([], [], [])
    assert fingerprint(folder) == before
    with restored(folder) as store:
        assert nbytes == store.info().devices["cpu"].held


def test_the_committed_log_with_every_kind_of_record_is_read(format_2):
    with restored(format_2) as store:
        assert not differences(read(format_2)[0], observe(store))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_after_damage_to_any_file_each_tensor_is_one_that_the_store_had(folder, tmp_path, miniature, seed):
    states, chance, recovered = killed(folder, seed), random.Random(seed), 0
    for path in [*sorted(folder.glob("*.safetensors")), *folder.glob("*.log"), folder / "manifest.json"]:
        content = path.read_bytes()
        at = chance.randrange(len(content.rstrip(b"\0")) or 1)
        for damaged in (None, content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            found, _, damage, _ = read(folder)
            for name, held in found.items():
                versions = [state[name] for state in map(saved_part, states) if name in state]
                assert any(not differences({name: held}, {name: each}, torn=True) for each in versions), (path, name)
            if not damage and path.suffix != ".log":  # whose last frame may be taken for one that a crash tore
                assert not differences(found, states[-1], torn=True)
            recovered += len(found) * bool(damage)
        path.write_bytes(content)
    assert recovered


def test_what_the_log_makes_from_a_damaged_tensor_is_left_out_too(saving, folder, tmp_path):
    store, checkpoint = saving
    store.put("bad", noise(2 * MIB))
    store.put("good", noise(MIB, 1))
    store.put("sum", np.zeros(2 * MIB, "u1")[:1])
    checkpoint()
    store["bad"].reorder(dtype="int16", into="derived")
    store.copy("bad", "tied")
    store.copy("bad", "replaced")
    store["good"].reorder(dtype="int16", into="replaced").add_(1)
    shutil.copytree(folder, copy := tmp_path / "copy")
    max(copy.glob("*.safetensors"), key=lambda path: path.stat().st_size).unlink()
    state, left_out, damage, _ = read(copy)
    assert (list(state), left_out, len(damage)) == (["good", "replaced", "sum"], ["bad", "derived", "tied"], 1)
    assert np.array_equal(state["replaced"].data, noise(MIB, 1).astype("i2") + 1)


def test_a_damaged_log_is_read_up_to_the_damage(saving, folder, tmp_path):
    for name in ("first", "second", "third"):
        saving[0].put(name, 1)
    (log,) = shutil.copytree(folder, tmp_path / "copy").glob("*.log")
    log.write_bytes(log.read_bytes().replace(b"second", b"secund"))
    state, _, (damage,), _ = read(log.parent)
    assert list(state) == ["first"]
    assert damage.endswith("so the commits from there on are lost")


def spoil_sector(monkeypatch, path, at):
    """As on Linux, a read stops short of the bad byte, and one that starts there fails."""

    def readable(name, offset, nbytes):
        if name != path.name or not offset <= at < offset + nbytes:
            return nbytes
        if offset == at:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return at - offset

    class File(io.FileIO):
        read, readall = io.RawIOBase.read, io.RawIOBase.readall

        def readinto(self, buffer):
            return super().readinto(memoryview(buffer)[: readable(self.name, self.tell(), len(buffer))])

    def pread(fd, nbytes, offset):
        return original(fd, readable(os.path.basename(os.readlink(f"/proc/self/fd/{fd}")), offset, nbytes), offset)

    original = os.pread
    monkeypatch.setattr(directory, "FileIO", File)
    monkeypatch.setattr(lazy_loading.os, "pread", pread)


@pytest.mark.parametrize(
    ("pattern", "place", "lost"),
    [
        ("*.log", b"second", ["second", "third"]),
        ("*.log", b"", ["first", "second", "third"]),
        ("manifest.json", b"", []),
        ("*.safetensors", b"\7" * 99, ["live"]),
    ],
)
def test_a_bad_sector_costs_only_what_depends_on_it(saving, folder, tmp_path, monkeypatch, pattern, place, lost):
    store, checkpoint = saving
    store.put("saved", 1)
    store.put("live", np.full(MIB, 7, "u1"), live=True)
    checkpoint()
    for name in ("first", "second", "third"):
        store.put(name, 1)
    (path,) = (each for each in shutil.copytree(folder, tmp_path / "copy").glob(pattern) if place in each.read_bytes())
    spoil_sector(monkeypatch, path, path.read_bytes().rindex(place) if place else 0)
    state, _, (damage,), _ = read(path.parent)
    assert sorted(set(store) - set(state)) == lost
    assert damage.startswith(f"{path.name} cannot be read")


def test_a_log_that_cannot_be_opened_leaves_the_checkpoint(saving, folder, tmp_path):
    saving[0].put("saved", 1)
    saving[1]()
    (log,) = shutil.copytree(folder, tmp_path / "copy").glob("*.log")
    log.unlink()
    log.mkdir()
    state, _, (damage,), _ = read(log.parent)
    assert list(state) == ["saved"]
    assert "cannot be read: Is a directory" in damage


def test_a_long_log_is_read_a_frame_at_a_time(saving, folder, tmp_path):
    table = saving[0].put("table", noise(MIB))
    for seed in range(60):
        table[: MIB // 4] = noise(MIB // 4, seed)
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert sum(path.stat().st_size for path in copy.glob("*.log")) >= 15 * MIB
    tracemalloc.start()
    try:
        found, peak = read(copy)[0], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(found["table"].data, table.copy_to_host())
    assert peak < 6 * MIB


def test_a_later_frame_is_found_wherever_the_reads_divide_it(monkeypatch):
    monkeypatch.setattr(log_format, "_READ_BYTES", 20)
    for offset in range(1, 50):
        file = io.BytesIO(bytes(offset) + log_format.encode_frame(7, offset, ()))
        assert (log_format.has_frame(file, 7), log_format.has_frame(file, 7, offset + 1)) == (True, False)


def test_only_what_the_log_changes_takes_scratch_space(saving, folder, tmp_path, monkeypatch):
    saving[0].put("untouched", noise(4 * MIB))
    saving[0].put("changed", noise(MIB)).add_(1)
    taken, take_space = set(), scratch.take_space
    monkeypatch.setattr(scratch, "take_space", lambda buffer: (taken.add(buffer.nbytes), take_space(buffer)))
    assert np.array_equal(read(shutil.copytree(folder, tmp_path / "copy"))[0]["changed"].data, noise(MIB) + 1)
    assert max(taken) == MIB


def test_a_table_grows_through_the_log(saving, folder, tmp_path):
    table = saving[0].put("table", noise(MIB))
    for seed in range(1, 6):
        table.append_(noise(900_000, seed))
    assert np.array_equal(read(shutil.copytree(folder, tmp_path / "copy"))[0]["table"].data, table.copy_to_host())
