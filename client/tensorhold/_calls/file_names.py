"""The text tensor that names the images of a folder's batch."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorhold._common.errors import InvalidArgumentError

FILES_SUFFIX = ".files"


@contextmanager
def explaining_file_names() -> Iterator[None]:
    """A call on a whole prefix may fail on this tensor, which the user never asked for. Say how to do without it."""
    try:
        yield
    except InvalidArgumentError as error:
        if f"{FILES_SUFFIX}'" in str(error):
            error.args = (f"{error}. If it has a folder's file names, delete it, or load with file_names=False",)
        raise
