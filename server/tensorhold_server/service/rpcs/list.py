"""List: the description of one tensor, or a page of those under a prefix."""

from tensorhold._common.errors import InvalidArgumentError, attempt
from tensorhold.v1 import store_pb2 as pb
from tensorhold_server.service import fields, reads
from tensorhold_server.service.call import Call, ServerState
from tensorhold_server.store.registry import ONE_NAME, require
from tensorhold_server.store.value import Value

_PAGE_TENSORS = 2000
_TENSORS = pb.ListResponse.TENSORS_FIELD_NUMBER


def list_tensors(store: ServerState, call: Call, request: pb.ListRequest) -> bytes:
    if request.HasField("tensor"):
        ref = fields.parse_ref(request.tensor)

        def newer() -> Value | None:
            value = store.registry.peek(ref.name)
            if value is None and ref.name.endswith("/") and store.registry.page(ref.name, count=1).values:
                raise InvalidArgumentError(f"other names start with it. {ONE_NAME}: use view_many with newer_than=")
            return value if value and value.version > request.wait.newer_than else None

        if request.HasField("wait"):
            with attempt("wait for", ref.name):
                value: Value | None = reads.wait_for(store, call, [ref.name], request.wait, newer)
        else:
            value = store.registry.peek(ref.name)
        return fields.describe(_TENSORS, ref.name, require(value, ref.name, ref.if_version))
    found = store.registry.page(call.visible(request.prefix), request.page_token, _PAGE_TENSORS + 1).values
    page = fields.first_page(_TENSORS, found)[:_PAGE_TENSORS]
    last_name = list(found)[len(page) - 1] if len(page) < len(found) else ""
    return b"".join(page) + pb.ListResponse(next_page_token=last_name).SerializeToString()
