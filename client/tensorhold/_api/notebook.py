"""What a Store and a Tensor look like in a notebook. Every value passes through `_cell`, which escapes it."""

from collections.abc import Iterable, Sequence
from html import escape

from tensorhold._api.words import COLUMNS, counted, summary, tensor_facts, visible
from tensorhold._calls.handle import Handle
from tensorhold._calls.results import parse_info
from tensorhold._common.errors import TensorholdError
from tensorhold._common.protocol import wire
from tensorhold._common.sizes import format_size
from tensorhold._transport import Transport
from tensorhold._transport.connection import Connection
from tensorhold.v1 import store_pb2 as pb

_MOST_ROWS = 50


async def store_html(connection: Connection) -> str:
    async def look(transport: Transport, deadline: float) -> tuple[pb.InfoResponse, pb.ListResponse]:
        info = await transport.call(wire.METHODS["Info"], b"", deadline)
        return info, await transport.call(wire.METHODS["List"], b"", deadline)

    title = f"Store at {connection.endpoint.address}"
    try:
        server, page = await connection.run(look, repeatable=True, until=0)
    except TensorholdError as error:
        return _table(f"{title}: {error}", [])
    memory = (f"{each.name} {format_size(each.used)} of {format_size(each.limit)}" for each in server.devices)
    rows = [_row(summary(parse_info(info), connection)) for info in page.tensors[:_MOST_ROWS]]
    if (more := server.tensors - len(rows)) > 0:
        rows.append(_row([f"and {more:,} more"]))
    heading = [_row(COLUMNS, "th")] if rows else []
    return _table(" · ".join([title, counted(server.tensors, "tensor"), *memory]), heading + rows)


def tensor_html(tensor: Handle) -> str:
    facts = [*tensor_facts(parse_info(tensor._cached.info), tensor._connection), *sorted(tensor.metadata.items())]
    rows = [f"<tr>{_cell(label, 'th')}{_cell(value, 'td')}</tr>" for label, value in facts]
    return _table(f"Tensor {tensor.name or '(unnamed)'}{'.diff' * tensor._is_diff}", rows)


def _table(caption: str, rows: Sequence[str]) -> str:
    # The classes keep MathJax from typesetting what lies between two dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore">{_cell(caption, "caption")}{"".join(rows)}</table>'


def _row(cells: Iterable[str], tag: str = "td") -> str:
    return f"<tr>{''.join(_cell(text, tag) for text in cells)}</tr>"


def _cell(text: str, tag: str) -> str:
    return f'<{tag} style="text-align:left">{escape(visible(text))}</{tag}>'
