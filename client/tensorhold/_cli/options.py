"""The options that commands share: above all, how to reach the server."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from tensorhold._api.blocking.store import Store, connect
from tensorhold._common.errors import InvalidArgumentError, TensorholdError, UnavailableError
from tensorhold._files.paths import as_path

_SHELL_SAFE = re.compile(r"[\w./+=@-]+")


def variable_option(flag: str, metavar: str | None, text: str, *, panel: str, variable: bool = True) -> Any:
    """`--tls-ca` may also be given as TENSORHOLD_TLS_CA."""
    envvar = "TENSORHOLD" + flag[1:].upper().replace("-", "_") if variable else None
    return typer.Option(flag, envvar=envvar, metavar=metavar, help=text, rich_help_panel=panel)


_option = functools.partial(variable_option, panel="Connection")

Address = Annotated[
    str | None, _option("--address", "HOST:PORT", "Or the path of a local socket. By default localhost:7420.")
]


@dataclass(frozen=True)
class Server:
    """Each field is an option of every command that talks to a server."""

    address: Address = None
    token: Annotated[  # `connect` reads the variable, and chooses between it and the token of the user's own server
        str | None, _option("--token", "TOKEN", "Prefer $TENSORHOLD_TOKEN, which `ps` does not show.", variable=False)
    ] = None
    tls: Annotated[bool, _option("--tls", None, "Use TLS, trusting the usual authorities.")] = False
    tls_ca: Annotated[str | None, _option("--tls-ca", "FILE", "Use TLS, trusting this authority.")] = None
    tls_client_cert: Annotated[str | None, _option("--tls-client-cert", "FILE", "For mutual TLS.")] = None
    tls_client_key: Annotated[str | None, _option("--tls-client-key", "FILE", "Its private key.")] = None
    timeout: Annotated[float | None, _option("--timeout", "SECONDS", "For each call, and for a server to come up.")] = (
        None
    )
    transport: Annotated[str, _option("--transport", "KIND", "auto, local, tcp or grpc.")] = "auto"

    def connect(self, flag: str = "--address") -> Store:
        """`flag` is the option that gave the address."""
        transport: Any = self.transport
        try:
            return connect(
                self.address, token=self.token, tls=self.credentials(), timeout=self.timeout, transport=transport
            )
        except UnavailableError as error:
            raise UnavailableError(f"{error}. Start one with `tensorhold serve`, or check {flag}") from None

    def credentials(self) -> Any:
        files = self.tls_ca, self.tls_client_key, self.tls_client_cert
        if not any(files):
            return self.tls
        if bool(self.tls_client_cert) != bool(self.tls_client_key):
            raise InvalidArgumentError("--tls-client-cert and --tls-client-key go together")
        import grpc

        return grpc.ssl_channel_credentials(*(as_path(file).read_bytes() if file else None for file in files))


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `Server` in place of its first parameter."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        command(Server(**{field.name: arguments.pop(field.name) for field in fields(Server)}), **arguments)

    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [*own, *inspect.signature(Server).parameters.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _complete_name(ctx: typer.Context, incomplete: str) -> list[str]:
    """Up to the next slash. Some shells evaluate what they are offered, so unusual names are not."""
    given = {field.name: value for field in fields(Server) if (value := ctx.params.get(field.name)) is not None}
    try:
        with Server(**given).connect() as store:
            rests = [info.name[len(incomplete) :] for info in store.list(incomplete)]
    except (TensorholdError, OSError):
        return []
    offers = {incomplete + "".join(rest.partition("/")[:2]) for rest in rests}
    return sorted(filter(_SHELL_SAFE.fullmatch, offers))


def name_argument(text: str, metavar: str = "NAME") -> Any:
    return typer.Argument(metavar=metavar, help=text, autocompletion=_complete_name, show_default=False)


def option(flag: str, metavar: str | None, text: str, *others: str) -> Any:
    return typer.Option(flag, *others, metavar=metavar, help=text, show_default=False)


Name = Annotated[str, name_argument("The tensor.")]
Prefix = Annotated[str, name_argument("Only names that start with this.", "PREFIX")]
Json = Annotated[bool, option("--json", None, "Print JSON, for scripts.")]
Dtype = Annotated[str | None, option("--dtype", "DTYPE", "Cast to this type, such as float32 or bfloat16.")]
Device = Annotated[str | None, option("--device", "NAME", "Where to keep it: cpu, cuda:N or opencl:N.")]
IfVersion = Annotated[int | None, option("--if-version", "N", "Fail unless it is at this version (0: absent).")]
