"""The process's request to stop: by a signal, by its parent's end, or because a device was lost."""

import logging
import queue
import signal

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_reasons: queue.SimpleQueue[str] = queue.SimpleQueue()  # unlike an Event, it is safe in a signal handler
failure: str | None = None  # once set, what is in memory cannot be trusted


def ask(reason: str) -> None:
    _reasons.put(reason)


def fail(cause: str) -> None:
    global failure
    failure = failure or cause
    ask(cause)


def on_signals() -> None:
    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
            signal.signal(number, lambda number, _: ask(signal.Signals(number).name))


def wait() -> None:
    """Return when asked to stop. Further signals are ignored, so that none cuts the last save short."""
    log.info("stopping", extra={"reason": _reasons.get()})
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
