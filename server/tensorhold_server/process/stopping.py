"""The process's request to stop: by a signal, by its parent's end, or because a device was lost."""

import logging
import os
import signal
from contextlib import suppress

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_reasons: list[str] = []
# `wait` reads this pipe. Waiting on a lock would miss a signal that another thread caught, or that came just before.
_woken, _wake = os.pipe()
os.set_blocking(_wake, False)
failure: str | None = None  # once set, what is in memory cannot be trusted


def ask(reason: str) -> None:
    _reasons.append(reason)
    with suppress(BlockingIOError):  # a full pipe will wake the reader anyway
        os.write(_wake, b".")


def fail(cause: str) -> None:
    global failure
    failure = failure or cause
    ask(cause)


def on_signals() -> None:
    signal.set_wakeup_fd(_wake, warn_on_full_buffer=False)
    for number in _SIGNALS:
        # Nohup ignores SIGHUP, and that must stay so.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: ask(signal.Signals(number).name))


def wait() -> None:
    """Return when asked to stop. Further signals are ignored, so that none cuts the last save short."""
    while not _reasons:
        os.read(_woken, 1)
    log.info("stopping", extra={"reason": _reasons[0]})
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
