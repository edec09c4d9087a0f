"""All that is asked of etcd: keys under one root, one lease, and a watch.

aetcd's own client has no TLS and takes one address, so only its stubs are used, on a blocking channel.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import grpc
from aetcd import rpc

from tensorhold._common.errors import UnavailableError
from tensorhold._transport.grpc.channel import credentials_of, open_channel
from tensorhold_server.settings import EtcdUrl

MOST_OPERATIONS, MOST_BYTES = 128, 1 << 20  # in a transaction, within etcd's defaults

_PAUSE_SECONDS = 0.1
# A member that is cut off from the others then ends a call, where it would leave a watch silent.
_REQUIRE_LEADER = ("hasleader", "true")


class KeyValue(NamedTuple):
    key: str
    value: bytes | None  # None if it was deleted
    created: int
    modified: int


class Reading(NamedTuple):
    revision: int
    changes: list[KeyValue]
    total: int  # how many keys there are


class _Session:
    """A channel to one member. Its stubs are all made at once, since making one on a closed channel crashes grpcio."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel, self.metadata = channel, [_REQUIRE_LEADER]
        self.kv, self.watches = rpc.KVStub(channel), rpc.WatchStub(channel)
        self.leases, self.auth = rpc.LeaseStub(channel), rpc.AuthStub(channel)


class Etcd:
    """Any thread may call it. A member that fails a call is left for the next. It raises only UnavailableError."""

    def __init__(
        self, url: EtcdUrl, password: str | None, tls: Callable[[], grpc.ChannelCredentials] | None, timeout: float
    ) -> None:
        self._url, self._password, self._tls, self._timeout = url, password, tls, timeout
        self._root = f"/tensorhold/{url.name}/".encode()
        self._everything = {"key": self._root, "range_end": self._root[:-1] + b"0"}  # "0" follows "/"
        self._lock = threading.Lock()
        self._session: _Session | None = None
        self._failures, self._cause = 0, ""
        self._closed = False

    def read(self, after: int = 0, until: float = 0) -> Reading:
        """The keys that have been put since a revision, linearizably. Each call tries `until` that `time.monotonic`."""
        request = rpc.RangeRequest(**self._everything, min_mod_revision=after + 1)
        response = self._call(lambda session: session.kv.Range, request, until)
        return Reading(response.header.revision, list(map(self._parsed, response.kvs)), response.count)

    def write(
        self,
        changes: Mapping[str, bytes | None],
        *,
        lease: int = 0,
        unchanged: Mapping[str, int] = {},
        until: float = 0,
    ) -> int:
        """Put or delete keys at once, if those in `unchanged` are at those revisions. Returns the revision, or else 0.

        A try that timed out may have succeeded, so 0 does not show that nothing was written.
        """
        request = rpc.TxnRequest()
        for key, revision in unchanged.items():
            request.compare.add(key=self._root + key.encode(), target=rpc.Compare.MOD, mod_revision=revision)
        for key, value in changes.items():
            if value is None:
                request.success.add(request_delete_range={"key": self._root + key.encode()})
            else:
                request.success.add(request_put={"key": self._root + key.encode(), "value": value, "lease": lease})
        response = self._call(lambda session: session.kv.Txn, request, until)
        return int(response.header.revision) if response.succeeded else 0

    def watch(self, after: int) -> Iterator[list[KeyValue]]:
        """The changes since that revision, in whole transactions. It ends if etcd has compacted some away."""
        request = rpc.WatchRequest(create_request={**self._everything, "start_revision": after + 1})
        session = None
        try:
            session = self._connected()
            for response in session.watches.Watch(iter([request]), metadata=session.metadata):
                if response.canceled:
                    return
                if response.events:
                    yield [self._parsed(event.kv, event.type == rpc.Event.DELETE) for event in response.events]
        except (grpc.RpcError, ValueError) as error:
            raise self._failed(session, error) from None

    def grant(self, seconds: int) -> int:
        return int(self._call(lambda session: session.leases.LeaseGrant, rpc.LeaseGrantRequest(TTL=seconds)).ID)

    def renew(self, lease: int) -> bool:
        """Whether the lease still exists."""

        def keep_alive(session: _Session) -> Any:
            requests = iter([rpc.LeaseKeepAliveRequest(ID=lease)])
            return list(session.leases.LeaseKeepAlive(requests, self._timeout, session.metadata))

        return any(response.TTL > 0 for response in self._retrying(keep_alive, 0))

    def revoke(self, lease: int) -> None:
        self._call(lambda session: session.leases.LeaseRevoke, rpc.LeaseRevokeRequest(ID=lease))

    def close(self) -> None:
        with self._lock:  # or a thread that is connecting would leave its channel open
            self._closed, session = True, self._session
        if session:
            session.channel.close()

    def _call(self, method_of: Callable[[_Session], Any], request: Any, until: float = 0) -> Any:
        return self._retrying(lambda session: method_of(session)(request, self._timeout, session.metadata), until)

    def _retrying(self, call: Callable[[_Session], Any], until: float) -> Any:
        """Each member gets a try, and the first two, since a login may only have expired."""
        tries = len(self._url.addresses) + 1
        while True:
            session = None
            try:
                return call(session := self._connected())
            except (grpc.RpcError, ValueError) as error:  # the latter if another thread has closed the channel
                failure, tries = self._failed(session, error), tries - 1
            if tries <= 0:
                if time.monotonic() >= until:
                    raise failure
                time.sleep(_PAUSE_SECONDS)

    def _connected(self) -> _Session:
        with self._lock:
            if self._closed:
                raise UnavailableError("the server is stopping")
            if self._session is None:
                address = self._url.addresses[self._failures % len(self._url.addresses)]
                self._failures += 1
                channel = open_channel(address, credentials_of(self._tls), ("grpc.max_receive_message_length", -1))
                self._session = self._logged_in(_Session(channel))
            return self._session

    def _logged_in(self, session: _Session) -> _Session:
        if not self._url.user:
            return session
        login = rpc.AuthenticateRequest(name=self._url.user, password=self._password)
        try:
            token = session.auth.Authenticate(login, self._timeout, session.metadata).token
        except grpc.RpcError:
            session.channel.close()
            raise
        session.metadata.append(("token", token))
        return session

    def _failed(self, session: _Session | None, error: Exception) -> UnavailableError:
        """Closing the channel also ends a watch on it, which would never notice a member that has gone silent."""
        with self._lock:
            if session is None or session is self._session:  # or else another thread closed it, for the real cause
                self._cause = str(error.details() if isinstance(error, grpc.RpcError) else error)
                self._session = self._session if session is None else None
            cause = self._cause
        if session:
            session.channel.close()
        return UnavailableError(f"cannot use etcd at {','.join(self._url.addresses)}: {cause}")

    def _parsed(self, found: Any, deleted: bool = False) -> KeyValue:
        key = found.key[len(self._root) :].decode()
        return KeyValue(key, None if deleted else found.value, found.create_revision, found.mod_revision)
