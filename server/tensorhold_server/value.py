"""What a name points to."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from tensorhold._shared.spec import Spec
from tensorhold_server.memory import Buffer


class Attributes(NamedTuple):
    metadata: Mapping[str, str] = MappingProxyType({})
    expires: float | None = None  # by time.monotonic()
    owner: str = ""


@dataclass(slots=True)
class Value:
    """The commit that first holds it sets its version. Nothing changes its fields after that."""

    spec: Spec
    data: Buffer
    diff: Buffer | None = None  # None is all zeros
    attributes: Attributes = Attributes()  # noqa: RUF009 (it is immutable)
    live: bool = False
    version: int = 0

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.data,) if self.diff is None else (self.data, self.diff)

    def buffer(self, diff: bool) -> Buffer | None:
        return self.diff if diff else self.data

    def successor(self, spec: Spec, data: Buffer, diff: Buffer | None) -> "Value":
        """The next version of the same tensor, as a write in place leaves it."""
        return Value(spec, data, diff, self.attributes, self.live)
