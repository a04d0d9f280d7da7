"""Turns a log's entries and text into plain lines."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_MESSAGE_KEYS = ("message", "msg", "MESSAGE", "log", "text")
# Who sent a record and when, or what a user typed: neither says what went wrong.
_NOT_THE_MESSAGE = frozenset(
    {"@type", "instance", "container", "involvedObject", "source", "apiVersion", "kind", "stream"}
    | {"time", "timestamp", "ts", "severity", "level", "labels", "managedFields"}
    | {"prompt", "messages", "content", "completion"}
)
_ENVELOPE = frozenset(
    {"logName", "insertId", "resource", "receiveTimestamp", "operation", "trace", "spanId"}
    | {"httpRequest", "protoPayload", "sourceLocation"}
)
_DEEPEST = 12

LONGEST_LINE = 32_768
# The pieces of a longer line overlap, so that a message is whole in one of them.
OVERLAP = 1_000

# Also as syslog, JSON and `cat -v` spell the escape character.
_COLOURS = {
    escape: re.compile(re.escape(escape) + r"\[[0-9;?]{0,40}[A-Za-z]")
    for escape in ("\x1b", "#033", r"\u001b", r"\x1b", r"\033", "^[")
}
_BLOCK = 1 << 16


# One entry, or any other structured record


def entry_lines(entry: Mapping[str, Any]) -> list[str]:
    """The lines that an entry stands for. They are not yet redacted."""
    return split_lines(entry_text(entry))


def entry_text(entry: Mapping[str, Any]) -> str:
    parts = []
    if isinstance(request := entry.get("httpRequest"), Mapping):
        keys = ("requestMethod", "status", "latency", "requestUrl")
        parts.append(" ".join(str(request[key]) for key in keys if key in request))
    if (text := entry.get("textPayload")) is not None:
        parts.append(str(text))
    elif isinstance(audit := entry.get("protoPayload"), Mapping):
        parts.append(_audit_text(audit))
    elif (payload := entry.get("jsonPayload")) is not None:
        parts.append(_record_text(payload) if isinstance(payload, Mapping) else str(payload))
    else:
        parts.append(_record_text({key: entry[key] for key in entry if key not in _ENVELOPE}))
    return "\n".join(parts)


def _record_text(record: Mapping[str, Any]) -> str:
    """The message, and under it the other fields, where an error's code or traceback may be."""
    rest = dict(record)
    key = next((key for key in _MESSAGE_KEYS if isinstance(rest.get(key), str)), None)
    message = rest.pop(key) if key else ""
    # A Kubernetes event says what happened in `reason`.
    if message and isinstance(rest.get("reason"), str):
        message = f"{rest.pop('reason')}: {message}"
    # Go's loggers end the process at these levels, and nothing else in the record says so.
    if message and rest.get("level") in ("fatal", "panic"):
        message = f"level={rest['level']} {message}"
    return f"{message}\n{' '.join(_fields(rest))}"


def _audit_text(audit: Mapping[str, Any]) -> str:
    """The call and its outcome. The request is left out: it holds settings, and maybe secrets."""
    words = [str(audit[key]) for key in ("methodName", "resourceName") if audit.get(key)]
    words += _fields(audit.get("status"))
    if isinstance(response := audit.get("response"), Mapping):
        words += _fields(response.get("error"))
    if isinstance(metadata := audit.get("metadata"), Mapping):
        words += _fields({key: value for key, value in metadata.items() if "eason" in key})
    return " ".join(words or _fields(audit))


def _fields(value: object, name: str = "", depth: int = 0) -> Iterator[str]:
    """Each leaf as `name: value`. The names stay, because redaction goes by them."""
    if depth > _DEEPEST or value is None:
        return
    if isinstance(value, Mapping):
        for key, inner in value.items():
            if key not in _NOT_THE_MESSAGE:
                yield from _fields(inner, key, depth + 1)
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(inner, name, depth + 1)
    else:
        yield f"{name}: {value}" if name and name not in _MESSAGE_KEYS else str(value)


# Plain lines: no colour codes, no blank lines, none too long to hold


def line_blocks(texts: Iterable[str]) -> Iterator[list[str]]:
    """The lines of some texts, each of which may hold several, about 64 KB at a time."""
    block: list[str] = []
    size = 0
    for text in texts:
        block.append(text)
        size += len(text) + 1
        if size >= _BLOCK:
            if lines := split_lines("\n".join(block)):
                yield lines
            block, size = [], 0
    if lines := split_lines("\n".join(block)):
        yield lines


def split_lines(text: str) -> list[str]:
    for escape, colour in _COLOURS.items():
        if escape[0] in text:
            text = colour.sub("", text)
    text = text.replace("\0", "").replace("\ufeff", "").replace("\xa0", " ")
    lines = list(filter(str.strip, text.replace("\r", "\n").split("\n")))
    if max(map(len, lines), default=0) > LONGEST_LINE:
        return [piece for line in lines for piece in _pieces(line)]
    return lines


def _pieces(line: str) -> Iterator[str]:
    """Cut at spaces where there are any: half a secret would escape redaction."""
    start = 0
    while len(line) - start > LONGEST_LINE:
        limit = start + LONGEST_LINE
        end = space_before(line, limit)
        yield line[start:end]
        start = space_before(line, end - OVERLAP)
    yield line[start:]


def space_before(line: str, position: int) -> int:
    space = line.rfind(" ", position - 4 * OVERLAP, position)
    return position if space < 0 else space
