"""What a Store does with further tokens, in both clients."""

from collections.abc import Iterable

from tensorhold._api.elements import TensorType
from tensorhold._api.store.base import StoreBase
from tensorhold._calls import requests
from tensorhold._calls.results import TokenInfo, parse_token_info
from tensorhold._common.protocol import wire
from tensorhold._drivers.methods import operation
from tensorhold._transport import Transport
from tensorhold.v1 import tokens_pb2 as pb

_LIST_TOKENS = wire.METHODS["ListTokens"]


class TokenOperations(StoreBase[TensorType]):
    """Each of these needs the server's own token, or the local socket."""

    @operation
    async def create_token(self, name: str, *, read_only: bool = False, prefixes: str | Iterable[str] = ()) -> str:
        """Make a further token, and return it. This is the only time that it is shown.

        With `prefixes`, it reaches only the names that start with one of them.
        """
        secret: str = (await self._connection.call("CreateToken", _creating(name, read_only, prefixes))).secret
        return secret

    @operation
    async def list_tokens(self) -> list[TokenInfo]:
        """The further tokens, in the order of their names."""

        async def ask(transport: Transport, deadline: float) -> list[TokenInfo]:
            tokens: list[TokenInfo] = []
            with await transport.open(_LIST_TOKENS, b"", deadline) as exchange:
                while (page := await exchange.receive()) is not None:
                    tokens += map(parse_token_info, wire.decode(pb.ListTokensResponse, page).tokens)
            return tokens

        return await self._connection.run(ask, repeatable=True)

    @operation
    async def revoke_token(self, name: str) -> None:
        """Refuse that token from now on, end its open calls, and free its nameless results."""
        await self._connection.call("RevokeToken", _revoking(name))


@requests.builder
def _creating(name: str, read_only: bool, prefixes: str | Iterable[str]) -> pb.CreateTokenRequest:
    listed = [requests.text(prefix, "a prefix") for prefix in ([prefixes] if isinstance(prefixes, str) else prefixes)]
    return pb.CreateTokenRequest(token=pb.TokenInfo(name=requests.text(name), read_only=read_only, prefixes=listed))


@requests.builder
def _revoking(name: str) -> pb.RevokeTokenRequest:
    return pb.RevokeTokenRequest(name=requests.text(name))
