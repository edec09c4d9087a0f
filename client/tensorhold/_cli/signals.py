"""Lets a command that writes files clean up when it is stopped."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # those that exist


@contextmanager
def as_interrupts() -> Iterator[None]:
    """Being stopped, or losing the terminal, is then as Ctrl-C. A signal that `nohup` ignores stays ignored."""

    def interrupt(*_: object) -> None:
        for number in before:  # A hangup often comes twice, and the second must not cut the clean-up short.
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: handler for number in _STOPS if (handler := signal.getsignal(number)) != signal.SIG_IGN}
    try:
        for number in before:
            signal.signal(number, interrupt)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
