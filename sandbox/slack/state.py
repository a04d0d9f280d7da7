"""Everything the stand-in remembers, and the settings that tests may change."""

import asyncio
import secrets
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from sandbox.slack import pings
from sandbox.slack.arguments import Json
from sandbox.slack.faults import SlackFaults
from sandbox.slack.messages import Content, File, Message
from sandbox.slack.modals import Modal, Screen
from sandbox.slack.workspace import BOT, SIGNING_SECRET, Workspace


@dataclass
class SlackCall:
    """One request from the bot: a Web API method, "response_url", "upload" or "download"."""

    method: str
    arguments: Json
    outcome: str = "pending"
    """"ok", Slack's error string, or the kind of fault that hit it."""
    details: list[str] = field(default_factory=list)
    at: float = field(default_factory=time.time)


@dataclass(eq=False)
class Exchange:
    """One thing a person did, and how the bot took it."""

    user: str
    channel: str
    ts: str
    created: float
    message: Message | None = None
    """The message that was clicked or sent."""
    payload: Json = field(default_factory=dict, repr=False)
    ack: Json = field(default_factory=dict)
    ack_seconds: float | None = None
    error: str | None = None
    """Why the last delivery failed: operation_timeout, http_error or connection_failed."""
    attempts: int = 0
    responses: list[Message] = field(default_factory=list)
    """What the ack's body and the response_url posted or replaced."""
    key: str = field(default_factory=lambda: secrets.token_hex(12), repr=False)
    response_url_uses: int = 0
    trigger_used: bool = False

    @property
    def trigger_id(self) -> str:
        return f"{self.ts}.{self.key}"


class State:
    def __init__(self, *, any_token: bool = False) -> None:
        self.any_token = any_token
        self.url = ""
        self.request_urls: list[str] = []
        """Where the bot listens. Several take turns; Socket Mode connections come first."""
        self.signing_secret = SIGNING_SECRET
        self.socket_tickets: set[str] = set()
        """Each Socket Mode URL is good for one handshake, whether or not that succeeds."""
        self.rate_limits = True
        self.ack_limit = 3.0
        """Seconds for an ack, and the life of a trigger id."""
        self.retry_delays = [0.0, 60.0, 300.0]
        self.share_delay = 0.3

        self.workspace = Workspace()
        self.faults = SlackFaults()
        self.calls: list[SlackCall] = []
        self.exchanges: dict[str, Exchange] = {}
        self.files: dict[str, File] = {}
        self.modals: list[Modal] = []
        self.homes: dict[str, Screen] = {}
        self._messages: dict[str, Message] = {}
        self._last_microsecond = 0
        self._skipped = 0.0
        self._tasks: set[asyncio.Task[Any]] = set()

    def now(self) -> float:
        return time.monotonic() + self._skipped

    def advance(self, seconds: float) -> None:
        """Ages streams, response URLs, trigger ids and rate limits. Timestamps stay real."""
        self._skipped += seconds

    def next_ts(self) -> str:
        self._last_microsecond = max(self._last_microsecond + 1, time.time_ns() // 1000)
        return "{}.{:06}".format(*divmod(self._last_microsecond, 1_000_000))

    def messages(
        self, channel: str | None = None, *, visible_to: str | None = None
    ) -> list[Message]:
        """Oldest first, thread replies and ephemeral ones included."""
        return [
            message
            for message in self._messages.values()
            if channel in (None, message.channel)
            and (visible_to is None or self.can_see(visible_to, message))
        ]

    def can_see(self, user: str, message: Message) -> bool:
        is_member = user in self.workspace.channels[message.channel].members
        return is_member and message.only_for in (None, user) and not message.deleted

    def find(self, channel: str, ts: str) -> Message | None:
        """A message as the Web API finds it, which is never an ephemeral one."""
        message = self._messages.get(ts)
        return message if message and message.channel == channel and not message.ephemeral else None

    def post(
        self,
        channel: str,
        content: Content,
        *,
        user: str = BOT,
        thread_ts: object = None,
        only_for: str | None = None,
    ) -> Message:
        """Stores a message. A reply whose parent is not found lands in the channel, as in Slack."""
        message = Message(channel, self.next_ts(), user, only_for=only_for)
        message.write(content)
        message.notified = pings.in_text(content.fallback, bare_names=content.link_names)
        parent = self.find(channel, thread_ts) if isinstance(thread_ts, str) else None
        if parent and parent.thread_ts:
            parent = self.find(channel, parent.thread_ts)
        if parent:
            message.thread_ts = parent.ts
            parent.replies.append(message)
        self._messages[message.ts] = message
        return message

    def new_file(self, name: str, content: bytes) -> File:
        """One that a person has uploaded, to attach to a message or to a form."""
        file = File(
            f"F{secrets.token_hex(5).upper()}", name, name, "", len(content), content, "ready"
        )
        file.url = f"{self.url}/slack/files/{file.id}/{quote(name, safe='')}"
        self.files[file.id] = file
        return file

    def delete(self, message: Message) -> None:
        message.deleted = True
        self._messages.pop(message.ts, None)
        if parent := self._messages.get(message.thread_ts or ""):
            parent.replies = [reply for reply in parent.replies if reply is not message]

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def stop(self) -> None:
        self.faults.clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
