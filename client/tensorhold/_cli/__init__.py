"""The command line's client commands. Each imports what only it needs when it runs, to keep start-up short."""

from collections.abc import Callable
from typing import Any

import typer

from tensorhold._cli import cluster, copies, cp, demo, files, memory, operations, server, show, tensors, tokens, ui
from tensorhold._cli.failures import Commands
from tensorhold._cli.options import connected

app = typer.Typer(
    cls=Commands,
    help="Keep named tensors in GPU or host memory, and lend them without a copy.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _add(panel: str, *commands: Callable[..., None], **settings: Any) -> None:
    for command in commands:
        app.command(rich_help_panel=panel, context_settings=settings)(connected(command))


app.callback()(server.version_option)
app.command()(demo.demo)
_add("Tensors", tensors.ls, show.show, files.put, files.get)
for _name, _help in copies.HELP.items():
    app.command(_name, help=_help, rich_help_panel="Tensors")(connected(copies.copy_or_rename))
_add("Tensors", tensors.rm, tensors.watch)
_add("Backups", cp.cp)
_add("Operations", operations.reshape, ignore_unknown_options=True)  # a shape may start with -1
_add("Operations", operations.reorder, operations.reduce)
_add("Many hosts", cluster.publish, cluster.follow, cluster.unfollow, cluster.unpublish, cluster.cluster)
app.add_typer(tokens.app, name="token", rich_help_panel="The server")
_add("The server", server.info, memory.du, memory.holders, server.flush, server.health, ui.ui)
