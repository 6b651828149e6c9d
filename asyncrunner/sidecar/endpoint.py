"""A route as data, from which come both its handling and its entry in the OpenAPI document."""

import json
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from asyncrunner.model.errors import InputError, suggest, unique_keys
from asyncrunner.sidecar.protocol import MAX_BODY, Refusal, check_size, check_values

T = TypeVar("T")
Handler = Callable[..., Awaitable[Any]]
JSON = "application/json"


class Endpoint(msgspec.Struct, frozen=True):
    """One route: what it takes, what it answers, and the function that serves it."""

    method: str
    path: str
    handler: Handler  # gets the request, `query` and `body`; its docstring is the description
    answer: Any  # a type, or the media type of a response that the handler makes itself
    query: type[msgspec.Struct] | None = None
    body: Any = None
    checks_body: bool = False  # the handler checks the body itself, with better messages
    is_open: bool = False  # it tells nothing about jobs, so it needs no token

    async def handle(self, request: web.Request) -> web.StreamResponse:
        arguments = {}
        if self.query or self.path.startswith("/v1/"):
            query = _read_query(request, self.query)
            arguments = {"query": query} if self.query else {}
        if self.body:
            body = await _read_json(request)
            arguments["body"] = body if self.checks_body else _converted(body, self.body)
        answer = await self.handler(request, **arguments)
        return answer if isinstance(answer, web.StreamResponse) else json_response(answer)


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type=JSON)


def _read_query(request: web.Request, kind: type[msgspec.Struct] | None) -> Any:
    """Key by key: converting it as a whole would read the text "null" as no value."""
    types = _types_of(kind) if kind else {}
    given = {}
    for key in request.query:
        if key not in types:
            raise InputError(f"unknown parameter; {suggest(key, types)}", key)
        values = request.query.getall(key)
        if len(values) > 1 and key != "state":
            raise InputError("it is given twice; remove one", key)
        value = values if key == "state" else values[0]
        given[key] = value if types[key] == str | None else _converted(value, types[key], key)
    return kind and kind(**given)


@cache
def _types_of(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}


def _converted(value: Any, kind: type[T], *keys: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise InputError(f"{error}; /v1/openapi.json says what is expected", *keys) from None


async def _read_json(request: web.Request) -> Any:
    if request.content_type != JSON:  # which a form on another site cannot send
        raise Refusal("not_json", f"the body must be JSON; send the header `Content-Type: {JSON}`")
    check_size(request.content_length or 0)
    try:
        check_values(body := await request.read())
        # Decimals are kept as they were typed, so that a version 1.10 does not become 1.1.
        return json.loads(body, parse_float=str, parse_constant=str, object_pairs_hook=unique_keys)
    except web.HTTPRequestEntityTooLarge:
        check_size(MAX_BODY + 1)
    except InputError:
        raise
    except (ValueError, web.RequestPayloadError, ConnectionError) as error:
        raise InputError(f"the body is not JSON ({str(error).partition(chr(10))[0]}); send it as UTF-8 JSON") from None
    except RecursionError:
        raise InputError("the body is nested too deeply; /v1/openapi.json says what is expected") from None
