"""The stand-in as a test or the sandbox's server holds it."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import web

from sandbox.slack.delivery import Delivery
from sandbox.slack.messages import Content, Message
from sandbox.slack.payloads import message_event
from sandbox.slack.people import Person
from sandbox.slack.state import Exchange, SlackCall, State
from sandbox.slack.web_api import WebApi
from sandbox.slack.workspace import BOT


class SlackStandIn(State):
    """A workspace with the app installed.

    slack.request_urls = [bot_url]
    await slack.person(OPERATOR).types("/gemma teardown l4")
    card = await slack.wait_for_message(button="Approve")
    await slack.person(ON_CALL).clicks(card, "Approve")
    """

    def __init__(self, *, any_token: bool = False) -> None:
        super().__init__(any_token=any_token)
        self._delivery = Delivery(self)

    def add_routes(self, app: web.Application) -> None:
        api = WebApi(self)
        app.router.add_get("/slack/api/{method}", api.method)
        app.router.add_post("/slack/api/{method}", api.method)
        app.router.add_post("/slack/response/{key}", api.response_url)
        app.router.add_post("/slack/upload/{file}", api.upload)
        app.router.add_get("/slack/files/{file}/{name}", api.download)
        app.router.add_get("/slack/link/{ticket}", self._delivery.serve_socket)

    def post(self, channel: str, content: Content, **options: Any) -> Message:
        message = super().post(channel, content, **options)
        # In its DMs an app hears its own messages too, and must not answer them.
        is_own = message.user == BOT and not message.ephemeral
        found = self.workspace.channels[channel]
        if is_own and found.kind == "im" and BOT in found.members:
            echo = Exchange(BOT, channel, message.ts, self.now(), message)
            echo.payload = message_event(self, message, "message")
            self.in_background(self._delivery.send_event(echo))
        return message

    async def stop(self) -> None:
        await super().stop()
        await self.drop_sockets()

    @property
    def api_url(self) -> str:
        return f"{self.url}/slack/api/"

    @property
    def socket_connections(self) -> int:
        return len(self._delivery.sockets)

    def person(self, user: str) -> Person:
        return Person(self, self._delivery, user)

    def calls_to(self, method: str) -> list[SlackCall]:
        return [call for call in self.calls if call.method == method]

    async def redeliver(self, exchange: Exchange, via: str | None = None) -> None:
        """Sends an event again with retry headers, as Slack does when it misses the ack."""
        await self._delivery.send("events_api", exchange, via)

    async def drop_sockets(self) -> None:
        """Closes every Socket Mode connection, as Slack does every few hours."""
        await self._delivery.close_sockets()

    async def wait_for_message(
        self,
        containing: str = "",
        *,
        button: str | None = None,
        after: Exchange | Message | None = None,
        visible_to: str | None = None,
        where: Callable[[Message], object] = bool,
        timeout: float = 60,
    ) -> Message:
        """The bot's first message that matches, now or once it is posted or edited."""
        deadline = asyncio.get_running_loop().time() + timeout
        while True:
            seen = [m for m in self.messages(visible_to=visible_to) if not after or m.ts > after.ts]
            for message in seen:
                if (
                    message.user == BOT
                    and containing in message.text
                    and (button is None or button in message.buttons)
                    and where(message)
                ):
                    return message
            if asyncio.get_running_loop().time() > deadline:
                refused = [
                    (c.method, c.outcome, c.details) for c in self.calls if c.outcome != "ok"
                ]
                raise TimeoutError(
                    f"No message with text {containing!r} and button {button!r}.\n"
                    f"Messages: {seen}\nRefused calls: {refused}"
                )
            await asyncio.sleep(0.02)
