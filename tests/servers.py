"""Real server processes, and ways to wait for what they do."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

import tensorhold as th

COMMAND = [sys.executable, "-m", "tensorhold_server"]

# Below the ports that the system hands out, and apart for each worker, so that none is taken before it is used.
_PORTS_A_WORKER = 3000
_FIRST_PORT = 20_000 + _PORTS_A_WORKER * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4)
_turns = itertools.count(os.getpid() * 101)


def free_port():
    while True:
        port = _FIRST_PORT + next(_turns) % _PORTS_A_WORKER
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def eventually(condition, seconds=20):
    """The limit only ends a test that has failed. It measures nothing."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def nothing_is_pinned(store):
    """Bytes in use equal bytes held."""
    return all(device.used == device.held + device.mirrored for device in store.info().devices.values())


def scrape(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


class _Program(subprocess.Popen):
    def __exit__(self, kind, *error):
        if kind:  # such as the test's time limit, after which waiting for a program that hangs would never end
            self.kill()
        super().__exit__(kind, *error)


def python(code, *arguments, prefix=(), **options):
    """Start a program that has `sys`, `os`, `np` and `th`, with pipes for its input and output."""
    code = "import os, sys, numpy as np, tensorhold as th\n" + textwrap.dedent(code)
    command = [*prefix, sys.executable, "-u", "-c", code, *map(str, arguments)]
    return _Program(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)


class Server:
    """`tensorhold serve` on a port of its own, to stop, kill and start again."""

    def __init__(self, *options, env=None):
        self.address = f"127.0.0.1:{free_port()}"
        self.options = [*map(str, options)]
        if "--data-dir" not in self.options:
            self.options.append("--no-persist")
        if "--device" not in self.options:
            self.options += ["--device", "cpu"]
        self.env = {**os.environ, **(env or {})}
        self.process = None
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (closed with the server)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def launch(self):
        command = [*COMMAND, "serve", "--listen", self.address, *self.options]
        self.process = subprocess.Popen(command, env=self.env, stdout=self._log, stderr=self._log)
        return self.process

    def start(self):
        self.launch()
        eventually(self._answers, 60)
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def connect(self, transport="auto", **options):
        return th.connect(self.address, transport=transport, **options)

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            self.connect("local").close()
        except (th.UnavailableError, th.AuthError):
            return False
        return True
