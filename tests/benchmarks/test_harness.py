import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tensorhold as th
from benchmarks import report
from benchmarks.bench import Bench
from benchmarks.compute.place import Cpu
from benchmarks.compute.reduce import Reduce
from benchmarks.compute.reorder import Reorder
from benchmarks.gpu_check import run_step
from benchmarks.rows import OURS, Outcome, Row, Target, geometric_means, worst
from benchmarks.tables import NAMES, table
from benchmarks.timing import Effort, Side, Timed
from benchmarks.transfers import transfer_row

ROOT = Path(__file__).parents[2]


class Repeating(Cpu):
    """It repeats each case as the GPU's rows do, beside NumPy alone."""

    def repeats(self, nbytes):
        return 3

    def torch(self, bench):
        return None


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Bench(quick=True, seed=0, scratch=tmp_path_factory.mktemp("bench"))
    bench.effort = Effort(1, 0)
    yield bench
    bench.stop_servers()


def taking(seconds, right=True):
    return Side(lambda: Timed(seconds, right), bool)


def raced(bench, sides):
    return bench.measure(Row("row", lambda: bench.race(sides), [Target(("peer",), 2)]))


@pytest.mark.slow
def test_the_command_measures_the_chosen_rows_and_writes_them(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--quick", "same-host", "-k", "put 16 MiB", "--out", tmp_path]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    (row,) = json.loads((tmp_path / "results.json").read_text())["tables"]["same-host"]["rows"]
    (ratio,) = row["ratios"]
    assert ratio["value"] == row["figures"]["np.copyto"] / row["figures"][OURS]
    assert f"{ratio['value']:.2f}×" in printed
    assert f"| {ratio['value']:.2f}× | 0.9× |" in (tmp_path / "results.md").read_text()


def test_a_put_that_stops_storing_fails_its_row(bench, monkeypatch):
    row, put = transfer_row(bench, "put", "put", "local", (16 << 20,)), th.Store.put
    monkeypatch.setattr(th.Store, "put", lambda store, name, array: name in store or put(store, name, array))
    outcome = bench.measure(row)
    assert outcome.failed.startswith("WrongResult")
    assert "1 failed" in report.tally({"same-host": [outcome]})


def test_a_peer_counts_at_its_best_right_setting(bench):
    peers = {"peer, slow": taking(9), "peer, quick": taking(3), "peer, wrong": taking(1, right=False)}
    outcome = raced(bench, {OURS: taking(2), **peers})
    (ratio,) = outcome.ratios().values()
    assert (ratio.against, ratio.value, ratio.met) == ("peer, quick", 1.5, False)
    assert outcome.notes == ["left out a setting of peer: its result is not the expected one"]


def test_ray_is_left_out_where_there_is_more_than_loopback(bench, monkeypatch):
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setitem(sys.modules, "ray", type(sys)("ray"))  # a stand-in, which cannot be started
    monkeypatch.setattr("ray.remote", lambda actor: actor, raising=False)
    outcome = bench.measure(Row("row", lambda: dict.fromkeys(bench.clients("local", "ray"), 1), []))
    assert list(outcome.figures) == [OURS]
    assert "nothing but loopback" in outcome.notes[0]


@pytest.mark.parametrize(
    "case",
    [
        Reorder((2, 21, 3, 5), "bfloat16", "CNHW4c", "NCHW16c"),
        Reorder((2, 3, 3, 5), "uint8", "NHWC", "NCHW4c", "float32"),
        Reduce("sum", "", (4, 3, 5), "float16", (0, 2)),
        Reduce("argmax", "", (4, 3, 5), "uint8", (1,)),
    ],
)
def test_we_and_numpy_both_agree_with_the_oracle_on_a_repeated_case(bench, case):
    outcome = bench.measure(case.row(bench, Repeating()))
    assert (outcome.failed, outcome.notes, len(outcome.ratios())) == (None, [], 1)


def test_means_are_geometric_and_the_worst_are_ranked_by_their_targets():
    targets = {"a": Target(("peer",), 1, 2), "b": Target(("peer",), 1, 2), "c": Target(("peer",), 8)}
    figures = {"a": 2, "b": 8, "c": 4}
    outcomes = [Outcome(Row(name, None, [targets[name]]), {OURS: 1, "peer": figures[name]}) for name in targets]
    assert [mean.value for mean in geometric_means(outcomes)] == [pytest.approx(4)]
    assert [row.name for row, _ in worst(outcomes)] == ["c", "a", "b"]


def test_only_the_tables_of_drawn_cases_change_with_the_seed(tmp_path):
    def names(seed):
        bench = Bench(quick=False, seed=seed, scratch=tmp_path)
        return {name: [row.name for row in table(name).rows(bench)] for name in NAMES}

    first, second = names(1), names(2)
    assert first == names(1)
    assert [name for name in NAMES if first[name] != second[name]] == ["remote", "first-minute", "width"]


def test_gpu_check_says_that_there_is_no_gpu():
    command, hidden = [sys.executable, "-m", "benchmarks.gpu_check"], {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("There is no GPU to check")


@pytest.mark.parametrize(("ending", "verdict"), [("true", "passed"), ("false", "FAILED"), ("sleep 9", "TIMED OUT")])
def test_a_gpu_check_step_gives_its_verdict_and_last_line(tmp_path, ending, verdict):
    step = run_step("step", ["sh", "-c", f"echo first; echo last; {ending}"], 1, tmp_path)
    assert (step.verdict, step.summary) == (verdict, "last")
