"""Seeing each call that changes or syncs a data directory, just before it happens."""

import os
from pathlib import Path


def intercept(folder, before, assign=setattr):
    """`before(operation, file)` may raise or block. The file is "" for the directory itself."""

    def of_descriptor(fd, *_):
        return os.readlink(f"/proc/self/fd/{fd}")

    def of_name(name, *_, dir_fd=None, src_dir_fd=None, dst_dir_fd=None):
        return (dir_fd or src_dir_fd) and f"{of_descriptor(dir_fd or src_dir_fd)}/{name}"

    def if_creating(name, flags, *_, **options):
        return flags & os.O_CREAT and of_name(name, **options)

    def wrap(function, operation, locate):
        real = getattr(os, function)

        def wrapped(*arguments, **options):
            if (path := locate(*arguments, **options)) and Path(path).is_relative_to(folder):
                before(operation, "" if Path(path) == folder else Path(path).name)
            return real(*arguments, **options)

        assign(os, function, wrapped)

    wrap("open", "create", if_creating)
    wrap("posix_fallocate", "allocate", of_descriptor)
    wrap("pwrite", "write", of_descriptor)
    wrap("ftruncate", "truncate", of_descriptor)
    wrap("fsync", "sync", of_descriptor)
    wrap("fdatasync", "sync", of_descriptor)
    wrap("replace", "rename", of_name)
    wrap("unlink", "delete", of_name)


def kind_of(file):
    """One of "log", "data", "manifest", "reserve", "version", "unsaved" and "directory"."""
    kinds = {".log": "log", ".safetensors": "data"} | {
        kind: kind for kind in ("manifest", "reserve", "version", "unsaved")
    }
    return next((kind for part, kind in kinds.items() if part in file), "directory")
