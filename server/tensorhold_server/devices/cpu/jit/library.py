"""Kernels by kernel key: from memory, from the disk cache, or from a compiler in a child process."""

import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tensorhold_server.devices.compiling import CompileQueue
from tensorhold_server.devices.cpu.jit.calls import LinkedKernel, kernel_at
from tensorhold_server.devices.cpu.jit.kernel_keys import KernelKey

COMPILE_SECONDS = 60.0  # after which a compiler is taken to hang
_IDLE_SECONDS = 5  # after which a compiler gives its memory back
_MOST_FAILURES = 3  # in a row, after which the compiler is at fault and not the kernel key


class _Compiler:
    """A child process that starts when it is needed, and ends when it is not."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._child: subprocess.Popen[bytes] | None = None
        self._idle = threading.Timer(_IDLE_SECONDS, self._stop)
        self._failures = 0

    def build(self, key: KernelKey) -> bytes:
        with self._lock:
            self._idle.cancel()
            if self._failures >= _MOST_FAILURES:
                raise RuntimeError("the compiler keeps failing, and is not started again")
            try:
                code = self._ask(key)
            except Exception:
                self._failures += 1
                self._stop()
                raise
            self._failures = 0
            self._idle = _after(_IDLE_SECONDS, self._stop)
            return code

    def _ask(self, key: KernelKey) -> bytes:
        self._child = child = self._child or subprocess.Popen(
            [sys.executable, "-P", "-S", Path(__file__).with_name("compiler.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        assert child.stdin
        assert child.stdout
        from tensorhold_server.devices.cpu.jit import build, target  # while the child starts

        request = marshal.dumps((build.source(key), *target.processor()))
        watchdog = _after(COMPILE_SECONDS, child.kill)
        try:
            child.stdin.write(request)
            child.stdin.flush()
            reply: bytes | str = marshal.load(child.stdout)
        except (OSError, EOFError):
            reply = f"the compiler crashed or hung, and ended with status {child.wait()}"
        finally:
            watchdog.cancel()
        if isinstance(reply, str):
            raise RuntimeError(reply)
        return reply

    def _stop(self) -> None:
        with self._lock, suppress(OSError):
            child, self._child = self._child, None
            if child:
                child.kill()
                child.communicate()


def _after(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


class Library(CompileQueue[KernelKey, LinkedKernel]):
    def __init__(self) -> None:
        super().__init__("cpu", partial(_compiled, _Compiler()))

    def get_if_ready(self, key: KernelKey) -> LinkedKernel | None:
        """A kernel in the disk cache counts as ready, since loading it takes less time than NumPy would lose."""
        if key not in self.ready and key not in self.ordered:
            with suppress(Exception):  # such as a broken LLVM, which the background meets again and reports
                if kernel := _saved(key):
                    self.ready[key] = kernel
        return super().get_if_ready(key)


def _saved(key: KernelKey) -> LinkedKernel | None:
    from tensorhold_server.devices.cpu.jit import stored  # loads LLVM, which small work never needs

    code = stored.load(key)
    return kernel_at(*stored.link(key, code)) if code else None


def _compiled(compiler: _Compiler, key: KernelKey) -> LinkedKernel:
    from tensorhold_server.devices.cpu.jit import stored

    stored.save(key, code := compiler.build(key))
    return kernel_at(*stored.link(key, code))
