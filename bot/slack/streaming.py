"""Shows an answer in a thread as it arrives: first as a stream, and then by edits."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from sqlalchemy.orm import Session

from bot.slack.progress import ProgressNote
from bot.slack.unfinished import OpenAnswers
from core.columns import new_id
from core.messages import Message, Part, Prose, Tone
from core.origin import Address
from core.outbox.buttons import store_buttons
from core.runtime import Core
from core.slack.blocks import payload
from core.slack.client import Slack, SlackError
from core.slack.markdown import is_inert, pages, sanitized
from core.workflows.run import patiently
from handlers.call import AnswerSink

log = logging.getLogger(__name__)
# Slack ends a stream at about 11,000 bytes or 5 minutes.
PAGE_BYTES = 8000
DIRECT_STREAM_SECONDS = 240
# In a channel only the asker sees a stream grow, while everyone sees an edit.
CHANNEL_STREAM_SECONDS = 5
# All answers share 100 appends a minute, and share 50 edits a minute with the cards.
SECONDS_PER_APPEND, SECONDS_PER_EDIT = 0.65, 3


class Streams:
    """What the answers in progress share."""

    def __init__(self, core: Core, slack: Slack, team: str) -> None:
        self.core = core
        self.slack = slack
        self.team = team
        self.answers = OpenAnswers(core, slack)
        self.senders: set[asyncio.Task[None]] = set()


class StreamedAnswer(AnswerSink):
    """The model never waits for Slack: text collects here, and one task sends it on."""

    def __init__(
        self,
        streams: Streams,
        address: Address,
        privately: Callable[[Message], Awaitable[None]],
        note: ProgressNote | None,
        is_from_home: bool = False,
    ) -> None:
        self._streams = streams
        self._privately = privately
        self._note = note
        self._is_from_home = is_from_home
        self._core = streams.core
        self._address = address
        self._key = f"answer:{new_id()}"
        self._text = ""
        self._footer: Sequence[Part] = ()
        self._has_news = asyncio.Event()
        self._ended = asyncio.Event()
        self._stream_ts: str | None = None
        # Slack may have started a stream without telling us which.
        self._may_be_streaming = False

    async def working(self, words: str) -> None:
        if self._note:
            self._note.say(words)
        elif not self._is_from_home:  # There, a modal says so.
            await self._privately(Message(words, tone=Tone.WORKING))

    async def meanwhile(self, message: Message) -> None:
        await self._privately(message)

    async def begin(self, heading: Message | None) -> None:
        self.shown = True
        self._sender = asyncio.create_task(self._send(heading))
        self._streams.senders.add(self._sender)
        self._sender.add_done_callback(self._streams.senders.discard)

    async def write(self, markdown: str) -> None:
        self._text += markdown
        if self._text.strip():
            self._has_news.set()
            if self._note:
                self._note.end()

    async def end(self, footer: Sequence[Part]) -> None:
        if any((message := Message("", footer)).buttons()):
            store = partial(self._core.database.write, lambda s: store_buttons(s, message))
            await patiently(self._core, store)
        self._footer = footer
        self._ended.set()
        self._has_news.set()
        await asyncio.shield(self._sender)

    async def _send(self, heading: Message | None) -> None:
        answers, thread = self._streams.answers, self._address
        async with answers.holding(self._key, self._address, heading):
            if heading:
                thread = await patiently(self._core, partial(self._core.outbox.thread, self._key))
            await self._has_news.wait()
            if not await self._is_shown_by_stream(thread):
                await self._show_by_edits(thread, under=self._key if heading else None)
        await answers.release(self._key, self._may_be_streaming)

    async def _is_shown_by_stream(self, thread: Address) -> bool:
        if not (thread.thread_ts and self._text.strip() and _can_stream(self._text)):
            return False
        try:
            return await self._stream(thread)
        except SlackError as error:
            log.warning("A stream ended early: %s", error.code)
            self._may_be_streaming = self._stream_ts is None and error.may_have_acted
            return error.code == "stopped_by_user"

    async def _stream(self, thread: Address) -> bool:
        """Says whether the answer ended while it could still be streamed."""
        slack, sent = self._streams.slack, self._text
        started = await slack.call(
            "chat_startStream",
            channel=thread.channel,
            thread_ts=thread.thread_ts,
            recipient_user_id=self._address.user,
            recipient_team_id=self._streams.team,
            markdown_text=sent,
        )
        if not started["ts"]:
            return False
        self._stream_ts = started["ts"]
        call = partial(slack.call, channel=thread.channel, ts=self._stream_ts)
        is_direct = str(thread.channel).startswith("D")
        until = time.monotonic() + (DIRECT_STREAM_SECONDS if is_direct else CHANNEL_STREAM_SECONDS)
        await self._pause(SECONDS_PER_APPEND)
        while time.monotonic() < until and _can_stream(self._text):
            news, sent = self._text[len(sent) :], self._text
            if self._ended.is_set():
                footer = payload(Message("", self._footer))["blocks"]
                await call("chat_stopStream", markdown_text=news or None, blocks=footer)
                return True
            if news:
                await call("chat_appendStream", markdown_text=news)
            await self._pause(SECONDS_PER_APPEND)
        await call("chat_stopStream")
        return False

    async def _show_by_edits(self, thread: Address, under: str | None) -> None:
        """The whole text goes to the outbox each time, so no fault can lose or double a part."""
        while True:
            self._has_news.clear()
            is_whole = self._ended.is_set()
            texts = pages(sanitized(self._text.rstrip()), PAGE_BYTES)
            bodies: list[list[Part]] = [[Prose(text)] for text in texts] or [[]]
            bodies[-1] += self._footer
            messages = {f"{self._key}:{n}": Message("", parts) for n, parts in enumerate(bodies)}
            store = partial(self._store, messages, thread, under)
            await patiently(self._core, partial(self._core.database.write, store))
            if is_whole:
                return
            await self._pause(SECONDS_PER_EDIT)
            await self._has_news.wait()

    def _store(
        self, messages: dict[str, Message], thread: Address, under: str | None, session: Session
    ) -> None:
        outbox = self._core.outbox
        for key, message in messages.items():
            outbox.put(session, key, message, self._address, under=under)
            under = key  # So that no page overtakes the one before it.
        if self._stream_ts:
            outbox.adopt(session, next(iter(messages)), thread, self._stream_ts)

    async def _pause(self, seconds_if_alone: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds_if_alone * len(self._streams.senders)):
                await self._ended.wait()


def _can_stream(text: str) -> bool:
    """A stream cannot be corrected, and nothing says that a ping in its code stays silent."""
    return is_inert(text) and len(pages(text, PAGE_BYTES)) == 1
