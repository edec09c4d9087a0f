"""A table that grows, beside checkpoints and restarts."""

import shutil

import numpy as np

from tensorhold_server.persistence.buffer_snapshots import BufferSnapshot
from tests.persistence.disk import MIB, bits, data_files, noise, saved
from tests.persistence.in_process import override, restored, serving


def test_appends_do_not_make_a_checkpoint_look_worthwhile_until_they_rival_the_table(saving, folder, monkeypatch):
    override({"_BYTES_A_SECOND": 0}, monkeypatch.setattr)  # or a busy machine would add to the gain
    store, checkpoint = saving
    table, dirty = store.put("table", noise(4 * MIB).reshape(-1, 1024)), checkpoint.__self__._dirty
    for _ in range(2):
        for seed in range(20):
            table.append_(noise(1024, seed))
        assert dirty.gain < MIB < table.nbytes < dirty.cost < table.nbytes + 1024
        checkpoint()
        assert dirty.cost == 0
    table.append_(noise(1024))
    store.delete("table")
    assert dirty.cost == len("table")  # which the manifest lists as superseded
    assert sum(data_files(folder).values()) < 4096  # its file went with it


def test_a_checkpoint_saves_its_own_moment_while_the_table_grows_and_changes(saving, folder, monkeypatch):
    store, checkpoint = saving
    before = noise(MIB + 100)
    table = store.put("table", before[:-100]).append_(before[-100:])  # which leaves it room to grow in
    pieces = BufferSnapshot.pieces

    def pieces_after_writes(snapshot):
        table.append_(noise(5000, seed=1)).add_(1, index=np.s_[MIB:])
        yield from pieces(snapshot)

    with monkeypatch.context() as patch:
        patch.setattr(BufferSnapshot, "pieces", pieces_after_writes)
        checkpoint()
    assert bits(saved(folder)) == bits({"table": before})
    after = np.concatenate([before, noise(5000, seed=1)])
    after[MIB:] += 1
    assert bits(store.get_many("")) == bits({"table": after})


def test_a_table_of_most_of_the_quota_is_restored_under_it(folder, manual, tmp_path):
    rows = noise(MIB).reshape(1, -1)
    with serving(folder, memory=8 * MIB) as (store, _):
        table = store.create("table", (0, MIB), "uint8")
        for number in range(8):
            table.append_(rows + number)
        crashed = shutil.copytree(folder, tmp_path / "crashed")
    with restored(crashed, memory=8 * MIB) as store:
        assert bits(store.get_many("")) == bits({"table": rows + np.arange(8, dtype=np.uint8)[:, None]})
