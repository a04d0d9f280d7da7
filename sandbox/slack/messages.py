"""Messages and files, as stored and as a test reads them."""

import mimetypes
from dataclasses import dataclass, field
from typing import Literal

from sandbox.slack import pings
from sandbox.slack.arguments import Json
from sandbox.slack.blocks import buttons_in
from sandbox.slack.markdown import expanded
from sandbox.slack.text import flatten, unescape
from sandbox.slack.workspace import APP_ID, BOT, BOT_ID, OTHER_BOT, TEAM


@dataclass
class File:
    id: str
    name: str
    title: str
    alt_text: str
    length: int
    content: bytes = field(default=b"", repr=False)
    state: Literal["announced", "uploaded", "processing", "ready"] = "announced"
    url: str = ""
    """Where an app can download it, if a person uploaded it."""

    @property
    def mimetype(self) -> str:
        """Slack goes by the name, so it can be wrong."""
        guess = mimetypes.guess_type(self.name)[0]
        return guess or ("application/octet-stream" if b"\0" in self.content else "text/plain")

    @property
    def is_png(self) -> bool:
        return self.content.startswith(b"\x89PNG\r\n\x1a\n")

    def to_api(self) -> Json:
        names = {"id": self.id, "name": self.name, "title": self.title}
        kind = {"mimetype": self.mimetype, "filetype": self.name.rpartition(".")[2].lower()}
        urls = {"url_private": self.url, "url_private_download": self.url} if self.url else {}
        return {**names, "size": self.length, **kind, **urls}


@dataclass
class Content:
    """What one post or edit says. `fallback` is the top-level `text`, as sent."""

    fallback: str = ""
    blocks: list[Json] = field(default_factory=list)
    link_names: bool = False


@dataclass
class Stream:
    started: float
    mode: str | None
    recipient: str
    first_chunk: str
    state: Literal["open", "stopped", "stopped_by_user"] = "open"


@dataclass(eq=False, repr=False)
class Message:
    """A live view: it changes as the message is edited, streamed into or replied to."""

    channel: str
    ts: str
    user: str
    thread_ts: str | None = None
    only_for: str | None = None
    """The one user who sees it, if it is ephemeral."""
    fallback: str = ""
    blocks: list[Json] = field(default_factory=list)
    streamed: str = ""
    stream: Stream | None = None
    metadata: Json | None = None
    broadcast: bool = False
    files: list[File] = field(default_factory=list)
    attachments: list[Json] = field(default_factory=list)
    """Slack's older layout, in which other bots often keep their content."""
    replies: list["Message"] = field(default_factory=list)
    history: list[str] = field(default_factory=list)
    """Its `text` as first posted and after each edit."""
    pings: set[str] = field(default_factory=set)
    """Whom any version of it would notify."""
    notified: set[str] = field(default_factory=set)
    """Whose phone surely rings: those whom its top-level `text` mentioned when it was posted."""
    deleted: bool = False

    @property
    def text(self) -> str:
        """All that a reader sees, but the buttons. The fallback shows only without blocks."""
        if not self.blocks and not self.streamed:
            return unescape(self.fallback)
        return "\n".join(filter(None, [unescape(self.streamed), *map(flatten, self.blocks)]))

    @property
    def buttons(self) -> list[str]:
        return [unescape(button["text"]["text"]) for _, button in self.button_elements()]

    @property
    def ephemeral(self) -> bool:
        return self.only_for is not None

    @property
    def streaming(self) -> bool:
        """True until the bot stops the stream or repairs it, even once it has expired."""
        return self.stream is not None and self.stream.state == "open"

    def text_for(self, user: str) -> str:
        """In a channel only a stream's recipient sees it grow."""
        if self.stream and self.streaming and self.stream.recipient not in ("", user):
            return unescape(self.stream.first_chunk)
        return self.text

    def button_elements(self) -> list[tuple[str, Json]]:
        return buttons_in(self.blocks)

    def write(self, content: Content) -> None:
        self.fallback, self.blocks = content.fallback, content.blocks
        self.streamed, self.stream = "", None
        self.pings |= pings.in_text(content.fallback, bare_names=content.link_names)
        self.pings |= pings.in_blocks(content.blocks)
        self.history.append(self.text)

    def append(self, delta: str, blocks: list[Json]) -> None:
        self.streamed += delta
        self.blocks = self.blocks + blocks
        self.pings |= pings.in_stream(self.streamed) | pings.in_blocks(blocks)
        self.history.append(self.text)

    def to_api(self, *, with_payload: bool = True) -> Json:
        body: Json = {"type": "message", "ts": self.ts, "user": self.user, "team": TEAM}
        body["text"] = self.fallback
        if self.user == BOT:
            body |= {"bot_id": BOT_ID, "app_id": APP_ID}
        if self.user == OTHER_BOT:
            body |= {"bot_id": body.pop("user"), "subtype": "bot_message"}
        if self.attachments:
            body["attachments"] = self.attachments
        if blocks := expanded([{"type": "markdown", "text": self.streamed}, *self.blocks]):
            body["blocks"] = blocks
        if self.files:
            body["files"] = [file.to_api() for file in self.files]
        if self.thread_ts:
            body["thread_ts"] = self.thread_ts
        if self.broadcast:
            body["subtype"] = "thread_broadcast"
        if replies := [reply for reply in self.replies if not reply.ephemeral]:
            body |= {"thread_ts": self.ts, "reply_count": len(replies)}
            body["latest_reply"] = replies[-1].ts
        if self.metadata:
            summary = {"event_type": self.metadata["event_type"]}
            body["metadata"] = self.metadata if with_payload else summary
        return body

    def __repr__(self) -> str:
        audience = f" only for {self.only_for}" if self.only_for else ""
        return f"<{self.user} in {self.channel}{audience}: {self.text!r} {self.buttons}>"
