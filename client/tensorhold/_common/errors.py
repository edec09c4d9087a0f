"""Every error that tensorhold raises, and the gRPC status code that carries each."""

from types import TracebackType


class TensorholdError(Exception):
    """The base of every error that tensorhold raises."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError's own would put the message in quotes


class NotFoundError(TensorholdError, KeyError):
    """No tensor, or no token, has that name."""


class AlreadyExistsError(TensorholdError):
    """A tensor, or a token, has that name already."""


class InvalidArgumentError(TensorholdError, ValueError):
    """The request is wrong in itself, or does not suit the tensor."""


class OutOfRangeError(TensorholdError, IndexError):
    """An index or an axis lies outside the tensor."""


class FailedPreconditionError(TensorholdError):
    """The request is well formed, but this tensor, server or transport cannot serve it."""


class DiskFullError(FailedPreconditionError):
    """The server's disk has no room for the write."""


class VersionConflictError(TensorholdError):
    """The tensor is not at the version that the call required."""


class OutOfMemoryError(TensorholdError, MemoryError):
    """The device is full, or the server is at one of its limits."""


class AuthError(TensorholdError, PermissionError):
    """The token is missing or wrong, or the socket may not be opened."""


class ForbiddenError(TensorholdError, PermissionError):
    """The token is valid, but may not do this: it is read-only, or the name lies outside its prefixes."""


class UnavailableError(TensorholdError, ConnectionError):
    """The server cannot be reached, or went away during the call."""


class NotWrittenError(UnavailableError):
    """The server answers, but etcd does not. So the server has refused the write, and changed nothing."""


class DeadlineError(TensorholdError, TimeoutError):
    """The call ran out of time."""


class KernelError(TensorholdError):
    """A user's kernel failed to compile, faulted or ran too long."""


_STATUSES: dict[type, str] = {
    TensorholdError: "UNKNOWN",
    NotFoundError: "NOT_FOUND",
    AlreadyExistsError: "ALREADY_EXISTS",
    InvalidArgumentError: "INVALID_ARGUMENT",
    OutOfRangeError: "OUT_OF_RANGE",
    FailedPreconditionError: "FAILED_PRECONDITION",
    VersionConflictError: "ABORTED",
    OutOfMemoryError: "RESOURCE_EXHAUSTED",
    AuthError: "UNAUTHENTICATED",
    ForbiddenError: "PERMISSION_DENIED",
    UnavailableError: "UNAVAILABLE",
    DeadlineError: "DEADLINE_EXCEEDED",
    KernelError: "INTERNAL",
}
ERROR_OF: dict[str, type[TensorholdError]] = {status: error for error, status in _STATUSES.items()}


def status_of(error: TensorholdError) -> str:
    """The name of its gRPC status code."""
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


class attempt:
    """Turns an error's cause into "cannot <action> '<name>': <cause>", once, at the edge."""

    __slots__ = ("_action", "_name")

    def __init__(self, action: str, name: str) -> None:
        self._action, self._name = action, name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, TensorholdError) and not str(error).startswith("cannot "):
            error.args = (f"cannot {self._action} {quote(self._name)}: {error}",)


def quote(text: str) -> str:
    """A user's text as it stands in a message: escaped, and short."""
    return repr(text if len(text) <= 120 else text[:117] + "...")
