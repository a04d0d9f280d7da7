"""The requests that a bot sends: each is logged, checked, and perhaps broken on purpose."""

import json
import re
from collections.abc import Callable

from aiohttp import web

from sandbox.slack.arguments import Arguments, Refusal
from sandbox.slack.faults import rate_limited
from sandbox.slack.methods import METHODS, files
from sandbox.slack.methods.checks import need_scope
from sandbox.slack.rate_limits import RateLimits
from sandbox.slack.responses import use_response_url
from sandbox.slack.state import SlackCall, State
from sandbox.slack.workspace import APP_TOKEN, BOT_TOKEN


class WebApi:
    def __init__(self, slack: State) -> None:
        self._slack = slack
        self._limits = RateLimits()

    async def method(self, request: web.Request) -> web.Response:
        name = request.match_info["method"]
        try:
            args = await _read_arguments(request)
        except Refusal as refusal:
            return await self._serve(request, SlackCall(name, {}), _answering(refusal))
        in_body = str(args.pop("token", ""))
        token = _bearer(request) or in_body
        return await self._serve(
            request, SlackCall(name, args), lambda: self._run(name, token, args)
        )

    async def response_url(self, request: web.Request) -> web.Response:
        try:
            body = _json_object(await request.read())
        except Refusal:
            return web.Response(status=400, text="invalid_payload")
        key, call = request.match_info["key"], SlackCall("response_url", body)
        return await self._serve(request, call, lambda: use_response_url(self._slack, key, body))

    async def upload(self, request: web.Request) -> web.Response:
        file_id, content = request.match_info["file"], await request.read()
        call = SlackCall("upload", {"file_id": file_id})
        return await self._serve(
            request, call, lambda: files.receive(self._slack, file_id, content)
        )

    async def download(self, request: web.Request) -> web.Response:
        file_id, token = request.match_info["file"], _bearer(request)
        is_the_bot = token == BOT_TOKEN or (self._slack.any_token and token.startswith("xoxb-"))
        call = SlackCall("download", {"file_id": file_id})
        return await self._serve(
            request, call, lambda: files.download(self._slack, file_id, is_the_bot)
        )

    async def _serve(
        self, request: web.Request, call: SlackCall, act: Callable[[], web.Response]
    ) -> web.Response:
        self._slack.calls.append(call)
        if fault := self._slack.faults.take(call.method):
            call.outcome = fault.error if fault.kind == "error" else fault.kind
            return await fault.apply(request, act)
        response = act()
        is_file = "Content-Disposition" in response.headers
        text = "" if is_file else response.text or ""
        if response.content_type == "application/json" and not is_file:
            body = json.loads(text)
            call.outcome = body.get("error", "ok")
            call.details = body.get("response_metadata", {}).get("messages", [])
        else:
            call.outcome = "ok" if response.status == 200 else text
        return response

    def _run(self, name: str, token: str, args: Arguments) -> web.Response:
        slack = self._slack
        try:
            if name not in METHODS:
                raise Refusal("unknown_method", req_method=name)
            self._authenticate(name, token)
            run, per_minute, scope = METHODS[name]
            if scope:
                need_scope(slack, scope)
            channel = str(args.get("channel"))
            wait = slack.rate_limits and self._limits.spend(name, per_minute, channel, slack.now())
            if wait:
                return rate_limited(wait)
            body = {"ok": True, **run(slack, args)}
        except Refusal as refusal:
            return web.json_response(refusal.body)
        scopes = ",".join(sorted(slack.workspace.scopes))
        return web.json_response(body, headers={"x-oauth-scopes": scopes})

    def _authenticate(self, method: str, token: str) -> None:
        if not token:
            raise Refusal("not_authed")
        chosen = self._slack.any_token and re.fullmatch(r"(xoxb|xapp)-[\w-]+", token)
        if not chosen and token not in (BOT_TOKEN, APP_TOKEN):
            raise Refusal("invalid_auth")
        if token.startswith("xapp-") != (method == "apps.connections.open"):
            raise Refusal("not_allowed_token_type")


def _bearer(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer").strip()


def _answering(refusal: Refusal) -> Callable[[], web.Response]:
    return lambda: web.json_response(refusal.body)


async def _read_arguments(request: web.Request) -> Arguments:
    if request.content_type == "application/json" and (raw := await request.read()):
        return Arguments({**request.query, **_json_object(raw)})
    return Arguments({**request.query, **await request.post()})


def _json_object(raw: bytes) -> Arguments:
    try:
        body = json.loads(raw)
        json.dumps(body, ensure_ascii=False).encode()  # Refuses half a surrogate pair.
    except ValueError:
        raise Refusal("invalid_json") from None
    if not isinstance(body, dict):
        raise Refusal("json_not_object")
    return Arguments(body)
