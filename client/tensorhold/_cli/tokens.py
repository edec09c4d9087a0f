"""`token`, which prints the server's own, and `token create`, `token list` and `token revoke`."""

import sys
from datetime import datetime
from typing import Annotated

import typer

from tensorhold._api.words import token_limits, visible
from tensorhold._cli import output
from tensorhold._cli.help import PlainHelp
from tensorhold._cli.options import Address, Json, Server, connected, option
from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError, quote
from tensorhold._common.protocol import discovery
from tensorhold._transport.dial import make_endpoint

app = typer.Typer(cls=PlainHelp, subcommand_metavar="[COMMAND]")

TokenName = Annotated[str, typer.Argument(metavar="NAME", help="Whom or what it is for.", show_default=False)]


@app.callback(invoke_without_command=True)
def token(context: typer.Context, address: Address = None) -> None:
    """Print the token that your running server made. Or create, list and revoke further tokens."""
    if command := context.invoked_subcommand:
        if (source := context.get_parameter_source("address")) and source.name == "COMMANDLINE":
            raise InvalidArgumentError(f"--address goes after `token {command}`")
        return
    endpoint = make_endpoint(address, None, None, None, "auto")
    if endpoint.is_path:
        raise InvalidArgumentError("a local socket needs no token: give the server's HOST:PORT")
    if (found := discovery.find_server(endpoint.address)) is None:
        raise UnavailableError(f"no server of this user, on this machine, is running at {endpoint.address}")
    if found.token is None:
        raise FailedPreconditionError("that server made no token: it has $TENSORHOLD_TOKEN, or asks for none")
    print(found.token)


@app.command()
@connected
def create(
    server: Server,
    name: TokenName,
    read_only: Annotated[bool, option("--read-only", None, "It may change nothing.")] = False,
    prefixes: Annotated[
        list[str] | None,
        option("--prefix", "PREFIX", "It reaches only names that start with this. Repeat it for more."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a further token, and print it. It is never shown again."""
    with server.connect() as store:
        secret = store.create_token(name, read_only=read_only, prefixes=prefixes or ())
    for prefix in prefixes or ():
        if not prefix.endswith("/"):
            note = f"{quote(prefix)} does not end in '/', so the token also reaches {quote(prefix + '2/')} and the like"
            print(f"tensorhold: note: {visible(note)}", file=sys.stderr)
    if as_json:
        output.print_json({"name": name, "token": secret})
    else:
        print(secret)


@app.command("list")
@connected
def list_tokens(server: Server, as_json: Json = False) -> None:
    """List the further tokens, and what each may do."""
    with server.connect() as store:
        tokens = store.list_tokens()
    if as_json:
        output.print_json(tokens)
    elif tokens:
        rows = [[each.name, f"{datetime.fromtimestamp(each.created_at):%F %R}", token_limits(each)] for each in tokens]
        output.table(["name", "created", "may"], rows)
    else:
        output.say("There is only the server's own token. `tensorhold token create NAME` makes another.")


@app.command()
@connected
def revoke(server: Server, name: TokenName, as_json: Json = False) -> None:
    """Refuse a further token from now on, and end its open calls."""
    with server.connect() as store:
        store.revoke_token(name)
    output.answer(as_json, {"revoked": name}, f"Revoked {name}.")
