import json
import re
import subprocess
from pathlib import Path

import pytest

from benchmarks.bench import Bench
from benchmarks.tables import table

ROOT = Path(__file__).parents[2]


@pytest.mark.emulated
@pytest.mark.timeout(660)
def test_every_step_of_gpu_check_passes_on_the_emulator_and_gives_no_figure():
    done = subprocess.run(["make", "gpu-check"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = ROOT / "build/gpu-rehearsal"
    tables = [json.loads(path.read_text())["tables"]["gpu"] for path in results.glob("*/results.json")]
    rows = [row for each in tables for row in each["rows"]]
    every_row = table("gpu").rows(Bench(quick=True, seed=0, scratch=results))
    assert sorted(row["row"] for row in rows) == sorted(row.name for row in every_row)
    assert {(row["skipped"].partition(":")[0], len(row["figures"])) for row in rows} == {("rehearsed", 0)}
    assert not re.search(r"\d(×| ms| µs)", done.stdout + "".join(map(Path.read_text, results.glob("*/results.md"))))
