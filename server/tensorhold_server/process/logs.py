"""One line for each event, on standard error: a message, and the fields given in `extra`."""

import faulthandler
import json
import logging
import os
from datetime import UTC, datetime
from typing import Any

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def configure(level: str, form: str) -> None:
    """Call it before gRPC is imported, whose core would write lines of its own."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(level=max(logging.WARNING, getattr(logging, level.upper())), handlers=[handler])
    logging.getLogger("tensorhold_server").setLevel(level.upper())
    logging.captureWarnings(True)
    faulthandler.enable()  # so that a crash in a library leaves each thread's stack in the log


def printable(text: str) -> str:
    """Escape control characters, so that a user's text can neither forge a log line nor steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if name not in _BUILT_IN}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(event | _fields(record) | trace, default=str)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [_time(record), f"{record.levelname:<5}", record.getMessage()]
        for name, value in _fields(record).items():
            text = str(value)
            words.append(f"{name}={json.dumps(text, ensure_ascii=False) if {' ', chr(34)} & set(text) else text}")
        trace = self.formatException(record.exc_info).splitlines() if record.exc_info else []
        return "\n    ".join(map(printable, [" ".join(words), *trace]))
