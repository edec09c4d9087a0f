import os
import re
import subprocess
import sys
from pathlib import Path

WAYS_TO_SKIP = """
import pytest

@pytest.mark.skipif(True, reason="by a mark")
def test_mark(): ...

def test_call(): pytest.skip("by a call")

@pytest.mark.xfail
def test_expected_failure(): assert False

@pytest.mark.hardware
def test_hardware(): pytest.skip("it may")
"""


def test_in_ci_only_a_hardware_test_may_skip(tmp_path):
    (tmp_path / "test_ways.py").write_text(WAYS_TO_SKIP)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent')")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.no_skips", "--continue-on-collection-errors"]
    variables = os.environ | {"TENSORHOLD_TEST_NO_SKIPS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert re.search(r"^2 failed, 1 skipped, (1 warning, )?2 errors", done.stdout, re.MULTILINE), done.stdout
