"""The command line's client commands."""

import typer

from tensorhold._cli.failures import Commands

app = typer.Typer(cls=Commands, no_args_is_help=True)


@app.callback()
def _root() -> None:
    """Keep named tensors in GPU or host memory, and lend them without a copy."""
