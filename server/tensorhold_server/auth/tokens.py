"""A server's further tokens, and the file that keeps their hashes."""

import hashlib
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorhold._common.errors import AlreadyExistsError, FailedPreconditionError, NotFoundError, quote
from tensorhold._common.protocol.discovery import FURTHER_TOKEN_MARK
from tensorhold.v1.tokens_pb2 import TokenInfo
from tensorhold_server.auth.token import Token

log = logging.getLogger(__name__)

_MOST_TOKENS = 10_000


class Tokens:
    """A secret has 256 random bits, so a plain hash is enough: there is no smaller space for a thief to search."""

    def __init__(self, path: Path | None = None) -> None:
        """With no `path`, they end with the server."""
        self._path = path
        self._lock = threading.Lock()
        self._adopt(_load(path) if path and path.exists() else ())

    def __iter__(self) -> Iterator[Token]:
        return iter(self._by_name.values())

    def with_secret(self, secret: str) -> Token | None:
        return self._by_digest.get(_digest(secret))

    def with_id(self, token_id: bytes) -> Token | None:
        return self._by_id.get(token_id)

    def named(self, name: str) -> Token:
        if (token := self._by_name.get(name)) is None:
            raise NotFoundError("there is none of that name. `tensorhold token list` shows them")
        return token

    def create(self, described: TokenInfo) -> str:
        """Returns the secret, once its hash is on disk."""
        secret, described.created_at = FURTHER_TOKEN_MARK + secrets.token_urlsafe(32), time.time()
        token = Token(described, _digest(secret))
        with self._lock:
            if token.name in self._by_name:
                raise AlreadyExistsError("there is one of that name already. Revoke it, or choose another name")
            if len(self._by_name) >= _MOST_TOKENS:
                raise FailedPreconditionError(f"the server has {_MOST_TOKENS} tokens, which is its limit")
            self._save(tokens := [*self, token], "Nothing was changed")
            self._adopt(tokens)
        log.info("created a token", extra={"token_name": token.name})
        return secret

    def revoke(self, token: Token) -> None:
        """It takes effect even if the disk refuses it. Then it stays listed, so that it can be revoked again."""
        with self._lock:
            token.revoke()
            others = [other for other in self if other is not token]
            self._save(others, "The token is refused for now, but a restart would bring it back: revoke it again")
            self._adopt(others)
        log.info("revoked a token", extra={"token_name": token.name})

    def _adopt(self, tokens: Iterable[Token]) -> None:
        """Each index is replaced whole, so that readers need no lock."""
        self._by_name = {token.name: token for token in sorted(tokens, key=lambda token: token.name)}
        self._by_digest = {token.digest: token for token in self}
        self._by_id = {token.id: token for token in self}

    def _save(self, tokens: Iterable[Token], outcome: str) -> None:
        if self._path is None:
            return
        try:
            _replace(self._path, json.dumps({"tokens": list(map(_record, tokens))}, indent=1))
        except OSError as error:
            where = quote(str(self._path))
            raise FailedPreconditionError(f"the server cannot write {where}: {error.strerror}. {outcome}") from None


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def _record(token: Token) -> dict[str, object]:
    limits = {"read_only": token.read_only, "prefixes": token.prefixes}
    return {"name": token.name, **limits, "created_at": token.created_at, "sha256": token.digest.hex()}


def _load(path: Path) -> list[Token]:
    """A field that is missing or unknown may have been a limit, so either is an error."""
    tokens = []
    try:
        for record in json.loads(path.read_bytes())["tokens"]:
            digest, read_only, prefixes = (record.pop(field) for field in ("sha256", "read_only", "prefixes"))
            tokens.append(Token(TokenInfo(read_only=read_only, prefixes=prefixes, **record), bytes.fromhex(digest)))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FailedPreconditionError(
            f"cannot use {path}: it is damaged ({error!r}). Remove it to revoke every token but the server's own"
        ) from None
    return tokens


def _replace(path: Path, text: str) -> None:
    """A crash leaves the old file or the new one."""
    temporary = path.with_suffix(".tmp")
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "w") as file:
        print(text, file=file, flush=True)
        os.fsync(file.fileno())
    temporary.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
