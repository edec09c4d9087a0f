"""Everything that needs a CUDA GPU, in under ten minutes: the tests, compute-sanitizer and the benchmark's rows.

It installs and downloads nothing, and carries on past a failure. On the emulator it is a rehearsal, with a few tests
from each step, small sizes and no figures.
"""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.compute.place import EMULATED, why_no_gpu
from tests import oracle

LOGS = Path("build/gpu-rehearsal" if EMULATED else "build/gpu-check")
# When each phase must end, in seconds from the start. One that ends early leaves its time to the next.
_ALONE_ENDS, _TESTS_END = 75, 300
_ROWS_END = {"transfers": 360, "reorders": 460, "reductions": 570}
_GRACE_SECONDS = 10  # for an interrupted step to say what it has found
_TIMED_OUT = 124, -9  # how `timeout` ends

_MAIN_JOB, _DRIVER = "tests/devices/test_cuda_pipeline.py", "tests/devices/test_cuda_hardware.py"
_FOLDERS = {"devices": "tests/devices", "client": "tests/client", "kernels": "tests/user_kernels"}
# Each family of rows has a process of its own, since one fault on the GPU fails all that follows in a process.
_ROWS = {"transfers": "GPU", "reorders": "^(uint|b?float)", "reductions": f"^({'|'.join(oracle.OPS)}) "}
_REHEARSED_TESTS = "photographs or lent or a_specialised_cast or containment or README or test_restarts"


class Step(NamedTuple):
    name: str
    verdict: str
    seconds: float
    summary: str


def run_step(name: str, command: list[str], seconds: float, logs: Path = LOGS) -> Step:
    if seconds < 1:
        return Step(name, "NOT RUN", 0, "the steps before it took its time")
    log, start = logs / f"{name}.log", time.monotonic()
    with log.open("w") as file:
        limited = ["timeout", "--signal=INT", f"--kill-after={_GRACE_SECONDS}", str(seconds), *command]
        status = subprocess.run(limited, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT).returncode
    verdict = "TIMED OUT" if status in _TIMED_OUT else "FAILED" if status else "passed"
    return Step(name, verdict, time.monotonic() - start, log.read_text(errors="replace").strip().rpartition("\n")[2])


def _pytest(*arguments: str, marks: str = "gpu and not alone") -> list[str]:
    few = ["-k", _REHEARSED_TESTS] if EMULATED and "not alone" in marks else []
    return [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, *few, *arguments]


def _sanitizer() -> str | None:
    path = os.pathsep.join([os.environ["PATH"], os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"])
    return None if EMULATED else shutil.which("compute-sanitizer", path=path)


def _sanitize(tool: str, seconds: float) -> Step:
    # The driver's tests fault on purpose, and others ask it for more memory than there is.
    tests = _pytest("tests/devices", f"--ignore={_DRIVER}", f"--ignore={_MAIN_JOB}")
    if sanitizer := _sanitizer():
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        return run_step(tool, [sanitizer, *options, *tests], seconds)
    if EMULATED:
        step = run_step(tool, tests, seconds)
        return step._replace(summary=f"without compute-sanitizer: {step.summary}")
    return Step(tool, "NOT RUN", 0, "no compute-sanitizer on PATH or under CUDA_HOME")


def _steps() -> list[Step]:
    start = time.monotonic()

    def until(end: int) -> float:
        return start + end - time.monotonic()

    ignored = [f"--ignore={path}" for path in (*_FOLDERS.values(), "tests/test_docs.py")]
    side_by_side = {
        "main-job": _pytest(_MAIN_JOB),
        "demo": [sys.executable, "-m", "tensorhold_server", "demo", "--device", "cuda:0"],
        **{name: _pytest(folder, f"--ignore={_MAIN_JOB}") for name, folder in _FOLDERS.items()},
        "manual": _pytest("tests/test_docs.py"),
        "others": _pytest("tests", *ignored),
    }
    jobs = [partial(run_step, name, command) for name, command in side_by_side.items()]
    jobs += [partial(_sanitize, tool) for tool in ("memcheck", "racecheck")]

    steps = [run_step("alone", _pytest(_DRIVER, marks="gpu and alone"), until(_ALONE_ENDS))]
    with ThreadPoolExecutor() as threads:
        steps += threads.map(lambda job: job(until(_TESTS_END)), jobs)
    for name, pattern in _ROWS.items():
        benchmark = [sys.executable, "-m", "benchmarks", "gpu", "--quick", "-k", pattern, "--out", str(LOGS / name)]
        steps.append(run_step(name, benchmark, until(_ROWS_END[name])))
    return steps


def main() -> int:
    if reason := why_no_gpu():
        sys.exit(f"There is no GPU to check, so nothing was run: {reason}.")
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    print(f"{'Rehearsing on the emulator' if EMULATED else 'Checking the GPU'}. The logs are in {LOGS}.", flush=True)
    steps = _steps()
    for name in _ROWS:
        if (log := LOGS / f"{name}.log").exists():
            print(log.read_text(errors="replace"))
    for step in steps:
        print(f"{step.name:10}  {step.verdict:9}  {step.seconds:3.0f} s  {step.summary}")
    return any(step.verdict != "passed" for step in steps)


if __name__ == "__main__":
    sys.exit(main())
