"""`put` and `get`."""

import math
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tensorhold._api import words
from tensorhold._api.blocking.store import Store
from tensorhold._cli import output, signals, spellings
from tensorhold._cli.options import Device, Dtype, IfVersion, Json, Server, name_argument, option
from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.sizes import format_size
from tensorhold._common.tensor.index import parse_index, select
from tensorhold._drivers.blocking import run

if TYPE_CHECKING:
    from tensorhold._files.entries import Transfer

_MOST_PRINTED = 1 << 20  # values


def put(
    server: Server,
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH", help=".safetensors, its index, .npy, .npz, .binaryproto, image or folder."),
    ],
    name: Annotated[str | None, option("--name", "NAME", "For one tensor. By default it is the file's.")] = None,
    prefix: Annotated[str, option("--prefix", "PREFIX", "Goes before every name, as in model/.")] = "",
    variant: Annotated[str | None, option("--variant", "NAME", "Of a folder's checkpoint, such as fp16.")] = None,
    resize: Annotated[str | None, option("--resize", "SIZE", "Images: the shorter side, or HEIGHTxWIDTH.")] = None,
    crop: Annotated[str | None, option("--crop", "SIZE", "Then keep their middle: a side, or HEIGHTxWIDTH.")] = None,
    no_file_names: Annotated[bool, option("--no-file-names", None, "Store no NAME.files for a folder.")] = False,
    replace: Annotated[bool, option("--replace", None, "Also delete the prefix's other tensors.")] = False,
    layout: Annotated[str | None, option("--layout", "LAYOUT", "What the file's axes are, such as NHWC.")] = None,
    store_as: Annotated[str | None, option("--store-as", "LAYOUT", "Convert to this layout.")] = None,
    dtype: Dtype = None,
    device: Device = None,
    live: Annotated[bool, option("--live", None, "Make it writable in place by every process.")] = False,
    ttl: Annotated[float | None, option("--ttl", "SECONDS", "Delete it after this long.")] = None,
    no_persist: Annotated[bool, option("--no-persist", None, "Keep it only until the server stops.")] = False,
    metadata: Annotated[list[str] | None, option("--metadata", "KEY=TEXT", "Repeat it for more.")] = None,
    if_version: IfVersion = None,
    as_json: Json = False,
) -> None:
    """Load files into the store, in one commit."""
    from tensorhold._files.loading import load

    _allow_open_files(len(paths))
    with server.connect() as store, output.progress_bar() as progress:
        loading = load(
            store._connection,
            paths,
            prefix=prefix,
            name=name,
            variant=variant,
            resize=None if resize is None else spellings.parse_shape(resize),
            crop=None if crop is None else spellings.parse_shape(crop),
            file_names=not no_file_names,
            replace=replace,
            layout=layout,
            store_as=store_as,
            dtype=dtype,
            if_version=if_version,
            device=device,
            live=live,
            ttl=ttl,
            persist=not no_persist,
            metadata=spellings.parse_metadata(metadata or ()),
            progress=progress,
        )
        done = run(loading)
    _report("Stored", done, f"at version {done.version}", as_json)


def get(
    server: Server,
    name: Annotated[str, name_argument("A tensor; or a prefix that ends in /, or '' for all.")],
    path: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help=".safetensors, its index, .npy, .npz or .binaryproto. Without it, print."),
    ] = None,
    index: Annotated[str | None, option("--index", "INDEX", "Print only these elements, as in 0,:,2:5.")] = None,
    dtype: Dtype = None,
    max_shard_size: Annotated[str | None, option("--max-shard-size", "SIZE", "With an index. By default 5GiB.")] = None,
    if_version: IfVersion = None,
    as_json: Json = False,
) -> None:
    """Save tensors to a file, as they all were at one moment, or print one."""
    from tensorhold._files.saving import save

    is_prefix = not name or name.endswith("/")
    if path is None and is_prefix:
        raise InvalidArgumentError("a prefix is saved, and not printed: give a FILE, or list it with `tensorhold ls`")
    if path is not None and index is not None:
        raise InvalidArgumentError("--index is for printing, and a file gets the whole tensor")
    with server.connect() as store:
        if path is None:
            (output.print_json if as_json else output.print_values)(_read(store, name, index, dtype, if_version))
            return
        with signals.as_interrupts(), output.progress_bar() as progress:
            saving = save(
                store._connection,
                path,
                prefix=name if is_prefix else "",
                name=None if is_prefix else name,
                dtype=dtype,
                max_shard_size=max_shard_size,
                if_version=if_version,
                progress=progress,
            )
            done = run(saving)
    _report("Saved", done, f"to {path}", as_json)


def _allow_open_files(count: int) -> None:
    """A load keeps its files open, and `*.npy` may name more than a shell's usual limit."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))


def _read(store: Store, name: str, index: str | None, dtype: str | None, if_version: int | None) -> object:
    tensor, key = store[name], spellings.parse_index(index or "...")
    if (count := math.prod(select(tensor.shape, parse_index(key)).shape)) > _MOST_PRINTED:
        raise InvalidArgumentError(f"{count:,} values of {quote(name)} are too many to print: give a FILE, or --index")
    return tensor.read(key, dtype=dtype, if_version=if_version)


def _report(verb: str, done: "Transfer", where: str, as_json: bool) -> None:
    if as_json:
        output.print_json(done)
    else:
        what = done.names[0] if len(done.names) == 1 else words.counted(len(done.names), "tensor")
        output.say(f"{verb} ", (what, "cyan"), f" ({format_size(done.nbytes)}) {where}")
