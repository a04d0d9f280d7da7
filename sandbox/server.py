"""One loopback server with the stand-ins for Slack, Google and PagerDuty, and the demo page."""

import asyncio
import socket
from contextlib import AsyncExitStack
from typing import Self

from aiohttp import web
from aiohttp.typedefs import Handler

from sandbox.google import GoogleStandIn
from sandbox.page import ModelStatus, Page, refuse_other_sites
from sandbox.pagerduty import PATH as PAGERDUTY_PATH
from sandbox.pagerduty import PagerDutyStandIn
from sandbox.slack import BOT_TOKEN, SlackStandIn
from sandbox.vllm.program import Vllm

__all__ = ["PROJECT", "ModelStatus", "Sandbox"]

PROJECT = "gemma-ops-sandbox"
_LARGEST_REQUEST = 64 * 2**20


class Sandbox:
    """Serves while its `async with` block runs. Port 0 picks a free port.

    With `any_token`, Slack takes every well-formed token, for bots that others configure.
    With `vllm`, servers boot that program and not the simulated engine.
    """

    def __init__(
        self,
        port: int = 0,
        *,
        model_url: str | None = None,
        boot_seconds: float = 3.0,
        any_token: bool = False,
        vllm: Vllm | None = None,
    ) -> None:
        self.url = ""
        self.slack = SlackStandIn(any_token=any_token)
        self.google = GoogleStandIn(model_url=model_url, boot_seconds=boot_seconds, vllm=vllm)
        self.pagerduty = PagerDutyStandIn()
        self.model_status = (
            ModelStatus("Your model server", model_url)
            if model_url
            else ModelStatus("No model", "Servers answer with filler text.")
        )
        if vllm:
            self.model_status = ModelStatus("Real vLLM, on this CPU", vllm.changes[0])
        # Added to every request, as a network would.
        self.round_trip_seconds = 0.0
        self._port = port
        self._running = AsyncExitStack()

    def environment(self) -> dict[str, str]:
        """The variables that point the product at this sandbox."""
        return {
            "SLACK_API_URL": self.slack.api_url,
            "SLACK_BOT_TOKEN": BOT_TOKEN,
            "SLACK_SIGNING_SECRET": self.slack.signing_secret,
            "PAGERDUTY_API_URL": self.url + PAGERDUTY_PATH,
            "GOOGLE_API_URL": self.url,
            "GOOGLE_CLOUD_PROJECT": PROJECT,
            "GEMMA_OPS_SERVER_URL": self.url + "/hosts/{ip}/{port}",
        }

    async def __aenter__(self) -> Self:
        @web.middleware
        async def add_latency(request: web.Request, handler: Handler) -> web.StreamResponse:
            if self.round_trip_seconds:
                await asyncio.sleep(self.round_trip_seconds)
            return await handler(request)

        middlewares = [refuse_other_sites, add_latency]
        app = web.Application(middlewares=middlewares, client_max_size=_LARGEST_REQUEST)
        self.slack.add_routes(app)
        self.pagerduty.add_routes(app)
        Page(self.slack, self.google, self.pagerduty, lambda: self.model_status).add_routes(app)
        self.google.add_routes(app)
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", self._port)))
            self.url = self.slack.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await self.google.start(self.url)
            stack.push_async_callback(self.google.stop)
            stack.push_async_callback(self.slack.stop)
            await web.SockSite(runner, listener).start()
            self._running = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._running.aclose()
