"""`tensorhold serve`. The server itself is imported only when it runs."""

import logging
import os
import sys
from typing import Annotated, Any

import typer

from tensorhold._common.errors import InvalidArgumentError, TensorholdError
from tensorhold._common.tensor import dtypes
from tensorhold_server.process import logs
from tensorhold_server.settings import CONTRADICTIONS, TOKEN_VARIABLE, Settings, parse_settings

log = logging.getLogger(__name__)

_FAILED, _MISUSED = 1, 2


def _flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable_of(name: str) -> str:
    return "TENSORHOLD_" + name.upper()


def _option(name: str, metavar: str, text: str, default: object = None) -> Any:
    shown = False if default is None else str(default)
    return typer.Option(_flag_of(name), envvar=_variable_of(name), metavar=metavar, help=text, show_default=shown)


def serve(
    context: typer.Context,
    listen: Annotated[str | None, _option("listen", "HOST:PORT", "Where gRPC listens.", Settings.listen)] = None,
    socket: Annotated[str | None, _option("socket", "PATH", "The local socket.", "in the runtime folder")] = None,
    socket_mode: Annotated[
        str | None, _option("socket_mode", "MODE", "Whoever can open the socket is trusted with every tensor.", 600)
    ] = None,
    device: Annotated[
        list[str] | None,
        _option("device", "NAME", "auto, cpu, cuda:N or opencl:N. Repeat it for more; the first is the default."),
    ] = None,
    memory: Annotated[
        str | None, _option("memory", "SIZE", "The quota of each device, such as 8GiB.", "what it can spare")
    ] = None,
    data_dir: Annotated[
        str | None, _option("data_dir", "DIR", "Where tensors are saved.", "~/.local/share/tensorhold/PORT")
    ] = None,
    no_persist: Annotated[bool, _option("no_persist", "", "Save nothing.")] = False,
    sync: Annotated[
        str | None,
        _option("sync", "WHEN", "always, or background to answer before the disk has it.", Settings.sync),
    ] = None,
    restore_to: Annotated[
        str | None, _option("restore_to", "DEVICE", "Where to load saved tensors whose device this server lacks.")
    ] = None,
    allow_kernels: Annotated[bool, _option("allow_kernels", "", "Let clients run their own code here.")] = False,
    kernel_timeout: Annotated[
        str | None, _option("kernel_timeout", "SECONDS", "How long a client's kernel may run.", Settings.kernel_timeout)
    ] = None,
    tls_cert: Annotated[str | None, _option("tls_cert", "FILE", "The server's certificate chain, in PEM.")] = None,
    tls_key: Annotated[str | None, _option("tls_key", "FILE", "Its private key, in PEM.")] = None,
    tls_client_ca: Annotated[
        str | None, _option("tls_client_ca", "FILE", "Admit only clients with a certificate from this authority.")
    ] = None,
    plaintext: Annotated[bool, _option("plaintext", "", "Listen beyond loopback without TLS.")] = False,
    no_auth: Annotated[bool, _option("no_auth", "", "Ask for no token.")] = False,
    metrics: Annotated[str | None, _option("metrics", "HOST:PORT", "Serve Prometheus metrics here.")] = None,
    lease: Annotated[
        str | None,
        _option("lease", "SECONDS", "How long a silent client keeps its owned values and transfers.", Settings.lease),
    ] = None,
    log_level: Annotated[
        str | None, _option("log_level", "LEVEL", "debug, info, warning or error.", Settings.log_level)
    ] = None,
    log_format: Annotated[str | None, _option("log_format", "FORMAT", "text or json.", Settings.log_format)] = None,
) -> None:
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

    from tensorhold_server.process import (
        stopping,  # not at the top: the client's commands also run where it cannot be imported
    )

    stopping.on_signals()

    from tensorhold_server.server import running

    try:
        dtypes.extended()  # importing them on first use would hold up every client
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
    options = {**context.params, "token": os.environ.get(TOKEN_VARIABLE)}
    for pair in CONTRADICTIONS:  # the command line overrules a variable, which an image may have set
        for winner, loser in (pair, pair[::-1]):
            if winner in typed and loser not in typed:
                options[loser] = None
    inherited = {name for name in options if name not in typed and os.environ.get(_variable_of(name))}
    return parse_settings(options, lambda name: (_variable_of if name in inherited else _flag_of)(name), saves=True)
