"""The OpenAPI document, made from the endpoints and the types that they take and give."""

import inspect
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from asyncrunner.model.records import Event
from asyncrunner.sidecar.endpoint import JSON, Endpoint
from asyncrunner.sidecar.protocol import MAX_BATCH, MAX_BODY, STATUS_OF, Error

_NULL = {"type": "null"}


def document(endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    kinds = [Error, Event, *(kind for each in endpoints for kind in (each.body, each.answer) if _is_type(kind))]
    found, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, found, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint, schemas)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "asyncrunner",
            "version": version("asyncrunner"),
            "description": f"A request may have {MAX_BODY >> 20} MiB, and be for {MAX_BATCH:,} jobs.",
        },
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }


def _is_type(kind: Any) -> bool:
    return kind is not None and not isinstance(kind, str)


def _operation(endpoint: Endpoint, schemas: dict[Any, Any]) -> dict[str, Any]:
    answer = {JSON: {"schema": schemas[endpoint.answer]}} if _is_type(endpoint.answer) else {endpoint.answer: {}}
    codes = ", ".join(f"{code} ({status})" for code, status in STATUS_OF.items())
    operation: dict[str, Any] = {
        "operationId": endpoint.handler.__name__,
        "description": inspect.getdoc(endpoint.handler),
        "parameters": _parameters(endpoint),
        "responses": {
            "200": {"description": "Done.", "content": answer},
            "default": {"description": f"An error: {codes}.", "content": {JSON: {"schema": schemas[Error]}}},
        },
    }
    if endpoint.body:
        operation["requestBody"] = {"required": True, "content": {JSON: {"schema": schemas[endpoint.body]}}}
    return operation | ({"security": []} if endpoint.is_open else {})


def _parameters(endpoint: Endpoint) -> list[dict[str, Any]]:
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
    parameters = [name] if "{name}" in endpoint.path else []
    for field in msgspec.structs.fields(endpoint.query) if endpoint.query else ():
        schema = msgspec.json.schema(field.type)
        schema = next(each for each in schema.get("anyOf", [schema]) if each != _NULL)
        default = {} if field.default is None else {"default": field.default}
        parameters.append({"name": field.name, "in": "query", "schema": schema | default})
    return parameters
