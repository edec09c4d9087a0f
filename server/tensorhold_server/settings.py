"""Everything that an operator can choose, and how to read it as people write it.

Each field of `Settings` is one option. Its flag, its environment variable and its keyword for `tensorhold.embedded`
all come from there.
"""

# ruff: noqa: RUF009 (`_option` returns a dataclass field)

import importlib.util
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.protocol import addresses
from tensorhold._common.protocol.messages import check_release_prefix
from tensorhold._common.sizes import parse_size
from tensorhold._common.tensor.devices import canonical_name

TOKEN_VARIABLE = "TENSORHOLD_TOKEN"
# These options have no flag, since other users can read a process's arguments.
SECRET_VARIABLES = {"token": TOKEN_VARIABLE, "etcd_password": "TENSORHOLD_ETCD_PASSWORD"}

CONTRADICTIONS = (
    ("data_dir", "no_persist"),
    ("tls_cert", "plaintext"),
    ("tls_key", "plaintext"),
    ("tls_client_ca", "plaintext"),
    ("token", "no_auth"),
    ("data_port", "no_data_port"),
)
_NEEDS = (
    ("tls_cert", "tls_key"),
    ("tls_key", "tls_cert"),
    ("tls_client_ca", "tls_cert"),
    ("cluster_ca", "tls_cert"),
    ("etcd_cert", "etcd_key"),
    ("etcd_key", "etcd_cert"),
    ("follow", "cluster"),
)
_ETCD_PORT = 2379


class EtcdUrl(NamedTuple):
    addresses: tuple[str, ...]
    name: str  # of the cluster, so that several can share an etcd
    user: str
    tls: bool


def _address(value: Any) -> str:
    text = str(value).strip()
    return addresses.join_address(*addresses.split_address(f":{text}" if text.isdecimal() else text))


def _advertised(value: Any) -> str:
    """With port 0 if it names none, which stands for the one that the server listens on."""
    return addresses.join_address(*addresses.split_address(str(value), 0))


def _host_name(value: Any) -> str:
    if not re.fullmatch(r"[\w.:-]{1,253}", text := str(value).strip(), re.ASCII):
        raise InvalidArgumentError(f"{quote(text)} is not a name of up to 253 letters, digits and '._:-'")
    return text


def _etcd_url(value: Any) -> EtcdUrl:
    text = str(value).strip()
    if re.match(r"\w+://[^/]*:[^/]*@", text):
        raise InvalidArgumentError("others could read a password there: put it in $TENSORHOLD_ETCD_PASSWORD")
    match = re.fullmatch(r"(?i:etcd(s?))://(?:([^@/]+)@)?([^@/]+)(?:/([\w.-]{0,64})/?)?", text)
    if not match or not all(map(str.strip, match[3].split(","))):
        raise InvalidArgumentError(f"{quote(text)} is not etcd://HOST:PORT,HOST:PORT/NAME, or etcds:// for TLS")
    members = (addresses.split_address(each, _ETCD_PORT) for each in match[3].split(","))
    return EtcdUrl(
        tuple(starmap(addresses.join_address, members)), match[4] or "default", match[2] or "", bool(match[1])
    )


def _prefixes(value: Any) -> tuple[str, ...]:
    return tuple(map(check_release_prefix, map(str, value if isinstance(value, list | tuple) else [value])))


def _port(value: Any) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text := str(value).strip().removeprefix(":")) or int(text) > 65535:
        raise InvalidArgumentError(f"{quote(str(value))} is not a port: write a number. Its interface is gRPC's")
    return int(text)


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InvalidArgumentError(f"{quote(str(value))} is not a path")
    return Path(os.path.expanduser(value)).absolute()


def _mode(value: Any) -> int:
    text = f"{value:o}" if isinstance(value, int) else str(value).strip().lower()
    if not re.fullmatch(r"(0o?)?[67][0-7]{2}", text):
        raise InvalidArgumentError(
            f"{quote(str(value))} is not an octal mode that lets the owner in: write 600 or 660 (0o660 in Python)"
        )
    return int(text, 8)


def _devices(value: Any) -> tuple[str, ...]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    names = tuple(text.lower().replace(",", " ").split())
    for name in names:
        if not re.fullmatch(r"auto|cpu|(cuda|opencl)(:[0-9]{1,4})?", name):
            raise InvalidArgumentError(f"{quote(name)} is not a device: write auto, cpu, cuda:N or opencl:N")
    return names or ("auto",)


def _device_name(value: Any) -> str:
    return canonical_name(str(value))


def _size(value: Any) -> int:
    if not 0 < (nbytes := parse_size(str(value))) < 1 << 63:
        raise InvalidArgumentError(f"{quote(str(value))} is out of range: write a size like 512MiB or 8G")
    return nbytes


def _seconds(value: Any) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-?[0-9]+)?) ?(ms|s|m|min|h)?", str(value).strip().lower())
    seconds = float(match[1]) * {"ms": 0.001, "m": 60, "min": 60, "h": 3600}.get(match[2], 1) if match else math.nan
    if not 0.01 <= seconds <= 1e6:
        raise InvalidArgumentError(f"{quote(str(value))} is not a time from 0.01 to 1e6 seconds: write 30, 30s or 2m")
    return seconds


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (text := str(value).strip().lower()) not in choices:
            raise InvalidArgumentError(f"{quote(str(value))} is not one of {', '.join(choices)}")
        return text

    return parse


def _flag(value: Any) -> bool:
    yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return _one_of(*yes, *no)(value) in yes


def parse_token(value: Any) -> str:
    token = str(value).strip()
    if not (token.isascii() and token.isprintable() and len(token) <= 4096):
        raise InvalidArgumentError("a token is up to 4096 printable ASCII characters")
    return token


class Option(NamedTuple):
    name: str
    parse: Callable[[Any], Any]
    metavar: str
    help: str  # empty for an option that has no flag
    shown_default: str
    repeats: bool

    @property
    def is_flag(self) -> bool:
        return self.parse is _flag


def _option(
    default: Any, parse: Callable[[Any], Any], metavar: str, help: str, shown: str = "", *, name: str = ""
) -> Any:
    """A field of `Settings`. `shown` describes its default in `--help`, and `name` is the option's if that differs."""
    shown = shown or (str(default) if isinstance(default, str | float) else "")
    option = Option(name, parse, metavar, help, shown, repeats=isinstance(default, tuple))
    return field(default=default, repr=bool(help), metadata={"option": option})


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str = _option(f"127.0.0.1:{addresses.DEFAULT_PORT}", _address, "HOST:PORT", "Where gRPC listens.")
    data_port: int = _option(0, _port, "PORT", "A second port, for faster transfers.", "a free one")
    no_data_port: bool = _option(False, _flag, "", "Serve the network over gRPC alone.")
    socket: Path | None = _option(None, _path, "PATH", "The local socket.", "in the runtime folder")
    socket_mode: int = _option(0o600, _mode, "MODE", "Whoever can open the socket is trusted with every tensor.", "600")
    devices: Sequence[str] = _option(
        ("auto",), _devices, "NAME", "auto, cpu, cuda:N or opencl:N. Repeat it for more; the first is the default.",
        name="device",
    )  # fmt: skip
    memory: int | None = _option(None, _size, "SIZE", "The quota of each device, such as 8GiB.", "what it can spare")
    # After `parse_settings` has filled in the default directory, None means that nothing is saved.
    data_dir: Path | None = _option(None, _path, "DIR", "Where tensors are saved.", "~/.local/share/tensorhold/PORT")
    no_persist: bool = _option(False, _flag, "", "Save nothing.")
    sync: str = _option(
        "always", _one_of("always", "background"), "WHEN", "always, or background to answer before the disk has it."
    )
    restore_to: str | None = _option(
        None, _device_name, "DEVICE", "Where to load saved tensors whose device this server lacks."
    )
    allow_kernels: bool = _option(False, _flag, "", "Let clients run their own code here.")
    kernel_timeout: float = _option(60.0, _seconds, "SECONDS", "How long a client's kernel may run.")
    tls_cert: Path | None = _option(None, _path, "FILE", "The server's certificate chain, in PEM.")
    tls_key: Path | None = _option(None, _path, "FILE", "Its private key, in PEM.")
    tls_client_ca: Path | None = _option(
        None, _path, "FILE", "Admit only clients with a certificate from this authority."
    )
    plaintext: bool = _option(False, _flag, "", "Listen beyond loopback without TLS.")
    token: str | None = _option(None, parse_token, "", "")  # with None, the server makes one
    no_auth: bool = _option(False, _flag, "", "Ask for no token.")
    metrics: str | None = _option(None, _address, "HOST:PORT", "Serve Prometheus metrics here.")
    lease: float = _option(30.0, _seconds, "SECONDS", "How long a silent client keeps its owned values and transfers.")
    cluster: EtcdUrl | None = _option(
        None, _etcd_url, "URL", "Join the cluster at etcd://[USER@]HOST:PORT,.../NAME, or etcds:// for TLS."
    )
    advertise: str | None = _option(None, _advertised, "HOST:PORT", "Where the other hosts reach this one.", "--listen")
    host_name: str | None = _option(
        None, _host_name, "NAME", "By which its follows and copies outlast a change of address.", "--advertise"
    )
    follow: Sequence[str] = _option((), _prefixes, "PREFIX", "Fetch each release of this prefix. Repeat it for more.")
    cluster_lease: float = _option(10.0, _seconds, "SECONDS", "How long a silent host stays in the cluster.")
    cluster_ca: Path | None = _option(None, _path, "FILE", "The authority of the other hosts' certificates.")
    etcd_ca: Path | None = _option(None, _path, "FILE", "The authority of etcd's certificates.")
    etcd_cert: Path | None = _option(None, _path, "FILE", "A client certificate for etcd.")
    etcd_key: Path | None = _option(None, _path, "FILE", "Its private key.")
    etcd_password: str | None = _option(None, str, "", "")
    log_level: str = _option(
        "info", _one_of("debug", "info", "warning", "error"), "LEVEL", "debug, info, warning or error."
    )
    log_format: str = _option("text", _one_of("text", "json"), "FORMAT", "text or json.")


def _declared_options() -> Iterator[Option]:
    for each in fields(Settings):
        option: Option = each.metadata["option"]
        yield option._replace(name=option.name or each.name)


OPTIONS = {option.name: option for option in _declared_options()}


def parse_settings(options: Mapping[str, Any], spell: Callable[[str], str], *, saves: bool) -> Settings:
    """Read `serve`'s options, as text or as Python values. One that is None or empty was not given.

    `spell` gives an option's name as its user wrote it. `saves` is whether there is a data directory by default.
    """
    given = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise InvalidArgumentError(f"there is no option {quote(name)}. There are: {', '.join(OPTIONS)}")
        try:
            if _is_given(value) and (parsed := OPTIONS[name].parse(value)) is not False:
                given[name] = parsed
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{spell(name)}: {error}") from None
    for one, other in CONTRADICTIONS:
        if one in given and other in given:
            raise InvalidArgumentError(f"{spell(one)} and {spell(other)} contradict each other: give only one")
    for one, other in _NEEDS:
        if one in given and other not in given:
            raise InvalidArgumentError(f"{spell(one)} needs {spell(other)}")
    if "cluster" in given:
        _check_cluster(given, spell)
    if not given.get("no_persist") and saves and "data_dir" not in given:
        given["data_dir"] = _default_data_dir(given.get("listen", Settings.listen))
    return Settings(devices=given.pop("device", Settings.devices), **given)


def _check_cluster(given: Mapping[str, Any], spell: Callable[[str], str]) -> None:
    url = given["cluster"]
    if "token" not in given and "no_auth" not in given:
        raise InvalidArgumentError(
            f"the servers of a cluster share one token: set ${TOKEN_VARIABLE} to the same on each"
        )
    if bool(url.user) != ("etcd_password" in given):
        raise InvalidArgumentError(f"etcd://USER@... and ${SECRET_VARIABLES['etcd_password']} go together")
    if not url.tls and given.keys() & {"etcd_ca", "etcd_cert"}:
        raise InvalidArgumentError(f"etcd's certificates are for TLS, so {spell('cluster')} must start with etcds://")
    if importlib.util.find_spec("aetcd") is None:
        raise InvalidArgumentError(f"{spell('cluster')} needs the extra `cluster`: pip install 'tensorhold[cluster]'")


def _is_given(value: Any) -> bool:
    return bool(value.strip() if isinstance(value, str) else value not in (None, [], ()))


def _default_data_dir(listen: str) -> Path:
    """One for each port, so that several servers can run with default options."""
    chosen = os.environ.get("XDG_DATA_HOME", "")
    home = Path(chosen) if os.path.isabs(chosen) else _path("~/.local/share")
    return home / "tensorhold" / str(addresses.split_address(listen)[1])
