"""Files that appear whole, or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from tensorhold._common.errors import InvalidArgumentError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A hidden file beside `path`, which takes its place on a clean exit."""
    if path.exists() and not path.is_file():
        raise InvalidArgumentError("something other than a file has that name")
    temporary = path.with_name(f".tensorhold-{secrets.token_hex(8)}.partial")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.strerror and error.filename in (None, str(temporary)):
            error.filename = str(path)  # the user knows nothing of the temporary file
        raise
    finally:
        with suppress(FileNotFoundError, NotADirectoryError):
            temporary.unlink()
