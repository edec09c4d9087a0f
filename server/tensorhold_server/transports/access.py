"""Who can reach a port: the address to listen on, and whether that needs TLS."""

import errno
import ipaddress
import socket
from typing import NamedTuple

from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.protocol import addresses
from tensorhold_server.settings import Settings

_OBSTACLES: dict[int | None, str] = {
    errno.EADDRINUSE: "another server or program is using it. Stop that one, or choose another port with {option}",
    errno.EADDRNOTAVAIL: "it is not one of this host's addresses",
    errno.EACCES: "this user may not use a port below 1024",
}


class Port(NamedTuple):
    ip: str
    number: int

    def __str__(self) -> str:
        return addresses.join_address(self.ip, self.number)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.ip else socket.AF_INET

    def from_this_host(self) -> "Port":
        return self._replace(ip="127.0.0.1") if ipaddress.ip_address(self.ip).is_unspecified else self

    def obstacle(self, option: str = "--listen") -> str:
        """Why the port cannot be bound. gRPC does not say, so this tries to bind it."""
        try:
            socket.create_server(self, family=self.family).close()
        except OSError as error:
            return _OBSTACLES[error.errno].format(option=option) if error.errno in _OBSTACLES else str(error)
        return "gRPC could not bind it, or does not accept the certificate's type of key"


def permitted_port(address: str, settings: Settings) -> Port:
    """Resolve an address to one IP address, IPv4 if there is one. Beyond loopback it needs TLS or `--plaintext`."""
    host, number = addresses.split_address(address)
    try:
        port = Port(min(addresses.resolve(host), key=lambda ip: ":" in ip), number)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"cannot listen on {quote(host)}: {error}") from None
    if not (port.is_loopback or settings.tls_cert or settings.plaintext):
        raise InvalidArgumentError(
            f"cannot listen on {port}: beyond loopback, others could read the traffic. Give --tls-cert and "
            "--tls-key, or --plaintext on a network that you trust"
        )
    return port
