"""A power cut before every file operation leaves one moment, with every write that had returned."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.persistence.in_process import ManualAlarm
from tests.persistence.power import Pending
from tests.persistence.rehearsal import LostWriteError, Rehearsal
from tests.persistence.workload import KINDS
from tests.servers import eventually

pytestmark = pytest.mark.usefixtures("miniature")

SEEDS = range(int(os.environ.get("TENSORHOLD_TEST_POWER_CUT_SEEDS", "1")))
EMPTY = Pending({}, {})


def checkpoint_between_writes(rehearsal):
    def interleave(operation):
        if operation in ("create data", "create manifest", "rename manifest"):
            rehearsal.before_operation = idle
            for _ in range(rehearsal.chance.randrange(4)):
                rehearsal.write()
            rehearsal.before_operation = interleave

    idle, rehearsal.before_operation = rehearsal.before_operation, interleave
    rehearsal.disk.checkpoints.make()
    rehearsal.before_operation = idle


def checkpoint_during_a_write(rehearsal):
    disk, checkpoints = rehearsal.disk, []

    def start_checkpoint(*arguments):
        if not checkpoints and disk._dirty._in_place:
            checkpoints.append(pool.submit(disk.checkpoints.make))
            eventually(lambda: disk._dirty._store_snapshot or checkpoints[0].done())  # it may have nothing to save
            if not checkpoints[0].done():
                rehearsal.seen["late write"] += 1
        preserve(*arguments)

    with ThreadPoolExecutor(1) as pool:
        preserve, disk.before_write = disk.before_write, start_checkpoint
        for _ in range(5):  # until one is to a saved tensor that is not live
            if not checkpoints:
                rehearsal.write("scale", "add_row", "add_tensor", "add_array")
        disk.before_write = preserve
    for checkpoint in checkpoints:
        checkpoint.result()


def mixed_work(rehearsal):
    events = (
        checkpoint_between_writes,
        checkpoint_during_a_write,
        Rehearsal.flush,
        lambda _: ManualAlarm.ring("log writer"),
    )
    for kind in ("put_batch", *rehearsal.chance.sample(KINDS, len(KINDS))):
        rehearsal.write(kind)
        if rehearsal.chance.random() < 0.25:
            rehearsal.chance.choice(events)(rehearsal)


@pytest.mark.parametrize("sync", ["always", "background"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_power_cut_at_every_file_operation_of_mixed_work_and_of_the_restarts_after_it(
    tmp_path, monkeypatch, seed, sync
):
    rehearsal, pending = Rehearsal(tmp_path, monkeypatch, seed, sync), EMPTY
    for life in range(3):
        rehearsal.serve(pending, partial(mixed_work, rehearsal))
        rehearsal.cut_power(rehearsal.instants)
        writing = [each for each in rehearsal.instants if each.operation == "sync log"]
        rehearsal.rewind(rehearsal.states, crash := rehearsal.chance.choice(writing[len(writing) // 2 :]))
        # After a kill, what was not synced is still there to be read, and still to be lost.
        pending = crash.pending if life % 2 else crash.pending.after_power_cut(rehearsal.chance.choice)
    if seed == 0:
        assert rehearsal.seen.keys() >= {*KINDS, "late write", "delete data", "delete log"}


def test_a_power_cut_after_a_kill_at_each_sync_of_a_start_a_write_and_a_checkpoint(tmp_path, monkeypatch):
    rehearsal = Rehearsal(tmp_path, monkeypatch)
    put = partial(rehearsal.write, "put")
    rehearsal.serve(EMPTY, put)
    states, kills = rehearsal.states, [each for each in rehearsal.instants if each.operation.startswith("sync")]
    assert len(kills) > 10
    for kill in kills:
        rehearsal.rewind(states, kill)
        rehearsal.serve(kill.pending, put)
        rehearsal.cut_power(each for each in rehearsal.instants if each.operation == "return")


def test_a_write_to_a_live_tensor_that_a_start_has_shown_outlasts_a_power_cut(tmp_path, monkeypatch):
    def write_without_a_sync():
        rehearsal.write("put_live")
        rehearsal.flush()
        rehearsal.write("add_tensor")
        ManualAlarm.ring("log writer")

    rehearsal = Rehearsal(tmp_path, monkeypatch, sync="background")
    rehearsal.serve(EMPTY, write_without_a_sync)
    kill = next(each for each in rehearsal.instants if each.operation == "sync log" and each.newest > each.oldest == 2)
    rehearsal.rewind(rehearsal.states, kill)
    rehearsal.serve(kill.pending, lambda: None)
    rehearsal.cut_power(each for each in rehearsal.instants if each.operation == "return")


@pytest.mark.parametrize("forgotten", ["sync log", "sync data", "sync manifest", "sync directory"])
def test_the_rehearsal_fails_without_any_one_kind_of_sync(tmp_path, monkeypatch, forgotten):
    rehearsal = Rehearsal(tmp_path, monkeypatch, forgotten=forgotten)
    rehearsal.serve(EMPTY, partial(mixed_work, rehearsal))
    with pytest.raises(LostWriteError):
        rehearsal.cut_power(rehearsal.instants)
