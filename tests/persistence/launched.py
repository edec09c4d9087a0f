"""A real server under launcher.py."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.servers import Server


class Launched(Server):
    def __init__(self, folder, *options, env=None, **constants):
        super().__init__("--data-dir", folder, *options, env={"CONSTANTS": json.dumps(constants), **(env or {})})
        self.env["PYTHONPATH"] = os.pathsep.join(
            filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[2])])
        )
        self._fault, self._steps = folder.with_name("fault"), folder.with_name("steps")

    @property
    def steps(self):
        """The file operations since the last fault began."""
        return self._steps.read_text().splitlines()

    @contextlib.contextmanager
    def fault(self, order):
        self._steps.write_text("")
        self.order(order)
        try:
            yield
        finally:
            self._fault.unlink()

    def order(self, order):
        """Change the fault, and go on noting steps."""
        (temporary := self._fault.with_suffix(".new")).write_text(order)
        temporary.replace(self._fault)

    def launch(self):
        command = [sys.executable, "-m", "tests.persistence.launcher", "serve", "--listen", self.address, *self.options]
        self.process = subprocess.Popen(command, env=self.env, stdout=self._log, stderr=self._log)
        return self.process
