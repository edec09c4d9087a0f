"""Network addresses, as people write them."""

import re
import socket

from tensorhold._common.errors import InvalidArgumentError, quote

DEFAULT_PORT = 7420


def split_address(address: str, default_port: int = DEFAULT_PORT) -> tuple[str, int]:
    """Read `host:port`, `[::1]:port`, a bare host or a bare `:port`."""
    match = re.fullmatch(r"(?:\[([^\]\s]+)\]|([^:\[\]\s/]*))(?::([0-9]{1,5}))?", address.strip())
    if not match or not match[0].isprintable() or int(match[3] or 0) > 65535:
        raise InvalidArgumentError(f"{quote(address)} is not an address: write host:port, or [::1]:port")
    return match[1] or match[2] or "localhost", int(match[3] or default_port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def resolve(host: str) -> list[str]:
    return list(dict.fromkeys(str(found[4][0]) for found in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)))
