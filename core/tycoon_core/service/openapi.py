"""A service's OpenAPI document, derived from its routes and their messages."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tycoon_core import __version__
from tycoon_core.errors import Problem
from tycoon_core.routes import JSON, MSGPACK, Route
from tycoon_core.service.routing import PATH_PARAMETER


def document(service: str, routes: Sequence[Route[Any]], sockets: Sequence[str]) -> dict[str, Any]:
    """`sockets` are the paths of WebSockets, which OpenAPI has no way to describe."""
    types = [
        Problem,
        *(route.reply for route in routes),
        *(route.request for route in routes if route.request),
    ]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": f"Tycoon {service}", "version": __version__},
        "paths": paths,
        "x-websockets": sockets,
        "security": [{"token": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route[Any], schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    def content(kind: object) -> dict[str, Any]:
        if kind is bytes:
            return {route.media: {}}
        return {media: {"schema": schemas[kind]} for media in (JSON, MSGPACK)}

    parameters: list[dict[str, Any]] = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "integer" if name == "id" else "string"},
        }
        for name in PATH_PARAMETER.findall(route.path)
    ]
    operation: dict[str, Any] = {
        "summary": route.summary,
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done", "content": content(route.reply)},
            "default": {
                "description": "Refused",
                "content": {"application/problem+json": {"schema": schemas[Problem]}},
            },
        },
    }
    if route.request and route.method == "GET":
        query = components[route.request.__name__]
        operation["description"] = query.get("description", "")
        parameters += [
            {"name": name, "in": "query", "schema": rule} for name, rule in query["properties"].items()
        ]
    elif route.request:
        operation["requestBody"] = {"required": True, "content": content(route.request)}
    if route.keyed:
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}})
    if route.public:
        operation["security"] = []
    return operation
