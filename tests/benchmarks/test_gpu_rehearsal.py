import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.emulated
@pytest.mark.timeout(660)
def test_every_step_of_gpu_check_passes_on_the_emulator_and_gives_no_figure():
    done = subprocess.run(["make", "gpu-check"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = ROOT / "build/gpu-rehearsal"
    rows = json.loads((results / "results.json").read_text())["tables"]["gpu"]["rows"]
    assert {(row["skipped"].partition(":")[0], len(row["figures"])) for row in rows} == {("rehearsed", 0)}
    assert not re.search(r"\d(×| ms| µs)", done.stdout + (results / "results.md").read_text())
