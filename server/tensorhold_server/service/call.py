"""What a handler is given: the server's state, and one call from any transport."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorhold._common.errors import FailedPreconditionError
from tensorhold._common.protocol.wire import Bytes
from tensorhold.v1.store_pb2 import DataPort, Stripes
from tensorhold_server.auth.guard import Guard
from tensorhold_server.auth.token import Token
from tensorhold_server.auth.tokens import Tokens
from tensorhold_server.memory import Allocator, References
from tensorhold_server.persistence import CommitLog, Entry
from tensorhold_server.process.peers import Peer
from tensorhold_server.settings import Settings
from tensorhold_server.store.lifetimes import Lifetimes
from tensorhold_server.store.registry import Registry
from tensorhold_server.store.watches import Watches
from tensorhold_server.user_kernels.workers import WorkerPool

if TYPE_CHECKING:
    from tensorhold_server.cluster.member import ClusterMember


@dataclass
class ServerState:
    settings: Settings
    memory: Allocator
    registry: Registry
    watches: Watches
    lifetimes: Lifetimes
    disk: CommitLog | None = None  # None if the server has no data directory
    workers: WorkerPool | None = None  # None without --allow-kernels
    socket: str = ""
    # Describes it, with a ticket for that token if one is asked for. None if the server has no data port.
    data_port: Callable[[bool, Token | None], DataPort] | None = None
    tokens: Tokens = field(default_factory=Tokens)
    instance: str = field(default_factory=secrets.token_hex)
    cluster: "ClusterMember | None" = None  # None without --cluster

    def member(self, call: "Call") -> "ClusterMember":
        """The cluster, for a call that may wait on etcd or on other hosts."""
        if self.cluster is None:
            raise FailedPreconditionError("this server is in no cluster: start it with --cluster")
        call.will_block()
        return self.cluster


class Call(ABC):
    """A transport's side of one call. Errors in its methods are UnavailableError: the client has gone."""

    __slots__ = ("data", "fds", "guard", "owner", "references", "stripes", "token", "unsynced")

    transport: str  # its name, for logs and metrics
    lends = False  # whether file descriptors can travel, so that memory can be lent
    carries_raw = False  # whether arrays' bytes can travel between messages, straight to and from memory
    gives_tickets = False  # whether its caller has passed the checks that a ticket for the data port stands for
    references: References

    def __init__(self, token: Token | None = None) -> None:
        self.token = token  # None for the server's own token and the local socket, which may do everything
        self.guard: Guard | None = None  # with a token: what must check each request, if more follow the first
        self.data: Bytes = b""  # the `data` field of the latest request
        self.fds: list[int] = []  # to go with the next response; the transport closes them
        self.owner = ""  # the owner of a tensor that this call made, if it has one
        self.stripes = 0  # the most connections that the client would take a download on
        self.unsynced: Entry | None = None  # what must be on disk before the call is answered

    @abstractmethod
    def receive(self) -> Bytes | None:
        """The next request, or None after the last."""

    @abstractmethod
    def sleep(self, timeout: float | None) -> None:
        """Block until the function from `waker` is called or the time is up. A wake since the last sleep counts too."""

    @abstractmethod
    def waker(self) -> Callable[[], None]:
        """A function that ends `sleep`. It may be called from any thread, until the call ends."""

    def check(self) -> None:
        """Raise if the client is known to have cancelled the call, hung up or passed its deadline."""
        return

    def visible(self, prefix: str) -> tuple[str, ...]:
        """Prefixes, in order and with no overlap, for the names under `prefix` that the caller may be shown."""
        return self.token.within(prefix) if self.token else (prefix,)

    def pause(self, seconds: float) -> None:
        """Sleep for a moment between two polls, unless the client has gone."""
        self.check()
        time.sleep(seconds)

    def will_block(self) -> None:  # noqa: B027
        """It is about to wait for the disk or for a commit, so it should have a thread to itself."""

    def peer(self) -> Peer:
        """Who is calling. It may be asked from any thread."""
        return Peer()

    def identity(self) -> Peer:
        """`peer`, and the further token that it gave."""
        return self.peer().with_token(self.token.name, self.token.id) if self.token else self.peer()

    def pidfd(self) -> int | None:
        """A pidfd of the client's process, if the client sent one."""
        return None

    def reply_early(self, response: bytes, *, untimed: bool = False) -> None:
        """Send a response before the handler returns. Only for a call that `lends`.

        With `untimed`, the client may take as long as it likes to send its next request.
        """
        raise NotImplementedError

    def send_raw(self, head: bytes, batches: Iterable[Iterable[Bytes]]) -> None:
        """Send a response that says `raw`, and the bytes that follow it. Each batch need last only until the next."""
        raise NotImplementedError

    def receive_raw(self, targets: Iterable[memoryview]) -> None:
        """After a request that says `raw`: fill these with the next of the bytes that follow it."""
        raise NotImplementedError

    def move_in_stripes(
        self, pieces: Sequence[memoryview], count: int, offer: Callable[[Stripes], bytes], *, sending: bool
    ) -> None:
        """Send the response that `offer` makes, and then send or fill the pieces over that many connections."""
        raise NotImplementedError

    def await_signal(self) -> None:
        """Wait until the client hands over a slot of a staging ring. Only for a call that `lends`."""
        raise NotImplementedError
