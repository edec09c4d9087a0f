"""Everything that needs a CUDA GPU, in under ten minutes: the tests, compute-sanitizer and the benchmark's rows."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.compute.place import why_no_gpu

_LOGS = Path("build/gpu-check")
_PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
_TEST_SECONDS, _ROW_SECONDS = 280, 280
_TIMED_OUT = 124, -9  # how `timeout` ends


class Step(NamedTuple):
    name: str
    verdict: str
    seconds: float
    summary: str


def run_step(name: str, command: list[str], seconds: int, logs: Path = _LOGS) -> Step:
    log, start = logs / f"{name}.log", time.monotonic()
    with log.open("w") as file:
        limited = ["timeout", "--kill-after=10", str(seconds), *command]
        status = subprocess.run(limited, stdout=file, stderr=subprocess.STDOUT).returncode
    verdict = "TIMED OUT" if status in _TIMED_OUT else "FAILED" if status else "passed"
    return Step(name, verdict, time.monotonic() - start, log.read_text(errors="replace").strip().rpartition("\n")[2])


def _sanitize(tool: str) -> Step:
    path = os.pathsep.join([os.environ["PATH"], os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"])
    if not (sanitizer := shutil.which("compute-sanitizer", path=path)):
        return Step(tool, "NOT RUN", 0, "no compute-sanitizer on PATH or under CUDA_HOME")
    # The hardware tests fault on purpose, and others ask the driver for more memory than there is.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    tests = ["tests/devices", "--ignore", "tests/devices/test_cuda_hardware.py"]
    return run_step(tool, [sanitizer, *options, *_PYTEST, *tests], _TEST_SECONDS)


def main() -> int:
    if reason := why_no_gpu():
        sys.exit(f"There is no GPU to check, so nothing was run: {reason}.")
    _LOGS.mkdir(parents=True, exist_ok=True)
    print(f"Checking the GPU. The logs are in {_LOGS}.", flush=True)
    with ThreadPoolExecutor() as threads:
        tests = threads.submit(run_step, "tests", _PYTEST, _TEST_SECONDS)
        sanitized = threads.map(_sanitize, ["memcheck", "racecheck"])
        steps = [tests.result(), *sanitized]
    benchmark = [sys.executable, "-m", "benchmarks", "gpu", "--quick", "--out", str(_LOGS)]
    steps.append(run_step("rows", benchmark, _ROW_SECONDS))
    print((_LOGS / "rows.log").read_text())
    for step in steps:
        print(f"{step.name:10}  {step.verdict:9}  {step.seconds:3.0f} s  {step.summary}")
    return any(step.verdict != "passed" for step in steps)


if __name__ == "__main__":
    sys.exit(main())
