"""The blocking Store, and the ways to get one."""

from collections.abc import Iterator
from typing import Any, Self

from tensorhold._api.blocking.kernel import Kernel
from tensorhold._api.blocking.releases import OpenRelease, Release
from tensorhold._api.blocking.tensor import Tensor
from tensorhold._api.embedded import start_embedded
from tensorhold._api.store import Address, StoreOperations, TransportName, open_connection
from tensorhold._api.watch import WatchOperations
from tensorhold._calls import requests
from tensorhold._calls.results import Commit
from tensorhold._drivers.methods import Blocking
from tensorhold._transport import TransportInUse


def connect(
    address: Address = None,
    *,
    token: str | None = None,
    tls: Any = None,
    timeout: float | None = None,
    transport: TransportName = "auto",
) -> "Store":
    """Connect to `host:port` or a local socket's path; by default `$TENSORHOLD_ADDRESS`, then localhost:7420.

    `token` defaults to the one that this user's server at that address made, then `$TENSORHOLD_TOKEN`. A further
    token in that variable comes first. `tls` is True, a CA file, gRPC credentials, or a function that makes those.
    `timeout` bounds each call, apart from waits, and is how long to wait for a server that is not up yet.
    `transport="auto"` takes the local socket where it can, else the server's data port, else gRPC.
    """
    return Store(Store._run(open_connection(address, token, tls, timeout, transport)))


def embedded(*, transport: TransportName = "auto", timeout: float | None = None, **options: Any) -> "Store":
    """Start a server that lasts until the Store is closed or this process ends. By default nothing is saved.

    The options are those of `tensorhold serve`, such as `device=`, `memory=` and `allow_kernels=`. The same
    user's other processes can connect to the Store's `address`.
    """
    return Store(Store._run(start_embedded(transport, timeout, options)))


class Watch(WatchOperations, Blocking):
    """An iterator of the `Commit`s under a prefix. It carries on across restarts of the server.

    It ends when it or its Store is closed. It is a context manager too.
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Commit:
        if (commit := self._run(self._next())) is None:
            raise StopIteration
        return commit

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Store(StoreOperations[Tensor, Kernel, Release, OpenRelease], Blocking):
    """A server's tensors, by name. It is thread-safe, and survives fork, pickling and a server's restart.

    Its methods share these options:

    - `if_version` makes a write a compare-and-swap (0: the name must not exist), and guards a read.
    - `device` is "cpu", "cuda:N" or "opencl:N". A new tensor goes to the server's first device by default.
    - `metadata` is a dict of strings, which is stored with the value.
    - `live=True` gives up snapshots: the tensor's views are writable, and see every write.
    - `ttl` is the seconds that a value lasts. An `owned` value goes when this process does.
    - `persist=False` costs no disk, and the value goes when the server stops.
    """

    _tensor_type, _kernel_type = Tensor, Kernel
    _release_type, _open_release_type = Release, OpenRelease

    @property
    def transport(self) -> TransportInUse:
        """Which is in use: "local", "tcp" or "grpc". The string's `reason` says why."""
        return self._run(self._connection.transport()).in_use

    def watch(self, prefix: str = "", *, since: int | None = None) -> Watch:
        """Iterate over the commits under a prefix, from now or from after version `since`."""
        watch = Watch(self._connection, requests.watch(prefix, since))
        self._run(self._connection.run(watch._begin, repeatable=True))
        return watch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __setitem__(self, name: str, array: Any) -> None:
        # `store[name] += x` ends by assigning the tensor to its own name, when the change has been made already.
        own = isinstance(array, Tensor) and array._connection is self._connection
        if not (own and array._ref() == requests.ref(name)):
            self.put(name, array)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.exists(name)

    def __len__(self) -> int:
        return self.info().tensors

    def __iter__(self) -> Iterator[str]:
        return (info.name for info in self.list())

    def _repr_html_(self) -> str:
        from tensorhold._api.notebook import store_html

        return self._run(store_html(self._connection))
