"""`copy` and `rename`, of a tensor or of a prefix, within one server."""

from typing import Annotated

import typer

from tensorhold._cli import output
from tensorhold._cli.options import IfVersion, Json, Server, name_argument, option
from tensorhold._common.errors import InvalidArgumentError, quote

HELP = {
    "copy": "Copy a tensor or a prefix in one commit, sharing memory until a write. To another server, use `cp`.",
    "rename": "Rename a tensor or a prefix in one commit.",
}

Source = Annotated[str, name_argument("A tensor, or a prefix that ends in /.", "SOURCE")]
Destination = Annotated[str, name_argument("The new name or prefix. --if-version applies to it.", "DESTINATION")]
Replace = Annotated[bool, option("--replace", None, "Also delete the other names under the destination prefix.")]


def copy_or_rename(
    server: Server,
    context: typer.Context,
    source: Source,
    destination: Destination,
    replace: Replace = False,
    if_version: IfVersion = None,
    as_json: Json = False,
) -> None:
    rename = context.info_name == "rename"
    with server.connect() as store:
        if source and not source.endswith("/") and source not in store and store.list(source + "/"):
            source += "/"
        if not source or source.endswith("/"):
            destination = destination and destination.removesuffix("/") + "/"
            many = store.rename_many if rename else store.copy_many
            version = many(source, destination, replace=replace, if_version=if_version)
        elif source in store and (replace or destination.endswith("/")):
            raise InvalidArgumentError(f"{quote(source)} is one tensor, so give its whole new name, and no --replace")
        else:
            version = (store.rename if rename else store.copy)(source, destination, if_version=if_version).version
    output.answer(
        as_json,
        {"version": version},
        f"{'Renamed' if rename else 'Copied'} {quote(source)} to {quote(destination)}, at version {version}.",
    )
