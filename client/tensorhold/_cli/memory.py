"""`du` and `holders`."""

from collections import Counter
from typing import Annotated

import typer

from tensorhold._api import words
from tensorhold._api.store.memory import Holder, Usage
from tensorhold._cli import output
from tensorhold._cli.options import Json, Prefix, Server
from tensorhold._common.errors import quote
from tensorhold._common.sizes import format_size

_UNNAMED = {
    "rest": "(smaller ones)",
    "nameless": "(nameless results: see `holders`)",
    "names": "(names and metadata)",
    "mirrored": "(copies made for views)",
    "pinned": "(old values and calls: see `holders`)",
}


def du(
    server: Server,
    prefix: Prefix = "",
    depth: Annotated[int, typer.Option("--depth", "-d", min=0, metavar="N", help="Group by N parts of the name.")] = 1,
    as_json: Json = False,
) -> None:
    """Show memory by prefix and device, largest first."""
    with server.connect() as store:
        entries, info = store.usage(prefix, depth=depth), store.info()
    if as_json:
        output.print_json(entries)
    elif not entries:
        output.say(f"No tensor's name starts with {quote(prefix)}." if prefix else "The store is empty.")
    else:
        heading = ["name", "size", "shared", "tensors", "device"]
        output.table(heading, list(map(_usage_row, entries)), heading[1:4], ["shared", "tensors", "device"])
        totals: Counter[str] = Counter()
        for entry in entries:
            totals[entry.device] += entry.nbytes
        is_part = prefix or (info.token and info.token.prefixes)
        for name, nbytes in totals.items():
            size, device = format_size(nbytes), info.devices[name]
            used = f"{size} here. The whole store uses {format_size(device.used)}" if is_part else size
            output.say((f"{used} of {format_size(device.limit)} on {name}", "dim"))


def _usage_row(entry: Usage) -> list[str]:
    shared, tensors = format_size(entry.shared) if entry.shared else "-", f"{entry.tensors:,}" if entry.tensors else "-"
    name = _UNNAMED.get(entry.kind) or entry.name or "(all tensors)"
    return [name, format_size(entry.nbytes), shared, tensors, entry.device]


def holders(server: Server, as_json: Json = False) -> None:
    """Show who keeps old or nameless values in memory."""
    with server.connect() as store:
        found = store.holders()
    if as_json:
        output.print_json(found)
    elif not found:
        output.say("Nothing keeps an old or nameless value in memory.")
    else:
        heading = ["program", "pid", "size", "reason", "age", "name", "version", "device"]
        output.table(heading, list(map(_holder_row, found)), ["pid", "size", "age"], ["version", "device", "age"])
        total = sum(holder.nbytes for holder in found if not holder.shared)
        output.say((f"{format_size(total)} in all", "dim"))


def _holder_row(holder: Holder) -> list[str]:
    name = holder.name or (f"({words.counted(holder.tensors, 'value')})" if holder.tensors > 1 else "-")
    who = [holder.program or "-", str(holder.pid or "-")]
    what = [format_size(holder.nbytes), holder.reason, words.duration(holder.age)]
    return [*who, *what, name, str(holder.version or "-"), holder.device]
