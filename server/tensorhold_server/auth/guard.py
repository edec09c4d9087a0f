"""The one place where the requests of a further token are checked. The server's own token never comes here."""

import hashlib
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from tensorhold._common.errors import quote
from tensorhold._common.protocol import wire
from tensorhold._common.protocol.messages import NAMELESS
from tensorhold.v1.store_pb2 import CopyFromHostRequest
from tensorhold.v1.tensor_pb2 import TensorRef
from tensorhold_server.auth.rules import FIELDS, NOT_NAMES, RPCS, Needs, Rule, Use
from tensorhold_server.auth.token import Token

_TEXT = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


class Guard:
    """It is made as a call begins, and `check`s each request of that call before a handler sees it."""

    __slots__ = ("_checks", "_put_prefix", "_token")

    def __init__(self, token: Token, method: wire.Method) -> None:
        self._token = token
        self._checks: tuple[_FieldCheck, ...] = ()
        self._put_prefix: str | None = None
        needs, action = RPCS.get(method.name), f"call {method.name}"
        if needs is None or needs is Needs.OWN_TOKEN:
            raise token.refusal(action, "is not the server's own, which that needs")
        if needs is Needs.ALL_NAMES and token.prefixes:
            raise token.refusal(action, "is limited to prefixes, and that call is about the whole store")
        if token.is_limited and needs is not Needs.ALL_NAMES:
            if needs is Needs.NO_LIMITS or fields_with_no_rule(method.request.DESCRIPTOR):
                raise token.refusal(action, "is read-only" if token.read_only else "is limited to prefixes")
            self._checks = _checks(method.request.DESCRIPTOR)

    def check(self, request: Any) -> None:
        """Raise unless the token may do all that it asks. Its owners and nameless results become the token's own."""
        self._token.check_valid()
        if self._put_prefix is None:  # only an upload's first message can give one
            self._put_prefix = request.put.prefix if isinstance(request, CopyFromHostRequest) else ""
        self._visit(request, self._checks)

    def _visit(self, message: Any, checks: "tuple[_FieldCheck, ...]") -> None:
        for field, rule, inner in checks:
            if field.has_presence and not message.HasField(field.name):
                continue
            value = getattr(message, field.name)
            repeats = not isinstance(value, str | bytes | Message)
            items = value if repeats else (value,)
            if rule is None:
                for item in items:
                    self._visit(item, inner)
            elif use := rule if isinstance(rule, Use) else rule(message):
                for place, item in enumerate(items):
                    if field.message_type:
                        item.name = self._permitted(use, item.name)
                    elif repeats:
                        value[place] = self._permitted(use, item)
                    else:
                        setattr(message, field.name, self._permitted(use, item))

    def _permitted(self, use: Use, text: str) -> str:
        """The text that the handler should see."""
        token = self._token
        if use is Use.OWNS:
            return text and hashlib.sha256(token.digest + text.encode()).hexdigest()[:32]
        if use is Use.LISTS:
            if not token.within(text):
                raise token.out_of_reach("look under", text)
            return text
        name = f"{self._put_prefix}{text}" if use is Use.UPLOADS else text
        if use not in (Use.READS_PREFIX, Use.WRITES_PREFIX):
            if not name:  # no tensor has it
                return text
            if name == text and name.startswith(NAMELESS):
                own = f"{NAMELESS}{token.id.hex()}/"
                return name if name.startswith(own) else own + name.removeprefix(NAMELESS)
        action = "read" if use in (Use.READS, Use.READS_PREFIX) else "write"
        if action == "write" and token.read_only:
            raise token.refusal(f"write {quote(name)}", "is read-only")
        if not token.covers(name):
            raise token.out_of_reach(action, name)
        return text


class _FieldCheck(NamedTuple):
    """A field that has a rule, or else a message in which some field has one."""

    field: Any
    rule: Rule | None
    inner: "tuple[_FieldCheck, ...]"


@cache
def _checks(kind: Any) -> tuple[_FieldCheck, ...]:
    checks = (
        _FieldCheck(
            field, rule := FIELDS.get(_key(field)), () if rule or _is_leaf(field) else _checks(field.message_type)
        )
        for field in _candidates(kind)
    )
    return tuple(each for each in checks if each.rule or each.inner)


@cache
def fields_with_no_rule(kind: Any) -> tuple[str, ...]:
    """Those that could carry a name, at any depth in the message with that descriptor."""
    found: list[str] = []
    for field in _candidates(kind):
        if not _is_leaf(field):
            found += fields_with_no_rule(field.message_type)
        elif _key(field) not in FIELDS:
            found.append(_key(field))
    return tuple(found)


def _candidates(kind: Any) -> Iterator[Any]:
    """Its fields of text or bytes, and its messages. `NOT_NAMES` excuses no message but a map."""
    for field in kind.fields:
        is_text = field.message_type.GetOptions().map_entry if field.message_type else field.type in _TEXT
        if field.name not in NOT_NAMES if is_text else field.message_type:
            yield field


def _is_leaf(field: Any) -> bool:
    return field.message_type in (None, TensorRef.DESCRIPTOR)


def _key(field: Any) -> str:
    return str(field.full_name).removeprefix(f"{wire.SERVICE.file.package}.")
