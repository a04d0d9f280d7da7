"""The team's own prompts, from JSON lines or CSV. No error quotes a prompt: it names the line."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from bench.files.spreadsheet import WORKBOOK_STARTS
from core.errors import UsageError
from core.files import decode, read_limited

LARGEST_MB = 20
MOST_PROMPTS = 20_000
MOST_ROWS_ABOVE_HEADER = 20
ROLES = ("system", "developer", "user", "assistant")
# Each spelling of a column or key that is read. Any other is passed over.
FIELDS = {
    **dict.fromkeys(("prompt", "prompts"), "prompt"),
    **dict.fromkeys(("expect", "expects", "expected"), "expect"),
    "messages": "messages",
}
# The last is for a file of one column, in which a comma is part of the prompt.
DELIMITERS = ",;\t|\x1f"
# Numbers stay as they were written, so that 1.50 is still expected as 1.50.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]\ufeff\x1a]|(?:#|//).*)*+")
_STARTS_AS_JSON = re.compile(_BETWEEN_RECORDS.pattern + r"\{")

Row = tuple[int, Mapping[str, Any]]


class Prompt(BaseModel, frozen=True):
    # Where it starts in its file. Messages and reports give this in place of its text.
    line: int
    messages: list[dict[str, str]] = Field(repr=False)
    expect: str | None = Field(None, repr=False)


def read_prompts(path: Path, most: int = MOST_PROMPTS) -> list[Prompt]:
    return parse_prompts(read_limited(path, LARGEST_MB), str(path), most)


def parse_prompts(data: bytes, name: str, most: int = MOST_PROMPTS) -> list[Prompt]:
    try:
        if data.startswith(WORKBOOK_STARTS):
            raise ValueError("it is a workbook; save the sheet as CSV")
        text = re.sub(r"\r\n?", "\n", decode(data))
        if text.startswith("```"):  # Copied from a chat, with its fence.
            text = "\n" + text.partition("\n")[2].rstrip().removesuffix("```")
        if not text.strip():
            raise ValueError("it is empty")
        rows = _json_rows(text) if _STARTS_AS_JSON.match(text) else _csv_rows(text)
        prompts = [_prompt(*row) for row in islice(rows, most + 1)]
        if len(prompts) > most:
            raise ValueError(f"it has over {most:,} prompts")
        if not prompts:
            raise ValueError("it has no prompts")
    except ValueError as error:
        raise UsageError(f"Cannot read {name}: {error}.") from None
    return prompts


def _json_rows(text: str) -> Iterator[Row]:
    """One object after another, whether on a line each, spread over several, or in an array."""
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        record, end = _json_at(text, start, line)
        if not isinstance(record, dict):
            raise ValueError(f'line {line} is not an object such as {{"prompt": "…"}}')
        yield line, {_field(key): value for key, value in record.items()}


def _json_at(text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, start)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        raise ValueError(f"line {line} is not valid JSON ({reason})") from None
    except RecursionError:
        raise ValueError(f"line {line} is nested too deeply") from None


def _csv_rows(text: str) -> Iterator[Row]:
    above, delimiter, header = _header(text)
    lines = islice(io.StringIO(text), above, None)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"it has two columns named {twice[0]}")
    csv.field_size_limit(LARGEST_MB << 20)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for entries in reader:
            cells = [entry.strip() for entry in entries]
            if any(cells[len(header) :]):
                raise ValueError(
                    f"line {line} has more entries than the header; put quotes around a prompt "
                    f"that contains {delimiter!r}"
                )
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}
            if row and list(map(_field, cells)) != header:
                yield line, row
            line = above + reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"line {line} has a quote that is not closed, or text after its closing quote"
        ) from None


def _header(text: str) -> tuple[int, str, list[str]]:
    """Its line, its delimiter and its fields. Titles above it are passed over."""
    found = []
    for number, line in enumerate(islice(io.StringIO(text), MOST_ROWS_ABOVE_HEADER), 1):
        for delimiter in DELIMITERS:
            header = list(map(_field, line.split(delimiter, 1000)))
            is_its_delimiter = len(header) > 1 or delimiter == DELIMITERS[-1]
            if is_its_delimiter and {"prompt", "messages"} & set(header):
                # The title "Prompts" could be a header too, so it counts only if none follows.
                likelihood = len(set(header) - {""}), "prompts" not in line.lower()
                found.append((likelihood, (number, delimiter, header)))
                break
    if not found:
        raise ValueError(
            'it has no column named prompt, and is not JSON lines such as {"prompt": "…"}. '
            "For a plain list, put the word prompt on line 1"
        )
    return max(found, key=lambda candidate: candidate[0])[1]


def _field(name: str) -> str:
    return FIELDS.get(re.sub(r"\W", "", name[:100]).lower(), "")


def _prompt(line: int, row: Mapping[str, Any]) -> Prompt:
    prompt, messages = _text(line, "prompt", row.get("prompt")), row.get("messages")
    if bool(prompt.strip()) == bool(messages):
        fault = "both a prompt and messages" if messages else "no prompt"
        raise ValueError(f"line {line} has {fault}")
    turns = _turns(line, messages) if messages else [{"role": "user", "content": prompt}]
    expect = _text(line, "expect", row.get("expect")).strip()
    return Prompt(line=line, messages=turns, expect=expect or None)


def _turns(line: int, messages: object) -> list[dict[str, str]]:
    if isinstance(messages, str):  # As a spreadsheet's cell holds them.
        messages, _ = _json_at(messages, 0, line)
    if not (messages and isinstance(messages, list) and all(type(m) is dict for m in messages)):
        raise ValueError(f"line {line}: messages must be a list of objects with role and content")
    turns = []
    for message in messages:
        role, content = str(message.get("role")).strip().lower(), message.get("content")
        if role not in ROLES:
            raise ValueError(f"line {line}: each role must be one of {', '.join(ROLES)}")
        if content is None:
            raise ValueError(f"line {line}: a message has no content")
        turns.append({"role": role, "content": _text(line, "content", content)})
    if turns[-1]["role"] != "user":
        raise ValueError(f"line {line}: the last message must be the user's")
    return turns


def _text(line: int, name: str, value: object) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str | None):
        raise ValueError(f"line {line}: {name} must be text")
    if value and re.search(r"[\ud800-\udfff]", value):
        raise ValueError(f"line {line}: {name} has half of a character, as from a cut emoji")
    return value or ""
