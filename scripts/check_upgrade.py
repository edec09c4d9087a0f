"""Checks that what worked with an earlier release works with this tree. It needs the history, so is run by hand.

    python scripts/check_upgrade.py COMMIT [WORD...]

The release's documented programs run with this tree's client and server, and with the release's client against this
server. A data directory that the release wrote must come back whole. Only checks that have one of the words are run.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]

# `th.embedded` starts `python -m tensorhold_server.embedded`. This stands in for that package, and starts the one of
# another tree, with that tree's own client package beneath it.
REDIRECT = 'import os, sys\nos.execve(sys.executable, sys.orig_argv, os.environ | {{"PYTHONPATH": {path!r}}})\n'

# The steps of CHANGELOG.md that a documented program needs, as its old text and its new.
UPGRADE_STEPS = {
    # It takes the data files apart, and counts on `flush()` to have begun a new one. Stopping the server does that.
    "docs/persistence.md": ("    store.flush()", 'with th.embedded(data_dir="data") as store:'),
}

DESCRIBE = """
import hashlib, sys
import numpy as np, tensorhold as th

def describe(store):
    for name in store:
        t = store[name]
        digest = hashlib.sha256(t.view().tobytes() + t.diff.view().tobytes()).hexdigest()
        print(name, t.shape, t.dtype, t.layout, t.device, t.live, t.version, t.metadata, digest)
    print(store.info().devices["cpu"].held, "bytes, with shared ones counted once")
"""
WRITE = """
random = np.random.default_rng(0)
with th.embedded(device="cpu", data_dir="data") as store:
    store.put("large", random.random((700, 1000)), metadata={"step": "12"}).diff.fill_(3)
    store.copy("large", "shares/large")
    store.put("blocked", random.random((2, 5, 3, 3)), layout="NCHW", store_as="NC4HW4", dtype="bfloat16")
    store.put_many({"text": ["cat", "héron"], "complex": [1j], "scalar": 7, "empty": np.ones((0, 3))}, prefix="odd/")
    store.put("deleted", 1)
    store.create("live", 9, live=True).view()[4] = 1
    store.flush()
    store.delete("deleted")
    store["odd/scalar"].add_(1)
    describe(store)
"""
READ = """
with th.embedded(device="cpu", data_dir="data") as store:
    describe(store)
"""


def run(program: str, folder: Path, client: Path, server: Path) -> str:
    """What a program prints, with one tree's client and another's server."""
    redirect = folder / "path/tensorhold_server"
    redirect.mkdir(parents=True, exist_ok=True)
    (redirect / "__init__.py").write_text(REDIRECT.format(path=f"{server}/client:{server}/server"))
    (folder / "program.py").write_text(program)
    path = f"{client}/client:{client / 'server' if client == server else redirect.parent}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TENSORHOLD_")}
    environment |= {"PYTHONPATH": path, "TENSORHOLD_RUNTIME_DIR": str(folder / "run")}
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def documented_programs(release: Path) -> Iterator[tuple[str, str]]:
    for page in [release / "README.md", *sorted(release.glob("docs/**/*.md"))]:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            yield str(page.relative_to(release)), "\n".join(blocks)
    for example in sorted(release.glob("examples/*.py")):
        yield str(example.relative_to(release)), example.read_text()


def check_data_directory(release: Path, folder: Path) -> None:
    written = run(DESCRIBE + WRITE, folder, release, release)
    for start in ("the start that upgrades it", "the next start"):
        found = run(DESCRIBE + READ, folder, ROOT, ROOT)
        assert found == written, f"the release had\n{written}\nand {start} has\n{found}"


def checks(release: Path) -> Iterator[tuple[str, Callable[[Path], object]]]:
    yield "a data directory", partial(check_data_directory, release)
    for name, program in documented_programs(release):
        if name in UPGRADE_STEPS:
            name, program = f"{name} after its upgrade step", program.replace(*UPGRADE_STEPS[name])
        yield f"{name}, with this client", partial(run, program, client=ROOT, server=ROOT)
        yield f"{name}, with its own client", partial(run, program, client=release, server=ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", help="of the release")
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    passed = []
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.run(["git", "archive", arguments.commit], cwd=ROOT, stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(f"git has no commit {arguments.commit}. In a shallow clone, run: git fetch --unshallow")
        subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
        for name, check in checks(Path(release)):
            if any(word in name for word in arguments.words or [""]):
                with tempfile.TemporaryDirectory() as folder:
                    passed.append(report(name, partial(check, Path(folder))))
    if not passed:
        sys.exit("no check has any of those words in its name")
    sys.exit(not all(passed))


def report(name: str, check: Callable[[], object]) -> bool:
    try:
        check()
    except (AssertionError, subprocess.TimeoutExpired) as error:
        print(f"FAILED {name}\n{error}", flush=True)
        return False
    print(f"ok     {name}", flush=True)
    return True


if __name__ == "__main__":
    main()
