"""The worker processes, as the server sees them: started on demand, and killed when a kernel misbehaves."""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from tensorhold._common.errors import ERROR_OF, KernelError, UnavailableError
from tensorhold._common.protocol.framing import ERROR, LAST, FramedConnection
from tensorhold_server.process.alarm import Alarm
from tensorhold_server.user_kernels.job import BUILDING, FAULT, RUNNING, Job, Outcome, encode
from tensorhold_server.user_kernels.staging_slabs import StagingSlabs

MOST_WORKERS = 8  # busy at once; further launches wait
MOST_BUILDS = 256  # by one worker before it is replaced, which is the only way to empty all of a driver's caches
COMPILE_SECONDS = 120.0
_SPARE_SECONDS = 30.0  # that a device keeps more than one idle worker
_CHECK_SECONDS = 0.2


class WorkerProcess:
    def __init__(self, device: str, time_limit: float) -> None:
        self._time_limit, self.staging_slabs = time_limit, StagingSlabs()
        self.device, self.builds, self.idle_since = device, 0, 0.0
        self.ready = True  # for another job
        self._caches = tempfile.mkdtemp(prefix="tensorhold-kernels-")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TENSORHOLD_")}
        caches = {"POCL_CACHE_DIR": self._caches, "CUPY_CACHE_DIR": self._caches, "PYOPENCL_NO_CACHE": "1"}
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = device, str(theirs.fileno()), self._caches
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tensorhold_server.user_kernels.worker", *arguments],
                stdin=subprocess.PIPE,  # it ends when this closes
                stdout=sys.stderr,  # a kernel's printf
                pass_fds=[theirs.fileno()],
                env=caches | environment,
                start_new_session=True,
            )
        self._connection = FramedConnection(ours, max_descriptors=0)
        self._poller = select.poll()
        self._poller.register(ours, select.POLLIN)

    def run(self, job: Job, fds: Sequence[int], check: Callable[[], None]) -> Outcome:
        """`check` is called now and then, and raises to give the launch up."""
        limit = self._time_limit
        self.ready, running = False, bool(self.builds)
        try:
            self._connection.send(LAST, 0, encode(job), fds)
            while self._hears(limit if running else COMPILE_SECONDS, check):
                kind, code, message, _ = self._connection.receive()
                if kind == LAST:
                    self.ready = True
                    return Outcome.decode(message)
                if kind == ERROR:
                    self.ready = code != FAULT
                    status, _, text = bytes(message).decode().partition(" ")
                    raise ERROR_OF[status](text)
                self.builds += code == BUILDING
                running = code == RUNNING
                self._connection.send(
                    LAST, 0, b""
                )  # The worker waits for this reply, so it never has two frames in flight, which polling would miss
        except UnavailableError:
            raise
        except OSError:
            raise KernelError(self._cause_of_death()) from None
        if running:
            raise KernelError(f"it ran past the time limit of {limit:g} s (the server's --kernel-timeout)")
        raise KernelError(f"the compiler did not finish within {COMPILE_SECONDS:g} s")

    def stop(self) -> None:
        """Kill the worker. Once this returns, it maps none of the store's memory."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # with any linker that its driver started
        self.process.communicate()
        self._connection.close()
        self.staging_slabs.close()
        shutil.rmtree(self._caches, ignore_errors=True)

    def _hears(self, seconds: float, check: Callable[[], None]) -> bool:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._poller.poll(1000 * min(left, _CHECK_SECONDS)):
                return True
            check()
        return False

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        code = self.process.returncode or 0
        if -code in (signal.SIGSEGV, signal.SIGBUS):
            return (
                f"it crashed with a {str(signal.strsignal(-code)).lower()}. Look for an index out of bounds, "
                "or a write to a th.In argument"
            )
        return f"its worker process ended with {signal.strsignal(-code) if code < 0 else f'status {code}'}"


class WorkerPool:
    """Each launch has a worker to itself, so that a slow kernel delays no other."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._places = threading.Semaphore(MOST_WORKERS)
        self._lock = threading.Lock()
        self._idle: list[WorkerProcess] = []  # the latest, whose kernels are warmest, last
        self._closed = False
        self._retirer = Alarm("kernel worker retirer", self._retire_spares)

    @contextmanager
    def acquire(self, device: str, check: Callable[[], None]) -> Iterator[WorkerProcess]:
        """A worker for one job. `check` is called now and then while all are busy, and raises to give up."""
        while not self._places.acquire(timeout=_CHECK_SECONDS):
            check()
        try:
            worker = self._take(device)
            try:
                yield worker
            finally:
                self._give_back(worker)
        finally:
            self._places.release()

    def close(self) -> None:
        with self._lock:
            idle, self._idle, self._closed = self._idle, [], True
        for worker in idle:
            worker.stop()

    def _take(self, device: str) -> WorkerProcess:
        while True:
            with self._lock:
                if not (worker := next((each for each in reversed(self._idle) if each.device == device), None)):
                    break
                self._idle.remove(worker)
            if worker.process.poll() is None:
                return worker
            worker.stop()
        return WorkerProcess(device, self._time_limit)

    def _give_back(self, worker: WorkerProcess) -> None:
        with self._lock:
            if worker.ready and worker.builds < MOST_BUILDS and not self._closed:
                worker.idle_since = time.monotonic()
                self._idle.append(worker)
                if len(self._idle) > 1:
                    self._retirer.within(_SPARE_SECONDS)
                return
        worker.stop()

    def _retire_spares(self) -> None:
        with self._lock:
            kept = {worker.device: worker for worker in self._idle}.values()
            spares = [worker for worker in self._idle if worker not in kept]
            stale = [worker for worker in spares if worker.idle_since <= time.monotonic() - _SPARE_SECONDS]
            self._idle = [worker for worker in self._idle if worker not in stale]
        if spares != stale:
            self._retirer.within(_SPARE_SECONDS)
        for worker in stale:
            worker.stop()
