"""Calls to the other servers, through the ordinary client's transports."""

import random
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_128_digest

from tensorhold._calls.open_releases import reading_shard
from tensorhold._common.errors import (
    DeadlineError,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
    TensorholdError,
    UnavailableError,
)
from tensorhold._common.protocol import wire
from tensorhold._common.tensor.dtypes import Array
from tensorhold._drivers.blocking import run
from tensorhold._drivers.effects import Result
from tensorhold._transport import Transport
from tensorhold._transport.connection import Action, Connection
from tensorhold._transport.dial import Endpoint
from tensorhold.v1 import cluster_pb2 as pb
from tensorhold_server.cluster.state import ClusterState

_FETCH_MANIFEST = wire.METHODS["FetchManifest"]


class Peers:
    def __init__(self, address: str, token: str | None, tls: Any, timeout: float) -> None:
        self.address = address  # this server's own
        self.usual_rate = 0.0  # in bytes a second, of the last long transfer from another host
        self._token, self._tls, self._timeout = token, tls, timeout
        self._connections: dict[str, Connection] = {}

    def call(self, address: str, action: Action[Result], is_wanted: Callable[[], bool] | None = None) -> Result:
        """It tries again only if an idle connection had gone stale. Other hosts are the remedy for any other fault."""
        if (connection := self._connections.get(address)) is None:
            endpoint = Endpoint(address, self._token, self._tls, self._timeout, "network")
            connection = self._connections[address] = Connection(endpoint)
        return run(connection.attempt(action, repeatable=True, until=0, is_wanted=is_wanted))

    def forget_all_but(self, state: ClusterState) -> None:
        """A connection is not closed, since calls may be under way on it. It ends with the last of them."""
        for address in self._connections.keys() - {host.info.address for host in state.hosts.values()}:
            del self._connections[address]

    def read_shard(self, state: ClusterState, request: pb.ReadShardRequest) -> Array:
        return self._from_a_holder(state, request.part, lambda _: reading_shard(request))

    def manifest(self, state: ClusterState, part: bytes) -> bytes:
        def ask(replica: bytes) -> Action[bytes]:
            async def fetch(transport: Transport, deadline: float) -> bytes:
                request, pieces = pb.FetchManifestRequest(replica=replica, part=part).SerializeToString(), []
                with await transport.open(_FETCH_MANIFEST, request, deadline) as exchange:
                    while (response := await exchange.receive()) is not None:
                        pieces.append(wire.decode(pb.FetchManifestResponse, response).data)
                if xxh3_128_digest(manifest := b"".join(pieces)) != part:
                    raise TensorholdError("the hash of its manifest is wrong")
                return manifest

            return fetch

        return self._from_a_holder(state, part, ask)

    def _from_a_holder(self, state: ClusterState, part: bytes, ask: Callable[[bytes], Action[Result]]) -> Result:
        """Ask the hosts that hold the part until one answers, this one first. `ask` is given its replica's id."""
        holders = list(state.holders(part).values())
        random.shuffle(holders)
        failure: TensorholdError = FailedPreconditionError("every copy of it is lost")
        for holder in sorted(holders, key=lambda holder: holder.address != self.address):
            try:
                return self.call(holder.address, ask(holder.id))
            except (InvalidArgumentError, OutOfRangeError):
                raise
            except TensorholdError as error:
                may_pass = isinstance(error, UnavailableError | DeadlineError) or isinstance(failure, UnavailableError)
                kind = UnavailableError if may_pass else FailedPreconditionError
                failure = kind(f"cannot read it from {holder.address}: {error}")
        raise failure
