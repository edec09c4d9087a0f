"""`--version`, `info`, `flush` and `health`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from tensorhold._api.words import token_limits
from tensorhold._cli import output
from tensorhold._cli.options import Json, Server
from tensorhold._common.errors import UnavailableError
from tensorhold._common.sizes import format_size
from tensorhold._common.version import VERSION
from tensorhold._transport.dial import Endpoint, make_endpoint

_HEALTH_SECONDS = 5.0
_TRANSPORTS = {"local": "the local socket", "tcp": "the data port", "grpc": "gRPC"}
_AMOUNTS = ("used", "limit", "held", "mirrored", "pinned")


def _print_version(asked: bool) -> None:
    if asked:
        print("tensorhold", VERSION)
        raise typer.Exit


def version_option(
    version: Annotated[
        bool,
        typer.Option("--version", "-V", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    pass


def info(server: Server, as_json: Json = False) -> None:
    """Describe the server and its devices' memory."""
    with server.connect() as store:
        state, address, transport = store.info(), store.address, store.transport
    if as_json:
        output.print_json({**asdict(state), "transport": transport, "transport_reason": transport.reason})
        return
    output.facts(
        [
            ("server", f"{address}, through {_TRANSPORTS[transport]}"),
            ("why", transport.reason),
            ("runs", f"tensorhold {state.server_version}"),
            *([("token", f"{state.token.name}, which may {token_limits(state.token)}")] if state.token else []),
            ("data port", str(state.data_port or "none")),
            ("socket", state.socket),
            ("tensors", f"{state.tensors:,}"),
            ("version", str(state.version)),
            ("saved in", state.data_dir or "nothing is saved"),
            ("kernels", "allowed" if state.allow_kernels else "not allowed"),
        ]
    )
    output.say()
    rows = [
        [device.name, *(format_size(getattr(device, amount)) for amount in _AMOUNTS), device.description]
        for device in state.devices.values()
    ]
    output.table(["device", *_AMOUNTS, "description"], rows, _AMOUNTS, ["description", "mirrored", "pinned", "held"])


def flush(server: Server, as_json: Json = False) -> None:
    """Wait until every write so far is on disk."""
    with server.connect() as store:
        version = store.flush()
    output.answer(as_json, {"version": version}, f"Saved up to version {version}.")


def health(server: Server, as_json: Json = False) -> None:
    """Exit with 0 if the server is serving. It needs no token."""
    timeout = server.timeout or _HEALTH_SECONDS
    endpoint = make_endpoint(server.address, None, server.credentials(), timeout, server.transport)
    if endpoint.is_path or endpoint.transport == "local":
        server.connect().close()  # the local socket has no health service: to answer is to be serving
    elif (status := _grpc_health(endpoint, patient=server.timeout is not None)) != "SERVING":
        raise UnavailableError(f"the server at {endpoint.address} is {status}")
    output.answer(as_json, {"status": "SERVING"}, ("SERVING", "green"))


def _grpc_health(endpoint: Endpoint, *, patient: bool) -> str:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from tensorhold._transport.grpc.channel import credentials_of, open_channel

    with open_channel(endpoint.address, credentials_of(endpoint.tls)) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            response = stub.Check(health_pb2.HealthCheckRequest(), endpoint.timeout, wait_for_ready=patient)
        except grpc.RpcError as error:
            raise UnavailableError(f"no healthy server answers at {endpoint.address}: {error.details()}") from None
    names = {code: name for name, code in health_pb2.HealthCheckResponse.ServingStatus.items()}
    return names.get(response.status, f"in state {response.status}")
