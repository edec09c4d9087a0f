"""A private server in a child process."""

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

from tensorhold._api.store import Store, connect
from tensorhold._common.errors import ERROR_OF, FailedPreconditionError, TensorholdError, UnavailableError

_servers: set["subprocess.Popen[bytes]"] = set()


def embedded(*, transport: Any = "auto", timeout: float | None = None, **options: Any) -> Store:
    """Start a server that lasts until the Store is closed or this process ends. Nothing is saved.

    The options are those of `tensorhold serve`, such as `device=`, `memory=` and `allow_kernels=`. The same
    user's other processes can connect to the Store's `address`.
    """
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
    assert server.stdin is not None
    assert server.stdout is not None
    try:
        server.stdin.write(json.dumps(options, default=str).encode() + b"\n")
        with server.stdout:
            answer = json.loads(server.stdout.readline() or "{}")
        if "address" not in answer:
            raise ERROR_OF.get(answer.get("status"), UnavailableError)(answer.get("error", "the server did not start"))
        store = connect(answer["address"], token=options.get("token"), timeout=timeout, transport=transport)
    except BaseException:
        with suppress(TensorholdError):
            _stop(server)
        raise
    store._connection.after_close = lambda: _stop(server)
    return store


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
