"""The page's URLs, and who may fetch them. Every route is a GET that only reads."""

import hmac
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from tensorhold._api import words
from tensorhold._api.blocking.store import Store
from tensorhold._cli import samples
from tensorhold._cli.ui.panels import Panels, Query
from tensorhold._common.errors import DeadlineError, TensorholdError, UnavailableError
from tensorhold._common.sizes import format_size
from tensorhold._common.tensor.dtypes import dtype_name

_HERE = Path(__file__).parent
_TABS = {"/": "Tensors", "/memory": "Memory", "/commits": "Commits", "/cluster": "Cluster"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Site:
    """The token stays in each URL. A cookie would not do, since browsers send it to every port of a host."""

    def __init__(self, store: Store, prompt_store: Store, ip: str, token: str) -> None:
        self._token, self._hosts = token, {ip, "localhost", "127.0.0.1", "::1"}
        self._panels, self._templates = Panels(store, prompt_store), _templates(store.address)
        pages = [Route(path, partial(self._admitting, self._page)) for path in _TABS]
        panels = Route("/panels/{name}", partial(self._admitting, self._panel))
        self.app = Starlette(routes=[*pages, panels, Mount("/static", StaticFiles(directory=_HERE / "static"))])

    def _admitting(self, answer: Callable[[Request], Response], request: Request) -> Response:
        given = request.query_params.get("token", "")
        if request.url.hostname not in self._hosts or not hmac.compare_digest(given.encode(), self._token.encode()):
            return PlainTextResponse("Open the whole URL that `tensorhold ui` printed, with its token.", 403, _HEADERS)
        return answer(request)

    def _page(self, request: Request) -> Response:
        return HTMLResponse(self._render("page", request.query_params, path=request.url.path), headers=_HEADERS)

    def _panel(self, request: Request) -> Response:
        name, query = request.path_params["name"], request.query_params
        if name not in Panels.NAMES:
            raise HTTPException(404)
        try:
            stamp = self._panels.stamp(name, query)
            headers = _HEADERS | ({"ETag": f'"{stamp}"'} if stamp else {})
            if stamp and request.headers.get("If-None-Match") == headers["ETag"]:
                return Response(status_code=304, headers=headers)
            variables = getattr(self._panels, name)(query)
        except TensorholdError as error:
            status = 503 if isinstance(error, UnavailableError | DeadlineError) else 200
            return HTMLResponse(self._render("panels/failure", query, panel=name, error=error), status, _HEADERS)
        return HTMLResponse(self._render(f"panels/{name}", query, **variables), headers=headers)

    def _render(self, template: str, query: Query, **variables: Any) -> str:
        def link(path: str = "", **changes: Any) -> str:
            """To another tab, or else to this one with some of its query changed."""
            fields = {"token": self._token, **({} if path else query), **changes}
            return f"{path}?{urlencode({key: value for key, value in fields.items() if value}, safe='/')}"

        return self._templates.get_template(f"{template}.html").render(variables, query=query, link=link)


def _templates(address: str) -> jinja2.Environment:
    """Whatever a template prints is escaped as HTML, after its control codes and bidi marks are made visible."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else words.visible(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(address=address, tabs=_TABS)
    templates.filters.update(
        brief=samples.brief,
        clock=lambda seconds: time.strftime("%T", time.localtime(seconds)),
        counted=words.counted,
        dtype=dtype_name,
        duration=words.duration,
        grouped="{:,}".format,
        limits=words.token_limits,
        shape=words.shape_text,
        size=format_size,
    )
    return templates
