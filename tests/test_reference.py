"""docs/reference.md is what the docstrings say today."""

import re
import subprocess
import sys
from pathlib import Path

import tensorhold as th

ROOT = Path(__file__).parents[1]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def test_the_reference_is_up_to_date():
    made = subprocess.run([sys.executable, ROOT / "scripts/make_reference.py"], stdout=subprocess.PIPE, check=True)
    assert made.stdout.decode() == REFERENCE, "a docstring or a signature has changed: run `make reference`"


def test_the_reference_has_every_public_name():
    names = [f"th.{name}" for name in th.__all__]
    for kind in (th.Store, th.Tensor):
        public = [name for name in dir(kind) if not name.startswith("_")]
        names += [f"{kind.__name__}.{name}" if callable(getattr(kind, name)) else name for name in public]
    entries = re.findall(r"^(?:#+|\|) `([\w.]+)`", REFERENCE, re.MULTILINE)
    assert set(names) - set(entries) == set()
