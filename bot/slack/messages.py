"""What is said to the bot, and the shortcut on what anyone else said."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from slack_bolt.async_app import AsyncAck

from bot.slack.forms import WORKING
from bot.slack.modals import Body
from bot.slack.progress import ProgressNote
from bot.slack.runner import Outcome, Runner, outcome_of
from bot.slack.visit import Visit
from core.database import OUTAGES
from core.errors import Problem, Refused, UsageError
from core.events import is_new, message_key
from core.migrations import NewerSchema
from core.origin import Address
from core.slack.client import Slack
from core.slack.files import Upload, described
from handlers.declaration import Command, commands
from handlers.dispatch import not_confirmed
from handlers.guidance.next_steps import MENU, after_misreading, with_steps
from handlers.mentions import Request, understand
from handlers.parsing import LONGEST_LINE
from handlers.services import Services
from handlers.words import from_slack

DIAGNOSE = "diagnose_message"
# The keys of a message, a block or an attachment whose values a reader sees.
SEEN_KEYS = ("pretext", "title", "text", "value")
CONTROLS = ("actions", "accessory", "confirm")


class Messages:
    def __init__(self, services: Services, slack: Slack, runner: Runner, bot_user: str) -> None:
        self._services = services
        self._slack = slack
        self._runner = runner
        self._bot_user = bot_user

    async def on_message(self, body: Body, event: Body) -> None:
        is_for_us = event["type"] == "app_mention" or event.get("channel_type") == "im"
        is_typed = event.get("subtype") in (None, "thread_broadcast", "file_share")
        key = message_key(event["channel"], event["ts"])
        if event.get("user") == self._bot_user:
            # `doctor` writes a direct message, and looks here for proof that events arrive.
            with suppress(NewerSchema, *OUTAGES):
                await self._services.core.database.write(lambda session: is_new(session, key))
            return
        if not (is_for_us and is_typed and event.get("user")) or event.get("bot_id"):
            return
        team = event.get("user_team") or event.get("team")
        address = Address(event["channel"], event.get("thread_ts") or event["ts"], event["user"])
        visit = Visit(address, team, is_in_thread="thread_ts" in event)
        text = from_slack(re.sub(rf"<@{self._bot_user}(\|[^<>]*)?>", "", event.get("text", "")))
        is_shared, settled = bool(body.get("is_ext_shared_channel")), asyncio.Event()

        async def answer() -> None:
            try:
                requests = await self._requests(text, event)
            except Problem as mistake:
                await self._refuse(mistake, text, visit)
                return
            for command, arguments in requests:
                if not command.changes:
                    settled.set()
                if command.name == "converse" and is_shared:
                    arguments["privately"] = True
                note = ProgressNote(self._slack, self._runner.streams.answers, address)
                # The whole thread reads the note, and its details name commands and backends.
                told = None if is_shared else note
                async with note.shown(self._runner.ack_seconds / 4):
                    work = self._runner.start(self._runner.attempt(command, arguments, visit, told))
                    work.add_done_callback(lambda _: settled.set())
                    await self._runner.answer(work, visit)

        answering = self._runner.in_background(self._runner.once(answer, visit, key))
        answering.add_done_callback(lambda _: settled.set())
        # A change is recorded before the ack.
        with suppress(TimeoutError):
            await asyncio.wait_for(settled.wait(), self._runner.ack_seconds)

    async def on_diagnose(self, ack: AsyncAck, body: Body) -> None:
        """The answer is the asker's alone, and comes even where the bot is not in the channel."""
        await ack()
        message, user = body["message"], body["user"]
        thread_ts = message.get("thread_ts")
        address = Address(body["channel"]["id"], thread_ts, user["id"], body.get("response_url"))
        is_in_thread = thread_ts not in (None, message.get("ts"))
        visit = Visit(address, user.get("team_id"), is_in_thread=is_in_thread)
        self._runner.in_background(self._diagnose(message, visit))

    async def _diagnose(self, message: Body, visit: Visit) -> None:
        """Its text counts unless it has a log attached that can be read."""
        text, is_diagnosed = text_of(message)[-LONGEST_LINE:], False
        if not (text or message.get("files")):
            await self._refuse(UsageError("That message has no text or file to read."), "", visit)
        try:
            requests = await self._requests("", message) if message.get("files") else []
        except (Problem, *OUTAGES) as error:
            await self._refuse(error if isinstance(error, Problem) else not_confirmed(), "", visit)
            requests = []
        for command, arguments in requests:
            is_log = command.name == "diagnose"
            given = arguments if is_log else {**arguments, "privately": True}
            outcome = await self._answer_privately(command, given, visit)
            has_failed = isinstance(outcome, Problem) and not isinstance(outcome, Refused)
            is_diagnosed |= is_log and not has_failed
        if text and not is_diagnosed:
            # With its line end, even one word is not taken for a backend's name.
            await self._answer_privately(commands()["diagnose"], {"text": f"{text}\n"}, visit)

    async def _answer_privately(self, command: Command, arguments: Body, visit: Visit) -> Outcome:
        runner = self._runner
        work = runner.start(runner.attempt(command, arguments, visit))
        await asyncio.wait([work], timeout=runner.ack_seconds / 2)
        if not work.done():
            await runner.replies.privately(visit.private_address, WORKING)
        await runner.answer(work, visit)
        return outcome_of(work)

    async def _requests(self, text: str, message: Body) -> list[Request]:
        uploads = [await described(self._slack, Upload.of(f)) for f in message.get("files", ())]
        fleet = self._services.fleet
        backends = await fleet.core.database.read(fleet.all)
        return understand(text, uploads, [backend.name for backend in backends])

    async def _refuse(self, mistake: Problem, text: str, visit: Visit) -> None:
        steps = (
            after_misreading(text) if isinstance(mistake, UsageError) and text.strip() else [MENU]
        )
        message = with_steps(mistake.to_message(), steps)
        await self._runner.replies.privately(visit.private_address, message)


def text_of(message: Mapping[str, Any]) -> str:
    """All that it shows. Other bots keep theirs in blocks or attachments, with a stub as `text`."""
    said = from_slack(message.get("text") or "")
    is_typed = "bot_id" not in message and said  # Its blocks only say the same again.
    blocks = None if is_typed else message.get("blocks")
    pieces = [said, *_texts(blocks), *_texts(message.get("attachments"))]
    return "\n".join(dict.fromkeys(filter(None, pieces))).replace("```", "\n").strip()


def _texts(part: object) -> Iterator[str]:
    if isinstance(part, list):
        for item in part:
            yield from _texts(item)
    elif isinstance(part, dict) and part.get("type") not in CONTROLS:
        if part.get("type") in ("rich_text_section", "rich_text_preformatted", "rich_text_quote"):
            yield "".join(run.get("text") or run.get("url") or "" for run in part["elements"])
            return
        for key, value in part.items():
            if key in SEEN_KEYS and isinstance(value, str):
                yield from_slack(value)
            elif key not in CONTROLS:
                yield from _texts(value)
        if "fallback" in part and not part.keys() & {"text", "blocks", "fields"}:
            yield from_slack(str(part["fallback"]))
