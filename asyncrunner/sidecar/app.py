"""The web application: its routes, who may use them, and what every answer has in common."""

import logging
import socket
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from asyncrunner import AsyncrunnerError, Runner
from asyncrunner.sidecar import access, api, openapi, operations
from asyncrunner.sidecar.endpoint import JSON, Endpoint, json_response
from asyncrunner.sidecar.protocol import MAX_BODY, STATUS_OF, Error, Refusal, Trouble
from asyncrunner.sidecar.streams import OPEN_STREAMS

log = logging.getLogger("asyncrunner")

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",  # a log is text, whatever is in it
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


async def describe(request: web.Request) -> web.Response:
    """This document."""
    return json_response(openapi.document(ENDPOINTS))


ENDPOINTS: tuple[Endpoint, ...] = (
    *api.ENDPOINTS,
    *operations.ENDPOINTS,
    Endpoint("GET", "/v1/openapi.json", describe, JSON, is_open=True),
)


def make_app(runner: Runner, token: str | None) -> web.Application:
    """The token is asked for on every connection but those of the Unix socket."""

    def guarded(endpoint: Endpoint) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if not endpoint.is_open:
                access.check_origin(request)
                if _is_on_socket(request):
                    access.check_host(request)
                else:
                    access.check_token(request, token)
            return await endpoint.handle(request)

        return handle

    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY + 1)
    app[api.RUNNER], app[OPEN_STREAMS] = runner, set()
    for endpoint in ENDPOINTS:
        for method in (endpoint.method, "HEAD") if endpoint.is_open else (endpoint.method,):  # some probes use it
            app.router.add_route(method, endpoint.path.replace("{name}", "{name:[^/]+}"), guarded(endpoint))
    for file in (files(__package__) / "dashboard").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/static/{file.name}"
            app.router.add_get(path, _serving(file.read_bytes(), media_type))
    app.cleanup_ctx.append(operations.measuring_the_process)
    app.on_response_prepare.append(_add_headers)
    app.on_shutdown.append(_end_streams)
    return app


def _is_on_socket(request: web.Request) -> bool:
    connection = request.get_extra_info("socket")
    return connection is not None and connection.family == socket.AF_UNIX


def _serving(content: bytes, media_type: str) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return web.Response(body=content, content_type=media_type, charset="utf-8")

    return handle


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    error: AsyncrunnerError
    headers = {}
    try:
        return await handler(request)
    except AsyncrunnerError as raised:
        error = raised
    except web.HTTPMethodNotAllowed as raised:
        headers["Allow"] = ", ".join(sorted(raised.allowed_methods))
        error = Refusal("wrong_method", f"this route does not take {request.method}; use {headers['Allow']}")
    except web.HTTPNotFound:
        error = Refusal("no_such_route", "there is no such route; /v1/openapi.json lists them")
    except Exception:
        log.exception("internal error in answering %s %s", request.method, request.path)
        error = Refusal("internal_error", "the sidecar has met an error of its own; its log has the details")
    trouble = Trouble.of(error)
    response = json_response(Error(trouble), STATUS_OF[trouble.code])
    response.headers.update(headers | ({"WWW-Authenticate": "Bearer"} if response.status == 401 else {}))
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


async def _end_streams(app: web.Application) -> None:
    for task in app[OPEN_STREAMS]:
        task.cancel()
