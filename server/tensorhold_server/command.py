"""`tensorhold serve`. The server itself is imported only when it runs."""

import signal
import threading
from typing import Annotated

import typer

from tensorhold._shared.sizes import parse_size
from tensorhold_server.settings import Settings


def serve(
    listen: str = "127.0.0.1:7420",
    device: Annotated[list[str] | None, typer.Option()] = None,
    memory: str | None = None,
    no_persist: Annotated[bool, typer.Option("--no-persist")] = False,
    lease: float = 30.0,
) -> None:
    """Run the server."""
    from tensorhold_server.server import running

    settings = Settings(
        listen=listen, devices=device or ["auto"], memory=parse_size(memory) if memory else None, lease=lease
    )
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with running(settings):
        stop.wait()
