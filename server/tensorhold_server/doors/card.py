"""The server's side of `tensorhold._shared.cards`."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorhold._shared import locks
from tensorhold._shared.cards import Card


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def kept_token(path: Path) -> str:
    """The token in that file, made at the first start."""
    with open(path, "a+", opener=_private) as file:
        file.seek(0)
        if not (token := file.read().strip()):
            token = secrets.token_urlsafe(32)
            print(token, file=file, flush=True)
            os.fsync(file.fileno())
        return token


@contextmanager
def published(path: Path, card: Card) -> Iterator[None]:
    """Call it only while holding the card's address."""
    with open(path, "w+", opener=_private) as file:
        json.dump(card._asdict(), file)
        file.flush()
        locks.share(file.fileno())
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
