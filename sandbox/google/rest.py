"""The path of every API call: route, faults, permission, validation, handler, record."""

import asyncio
import json
import re
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from inspect import isawaitable
from typing import Any, TypeVar
from urllib.parse import unquote

from aiohttp import web
from multidict import MultiDict

from sandbox.engine.controls import Json
from sandbox.engine.process import drop
from sandbox.google import errors, partial
from sandbox.google.discovery import document
from sandbox.google.errors import ApiError
from sandbox.google.faults import Faults
from sandbox.google.values import camel_case

Reply = Json | web.Response
Handler = TypeVar("Handler", bound=Callable[..., Reply | Awaitable[Reply]])
_CALLS_KEPT = 50_000


@dataclass
class Call:
    method: str
    permission: str
    path: str
    query: MultiDict[str]
    body: Json
    status: int = 200
    dropped: bool = False
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The body's fields that were sent as null, which `body` leaves out.
    cleared: Collection[str] = ()

    def flag(self, name: str) -> bool:
        return self.query.get(name, "").lower() == "true"


@dataclass
class Method:
    version: str
    id: str
    permission: str
    route: str | None
    when: Callable[..., bool] | None

    @property
    def api(self) -> str:
        return self.id.partition(".")[0]

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        route = self.route
        if route is None:
            definitions = document(f"{self.api}.{self.version}")
            found = definitions.methods[self.id]
            path = found.get("flatPath", found["path"])
            route = f"{found['httpMethod']} {definitions.prefix}{path}"
        return re.compile(re.sub(r"\{[^}]+\}", "([^/:]+)", route))


def serves(
    version: str,
    method_id: str,
    permission: str | None = None,
    *,
    route: str | None = None,
    when: Callable[..., bool] | None = None,
) -> Callable[[Handler], Handler]:
    """Marks a handler, which gets the call and then the variable parts of its path.

    The permission defaults to the method's id without its parents. `route` is for what has no
    discovery document, and `when` tells apart two APIs that share a path.
    """
    api, *_, collection, verb = method_id.split(".")
    needs = f"{api}.{collection}.{verb}" if permission is None else permission

    def mark(handler: Handler) -> Handler:
        vars(handler).setdefault("methods", []).append(
            Method(version, method_id, needs, route, when)
        )
        return handler

    return mark


def page(call: Call, key: str, items: list[Any], default_size: int = 500) -> Json:
    size = int(call.query.get("pageSize") or call.query.get("maxResults") or 0) or default_size
    token = call.query.get("pageToken") or "0"
    if not token.isdigit():
        raise ApiError(400, f"Invalid page token: '{token}'")
    start = int(token)
    reply: Json = {key: items[start : start + size]} if items[start:] else {}
    if start + size < len(items):
        reply["nextPageToken"] = str(start + size)
    return reply


class Router:
    def __init__(self, faults: Faults, services: list[object]) -> None:
        self.calls: deque[Call] = deque(maxlen=_CALLS_KEPT)
        self._faults = faults
        self._routes: list[tuple[Method, Callable[..., Any]]] = [
            (method, getattr(service, name))
            for service in services
            for name, member in vars(type(service)).items()
            for method in getattr(member, "methods", [])
        ]

    async def handle(self, request: web.Request) -> web.StreamResponse:
        line = f"{request.method} {request.rel_url.raw_path}"
        for method, handler in self._routes:
            if f"/{method.version}/" in line and (match := method.pattern.fullmatch(line)):
                parts = [unquote(part) for part in match.groups()]
                if method.when is None or method.when(*parts):
                    return await self._serve(request, method, handler, parts)
        self.calls.append(Call("unknown", "", request.path, MultiDict(), {}, 404))
        unknown = ApiError(404, f"The sandbox does not serve {request.method} {request.path}")
        return web.json_response(unknown.body("unknown"), status=404)

    async def _serve(
        self, request: web.Request, method: Method, handler: Callable[..., Any], parts: list[str]
    ) -> web.Response:
        query = MultiDict((camel_case(name), value) for name, value in request.query.items())
        call = Call(method.id, method.permission, request.path, query, {}, headers=request.headers)
        content = await request.content.read()
        fault = self._faults.take_call_fault(method.id)
        try:
            self._admit(method, call, fault)
            wanted = partial.paths_in(query.get("fields", ""))
            if method.route is None:
                definitions = document(f"{method.api}.{method.version}")
                definitions.check_selection(method.id, wanted)
                definitions.check_query(method.id, list(request.query.items()))
                sent = _parse(content)
                call.body = definitions.read_body(method.id, sent)
                call.cleared = [camel_case(name) for name in sent if sent[name] is None]
            reply = handler(call, *parts)
            reply = await reply if isawaitable(reply) else reply
            if wanted and isinstance(reply, dict):
                reply = partial.only(wanted, reply)
        except ApiError as error:
            reply = web.json_response(error.body(method.api), status=error.code)
        response = reply if isinstance(reply, web.Response) else web.json_response(reply)
        call.status, call.dropped = response.status, fault in ("drop", "stall")
        self.calls.append(call)
        # aiohttp has no event for a client that hangs up.
        while fault == "stall" and request.transport:
            await asyncio.sleep(0.05)
        return drop(request) if fault == "drop" else response

    def _admit(self, method: Method, call: Call, fault: int | str | None) -> None:
        service = f"{method.api}.googleapis.com"
        resource = call.path.partition(f"/{method.version}/")[2]
        if fault == 429:
            raise errors.rate_limited(service, "Queries")
        if fault == 503:
            raise ApiError(503, "The service is currently unavailable.")
        if service in self._faults.disabled_apis:
            project = re.search(r"projects/([^/:]+)", resource)
            raise errors.service_disabled(service, project[1] if project else "unknown")
        if method.permission and self._faults.denies(method.permission):
            raise errors.permission_denied(method.api, method.permission, resource)


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content or b"{}")
    except ValueError as error:
        raise ApiError(
            400, f"Invalid JSON payload received. {error}", reason="parseError"
        ) from None
