"""Discovery files: how a user's clients find the socket and the token of that user's server at an address.

A server keeps its file locked, and only while it holds the address. So a locked file belongs to the very
server at that address, and not to whatever else (an SSH tunnel, say) may listen there later.
"""

import json
import os
import stat
import sys
from pathlib import Path
from typing import NamedTuple

from tensorhold._common.errors import FailedPreconditionError, quote
from tensorhold._common.protocol.addresses import resolve, split_address

FURTHER_TOKEN_MARK = "thscoped_"
"""How a token from `token create` starts. A client that is given one stays off the local socket, unless asked."""


class DiscoveryFile(NamedTuple):
    address: str  # numeric, so that the token goes to no other listener that a name may also stand for
    socket: str
    token: str | None  # only one that the server made itself


def runtime_dir(*, create: bool = False) -> Path:
    """A folder that only this user can enter."""
    if chosen := os.environ.get("TENSORHOLD_RUNTIME_DIR"):
        folder = Path(chosen).absolute()
    elif os.access(session := os.environ.get("XDG_RUNTIME_DIR", ""), os.W_OK):
        folder = Path(session, "tensorhold")
    else:
        import tempfile  # which is too slow for `import tensorhold`

        folder = Path(tempfile.gettempdir(), f"tensorhold-{os.geteuid()}")
    if create:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise FailedPreconditionError(
            f"{quote(str(folder))} is not a folder that belongs to this user alone (mode 700). "
            "Remove it, or name another in TENSORHOLD_RUNTIME_DIR"
        )
    return folder


def stem(ip: str, port: int) -> str:
    """What a server's files are named for. Each network namespace has a loopback of its own."""
    return f"{ip}-{port}-{os.stat('/proc/self/ns/net').st_ino:x}"


def loopback_id() -> str:
    """The same in two processes only if 127.0.0.1 means the same to both."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


def find_server(address: str) -> DiscoveryFile | None:
    if sys.platform != "linux":
        return None
    from tensorhold._common.system import locks

    host, port = split_address(address)
    try:
        folder, ips = runtime_dir(), resolve(host)
    except (OSError, UnicodeError, FailedPreconditionError):
        return None
    for ip in ips:
        try:
            with open(folder / f"{stem(ip, port)}.card", "rb") as file:
                if locks.is_held(file.fileno()):
                    fields = json.load(file)  # a newer server may write more
                    return DiscoveryFile(*(fields[name] for name in DiscoveryFile._fields))
        except FileNotFoundError:
            continue
    return None
