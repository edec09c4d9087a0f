"""All that an operation can wait for."""

from collections.abc import Callable, Coroutine, Generator, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeAlias, TypeVar

from tensorhold._common.protocol.framing import FramedConnection

Result = TypeVar("Result")
Operation: TypeAlias = Coroutine[Any, Any, Result]

TENSOR_COST = 4 << 10  # bytes that could be copied in the time that Python spends on each tensor of a batch
INLINE_BYTES = 1 << 20  # copying this much takes less time than a hand-over to another thread and back
_SLICE_SECONDS = 0.001


class Effect(Generic[Result]):
    __slots__ = ()

    def __await__(self) -> Generator[Any, Any, Result]:
        outcome: Result = yield self
        return outcome


@dataclass(slots=True, eq=False, repr=False)
class Sleep(Effect[None]):
    seconds: float


@dataclass(slots=True, eq=False, repr=False)
class Readable(Effect[None]):
    """Waits until the socket has data. Raises BlockingIOError at the connection's deadline."""

    connection: FramedConnection


@dataclass(slots=True, eq=False, repr=False)
class Writable(Effect[None]):
    """Waits until the socket has room. Raises BlockingIOError at the connection's deadline."""

    connection: FramedConnection


@dataclass(slots=True, eq=False, repr=False)
class Offload(Effect[Result]):
    """Work that would stall an event loop, so there it runs on another thread.

    A cancelled caller waits for it to end, since it may be writing to the caller's memory. `stop` should make it end
    soon, and so does `check_cancelled` within it.
    """

    work: Callable[[], Result]
    stop: Callable[[], None] | None = None


@dataclass(slots=True, eq=False, repr=False)
class Detached(Effect[Result]):
    """As `Offload`, for work that touches nothing of its caller's. A cancelled caller leaves it running."""

    work: Callable[[], Result]


class CanBlock(Effect[bool]):
    """Gives True under the blocking driver, where a transport may use grpcio's faster blocking calls."""

    __slots__ = ()


class GiveWay(Effect[None]):
    """Lets an event loop's other tasks run."""

    __slots__ = ()


class Latch:
    """Set once, from any thread. Unlike `threading.Event`, it has no lock that an interrupt could leave held."""

    __slots__ = ("is_set", "wakers")

    def __init__(self) -> None:
        self.is_set = False
        self.wakers: list[Callable[[], object]] = []

    def set(self) -> None:
        self.is_set = True
        for wake in list(self.wakers):
            wake()


@dataclass(slots=True, eq=False, repr=False)
class LatchSet(Effect[bool]):
    """Waits until the latch is set, and gives True, or False if the timeout comes first."""

    latch: Latch
    timeout: float | None = None


@dataclass(slots=True, eq=False, repr=False)
class Suspend(Effect[None]):
    """Makes the driver return `value` to its caller, who may run the same operation again to resume it."""

    value: Any


async def offload(nbytes: float, work: Callable[..., Result], *arguments: Any) -> Result:
    """Do work whose cost is like that of copying `nbytes`: at once if that is little, and else as an `Offload`."""
    return work(*arguments) if nbytes <= INLINE_BYTES else await Offload(partial(work, *arguments))


async def in_slices(items: Iterable[Result]) -> list[Result]:
    """`list(items)`, for a long lazy series, with a pause for other tasks after each millisecond.

    Offloading suits pure Python badly: the other thread holds the GIL, and the loop waits 5 ms each time it needs it.
    """
    listed, pause_at = [], monotonic() + _SLICE_SECONDS
    for item in items:
        listed.append(item)
        if monotonic() > pause_at:
            await GiveWay()
            pause_at = monotonic() + _SLICE_SECONDS
    return listed


class Cancelled(BaseException):
    """Ends offloaded work that nobody is waiting for."""


CANCELLATION: ContextVar[Latch] = ContextVar("cancellation")


def check_cancelled() -> None:
    """Call it between the steps of long offloaded work."""
    if (cancellation := CANCELLATION.get(None)) and cancellation.is_set:
        raise Cancelled
