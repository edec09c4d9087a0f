"""A certificate authority of a test's own."""

import subprocess
from typing import NamedTuple


class Identity(NamedTuple):
    certificate: str
    key: str


class Authority:
    def __init__(self, folder, name="authority"):
        self._folder = folder
        self.certificate, self._key = self._make(name, "-addext", "keyUsage=keyCertSign")

    def issue(self, name, *ips):
        """A certificate for a server at those addresses, which also serves a client."""
        extensions = ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
        extensions += ["subjectAltName=" + ",".join([f"DNS:{name}", *(f"IP:{ip}" for ip in ips)])]
        options = [word for extension in extensions for word in ("-addext", extension)]
        return self._make(name, "-CA", self.certificate, "-CAkey", self._key, *options)

    def _make(self, name, *options):
        made = Identity(str(self._folder / f"{name}.crt"), str(self._folder / f"{name}.key"))
        request = f"openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name}"
        files = ["-out", made.certificate, "-keyout", made.key]
        subprocess.run([*request.split(), *files, *options], check=True, capture_output=True)
        return made
