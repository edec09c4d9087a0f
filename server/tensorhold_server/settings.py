"""Everything that an operator can choose, and how to read it as people write it."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorhold._common.errors import InvalidArgumentError, quote
from tensorhold._common.protocol import addresses
from tensorhold._common.sizes import parse_size
from tensorhold._common.tensor.devices import canonical_name

TOKEN_VARIABLE = "TENSORHOLD_TOKEN"

CONTRADICTIONS = (
    ("data_dir", "no_persist"),
    ("tls_cert", "plaintext"),
    ("tls_key", "plaintext"),
    ("tls_client_ca", "plaintext"),
    ("token", "no_auth"),
)
_NEEDS = (("tls_cert", "tls_key"), ("tls_key", "tls_cert"), ("tls_client_ca", "tls_cert"))


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str = f"127.0.0.1:{addresses.DEFAULT_PORT}"
    socket: Path | None = None  # None is a path in the runtime folder
    socket_mode: int = 0o600
    devices: Sequence[str] = ("auto",)
    memory: int | None = None  # for each device; None is what it can spare
    data_dir: Path | None = None  # None saves nothing
    sync: str = "always"  # or "background", which answers a write before the disk has it
    restore_to: str | None = None  # the device for saved tensors whose own is missing
    allow_kernels: bool = False
    kernel_timeout: float = 60.0  # seconds that a user's kernel may run
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    plaintext: bool = False  # consent to listen beyond loopback without TLS
    token: str | None = field(default=None, repr=False)  # None is one that the server makes
    no_auth: bool = False
    metrics: str | None = None
    lease: float = 30.0  # seconds that a silent client keeps its stalled transfers, and a remote one its owned values
    log_level: str = "info"
    log_format: str = "text"


def parse_settings(options: Mapping[str, Any], spell: Callable[[str], str], *, saves: bool) -> Settings:
    """Read `serve`'s options, as text or as Python values. One that is None or empty was not given.

    `spell` gives an option's name as its user wrote it. `saves` is whether there is a data directory by default.
    """
    given = {}
    for name, value in options.items():
        if name not in _PARSERS:
            raise InvalidArgumentError(f"there is no option {quote(name)}. There are: {', '.join(_PARSERS)}")
        try:
            if _is_given(value) and (parsed := _PARSERS[name](value)) is not False:
                given[name] = parsed
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{spell(name)}: {error}") from None
    for one, other in CONTRADICTIONS:
        if one in given and other in given:
            raise InvalidArgumentError(f"{spell(one)} and {spell(other)} contradict each other: give only one")
    for one, other in _NEEDS:
        if one in given and other not in given:
            raise InvalidArgumentError(f"{spell(one)} needs {spell(other)}")
    if not given.pop("no_persist", False) and saves and "data_dir" not in given:
        given["data_dir"] = _default_data_dir(given.get("listen", Settings.listen))
    return Settings(devices=given.pop("device", Settings.devices), **given)


def _is_given(value: Any) -> bool:
    return bool(value.strip() if isinstance(value, str) else value not in (None, [], ()))


def _default_data_dir(listen: str) -> Path:
    """One for each port, so that several servers can run with default options."""
    chosen = os.environ.get("XDG_DATA_HOME", "")
    home = Path(chosen) if os.path.isabs(chosen) else _path("~/.local/share")
    return home / "tensorhold" / str(addresses.split_address(listen)[1])


def _address(value: Any) -> str:
    text = str(value).strip()
    return addresses.join_address(*addresses.split_address(f":{text}" if text.isdecimal() else text))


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


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "listen": _address,
    "socket": _path,
    "socket_mode": _mode,
    "device": _devices,
    "memory": _size,
    "data_dir": _path,
    "no_persist": _flag,
    "sync": _one_of("always", "background"),
    "restore_to": lambda value: canonical_name(str(value)),
    "allow_kernels": _flag,
    "kernel_timeout": _seconds,
    "tls_cert": _path,
    "tls_key": _path,
    "tls_client_ca": _path,
    "plaintext": _flag,
    "token": parse_token,
    "no_auth": _flag,
    "metrics": _address,
    "lease": _seconds,
    "log_level": _one_of("debug", "info", "warning", "error"),
    "log_format": _one_of("text", "json"),
}
