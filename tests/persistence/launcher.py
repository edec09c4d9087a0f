"""`tensorhold serve` with faults: python -m tests.persistence.launcher serve --data-dir DIR ...

$CONSTANTS gives other values to constants of the persistence package, as JSON. While the file `fault` exists beside
the data directory, each file operation is noted in `steps` there. The fault says what happens before which of them:
"fail rename manifest", "hold create data", or "watch all".
"""

import errno
import json
import os
import sys
import time
from pathlib import Path

from tensorhold_server.__main__ import main
from tensorhold_server.devices.base import DeviceLostError
from tensorhold_server.devices.cpu import CpuDevice
from tests.persistence.file_operations import intercept, kind_of
from tests.persistence.in_process import override

FOLDER = Path(sys.argv[sys.argv.index("--data-dir") + 1])
FAULT = FOLDER.with_name("fault")


def order():
    try:
        return FAULT.read_text()
    except FileNotFoundError:
        return None


def before(operation, file):
    if order():
        with FOLDER.with_name("steps").open("a") as steps:
            print(step := f"{operation} {kind_of(file)}", file=steps)
        if order() == f"fail {step}":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        while order() == f"hold {step}":
            time.sleep(0.005)


def lost(*_):
    raise DeviceLostError("cpu failed: a simulated fault")


intercept(FOLDER, before)
override(json.loads(os.environ.get("CONSTANTS", "{}")))
if days := os.environ.get("CLOCK_BACK_DAYS"):
    true_time = time.time_ns
    time.time_ns = lambda: true_time() - int(days) * 86400 * 10**9
if method := os.environ.get("LOSE_DEVICE"):
    setattr(CpuDevice, method, lost)
main()
