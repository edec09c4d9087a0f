"""`ui`: a read-only web page. It is an ordinary client in a process of its own, so the server gains no surface."""

import ipaddress
import os
import secrets
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from tensorhold._cli.options import Server, option
from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, quote
from tensorhold._common.protocol import addresses

_ANSWER_SECONDS = 5.0  # for a small call, after which the page says that the server does not answer


def ui(
    server: Server,
    listen: Annotated[
        str, option("--listen", "HOST:PORT", "Where the page is served, on loopback. By default a free port.")
    ] = "127.0.0.1:0",
) -> None:
    """Serve a read-only web page about the store, and print its URL."""
    try:
        from tensorhold._cli.ui.site import Site
        from tensorhold._cli.ui.web_server import serve
    except ModuleNotFoundError as error:
        raise FailedPreconditionError(f"the web page needs {error.name}: pip install 'tensorhold[ui]'") from None

    with (
        _loopback_listener(listen) as listener,
        server.connect() as store,
        replace(server, timeout=server.timeout or _ANSWER_SECONDS).connect() as prompt_store,
        suppress(KeyboardInterrupt),
    ):
        ip, port = listener.getsockname()[:2]
        site = Site(store, prompt_store, ip, token := secrets.token_urlsafe(32))
        print(f"http://{addresses.join_address(ip, port)}/?token={token}", flush=True)
        print("Whoever has that URL can read the tensors that you can. Ctrl-C stops the page.", file=sys.stderr)
        serve(site.app, listener)


def _loopback_listener(address: str) -> socket.socket:
    text = address.strip()
    host, port = addresses.split_address(f":{text}" if text.isdecimal() else text)
    try:
        ip = min(addresses.resolve(host), key=lambda ip: ":" in ip)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot listen on {quote(host)}: {error}") from None
    if not ipaddress.ip_address(ip).is_loopback:
        raise InvalidArgumentError(
            f"cannot listen on {quote(host)}: the page has no TLS, so it stays on loopback. To see it from another "
            "host, run `tensorhold ui --address HOST:PORT` there, or forward its port with `ssh -L`"
        )
    try:
        return socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)
    except OSError as error:
        cause = f"{os.strerror(error.errno or 0)}. Choose another port with --listen"
        raise FailedPreconditionError(f"cannot listen on {addresses.join_address(ip, port)}: {cause}") from None
