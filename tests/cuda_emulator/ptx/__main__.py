"""Compiles PTX into a shared library for the emulator's driver. Usage: python ptx SOURCE.ptx LIBRARY.so

It runs as a folder and not as a package, so that it starts without importing the tests.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

from kernels import translate
from syntax import parse

HERE = Path(__file__).parent
# A GPU fuses a multiplication with an addition only when told to, and its integers wrap.
FLAGS = ["-O1", "-march=native", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-w", "-shared", "-fPIC"]

source, library = sys.argv[1:]
unfinished = f"{library}.{os.getpid()}"
command = ["gcc", *FLAGS, f"-I{HERE}", f"-I{HERE.parent / 'driver'}", "-xc", "-", "-o", unfinished, "-lm"]
with open(f"{library}.lock", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)  # processes that start together want the same kernels
    if not os.path.exists(library):
        text = translate(parse(Path(source).read_text(errors="replace")))
        subprocess.run(command, input=text, text=True, check=True)
        os.replace(unfinished, library)
