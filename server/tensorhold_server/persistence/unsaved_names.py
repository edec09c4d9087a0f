"""The names that have had unsaved values, so that a restart after a crash can advance their groups' versions.

They are noted in a small file that is overwritten in place, which takes no free space. That outlasts a killed server
with no sync. A power cut may lose some of it, so the file also says which boot of the machine wrote it. If that was an
earlier boot, or the file is torn, any name may have been lost.
"""

import json
import os
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from tensorhold_server.persistence.directory import UNSAVED_NAMES, Directory, write_all
from tensorhold_server.persistence.records import to_json
from tensorhold_server.store.name_cover import EVERY_NAME, MOST_CHARACTERS, NameCover

_FILE_BYTES = 16 * MOST_CHARACTERS  # for two covers, at up to six bytes of JSON for a character
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def read_lost_names(directory: Directory, checkpoint_version: int) -> NameCover:
    """The names that may have gone with earlier servers, and that the checkpoint does not know of."""
    try:
        with directory.open(UNSAVED_NAMES) as file:
            checksum, _, text = file.readline(_FILE_BYTES).rstrip(b"\n").partition(b" ")
    except FileNotFoundError:
        return NameCover()
    if checksum != xxh3_64_hexdigest(text).encode():
        return EVERY_NAME
    fields = json.loads(text)
    lost = NameCover().union(**fields["unsaved"])
    if not lost.is_empty and (fields["boot"] is None or fields["boot"] != _boot_id()):
        return EVERY_NAME
    return lost.union(**fields["lost"]) if checkpoint_version < fields["lost_at"] else lost


class UnsavedNames:
    def __init__(self, directory: Directory, lost: NameCover, version: int) -> None:
        """The `lost` names were counted as deleted at this `version`. The file keeps them until a checkpoint does."""
        self.cover = NameCover()  # It changes only once the file has.
        self._lock = threading.Lock()
        self._fields: dict[str, Any] = {"boot": _boot_id(), "lost": _as_json(lost), "lost_at": version}
        self._file = open(directory.descriptor(UNSAVED_NAMES, os.O_WRONLY | os.O_CREAT), "wb", 0)  # noqa: SIM115
        with suppress(OSError):  # A full disk must not refuse the start. A write that fails is dealt with then.
            os.posix_fallocate(self._file.fileno(), 0, _FILE_BYTES)
        self._write(self.cover, sync=True)

    def add(self, names: Collection[str]) -> None:
        """Call it before committing unsaved values under these names."""
        with self._lock:
            # The first is synced, so that the groups of a store with no unsaved names need not advance at a power cut.
            self._write(self.cover.union(names), sync=self.cover.is_empty)

    def close(self, *, forget: bool) -> None:
        """Pass `forget` if a checkpoint knows that all of the names have gone."""
        with self._lock, self._file:
            if forget and not self.cover.is_empty:
                self._write(NameCover(), sync=True)

    def _write(self, cover: NameCover, *, sync: bool) -> None:
        if self._file.closed:
            return
        text = to_json({**self._fields, "unsaved": _as_json(cover)}).encode()
        try:
            write_all(self._file.fileno(), b"%s %s\n" % (xxh3_64_hexdigest(text).encode(), text), 0)
            if sync:
                os.fdatasync(self._file.fileno())
        except OSError:  # Unsaved writes go on working, and an empty file stands for every name.
            cover = EVERY_NAME
            with suppress(OSError):
                os.ftruncate(self._file.fileno(), 0)
        self.cover = cover


def _as_json(cover: NameCover) -> dict[str, list[str]]:
    return {"names": [*cover.names], "prefixes": [*cover.prefixes]}


def _boot_id() -> str | None:
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return None
