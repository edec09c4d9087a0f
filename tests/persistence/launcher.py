"""`tensorhold serve` with faults: python launcher.py FOLDER serve ...

While FOLDER/fault exists, each file operation of a save is noted in FOLDER/steps. The fault says what happens
before which of them, by number or by name: "kill 3", "fail rename", "hold create", or "watch all".
"""

import errno
import os
import signal
import stat
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv.pop(1))


def step(name):
    try:
        action, when = (FOLDER / "fault").read_text().split()
    except FileNotFoundError:
        return
    with open(FOLDER / "steps", "a+") as steps:
        print(name, file=steps)
        steps.seek(0)
        number = len(steps.readlines())
    if when in (name, str(number)):
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "fail":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        while action == "hold" and (FOLDER / "fault").exists():
            time.sleep(0.005)


def wrap(function, name):
    real = getattr(os, function)

    def wrapped(*arguments, **options):
        if found := name(*arguments, **options):
            step(found)
        return real(*arguments, **options)

    setattr(os, function, wrapped)


wrap("open", lambda *_, dir_fd=None: dir_fd and "create")
wrap("posix_fadvise", lambda *_: "written")
wrap("fsync", lambda fd: "sync-directory" if stat.S_ISDIR(os.fstat(fd).st_mode) else "sync-file")
wrap("replace", lambda *_, **__: "rename")
wrap("unlink", lambda *_, dir_fd=None: dir_fd and "delete")

if days := os.environ.get("CLOCK_BACK_DAYS"):
    true_time = time.time_ns
    time.time_ns = lambda: true_time() - int(days) * 86400 * 10**9

from tensorhold_server.__main__ import main  # noqa: E402
from tensorhold_server.persistence import ceiling, saver  # noqa: E402

saver.INTERVAL_SECONDS = float(os.environ.get("SAVE_INTERVAL", saver.INTERVAL_SECONDS))
ceiling._HEADROOM = int(os.environ.get("VERSION_HEADROOM", ceiling._HEADROOM))

if "LOSE_DEVICE" in os.environ:
    from tensorhold_server.devices.base import DeviceLostError
    from tensorhold_server.devices.cpu import CpuDevice

    def lost(*_):
        raise DeviceLostError("cpu failed: a simulated fault")

    setattr(CpuDevice, os.environ["LOSE_DEVICE"], lost)

main()
