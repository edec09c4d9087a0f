"""Threads for gRPC's calls. Each open call holds one, so they come and go with the calls."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from tensorhold_server.process import heap

_IDLE_SECONDS = 5.0

_Inbox: TypeAlias = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]


class CallThreads(Executor):
    """An executor that grows and shrinks.

    ThreadPoolExecutor would queue new calls behind long waits, and never shrink.
    """

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []  # the last one idle is the first reused, so that the rest can time out
        self._threadless: deque[_Inbox] = deque()  # calls that wait for another's thread

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        task = future, partial(fn, *args, **kwargs)
        try:
            self._idle.pop().put(task)
        except IndexError:
            inbox: _Inbox = queue.SimpleQueue()
            inbox.put(task)
            try:
                threading.Thread(target=self._work, args=(inbox,), name="grpc call", daemon=True).start()
            # The system has no more threads. Raising here would end the one thread on which gRPC accepts calls.
            except RuntimeError:
                self._threadless.append(inbox)
        return future

    def _work(self, inbox: _Inbox) -> None:
        while True:
            try:
                future, job = inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with suppress(ValueError):  # `submit` took this thread just now, so a job is on its way
                    self._idle.remove(inbox)
                    heap.trim_soon()
                    return
                continue
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            del future, job
            if self._threadless:
                with suppress(IndexError):
                    inbox = self._threadless.popleft()
                    continue
            self._idle.append(inbox)
