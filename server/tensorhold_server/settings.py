"""Everything that an operator can choose."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str = "127.0.0.1:7420"
    socket: Path | None = None  # None is a path in the runtime folder
    socket_mode: int = 0o600
    devices: Sequence[str] = ("auto",)
    memory: int | None = None  # for each device; None is what it can spare
    data_dir: Path | None = None  # None saves nothing
    allow_kernels: bool = False
    token: str | None = field(default=None, repr=False)  # None is one that the server makes
    no_auth: bool = False
    lease: float = 30.0  # seconds that a silent remote client keeps its owned values and transfers
