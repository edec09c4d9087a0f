"""A further token: its limits, and the calls and connections that end when it is revoked."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterable

from tensorhold._common.errors import AuthError, ForbiddenError, InvalidArgumentError, quote
from tensorhold._common.protocol.messages import check_name
from tensorhold.v1.tokens_pb2 import TokenInfo

ID_BYTES = 8
_MOST_PREFIXES = 256
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")


class Token:
    def __init__(self, described: TokenInfo, digest: bytes) -> None:
        """`digest` is the SHA-256 of the secret."""
        if not _NAME.fullmatch(described.name):
            raise InvalidArgumentError(
                "a token's name has up to 64 letters, digits and '._@-', as in 'alice' or 'ci-2'"
            )
        self.name, self.read_only, self.created_at = described.name, described.read_only, described.created_at
        self.prefixes = _disjoint(described.prefixes)  # in order. With none, it reaches every name
        self.is_limited = self.read_only or bool(self.prefixes)
        self.digest, self.id = digest, hashlib.sha256(digest).digest()[:ID_BYTES]  # only the id is ever shown
        self._revoked = False
        self._lock = threading.RLock()  # the garbage collector may end a call, and so `forget` it, at any moment
        self._open: set[Callable[[], object]] = set()

    def describe(self) -> TokenInfo:
        return TokenInfo(name=self.name, read_only=self.read_only, prefixes=self.prefixes, created_at=self.created_at)

    def covers(self, name: str) -> bool:
        """Given a prefix, whether it reaches every name under that."""
        return not self.prefixes or name.startswith(self.prefixes)

    def within(self, prefix: str) -> tuple[str, ...]:
        """Prefixes, in order and with no overlap, for the names under `prefix` that it reaches."""
        return (prefix,) if self.covers(prefix) else tuple(own for own in self.prefixes if own.startswith(prefix))

    def out_of_reach(self, action: str, name: str) -> ForbiddenError:
        shown = ", ".join(map(quote, self.prefixes[:8])) + ", ..." * (len(self.prefixes) > 8)
        return self.refusal(f"{action} {quote(name)}", f"reaches only names that start with {shown}")

    def refusal(self, action: str, cause: str) -> ForbiddenError:
        return ForbiddenError(f"cannot {action}: the token {quote(self.name)} {cause}")

    def check_valid(self) -> None:
        if self._revoked:
            raise AuthError(f"the token {quote(self.name)} has been revoked")

    def on_revoke(self, end: Callable[[], object]) -> None:
        """Have `end` called when the token is revoked, or now if it has been, unless `forget` comes first."""
        with self._lock:
            if self._revoked:
                end()
            else:
                self._open.add(end)

    def forget(self, end: Callable[[], object]) -> None:
        with self._lock:
            self._open.discard(end)

    def revoke(self) -> None:
        with self._lock:
            self._revoked = True
            while self._open:
                self._open.pop()()


def _disjoint(prefixes: Iterable[str]) -> tuple[str, ...]:
    """Without those that a shorter one includes."""
    if len(asked := sorted(set(prefixes))) > _MOST_PREFIXES:
        raise InvalidArgumentError(f"a token has at most {_MOST_PREFIXES} prefixes")
    kept: list[str] = []
    for prefix in asked:
        if not prefix:  # It may be a shell variable that was never set, so it must not quietly grant everything.
            raise InvalidArgumentError("a token's prefix cannot be empty. To reach every name, give no prefix")
        if not (kept and prefix.startswith(kept[-1])):
            kept.append(check_name(prefix))
    return tuple(kept)
