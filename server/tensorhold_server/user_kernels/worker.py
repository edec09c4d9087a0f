"""A worker process: it compiles and runs kernels for one device, a job at a time, until its input closes."""

import os
import resource
import shutil
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from tensorhold._common.errors import FailedPreconditionError, TensorholdError, status_of
from tensorhold._common.protocol import framing, launches
from tensorhold._common.protocol.framing import ERROR, LAST, MORE, FramedConnection
from tensorhold_server.user_kernels.job import BUILDING, FAULT, REFUSAL, RUNNING, Definition, Job, Outcome, encode
from tensorhold_server.user_kernels.runner import Built, Fault, Runner

_MESSAGE_LENGTH = 1800  # gRPC's status details are short


class Worker:
    def __init__(self, device: str, connection: FramedConnection) -> None:
        self._device, self._connection = device, connection
        self._built: dict[Definition, Built] = {}

    def serve_one(self) -> None:
        _, _, raw, fds = self._connection.receive()
        try:
            answer = LAST, 0, encode(self._do(Job.decode(raw), fds))
        except TensorholdError as error:
            answer = ERROR, REFUSAL, f"{status_of(error)} {_printable(str(error))}".encode()
        except Fault as fault:
            answer = ERROR, FAULT, f"INTERNAL {_printable(str(fault))}".encode()
        framing.close_all(fds)  # the loans end before the server hears
        self._connection.send(*answer)

    def _do(self, job: Job, fds: Sequence[int]) -> Outcome:
        if not (built := self._built.get(job.definition)):
            with self._untimed(BUILDING):
                built = self._built[job.definition] = self._runner.build(job.definition)
        if not job.global_size:
            return Outcome(0.0, built.lists)
        for position, argument in enumerate(job.arguments):
            launches.check_listing(position, position in built.lists, isinstance(argument, list))
        return Outcome(self._runner.run(built, job, fds), built.lists)

    @cached_property
    def _runner(self) -> Runner:
        kind, _, ordinal = self._device.partition(":")
        if kind == "cuda":
            from tensorhold_server.user_kernels.cuda import CudaRunner

            return CudaRunner(int(ordinal))
        try:
            from tensorhold_server.user_kernels.opencl import OpenClRunner
        except ModuleNotFoundError as error:
            raise FailedPreconditionError(
                f"kernels on {self._device} need OpenCL, and the server lacks it ({error}). "
                "Install tensorhold with the opencl extra, and a driver such as PoCL"
            ) from None
        return OpenClRunner(int(ordinal) if ordinal else None, self._untimed)

    @contextmanager
    def _untimed(self, phase: int) -> Iterator[None]:
        self._announce(phase)
        yield
        self._announce(RUNNING)

    def _announce(self, phase: int) -> None:
        self._connection.send(MORE, phase, b"")
        self._connection.receive()


def _printable(text: str) -> str:
    """A compiler's log quotes the user's source, which must not steer a terminal."""
    shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text[:_MESSAGE_LENGTH])
    return shown + "..." * (len(text) > _MESSAGE_LENGTH)


def _end_with_server(caches: str) -> None:
    os.read(0, 1)
    shutil.rmtree(caches, ignore_errors=True)
    os._exit(0)  # whatever a kernel is doing


def main() -> None:
    device, descriptor, caches = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is routine here, and a dump would hold tensors
    os.set_inheritable(int(descriptor), False)
    threading.Thread(target=_end_with_server, args=(caches,), daemon=True).start()
    worker = Worker(
        device, FramedConnection(socket.socket(fileno=int(descriptor)), max_descriptors=4 * launches.MOST_TENSORS)
    )
    with suppress(ConnectionError):
        while True:
            worker.serve_one()
    _end_with_server(caches)


if __name__ == "__main__":
    main()
