"""Runs a command on emulated GPUs."""

import argparse
import os
import subprocess
import sys
import tempfile

from tests.cuda_emulator import Settings, build, environment

parser = argparse.ArgumentParser(prog="python -m tests.cuda_emulator", description=__doc__)
for name, default in Settings._field_defaults.items():
    kind = {"action": argparse.BooleanOptionalAction} if isinstance(default, bool) else {"type": int}
    parser.add_argument(f"--{name.replace('_', '-')}", default=default, **kind)
parser.add_argument("command", nargs=argparse.PARSER)
settings = vars(parser.parse_args())
command = settings.pop("command")

if build.missing():
    sys.exit(f"The emulator needs {', '.join(build.missing())}. `make test-cuda` installs the Python packages.")
with tempfile.TemporaryDirectory(prefix="cuda-emulator") as folder:
    sys.exit(subprocess.run(command, env=os.environ | environment(folder, **settings)).returncode)
