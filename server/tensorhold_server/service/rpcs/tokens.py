"""CreateToken, ListTokens and RevokeToken."""

from tensorhold._common.errors import FailedPreconditionError, attempt
from tensorhold._common.protocol import wire
from tensorhold.v1 import tokens_pb2 as pb
from tensorhold_server.service.call import Call, ServerState


def create_token(store: ServerState, call: Call, request: pb.CreateTokenRequest) -> bytes:
    with attempt("create the token", request.token.name):
        if store.settings.no_auth:
            raise FailedPreconditionError("the server asks for no token, so it would limit nobody. Drop its --no-auth")
        return pb.CreateTokenResponse(secret=store.tokens.create(request.token)).SerializeToString()


def list_tokens(store: ServerState, call: Call, request: pb.ListTokensRequest) -> wire.Stream:
    pages = wire.pages((token.describe() for token in store.tokens), pb.TokenInfo.ByteSize)
    return wire.stream([pb.ListTokensResponse(tokens=page).SerializeToString() for page in pages], (), 0)


def revoke_token(store: ServerState, call: Call, request: pb.RevokeTokenRequest) -> bytes:
    with attempt("revoke the token", request.name):
        token = store.tokens.named(request.name)
        try:
            store.tokens.revoke(token)
        finally:
            store.lifetimes.release_token(token.id)
    return b""
