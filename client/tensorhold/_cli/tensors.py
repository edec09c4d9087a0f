"""`ls`, `rm` and `watch`."""

from itertools import islice
from typing import Annotated

import typer

from tensorhold._api import words
from tensorhold._calls.results import Commit
from tensorhold._cli import output
from tensorhold._cli.options import Json, Prefix, Server, name_argument, option
from tensorhold._common.errors import InvalidArgumentError, NotFoundError, quote
from tensorhold._common.sizes import format_size

_SPARE = ("version", "written", "device", "layout", "lifetime", "size", "dtype")


def ls(server: Server, prefix: Prefix = "", as_json: Json = False) -> None:
    """List tensors."""
    with server.connect() as store:
        infos = store.list(prefix)
    if as_json:
        output.print_json(infos)
    elif not infos:
        output.say(f"No tensor's name starts with {quote(prefix)}." if prefix else "The store is empty.")
    else:
        rows = [words.summary(info, store._connection) for info in infos]
        output.table(words.COLUMNS, rows, right=["size"], spare=_SPARE)
        output.say((f"{words.counted(len(infos), 'tensor')}, {format_size(sum(i.nbytes for i in infos))}", "dim"))


def rm(
    server: Server,
    names: Annotated[list[str], name_argument("The tensors.", "NAME")],
    recursive: Annotated[bool, option("--recursive", None, "Also delete all under NAME/.", "-r")] = False,
    force: Annotated[bool, option("--force", None, "Pass over names that do not exist.", "-f")] = False,
    as_json: Json = False,
) -> None:
    """Delete tensors: all of those named, or none."""
    doomed: dict[str, None] = {}
    with server.connect() as store:
        for name in names:
            if not name:
                raise InvalidArgumentError("a tensor's name cannot be empty")
            folder = name.removesuffix("/") + "/"
            found = [name] if name in store else []
            under = [info.name for info in store.list(folder)] if recursive or not found else []
            if under and not recursive:
                raise InvalidArgumentError(f"{quote(folder)} holds {words.counted(len(under), 'tensor')}: add -r")
            if not (found or under or force):
                raise NotFoundError(f"no tensor is named {quote(name)}, so nothing was deleted")
            doomed |= dict.fromkeys(found + under)
        count = store.delete_many(doomed)
    output.answer(as_json, {"deleted": count}, f"Deleted {words.counted(count, 'tensor')}.")


def watch(
    server: Server,
    prefix: Prefix = "",
    since: Annotated[int | None, option("--since", "N", "Start after this version, and not from now.")] = None,
    count: Annotated[
        int | None, typer.Option("--count", "-n", min=1, metavar="N", help="Stop after N commits.")
    ] = None,
    as_json: Annotated[bool, option("--json", None, "Print a line of JSON for each commit.")] = False,
) -> None:
    """Print commits as they happen."""
    with server.connect() as store, store.watch(prefix, since=since) as commits:
        for commit in islice(commits, count):
            (output.print_json if as_json else _print_commit)(commit)


def _print_commit(commit: Commit) -> None:
    events = [("lost   ", "yellow", "some commits were missed, and their deletions are unknown")] * commit.lost
    events += [("changed", "green", name) for name in commit.changed]
    events += [("deleted", "red", name) for name in commit.deleted]
    output.lines([(str(commit.version), "dim"), "  ", (what, style), "  ", name] for what, style, name in events)
