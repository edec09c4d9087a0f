"""Gives a test marked `emulated` a process and an emulated machine of its own.

The driver reads its settings once, and a context or a fatal error lasts as long as its process. So the session
replaces such a test with a pytest of that test alone.
"""

import os
import subprocess
import sys
import tempfile

import pytest

from tests import cuda_emulator, needs

_OWN_TEST = "TENSORHOLD_TEST_EMULATED"  # tells the inner pytest that it is the inner one


@pytest.fixture
def emulator():
    """The emulated machine of a test marked `emulated`."""
    assert _OWN_TEST in os.environ, "the emulator fixture is for tests marked `emulated`"
    return cuda_emulator.running()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if _OWN_TEST not in os.environ:
        items[:] = [_InOwnProcess.replacing(item) if item.get_closest_marker("emulated") else item for item in items]


class _InOwnProcess(pytest.Item):
    @classmethod
    def replacing(cls, test):
        item = cls.from_parent(test.parent, name=test.name)
        item.own_markers = test.own_markers
        return item

    def runtest(self):
        needs.emulator()
        settings = self.get_closest_marker("emulated").kwargs
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:xdist", self.nodeid]
        with tempfile.TemporaryDirectory(prefix="cuda-emulator") as folder:
            variables = os.environ | cuda_emulator.environment(folder, **settings) | {_OWN_TEST: "1"}
            variables.pop("CUDA_VISIBLE_DEVICES", None)
            command.append(f"--basetemp={folder}/tmp")
            with tempfile.TemporaryFile("w+") as log:  # a pipe would wait for any process that the test left behind
                status = subprocess.call(command, cwd=self.config.rootpath, env=variables, stdout=log, stderr=log)
                log.seek(0)
                output = log.read()
        if status:
            pytest.fail(output, pytrace=False)
        if skips := [line for line in output.splitlines() if line.startswith("SKIPPED")]:
            pytest.skip(skips[0].partition(": ")[2])

    def reportinfo(self):
        return self.path, 0, self.name
