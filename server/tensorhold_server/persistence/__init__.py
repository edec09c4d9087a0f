"""The data directory: restored at the start, and saved as the store changes. docs/persistence.md gives its format."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tensorhold_server.persistence.ceiling import Ceiling, read_ceiling
from tensorhold_server.persistence.directory import Directory
from tensorhold_server.persistence.restore import refusing, restore
from tensorhold_server.persistence.saver import Saver
from tensorhold_server.registry import Registry

__all__ = ["Saver", "persisted"]


@contextmanager
def persisted(path: Path, registry: Registry) -> Iterator[Saver]:
    """Lock the directory and fill an empty registry from it. On the way out, make the last save."""
    with refusing(path):
        directory = Directory(path)
    with closing(directory):
        with refusing(path):
            ledger = restore(directory, registry, read_ceiling(directory))
            directory.take_over(registry.version)  # the first change: all that could refuse has passed
            ceiling = Ceiling(directory, registry)
        with closing(ceiling), closing(Saver(directory, registry, ledger)) as saver:
            yield saver
