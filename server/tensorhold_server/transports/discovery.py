"""The server's side of `tensorhold._common.protocol.discovery`."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError
from tensorhold._common.protocol.discovery import DiscoveryFile
from tensorhold._common.system import locks
from tensorhold_server.settings import parse_token


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def kept_token(path: Path) -> str:
    """The token in that file. The first start makes one, and later starts reuse it."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(path, "a+", errors="replace", opener=_private) as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            os.fchmod(file.fileno(), 0o600)
        file.seek(0)
        if not (token := file.read().strip()):
            token = secrets.token_urlsafe(32)
            print(token, file=file, flush=True)
            os.fsync(file.fileno())
    try:
        return parse_token(token)
    except InvalidArgumentError as error:
        raise FailedPreconditionError(f"cannot use {path}: {error}. Remove it to have a new one made") from None


@contextmanager
def published(path: Path, discovery_file: DiscoveryFile) -> Iterator[None]:
    """Publish the discovery file for as long as the block lasts. The caller must have bound its address."""
    with open(path, "w+", opener=_private) as file:
        json.dump(discovery_file._asdict(), file)
        file.flush()
        locks.share(file.fileno())
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
