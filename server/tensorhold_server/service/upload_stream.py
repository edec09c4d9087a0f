"""The request stream of a CopyFromHost: declarations, then data, then the commit."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from tensorhold._common.errors import FailedPreconditionError, InvalidArgumentError, OutOfMemoryError
from tensorhold._common.protocol import stripes, wire
from tensorhold._common.protocol.messages import if_version, parse_spec
from tensorhold._common.tensor.layout import parse_layout
from tensorhold._common.tensor.spec import Shape, Spec, make_spec
from tensorhold.v1 import store_pb2 as pb
from tensorhold.v1.tensor_pb2 import Loan
from tensorhold.v1.verbatim_pb2 import Stored
from tensorhold_server.engine.transfers import read_chunks, write_bytes
from tensorhold_server.memory import Buffer, Pool, loans
from tensorhold_server.service import fields, reads, staging_rings
from tensorhold_server.service.call import Call

_CACHED_BYTES = 256  # of a declaration
_METADATA_SLACK = 16 << 20  # bytes


class HostArray(NamedTuple):
    """All that an upload declares about one array, except its name."""

    plain: Spec | None  # None where no bytes are sent
    layout: str
    shape: Shape
    diff: bool
    if_version: int | None
    same_as: int | None
    metadata: Mapping[str, str]
    source: fields.Ref | None
    keep_dtype: bool
    stored: Stored | None

    def spec(self, like: Spec | None = None) -> Spec:
        """The spec of the tensor that this array is the storage of.

        `like` is the tensor that it will be written into.
        """
        plain = self.plain
        if plain is None:
            raise InvalidArgumentError("the array has no spec")
        if not (self.layout or self.shape):
            return plain
        if like is not None and self.layout:
            spec = like.with_layout(self.layout).with_dtype(plain.dtype)
        elif self.layout and not self.shape and parse_layout(self.layout).split:
            spec = _with_full_blocks(plain, self.layout)
        else:
            spec = make_spec(plain.dtype, self.shape or plain.shape, self.layout)
        if plain.shape not in (spec.storage_shape, (spec.nbytes // spec.dtype.itemsize,)):
            raise InvalidArgumentError(
                f"{spec} is stored as shape {spec.storage_shape}, and the array has {plain.shape}"
            )
        return spec


def _with_full_blocks(plain: Spec, text: str) -> Spec:
    layout = parse_layout(text, len(plain.shape) - 1)
    if len(plain.shape) != len(layout.axes) + 1:
        raise InvalidArgumentError(
            f"layout {layout} stores {len(layout.axes) + 1} axes, and the array has shape {plain.shape}. To have "
            f"it packed, give its own layout and store_as='{layout}'; if it is packed, give its logical shape"
        )
    shape = list(plain.shape[:-1])
    shape[layout.axes.index(layout.split)] *= layout.block
    return make_spec(plain.dtype, tuple(shape), layout)


def _parse_array(serialized: bytes) -> HostArray:
    array = pb.CopyFromHostRequest.HostArray.FromString(serialized)
    plain = parse_spec(array.spec) if array.HasField("spec") else None
    if plain and plain.layout:
        raise InvalidArgumentError("an array's layout goes in its own `layout` field, and not in its spec")
    same_as = array.same_as if array.HasField("same_as") else None
    source = fields.parse_ref(array.source) if array.HasField("source") else None
    if source and (plain or same_as is not None):
        raise InvalidArgumentError("an array with a `source` has neither `spec` nor `same_as`")
    required, metadata = if_version(array), fields.parse_metadata(array)
    stored = array.stored if array.HasField("stored") else None
    return HostArray(
        plain,
        array.layout,
        tuple(array.shape),
        array.diff,
        required,
        same_as,
        metadata,
        source,
        array.keep_dtype,
        stored,
    )


_parse_common_array = lru_cache(maxsize=4096)(_parse_array)


def _offer_of_loan(description: bytes, loan: Loan) -> bytes:
    return pb.CopyFromHostResponse(loan=loan).SerializeToString() + description


def _offer_of_stripes(offered: pb.Stripes) -> bytes:
    return pb.CopyFromHostResponse(stripes=offered).SerializeToString()


class UploadStream:
    __slots__ = ("_call", "_latest", "arrays", "lender", "names", "sources")

    def __init__(self, call: Call, request: pb.CopyFromHostRequest) -> None:
        """Read all of the declarations."""
        self._call, self._latest = call, request
        self.names: list[str] = []
        self.arrays: list[HostArray] = []
        self.sources: list[str] = []  # the stored tensors that any of the arrays come from
        long_bytes = 0
        while True:
            declared = request.arrays
            fields.check_batch(len(self.names) + len(declared))
            for message in declared:
                self.names.append(message.name)
                # Without its name, a declaration is the same for many arrays, so its bytes are a cache key.
                message.name = ""
                if len(rest := message.SerializeToString()) < _CACHED_BYTES:
                    array = _parse_common_array(rest)
                else:
                    array = _parse_array(rest)
                    if (long_bytes := long_bytes + len(rest)) > call.references.memory.host.limit + _METADATA_SLACK:
                        raise OutOfMemoryError("the batch's metadata alone is over the host's quota")
                self.arrays.append(array)
                if array.source:
                    self.sources.append(array.source.name)
            if (lend_on := request.lend_on) or call.data or request.commit or request.raw:
                break
            request = self._next()
        if lend_on and not call.lends:
            raise FailedPreconditionError("only the local socket lends memory: send the bytes in `data`")
        # The device on which the client asks to borrow memory, if it does.
        self.lender = reads.lending_pool(call.references.memory, lend_on) if lend_on else None

    def staging_pool(self, destination: Pool) -> Pool:
        """Where the buffers to `fill` should lie. Bytes from the host can go straight to any device."""
        lender = self.lender
        return destination if lender is None or lender is self._call.references.memory.host else lender

    def fill(self, buffers: Sequence[Buffer], description: bytes = b"") -> None:
        """Return once the client has filled the buffers and committed. A `description` is sent with any loan."""
        call, lender = self._call, self.lender
        if raw := self._latest.raw:
            self._receive_raw(buffers)
        lends_them = lender is not None and {buffer.pool for buffer in buffers} <= {lender}
        writer = wire.ScatterWriter(() if lends_them or raw else buffers, write_bytes)
        if lends_them:
            call.reply_early(_offer_of_loan(description, loans.lend(buffers, call.fds, set(buffers))), untimed=True)
        elif lender is not None:
            for slot in staging_rings.slots(call, buffers, partial(_offer_of_loan, description), filling=False):
                writer.feed(slot.data)
        writer.feed(call.data)
        while not self._latest.commit:
            if self._next().arrays:
                raise InvalidArgumentError("an array was declared after the data began")
            writer.feed(call.data)
        writer.finish()

    def _receive_raw(self, buffers: Sequence[Buffer]) -> None:
        call = self._call
        if not call.carries_raw:
            raise FailedPreconditionError("only the data port takes `raw` bytes: send them in `data`")
        if call.data or self._latest.commit:
            raise InvalidArgumentError("a message with `raw` has neither `data` nor `commit`")
        on_host = all(buffer.slab.view is not None for buffer in buffers)
        pieces = [chunk for buffer in buffers for chunk in read_chunks(buffer)] if on_host else []
        if allowed := self._latest.stripes:  # and so the client waits to be told how many
            count = stripes.worth_using(sum(map(len, pieces)), allowed)
            call.move_in_stripes(pieces, count, _offer_of_stripes, sending=False)
        else:
            call.receive_raw(pieces)
        if on_host:
            return
        writer = wire.ScatterWriter(buffers, write_bytes)
        for slot in staging_rings.private_slots(call, buffers):
            call.receive_raw([slot.data])
            writer.feed(slot.data)

    def _next(self) -> pb.CopyFromHostRequest:
        if (raw := self._call.receive()) is None:
            raise InvalidArgumentError("the upload ended without `commit`, so nothing was written")
        self._latest, self._call.data = wire.decode_with_data(pb.CopyFromHostRequest, raw)
        if self._call.guard:
            self._call.guard.check(self._latest)
        return self._latest
