"""Paths, as people give them."""

import os
from pathlib import Path

from tensorhold._calls.requests import builder
from tensorhold._common.errors import InvalidArgumentError, quote


@builder
def as_path(given: str | os.PathLike[str]) -> Path:
    """A leading ~ is a home folder if there is such a user, and otherwise part of the name."""
    text = os.path.expanduser(given)
    if not text or b"\0" in os.fsencode(text):  # to pathlib an empty one is the current folder
        raise InvalidArgumentError(f"{quote(text)} is not a path")
    return Path(text)
