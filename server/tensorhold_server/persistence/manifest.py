"""The manifest: which data files make up the checkpoint, and where the log goes on from it."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from tensorhold._common.errors import FailedPreconditionError
from tensorhold_server.store.deletions import SavedDeletions

FORMAT = 2
MANIFEST = "manifest.json"
DATA_FILE = re.compile(r"tensorhold-[0-9a-f]{16}\.safetensors")


class DamageError(Exception):
    """A file is not as it was written."""

    def __init__(self, file: str, how: str) -> None:
        super().__init__(f"{file} {how}")


class Listing(NamedTuple):
    name: str
    size: int
    checksum: str
    header_checksum: str  # so that a header can be trusted before the rest is read
    superseded: Sequence[str]  # the names whose records in this file no longer count
    live: bool = False  # its array is a live tensor's own memory, so it changes under its checksum


class Manifest(NamedTuple):
    version: int
    files: Sequence[Listing]
    log: int | None = None  # the number of its first file; format 1 has none
    deletions: SavedDeletions | None = None


def new_file_name() -> str:
    """Never the same twice, so that a backup can go by names."""
    return f"tensorhold-{secrets.token_hex(8)}.safetensors"


def encode(manifest: Manifest) -> bytes:
    files = [file._asdict() for file in manifest.files]
    body = {"tensorhold_format": FORMAT, **manifest._asdict(), "files": files}
    body["log"] = None if manifest.log is None else f"{manifest.log:016x}"
    return json.dumps({**body, "checksum": _checksum(body)}, indent=1).encode() + b"\n"


def decode(text: bytes) -> Manifest:
    try:
        body = json.loads(text)
        if type(found := body["tensorhold_format"]) is int and found > FORMAT:
            raise FailedPreconditionError(
                f"it is in format {found}, and this tensorhold reads up to format {FORMAT}. "
                "Upgrade tensorhold, or give another --data-dir"
            )
        if body.pop("checksum") != _checksum(body):
            raise DamageError(MANIFEST, "does not match its checksum")
        files, log = [Listing(**file) for file in body["files"]], body.get("log")
        manifest = Manifest(body["version"], files, log and int(log, 16), body.get("deletions"))
        if not all(DATA_FILE.fullmatch(file.name) for file in manifest.files):
            raise DamageError(MANIFEST, "lists a file that is not a data file")
    except (ValueError, TypeError, KeyError, RecursionError):
        raise DamageError(MANIFEST, "is damaged, or is another program's") from None
    return manifest


def _checksum(body: object) -> str:
    return xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
