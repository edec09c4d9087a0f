"""The part of a Store that concerns the server as a whole."""

from tensorhold._api.elements import TensorType
from tensorhold._api.store.base import StoreBase
from tensorhold._calls.results import ServerInfo, parse_server_info
from tensorhold._drivers.methods import operation
from tensorhold.v1 import store_pb2 as pb


class ServerOperations(StoreBase[TensorType]):
    @operation
    async def info(self) -> ServerInfo:
        """The server's devices, their memory, and its limits."""
        return parse_server_info(await self._connection.call("Info", pb.InfoRequest()))

    @operation
    async def flush(self) -> int:
        """Return once every earlier write is on disk, with the version saved.

        It matters under `--sync background`, and for writes through live views.
        """
        version: int = (await self._connection.call("Flush", pb.FlushRequest())).version
        return version

    @operation
    async def close(self) -> None:
        """Hang up, free nameless results, and stop an embedded server. Views stay valid."""
        await self._connection.close()
