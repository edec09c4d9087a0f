"""`tensorhold serve`. The server itself is imported only when it runs."""

import inspect
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from tensorhold._common.errors import InvalidArgumentError, TensorholdError
from tensorhold._common.tensor import dtypes
from tensorhold_server.process import logs
from tensorhold_server.settings import CONTRADICTIONS, OPTIONS, SECRET_VARIABLES, Option, Settings, parse_settings

log = logging.getLogger(__name__)

_FAILED, _MISUSED = 1, 2


def _flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable_of(name: str) -> str:
    return "TENSORHOLD_" + name.upper()


def _parameter(option: Option) -> inspect.Parameter:
    """Typer only collects the text. `parse_settings` reads it, as it does for an embedded server."""
    shown = option.shown_default or False
    info = typer.Option(
        _flag_of(option.name),
        envvar=_variable_of(option.name),
        metavar=option.metavar,
        help=option.help,
        show_default=shown,
    )
    kind, default = (bool, False) if option.is_flag else (list[str] | None if option.repeats else str | None, None)
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
    )


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer finds a command's options in its signature, so give it one parameter for each of the settings."""
    context, _ = inspect.signature(command).parameters.values()
    options = [_parameter(option) for option in OPTIONS.values() if option.help]
    vars(command)["__signature__"] = inspect.Signature([context, *options])
    return command


@_with_options
def serve(context: typer.Context, **_: object) -> None:
    """Run the server. Its token is $TENSORHOLD_TOKEN, or one that it makes and `tensorhold token` prints."""
    if sys.platform != "linux":
        typer.echo("error: the server needs Linux: run it there, or in a container, and connect to it", err=True)
        raise typer.Exit(_FAILED)
    try:
        settings = _settings(context)
    except InvalidArgumentError as error:
        typer.echo(f"error: {logs.printable(str(error))}", err=True)
        raise typer.Exit(_MISUSED) from None
    logs.configure(settings.log_level, settings.log_format)

    # Imported here, since the client's commands load this module on systems that have no SIGHUP.
    from tensorhold_server.process import stopping

    stopping.on_signals()

    from tensorhold_server.server import running

    try:
        dtypes.extended()  # Loading ml_dtypes at its first use would hold up every client.
        with running(settings) as server:
            for pool in server.store.memory.pools.values():
                pool.device.warm()
            stopping.wait()
    except TensorholdError as error:
        log.error("%s", error)
        raise typer.Exit(_MISUSED if isinstance(error, InvalidArgumentError) else _FAILED) from None
    log.info("stopped")


def _settings(context: typer.Context) -> Settings:
    sources = {name: context.get_parameter_source(name) for name in context.params}
    typed = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    options = {**context.params, **{name: os.environ.get(variable) for name, variable in SECRET_VARIABLES.items()}}
    for pair in CONTRADICTIONS:  # A flag overrules a contradictory variable, which a container image may have set.
        for winner, loser in (pair, pair[::-1]):
            if winner in typed and loser not in typed:
                options[loser] = None
    inherited = {name for name in options if name not in typed and os.environ.get(_variable_of(name))}
    return parse_settings(options, lambda name: (_variable_of if name in inherited else _flag_of)(name), saves=True)
