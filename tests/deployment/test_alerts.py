"""deploy/alerts.yml, as Prometheus evaluates it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import needs
from tests.servers import Server, free_port, scrape

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/alerts.yml"

PINNED = {"memory_limit_bytes": "1000x100"}
COPIES = {"release_copies_wanted": "2x100"}

# For each alert: series of one sample a minute with which it fires at minute 100, and others with which none does.
CASES = {
    "Down": ({"up": "1x50 0x50", "tensors": "5x50"}, [{"up": "0x100"}, {"up": "1x99 0", "tensors": "5x99"}]),
    "SaveFailing": ({"save_failures_total": "0x95 1x5"}, [{"save_failures_total": "0x50 3x50"}]),
    "SaveLagging": ({"save_lag_seconds": "0x95 0+60x5"}, [{"save_lag_seconds": "5x100"}]),
    "MemoryNearlyFull": (
        PINNED | {"memory_used_bytes": "950x100"},
        [PINNED | {"memory_used_bytes": "500x95 950x5"}],
    ),
    "RefusingCalls": (
        {'calls_total{code="RESOURCE_EXHAUSTED"}': "0x95 1x5"},
        [{'calls_total{code="OK"}': "0+9x100", 'calls_total{code="RESOURCE_EXHAUSTED"}': "4x100"}],
    ),
    "PinnedMemoryGrowing": (
        PINNED | {"memory_pinned_bytes": "0+3x100"},
        [PINNED | {"memory_pinned_bytes": values} for values in ("300x100", "0+1x100", "0 800 " * 51, "0x60 300x40")],
    ),
    "ClusterDisconnected": ({"cluster_connected": "1x95 0x5"}, [{"cluster_connected": "1x99 0"}]),
    "ReleaseLagging": ({"release_lag": "0x80 1+1x20"}, [{"release_lag": "0 1 1 1 " * 26}]),
    "ReleaseShortOfCopies": (COPIES | {"release_copies": "2x90 1x10"}, [COPIES | {"release_copies": "3x50 2x50"}]),
    "ReleaseLost": (COPIES | {"release_copies": "2x90 0x10"}, []),
}


def scenario(series, firing):
    inputs = [
        {"series": name if name == "up" else f"tensorhold_{name}", "values": each.strip()}
        for name, each in series.items()
    ]
    expected = [{"labels": f'{{alertname="Tensorhold{name}"}}', "value": 1} for name in firing]
    query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "100m", "exp_samples": expected}
    return {"name": str(series), "interval": "1m", "input_series": inputs, "promql_expr_test": [query]}


def test_each_alert_fires_for_its_fault_and_for_no_other(tmp_path):
    needs.require(shutil.which("promtool"), "promtool")
    assert re.findall(r"alert: Tensorhold(\w+)", RULES.read_text()) == list(CASES)
    tests = [scenario(faulty, [name]) for name, (faulty, _) in CASES.items()]
    tests += [scenario(series, []) for _, healthy in CASES.values() for series in healthy]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    for arguments in (["check", "rules", RULES], ["test", "rules", tmp_path / "tests.yml"]):
        result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_a_server_exports_what_the_rules_for_one_host_use(tmp_path):
    used = set(re.findall(r"tensorhold_\w+", RULES.read_text().partition("name: tensorhold-cluster")[0]))
    with Server("--data-dir", tmp_path, "--metrics", port := free_port()):
        assert set() < used <= {name for name, *_ in scrape(port)}
