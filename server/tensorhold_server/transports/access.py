"""Who can reach a port: the address to listen on, and TLS."""

import errno
import ipaddress
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc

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


def tls_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    """gRPC would report any bad file as a failure to bind, so OpenSSL reads each one first."""
    cert, key, authority = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if cert is None or key is None:
        return None
    checker = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def refuse_password() -> NoReturn:
        raise InvalidArgumentError(f"cannot use {key} for --tls-key: it is encrypted. `openssl pkey` decrypts it")

    with _checked("--tls-cert", cert, "certificate"):
        chain = cert.read_bytes()
        checker.load_verify_locations(cert)
    with _checked("--tls-key", key, "private key"):
        secret = key.read_bytes()
        checker.load_cert_chain(cert, key, refuse_password)
    roots = None
    if authority:
        with _checked("--tls-client-ca", authority, "certificate"):
            roots = authority.read_bytes()
            checker.load_verify_locations(authority)
    return grpc.ssl_server_credentials([(secret, chain)], roots, require_client_auth=roots is not None)


@contextmanager
def _checked(option: str, path: Path, content: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            cause = "it is not the key of the first certificate in --tls-cert"
        else:
            cause = f"it holds no usable {content} in PEM form ({error.reason or error.library})"
        raise InvalidArgumentError(f"cannot use {path} for {option}: {cause}") from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path} for {option}: {error.strerror}") from None
