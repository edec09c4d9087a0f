"""The command line's client commands. Each imports what only it needs when it runs, to keep start-up short."""

import typer

from tensorhold._cli import demo, files, operations, server, show, tensors
from tensorhold._cli.failures import Commands
from tensorhold._cli.options import connected

app = typer.Typer(
    cls=Commands,
    help="Keep named tensors in GPU or host memory, and lend them without a copy.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command()(demo.demo)
for command in (tensors.ls, show.show, files.put, files.get, tensors.rm, tensors.watch):
    app.command(rich_help_panel="Tensors")(connected(command))
# A shape may start with -1, which is no option.
app.command(rich_help_panel="Operations", context_settings={"ignore_unknown_options": True})(
    connected(operations.reshape)
)
for command in (operations.reorder, operations.reduce):
    app.command(rich_help_panel="Operations")(connected(command))
for command in (server.info, server.flush, server.health):
    app.command(rich_help_panel="The server")(connected(command))
app.command(rich_help_panel="The server")(server.token)
