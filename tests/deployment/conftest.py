import shutil
import subprocess

import pytest

from tests import needs


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """Self-signed certificates, each its own authority."""
    needs.require(shutil.which("openssl"), "openssl")
    folder = tmp_path_factory.mktemp("pem")
    request = (
        "openssl req -x509 -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -addext subjectAltName=IP:127.0.0.1"
    )
    for name in ("server", "client", "stranger", "locked"):
        secret = "-passout pass:word" if name == "locked" else "-nodes"
        files = f"-subj /CN={name} -keyout {name}.key -out {name}.crt"
        subprocess.run(f"{request} {secret} {files}".split(), cwd=folder, check=True, capture_output=True)
    return folder
