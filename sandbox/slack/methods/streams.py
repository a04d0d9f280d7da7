"""Streaming a message into a thread."""

from sandbox.slack.arguments import Arguments, Json, Refusal
from sandbox.slack.messages import Content, Message, Stream
from sandbox.slack.methods.checks import (
    checked_blocks,
    read_metadata,
    visible_channel,
    writable_channel,
)
from sandbox.slack.state import State
from sandbox.slack.workspace import BOT

_TOTAL_BYTES = 11_000  # Reports put the cap between 10,600 bytes and 12,000 characters.
_LIFETIME_SECONDS = 300


def start(slack: State, args: Arguments) -> Json:
    channel = writable_channel(slack, args.required("channel"))
    parent = slack.find(channel.id, args.optional("thread_ts"))
    if parent is None:
        raise Refusal("invalid_thread_ts")
    for recipient in ("recipient_team_id", "recipient_user_id"):
        if channel.kind != "im" and not args.optional(recipient):
            raise Refusal(f"missing_{recipient}")
    mode, delta = _read_delta(args)
    _check_size(delta)
    message = slack.post(channel.id, Content(), thread_ts=parent.ts)
    message.history.clear()
    message.stream = Stream(slack.now(), mode, args.optional("recipient_user_id"), delta)
    message.append(delta, [])
    return {"channel": channel.id, "ts": message.ts}


def append(slack: State, args: Arguments) -> Json:
    message, stream = _open_stream(slack, args)
    if _read_delta(args)[0] is None:
        raise Refusal("invalid_arguments", "missing required field: markdown_text")
    _extend(message, stream, args, [])
    return {"channel": message.channel, "ts": message.ts}


def stop(slack: State, args: Arguments) -> Json:
    message, stream = _open_stream(slack, args)
    blocks = args.structure("blocks", list, "invalid_blocks_format") or []
    if len(blocks) > 50:
        raise Refusal("msg_blocks_too_many")
    metadata = read_metadata(args)
    _extend(message, stream, args, checked_blocks(slack, blocks))
    stream.state, message.metadata = "stopped", metadata
    return {"channel": message.channel, "ts": message.ts, "message": message.to_api()}


def is_live(slack: State, message: Message) -> bool:
    if message.stream is None or not message.streaming:
        return False
    return slack.now() - message.stream.started <= _LIFETIME_SECONDS


def _open_stream(slack: State, args: Arguments) -> tuple[Message, Stream]:
    channel = visible_channel(slack, args.required("channel"))
    message = slack.find(channel.id, args.required("ts"))
    if message is None:
        raise Refusal("message_not_found")
    if message.user != BOT:
        raise Refusal("message_not_owned_by_app")
    if message.stream and message.stream.state == "stopped_by_user":
        raise Refusal("stopped_by_user")
    if message.stream is None or not is_live(slack, message):
        raise Refusal("message_not_in_streaming_state")
    return message, message.stream


def _extend(message: Message, stream: Stream, args: Arguments, blocks: list[Json]) -> None:
    mode, delta = _read_delta(args)
    if mode and stream.mode not in (None, mode):
        raise Refusal("streaming_mode_mismatch")
    _check_size(message.streamed + delta)
    stream.mode = stream.mode or mode
    message.append(delta, blocks)


def _read_delta(args: Arguments) -> tuple[str | None, str]:
    """Which of the two forms the call uses, if any, and its text."""
    markdown = args.optional("markdown_text")
    chunks = args.structure("chunks", list, "invalid_chunks")
    if markdown and chunks:
        raise Refusal("cannot_provide_both_markdown_text_and_chunks")
    if not chunks:
        return ("markdown_text" if markdown else None), markdown
    for chunk in chunks:
        is_text = isinstance(chunk, dict) and chunk.get("type") == "markdown_text"
        if not is_text or not isinstance(chunk.get("text"), str):
            raise Refusal("invalid_chunks")
    return "chunks", "".join(chunk["text"] for chunk in chunks)


def _check_size(text: str) -> None:
    if len(text.encode()) > _TOTAL_BYTES:
        raise Refusal("msg_too_long")
