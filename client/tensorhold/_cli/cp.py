"""`cp`, and what it shares with `backup` and `restore`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from tensorhold._api import words
from tensorhold._api.blocking.store import Store
from tensorhold._cli import output
from tensorhold._cli.options import Json, Server, name_argument, option, variable_option
from tensorhold._common.errors import AuthError, ForbiddenError, InvalidArgumentError, NotFoundError, quote
from tensorhold._common.sizes import format_size
from tensorhold._transport.dial import DISCOVERED_TOKEN

if TYPE_CHECKING:
    from tensorhold._calls.verbatim import Moment

_MOST_NAMED = 5

ToDevice = Annotated[str | None, option("--device", "NAME", "Put them all there, and not each on its own device.")]


_to_option = partial(variable_option, panel="Destination")


def cp(
    server: Server,
    prefix: Annotated[str, name_argument("Names that start with this, or '' for all.", "PREFIX")],
    to: Annotated[
        str, option("--to", "HOST:PORT", "The other server. It takes this one's options, but not its token.")
    ],
    device: ToDevice = None,
    to_token: Annotated[
        str | None, _to_option("--to-token", "TOKEN", "Its token, unless it is your own server on this host.")
    ] = None,
    to_tls: Annotated[bool, _to_option("--to-tls", None, "Use TLS, trusting the usual authorities.")] = False,
    to_tls_ca: Annotated[str | None, _to_option("--to-tls-ca", "FILE", "Use TLS, trusting this authority.")] = None,
    to_plaintext: Annotated[bool, _to_option("--to-plaintext", None, "Use no TLS, though the source does.")] = False,
    as_json: Json = False,
) -> None:
    """Copy tensors to another server, as they all were at one moment. Within one server, use `copy`."""
    from tensorhold._calls import verbatim

    if not to:
        raise InvalidArgumentError("--to needs the other server's HOST:PORT")
    other = replace(server, address=to, token=to_token or DISCOVERED_TOKEN)
    if to_plaintext and (to_tls or to_tls_ca):
        raise InvalidArgumentError("--to-plaintext contradicts --to-tls and --to-tls-ca")
    if to_plaintext:
        other = replace(other, tls=False, tls_ca=None, tls_client_cert=None, tls_client_key=None)
    elif to_tls or to_tls_ca:
        other = replace(other, tls=True, tls_ca=to_tls_ca)
    with _source(server) as source, _destination(other) as destination:
        if source._connection.server.instance == destination._connection.server.instance:
            raise InvalidArgumentError(f"{to} is the server that the tensors are on. Give another one to --to")
        with downloading(source, prefix, "cp", transient=True) as moment:
            version = verbatim.upload(destination._connection, moment.tensors, device)
    report("Copied", moment, version, f"to {to}", "since they end with their owners", as_json)


def _source(server: Server) -> Store:
    try:
        return server.connect()
    except AuthError as error:
        raise AuthError(f"the source refused the connection: {error}") from None


def _destination(server: Server) -> Store:
    try:
        return server.connect("--to")
    except AuthError as error:
        cause = f"the destination, {server.address}, refused the connection"
        if "/" in str(server.address):  # a local socket takes no token
            raise AuthError(f"{cause}: {error}") from None
        cause += (
            ": it needs a token, and is never sent the source's" if server.token == DISCOVERED_TOKEN else f": {error}"
        )
        raise AuthError(f"{cause}. Give its token in TENSORHOLD_TO_TOKEN, or with --to-token") from None


@contextmanager
def downloading(store: Store, prefix: str, before_prefix: str, *, transient: bool) -> Iterator["Moment"]:
    """One moment of the prefix, with a progress bar. `before_prefix` is the word before it in the command."""
    from tensorhold._calls import verbatim

    token = store._connection.server.token
    if token.prefixes and not prefix.startswith(tuple(token.prefixes)):
        asked = f"all of {quote(prefix)}" if prefix else "the whole store"
        raise ForbiddenError(
            f"the token {quote(token.name)} does not reach {asked}. "
            f"Name one of its prefixes, as in `{before_prefix} {shlex.quote(token.prefixes[0])}`"
        )
    with verbatim.download(store._connection, prefix, transient=transient) as moment, showing_progress(moment):
        if prefix and not (moment.tensors or moment.left_out):
            raise NotFoundError(f"no tensor's name starts with {quote(prefix)}")
        yield moment


@contextmanager
def showing_progress(moment: "Moment") -> Iterator[None]:
    with output.progress_bar() as progress:
        moment.report_to(progress)
        yield


def report(verb: str, moment: "Moment", version: int, where: str, why_left_out: str, as_json: bool) -> None:
    count, nbytes, left_out = len(moment.tensors), sum(each.spec.nbytes for each in moment.contents()), moment.left_out
    if as_json:
        output.print_json({"tensors": count, "nbytes": nbytes, "version": version, "left_out": left_out})
        return
    output.say(f"{verb} ", (words.counted(count, "tensor"), "cyan"), f" ({format_size(nbytes)}) {where}")
    if left_out:
        names = ", ".join(left_out[:_MOST_NAMED]) + ", ... (--json lists all)" * (len(left_out) > _MOST_NAMED)
        output.say((f"Left out {len(left_out):,}, {why_left_out}: {names}", "yellow"))
