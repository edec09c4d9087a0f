"""A private server in a child process."""

import atexit
import json
import math
import os
import subprocess
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from tensorhold._api.store import TransportName, open_connection
from tensorhold._common.errors import ERROR_OF, FailedPreconditionError, TensorholdError, UnavailableError
from tensorhold._drivers.effects import Offload, offload
from tensorhold._transport.connection import Connection
from tensorhold._transport.dial import DISCOVERED_TOKEN

_servers: set["subprocess.Popen[bytes]"] = set()


async def start_embedded(transport: TransportName, timeout: float | None, options: dict[str, Any]) -> Connection:
    """A connection to a new server, which stops when that is closed or this process ends."""
    if sys.platform != "linux":
        raise FailedPreconditionError("the server needs Linux: run it there, or in a container, and connect to it")
    server = subprocess.Popen(
        [sys.executable, "-P", "-m", "tensorhold_server.embedded"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,  # Ctrl-C is for the parent, which may well carry on
    )
    _servers.add(server)
    try:
        address = await Offload(partial(_configure, server, options), server.terminate)
        connection = await open_connection(address, options.get("token") or DISCOVERED_TOKEN, None, timeout, transport)
    except BaseException:
        with suppress(TensorholdError):
            _stop(server)
        raise
    connection.after_close = partial(offload, math.inf, _stop, server)
    return connection


def _configure(server: "subprocess.Popen[bytes]", options: dict[str, Any]) -> str:
    """Returns its address, once it is serving."""
    assert server.stdin is not None
    assert server.stdout is not None
    server.stdin.write(json.dumps(options, default=str).encode() + b"\n")
    with server.stdout:
        answer = json.loads(server.stdout.readline() or "{}")
    if "address" not in answer:
        raise ERROR_OF.get(answer.get("status"), UnavailableError)(answer.get("error", "the server did not start"))
    return str(answer["address"])


def _stop(server: "subprocess.Popen[bytes]") -> None:
    if server in _servers:
        assert server.stdin is not None
        server.stdin.close()
        _servers.discard(server)
        if server.wait() > 0:
            raise TensorholdError("the embedded server did not stop cleanly: it has written why to standard error")


@atexit.register
def _stop_all() -> None:
    for server in list(_servers):
        _stop(server)


def _disown_all() -> None:
    """A forked child neither stops its parent's servers nor keeps them alive."""
    while _servers:
        server = _servers.pop()
        assert server.stdin is not None
        server.stdin.close()
        server.returncode = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
