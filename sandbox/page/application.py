"""The demo's application, which streams answers through the gateway and counts how each ends."""

import asyncio
import json
from collections import Counter
from typing import Annotated

import aiohttp
from aiohttp import web
from pydantic import Field

from sandbox.google import GoogleStandIn
from sandbox.google.run.gateway import haproxy
from sandbox.page.requests import Body, json_route
from sandbox.slack import NotPossible
from sandbox.slack.arguments import Json

_STREAMS, _TOKENS, _PAUSE_SECONDS = 4, 48, 0.2


class TrafficOrder(Body):
    name: Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*$")]
    """The backend to call."""
    key: Annotated[str, Field(pattern=r"^[\w-]+$")]


class DemoApplication:
    def __init__(self, google: GoogleStandIn) -> None:
        self._google = google
        self._calling: asyncio.Task[None] | None = None
        self._endings = Counter(answered=0, failed=0, cut=0)

    def add_routes(self, app: web.Application) -> None:
        app.router.add_post("/sandbox/traffic/start", json_route(TrafficOrder, self._start))
        app.router.add_post("/sandbox/traffic/stop", json_route(Body, self._stop))
        app.on_shutdown.append(self._stop)

    def view(self) -> Json:
        return {
            "missing": None if haproxy.program() else haproxy.MISSING,
            "has_gateway": self._google.gateway_url() is not None,
            "is_calling": self._calling is not None,
            "endings": self._endings,
            "servers": self._google.requests_through_gateway(),
        }

    async def _start(self, order: TrafficOrder) -> None:
        if (root := self._google.gateway_url()) is None:
            raise NotPossible("There is no gateway yet. Type /gemma keys add web.")
        await self._stop(order)
        self._endings = Counter(answered=0, failed=0, cut=0)
        self._calling = asyncio.create_task(self._call(f"{root}/{order.name}/v1", order))

    async def _stop(self, _: object) -> None:
        if calling := self._calling:
            self._calling = None
            calling.cancel()
            await asyncio.wait([calling])

    async def _call(self, url: str, order: TrafficOrder) -> None:
        async def one_user() -> None:
            while True:
                ending = await _stream(http, url, order.name)
                self._endings[ending] += 1
                await asyncio.sleep(_PAUSE_SECONDS)

        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {order.key}"}) as http:
            await asyncio.gather(*(one_user() for _ in range(_STREAMS)))


async def _stream(http: aiohttp.ClientSession, url: str, model: str) -> str:
    # With ignore_eos a simulated server writes filler, and leaves the demo's model to people.
    body = {
        "model": model,
        "messages": [{"role": "user", "content": "Hello"}],
        "stream": True,
        "max_tokens": _TOKENS,
        "ignore_eos": True,
    }
    ending = "failed"
    try:
        async with http.post(f"{url}/chat/completions", json=body, raise_for_status=True) as reply:
            ending = "cut"
            async for line in reply.content:
                choices = json.loads(line[5:]).get("choices") if line.startswith(b"data: {") else []
                if choices and choices[0].get("finish_reason") in ("length", "stop"):
                    ending = "answered"
    except (aiohttp.ClientError, TimeoutError):
        pass
    return ending
