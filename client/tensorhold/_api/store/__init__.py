"""What a Store does, in both clients: here its kernels, and the rest in one base class for each job."""

import os
from collections.abc import Iterable
from time import monotonic
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from tensorhold._api.elements import TensorType
from tensorhold._api.store.cluster import ClusterOperations, OpenReleaseType, ReleaseType
from tensorhold._api.store.files import FileOperations
from tensorhold._api.store.groups import GroupOperations
from tensorhold._api.store.memory import MemoryOperations
from tensorhold._api.store.names import NameOperations
from tensorhold._api.store.server import ServerOperations
from tensorhold._api.store.tokens import TokenOperations
from tensorhold._api.store.trees import TreeOperations
from tensorhold._drivers.methods import operation
from tensorhold._transport.connection import Connection
from tensorhold._transport.dial import make_endpoint
from tensorhold._user_kernels.kernel import KernelOperations

KernelType = TypeVar("KernelType", bound=KernelOperations[Any])
Address: TypeAlias = str | os.PathLike[str] | None
TransportName: TypeAlias = Literal["auto", "local", "tcp", "grpc"]


async def open_connection(
    address: Address, token: str | None, tls: Any, timeout: float | None, transport: TransportName
) -> Connection:
    connection = Connection(make_endpoint(address, token, tls, timeout, transport))
    await connection.transport(until=monotonic() + (timeout or 0))
    return connection


class StoreOperations(
    NameOperations[TensorType],
    GroupOperations[TensorType],
    TreeOperations[TensorType],
    FileOperations[TensorType],
    MemoryOperations[TensorType],
    ServerOperations[TensorType],
    TokenOperations[TensorType],
    ClusterOperations[TensorType, ReleaseType, OpenReleaseType],
    Generic[TensorType, KernelType, ReleaseType, OpenReleaseType],
):
    _kernel_type: type[KernelType]

    @operation
    async def kernel(self, source: str, name: str, signature: Iterable[Any]) -> KernelType:
        """Compile the function `name`: CUDA C for `cuda` tensors, OpenCL C for the others. Needs `--allow-kernels`.

        The signature has an `In`, `Out`, `InOut` or `Local` for each pointer, and a dtype for each scalar.
        """
        return await self._kernel_type(self._connection, source, name, signature)._compile()
