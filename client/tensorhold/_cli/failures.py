"""What went wrong, as one line and an exit code. Every command runs under this, `serve` too."""

import errno
import os
import sys
import warnings
from typing import Any

import typer

from tensorhold._api.words import visible
from tensorhold._cli.help import PlainHelp
from tensorhold._common import errors

FAILED, BAD_INPUT, NOT_FOUND, UNAVAILABLE, DENIED, CONFLICT, NO_ROOM = range(1, 8)
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CODES: dict[int, tuple[type[BaseException], ...]] = {
    BAD_INPUT: (errors.InvalidArgumentError, errors.OutOfRangeError, IsADirectoryError, NotADirectoryError),
    NOT_FOUND: (errors.NotFoundError, FileNotFoundError),
    UNAVAILABLE: (errors.UnavailableError, errors.DeadlineError),
    DENIED: (PermissionError,),
    CONFLICT: (errors.VersionConflictError, errors.AlreadyExistsError),
    NO_ROOM: (MemoryError, errors.DiskFullError),
}


class Commands(PlainHelp):
    def invoke(self, ctx: Any) -> Any:
        warnings.formatwarning = lambda message, *_, **__: _line(f"warning: {message}")
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
            return result
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
            raise typer.Exit(PIPE_CLOSED) from None
        except KeyboardInterrupt:
            sys.stderr.write(_line("interrupted"))
            raise typer.Exit(INTERRUPTED) from None
        except (errors.TensorholdError, OSError, MemoryError) as error:
            sys.stderr.write(_line(_cause(error)))
            raise typer.Exit(_code(error)) from None


def _line(message: str) -> str:
    return f"tensorhold: {visible(message)}\n"


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"


def _code(error: BaseException) -> int:
    if getattr(error, "errno", None) in _DISK_FULL:
        return NO_ROOM
    return next((code for code, kinds in _CODES.items() if isinstance(error, kinds)), FAILED)
