"""The server's TLS files. They are read for each new connection, so renewed ones need no restart."""

import hashlib
import logging
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import grpc

from tensorhold._common.errors import InvalidArgumentError
from tensorhold._common.system import libc

log = logging.getLogger(__name__)


class Certificate(NamedTuple):
    """Files that belong together, in each form that a listener needs."""

    chain: bytes
    key: bytes
    client_authority: bytes | None
    context: ssl.SSLContext  # it asks for no client certificate, since a ticket shows that gRPC has checked one
    sha256: bytes  # of the chain's first certificate, in DER form

    def for_grpc(self) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(self.key, self.chain)], self.client_authority)


class Certificates:
    def __init__(self, cert: Path, key: Path, client_authority: Path | None) -> None:
        self._paths = {"--tls-cert": cert, "--tls-key": key}
        if client_authority:
            self._paths["--tls-client-ca"] = client_authority
        self._lock, self._complaint = threading.Lock(), ""
        self._contents = self._read()
        self._current = self._load(self._contents)

    def current(self) -> Certificate:
        """The files as they are. While they are missing, half written or mismatched, it is the last that were sound."""
        with self._lock:
            try:
                if (contents := self._read()) != self._contents:
                    self._current, self._contents = self._load(contents), contents
                    log.info("renewed the TLS certificate", extra={"sha256": self._current.sha256.hex()})
                self._complaint = ""
            except (InvalidArgumentError, OSError) as error:
                if self._complaint != str(error):
                    self._complaint = str(error)
                    log.warning("keeping the TLS certificate in use: %s", error)
            return self._current

    def server_credentials(self) -> grpc.ServerCredentials:
        served = self.current()

        def renewed() -> Any:
            """gRPC asks before each handshake. None means no change."""
            nonlocal served
            before, served = served, self.current()
            return None if served is before else served.for_grpc()

        return grpc.dynamic_ssl_server_credentials(served.for_grpc(), renewed, served.client_authority is not None)

    def client_credentials(self, authority: bytes | None) -> grpc.ChannelCredentials:
        """For a call to a server that is set up as this one is."""
        own = self.current()
        return grpc.ssl_channel_credentials(authority, *((own.key, own.chain) if own.client_authority else ()))

    def _read(self) -> dict[str, bytes]:
        contents = {}
        for option, path in self._paths.items():
            try:
                contents[option] = path.read_bytes()
            except OSError as error:
                raise InvalidArgumentError(f"cannot read {path} for {option}: {error.strerror}") from None
        return contents

    def _load(self, contents: dict[str, bytes]) -> Certificate:
        """gRPC would report any bad file as a failure to bind, so OpenSSL reads each one first."""

        def refuse_password() -> NoReturn:
            raise self._refusal("--tls-key", "it is encrypted. `openssl pkey` decrypts it")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
        with ExitStack() as stack:
            files = {option: stack.enter_context(_as_file(pem)) for option, pem in contents.items()}
            with self._checked("--tls-cert", "certificate"):
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(files["--tls-cert"])
            with self._checked("--tls-key", "private key"):
                context.load_cert_chain(files["--tls-cert"], files["--tls-key"], refuse_password)
            if authority := files.get("--tls-client-ca"):
                with self._checked("--tls-client-ca", "certificate"):
                    context.load_verify_locations(authority)
        text = (chain := contents["--tls-cert"]).decode(errors="replace")
        first = ssl.PEM_HEADER + text.partition(ssl.PEM_HEADER)[2].partition(ssl.PEM_FOOTER)[0] + ssl.PEM_FOOTER
        digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(first)).digest()
        return Certificate(chain, contents["--tls-key"], contents.get("--tls-client-ca"), context, digest)

    @contextmanager
    def _checked(self, option: str, content: str) -> Iterator[None]:
        try:
            yield
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                cause = "it is not the key of the first certificate in --tls-cert"
            else:
                cause = f"it holds no usable {content} in PEM form ({error.reason or error.library})"
            raise self._refusal(option, cause) from None

    def _refusal(self, option: str, cause: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"cannot use {self._paths[option]} for {option}: {cause}")


def renewable(path: Path | None) -> Callable[[], bytes | None]:
    """Reads a file that must be there now. Later, while it is missing or empty, it gives what that last held."""
    contents = path.read_bytes() if path else None

    def read() -> bytes | None:
        nonlocal contents
        with suppress(OSError):
            contents = (path.read_bytes() if path else None) or contents
        return contents

    return read


@contextmanager
def _as_file(contents: bytes) -> Iterator[str]:
    """OpenSSL takes only paths, and the user's own files may change between one reading and the next."""
    with open(libc.memfd("pem"), "wb", buffering=0) as file:
        file.write(contents)
        yield f"/proc/self/fd/{file.fileno()}"
