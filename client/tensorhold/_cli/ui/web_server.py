"""The process's web server."""

import os
import socket

import uvicorn
from starlette.types import ASGIApp


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM, which ends the process."""
    _WebServer(uvicorn.Config(app, log_level="error", access_log=False, ws="none")).run([listener])


class _WebServer(uvicorn.Server):
    def handle_exit(self, sig: int, frame: object) -> None:
        """An orderly exit would wait for calls that may never be answered. They only read, so nothing is lost."""
        os._exit(0)
