"""`cp`, and what it shares with `backup` and `restore`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorhold._api import words
from tensorhold._cli import output
from tensorhold._cli.options import Json, Server, name_argument, option
from tensorhold._common.errors import InvalidArgumentError, NotFoundError, quote
from tensorhold._common.sizes import format_size

if TYPE_CHECKING:
    from tensorhold._calls.verbatim import Moment

_MOST_NAMED = 5

ToDevice = Annotated[str | None, option("--device", "NAME", "Put them all there, and not each on its own device.")]


def _destination(flag: str, metavar: str | None, text: str) -> Any:
    envvar = "TENSORHOLD" + flag[1:].upper().replace("-", "_")
    return typer.Option(flag, envvar=envvar, metavar=metavar, help=text, rich_help_panel="Destination")


def cp(
    server: Server,
    prefix: Annotated[str, name_argument("Names that start with this, or '' for all.", "PREFIX")],
    to: Annotated[str, option("--to", "HOST:PORT", "The other server. It is reached with this one's options.")],
    device: ToDevice = None,
    to_token: Annotated[str | None, _destination("--to-token", "TOKEN", "If its token differs.")] = None,
    to_tls: Annotated[bool, _destination("--to-tls", None, "Use TLS, trusting the usual authorities.")] = False,
    to_tls_ca: Annotated[str | None, _destination("--to-tls-ca", "FILE", "Use TLS, trusting this authority.")] = None,
    to_plaintext: Annotated[bool, _destination("--to-plaintext", None, "Use no TLS, though the source does.")] = False,
    as_json: Json = False,
) -> None:
    """Copy tensors to another server, as they all were at one moment."""
    from tensorhold._calls import verbatim

    if not to:
        raise InvalidArgumentError("--to needs the other server's HOST:PORT")
    other = replace(server, address=to, token=to_token or server.token)
    if to_plaintext and (to_tls or to_tls_ca):
        raise InvalidArgumentError("--to-plaintext contradicts --to-tls and --to-tls-ca")
    if to_plaintext:
        other = replace(other, tls=False, tls_ca=None, tls_client_cert=None, tls_client_key=None)
    elif to_tls or to_tls_ca:
        other = replace(other, tls=True, tls_ca=to_tls_ca)
    with server.connect() as source, other.connect("--to") as destination:
        if source._connection.server.instance == destination._connection.server.instance:
            raise InvalidArgumentError(f"{to} is the server that the tensors are on. Give another one to --to")
        with verbatim.download(source._connection, prefix, transient=True) as moment, showing_progress(moment):
            if prefix and not (moment.tensors or moment.left_out):
                raise NotFoundError(f"no tensor's name starts with {quote(prefix)}")
            version = verbatim.upload(destination._connection, moment.tensors, device)
    report("Copied", moment, version, f"to {to}", "since they end with their owners", as_json)


@contextmanager
def showing_progress(moment: "Moment") -> Iterator[None]:
    with output.progress_bar() as progress:
        if progress:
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
