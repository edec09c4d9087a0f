"""What every part of a Store builds on: its connection, and the Tensors that it hands out."""

from typing import Generic

from tensorhold._api.elements import TensorType
from tensorhold._calls import ownership
from tensorhold._calls.handle import CachedInfo
from tensorhold._transport.connection import Connection
from tensorhold.v1 import tensor_pb2


class StoreBase(Generic[TensorType]):
    _tensor_type: type[TensorType]

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __repr__(self) -> str:
        return f"Store({self.address!r}{', closed' * self._connection.closed})"

    def __bool__(self) -> bool:
        return True  # even when it is empty

    @property
    def address(self) -> str:
        """What another process passes to `connect`."""
        return self._connection.endpoint.address

    def _owning(self, owned: bool, info: tensor_pb2.TensorInfo) -> TensorType:
        if owned:
            ownership.keep_alive(self._connection)
        return self._tensor(info)

    def _tensor(self, info: tensor_pb2.TensorInfo) -> TensorType:
        return self._tensor_type(CachedInfo(self._connection, info))
