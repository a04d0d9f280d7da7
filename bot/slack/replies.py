"""Gets an answer to the person who asked, wherever they asked."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

from core.columns import new_id
from core.database import OUTAGES
from core.messages import Buttons, Message
from core.migrations import NewerSchema
from core.origin import Address
from core.outbox.buttons import store_buttons
from core.runtime import Core
from core.slack.blocks import classic, payload
from core.slack.client import Slack, SlackError
from core.workflows.run import patiently

log = logging.getLogger(__name__)


class Replies:
    def __init__(self, core: Core, slack: Slack) -> None:
        self._core = core
        self._slack = slack
        self._out_of_time: asyncio.Future[None] = asyncio.Future()

    def stop_waiting_for_buttons(self) -> None:
        """For a process that is about to end, and would take the words with it."""
        self._out_of_time.set_result(None)

    async def content(self, message: Message) -> dict[str, Any]:
        return payload(await self.with_live_buttons(message))

    async def with_live_buttons(self, message: Message) -> Message:
        """A button works only once it is stored, so with no database the words go alone."""
        if not any(message.buttons()):
            return message
        write = self._core.database.write(lambda session: store_buttons(session, message))
        storing = asyncio.create_task(write)
        try:
            await asyncio.wait([storing, self._out_of_time], return_when=asyncio.FIRST_COMPLETED)
            if storing.done():
                with suppress(NewerSchema, *OUTAGES):
                    storing.result()
                    return message
        finally:
            storing.cancel()
        words = [part for part in message.parts if not isinstance(part, Buttons)]
        return replace(message, parts=words)

    async def privately(self, address: Address, message: Message) -> None:
        """Where only the asker sees it, or else as a direct message, which is kept."""
        if str(address.channel).startswith("D") and not (address.response_url or message.is_secret):
            await self.openly(address, message)  # They wrote to the bot alone.
            return
        # Only chat.postEphemeral is documented to reach a thread, but it needs the bot to be there.
        ways = [self._post_ephemeral] if address.thread_ts or not address.response_url else []
        if address.response_url:
            ways.append(self._respond)
        simpler = classic(message)
        for send in ways:
            for pause, form in enumerate([message, simpler]):
                await asyncio.sleep(pause)
                try:
                    await send(address, await self.content(form))
                    return
                except SlackError as error:
                    log.warning("Slack did not take a private reply: %s", error.code)
                    if not error.may_pass and list(simpler.parts) == list(message.parts):
                        break
        await self.directly(address, message)

    async def directly(self, address: Address, message: Message) -> None:
        if message.is_secret:
            await self._slack.call("chat_postMessage", channel=address.user, **payload(message))
        else:
            await self.openly(Address(address.user, user=address.user), message)

    async def openly(self, address: Address, message: Message) -> None:
        key = f"reply:{new_id()}"
        await patiently(self._core, lambda: self._core.outbox.send(key, message, address))

    async def _post_ephemeral(self, address: Address, content: dict[str, Any]) -> None:
        place = {"channel": address.channel, "thread_ts": address.thread_ts, "user": address.user}
        await self._slack.call("chat_postEphemeral", **place, **content)

    async def _respond(self, address: Address, content: dict[str, Any]) -> None:
        await self._slack.respond(str(address.response_url), content)
