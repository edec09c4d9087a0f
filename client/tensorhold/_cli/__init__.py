"""The command line's client commands."""

import typer

app = typer.Typer(no_args_is_help=True)


@app.callback()
def _root() -> None:
    """Keep named tensors in GPU or host memory, and lend them without a copy."""
