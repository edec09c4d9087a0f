"""Kernels by recipe: from memory, from the disk cache, or from a compiler in a child process."""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from tensorhold_server.devices.cpu.kernels.calls import Kernel, kernel_at
from tensorhold_server.devices.cpu.kernels.recipes import Recipe

log = logging.getLogger(__name__)

_IDLE_SECONDS = 5  # after which a compiler gives its memory back


class _Compiler:
    """A child process that starts when it is needed, and ends when it is not."""

    def __init__(self, niceness: int) -> None:
        self._niceness = niceness
        self._lock = threading.RLock()
        self._child: subprocess.Popen[bytes] | None = None
        self._idle = threading.Timer(_IDLE_SECONDS, self._stop)

    def build(self, recipe: Recipe) -> bytes:
        with self._lock:
            self._idle.cancel()
            self._child = child = self._child or subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.compiler", str(self._niceness)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
            assert child.stdin
            assert child.stdout
            try:
                child.stdin.write(pickle.dumps(recipe))
                child.stdin.flush()
                code: bytes = pickle.load(child.stdout)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                self._stop()
                raise RuntimeError(f"the compiler ended with status {child.returncode} on {recipe}") from error
            self._idle = threading.Timer(_IDLE_SECONDS, self._stop)
            self._idle.daemon = True
            self._idle.start()
            return code

    def _stop(self) -> None:
        with self._lock, suppress(OSError):
            child, self._child = self._child, None
            if child:
                child.communicate()


class Library:
    def __init__(self) -> None:
        self._kernels: dict[Recipe, Kernel] = {}
        self._changed = threading.Condition()
        self._ordered: set[Recipe] = set()  # ever, so that one that fails is not tried on every call
        self._queue: list[Recipe] = []
        self._working = False
        # Two, so that a caller who must wait never queues behind the background's work.
        self._urgent, self._background = _Compiler(niceness=0), _Compiler(niceness=10)

    def get(self, recipe: Recipe) -> Kernel:
        """Wait for the kernel."""
        return self._find(recipe) or self._link(recipe, self._urgent.build(recipe))

    def get_if_ready(self, recipe: Recipe) -> Kernel | None:
        """The kernel, unless it has yet to be compiled: then that starts in the background."""
        kernel = self._find(recipe)
        if kernel is None:
            self.order([recipe])
        return kernel

    def order(self, recipes: Sequence[Recipe]) -> None:
        """Ready these in the background, ahead of earlier orders."""
        with self._changed:
            fresh = [recipe for recipe in recipes if recipe not in self._ordered or recipe in self._queue]
            self._ordered.update(fresh)
            self._queue = list(dict.fromkeys([*fresh, *self._queue]))
            if self._queue and not self._working:
                threading.Thread(target=self._work, name="tensorhold-kernels", daemon=True).start()
                self._working = True

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the background has run out of work, within `timeout` seconds."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._working, timeout)

    def _work(self) -> None:
        while recipe := self._next():
            try:
                self._find(recipe) or self._link(recipe, self._background.build(recipe))
            except Exception:
                log.exception("cannot compile a CPU kernel; maps that need it stay on NumPy")

    def _next(self) -> Recipe | None:
        with self._changed:
            self._working = bool(self._queue)
            self._changed.notify_all()
            return self._queue.pop(0) if self._queue else None

    def _find(self, recipe: Recipe) -> Kernel | None:
        if kernel := self._kernels.get(recipe):
            return kernel
        from tensorhold_server.devices.cpu.kernels import stored  # loads LLVM, which small work never needs

        code = stored.load(recipe)
        return self._link(recipe, code) if code else None

    def _link(self, recipe: Recipe, code: bytes) -> Kernel:
        from tensorhold_server.devices.cpu.kernels import stored

        return self._kernels.setdefault(recipe, kernel_at(stored.link(recipe, code)))
