"""`tensorhold backup` and `restore`. They are clients, but need the data directory's code, and so Linux."""

import sys
import warnings
from typing import Annotated

import typer

from tensorhold._cli import cp, output, signals
from tensorhold._cli.options import Json, Server, option
from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, attempt, quote
from tensorhold._files.paths import as_path

Prefix = Annotated[str, option("--prefix", "PREFIX", "Only names that start with this.")]


def backup(
    server: Server,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty directory.", show_default=False)],
    prefix: Prefix = "",
    as_json: Json = False,
) -> None:
    """Save one moment of the server as a data directory."""
    _require_linux()
    from tensorhold_server.persistence.backup import new_directory, write_checkpoint

    with (
        signals.as_interrupts(),
        attempt("back up to", folder),
        server.connect() as store,
        new_directory(as_path(folder)) as directory,
        cp.downloading(store, prefix, "--prefix", transient=False) as moment,
    ):
        write_checkpoint(directory, moment)
    cp.report("Saved", moment, moment.version, f"to {folder}", "since a restart would not keep them", as_json)


def restore(
    server: Server,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A backup, or a stopped server's data directory.")],
    prefix: Prefix = "",
    skip_damaged: Annotated[bool, option("--skip-damaged", None, "Load what is sound, and name what is not.")] = False,
    device: cp.ToDevice = None,
    as_json: Json = False,
) -> None:
    """Load a data directory into the server, replacing tensors of the same names."""
    _require_linux()
    from tensorhold._calls import verbatim
    from tensorhold_server.persistence.offline import read_directory
    from tensorhold_server.service import redo

    with attempt("restore", folder), server.connect() as store, read_directory(as_path(folder), redo) as contents:
        with output.progress_bar() as progress:
            moment, damage = contents.checked(prefix, progress)
        if damage and not skip_damaged:
            raise InvalidArgumentError(
                f"{damage[0]}. Nothing was changed. With --skip-damaged, the {len(moment.tensors):,} sound tensors "
                "are restored"
            )
        for cause in damage:
            warnings.warn(cause, stacklevel=1)
        if not moment.tensors and (prefix or damage):
            raise NotFoundError("it has no sound tensor" + f" whose name starts with {quote(prefix)}" * bool(prefix))
        with cp.showing_progress(moment):
            version = verbatim.upload(store._connection, moment.tensors, device)
    cp.report("Restored", moment, version, f"from {folder}", "since they are damaged", as_json)


def _require_linux() -> None:
    if sys.platform != "linux":
        raise FailedPreconditionError("data directories need Linux: run this there, or in a container")
