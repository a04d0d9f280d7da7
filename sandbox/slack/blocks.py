"""Checks blocks and views as Slack does, and fills in the ids that Slack would."""

import json
import secrets
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from sandbox.slack.arguments import Json, Refusal
from sandbox.slack.block_kit import MessageBlocks, View
from sandbox.slack.markdown import expanded

MARKDOWN_LIMIT = 12_000
_TABLE_LIMIT = 10_000
_POST_LIMIT = 13_200
_MOST_BLOCKS = 50
# Slack does not publish where it folds a section or cuts a cell.
_UNFOLDED_LINES, _UNFOLDED_CHARACTERS, _CELL_CHARACTERS = 5, 300, 40
_VIEW_BYTES = 250_000
_INTERACTIVE = ("button", "static_select", "plain_text_input", "checkboxes", "file_input")


def walk(node: Any) -> Iterator[Json]:
    """Every object in a JSON value, in reading order."""
    unread = [node]
    while unread:
        node = unread.pop()
        if isinstance(node, dict):
            yield node
            unread += reversed(node.values())
        elif isinstance(node, list):
            unread += reversed(node)


def buttons_in(blocks: list[Json]) -> list[tuple[str, Json]]:
    """Each button, after the id of its block."""
    return [
        (block["block_id"], part)
        for block in blocks
        for part in walk(block)
        if part.get("type") == "button"
    ]


def accept_blocks(blocks: list[Json], ready_files: Collection[str]) -> list[Json]:
    problems = _schema_problems(MessageBlocks, {"blocks": blocks}, "")
    problems = problems or list(_message_problems(blocks, ready_files))
    if problems:
        raise Refusal("invalid_blocks", *problems)
    markdown = sum(len(block["text"]) for block in blocks if block["type"] == "markdown")
    if markdown > MARKDOWN_LIMIT or _size(blocks) > _POST_LIMIT:
        raise Refusal("msg_blocks_too_long")
    if len(expanded(blocks)) > _MOST_BLOCKS:
        raise Refusal("invalid_blocks", "no more than 50 items allowed [json-pointer:/blocks]")
    return _with_ids(blocks)


def folded(blocks: list[Json]) -> Iterator[str]:
    """The texts of which a reader sees only the start, until they tap."""
    for block in blocks:
        if block["type"] == "section" and "text" in block and not block.get("expand"):
            text = block["text"]["text"]
            if len(text) > _UNFOLDED_CHARACTERS or text.count("\n") >= _UNFOLDED_LINES:
                yield text
        settings = dict(enumerate(block.get("column_settings", ())))
        for row in block.get("rows", ()):
            for column, cell in enumerate(row):
                is_wrapped = (settings.get(column) or {}).get("is_wrapped")
                if len(cell.get("text", "")) > _CELL_CHARACTERS and not is_wrapped:
                    yield cell["text"]


def accept_view(view: Json | None, kind: str) -> Json:
    if view is None or view.get("type") != kind:
        raise Refusal("invalid_arguments", f"must provide a {kind} view [json-pointer:/view]")
    if problems := _schema_problems(View, view, "/view") or list(_repeated_ids(view["blocks"])):
        raise Refusal("invalid_arguments", *problems)
    if len(json.dumps(view, ensure_ascii=False).encode()) > _VIEW_BYTES:
        raise Refusal("view_too_large")
    return {**view, "blocks": _with_ids(view["blocks"])}


def _schema_problems(schema: type[BaseModel], data: Json, root: str) -> list[str]:
    try:
        schema.model_validate(data)
    except ValidationError as invalid:
        return [
            f"{_reason(dict(error))} [json-pointer:{root}{_pointer(data, error['loc'])}]"
            for error in invalid.errors()
        ]
    # The schema spells "may be left out" as None, but Slack takes no null for a field.
    return [
        f"must not be null: {name}"
        for part in walk(data)
        for name, value in part.items()
        if value is None
    ]


def _reason(error: Json) -> str:
    limit = error.get("ctx", {}).get("max_length")
    if limit is not None and isinstance(error["input"], list):
        return f"no more than {limit} items allowed"
    if limit is not None:
        return f"must be less than {limit + 1} characters"
    return str(error["msg"]).removeprefix("Value error, ")


def _pointer(node: Any, location: tuple[int | str, ...]) -> str:
    pointer = ""
    for step in location:
        if isinstance(node, dict) and step not in node and node.get("type") == step:
            continue  # pydantic names the branch of a union here; Slack does not.
        pointer += f"/{step}"
        try:
            node = node[step]
        except (LookupError, TypeError):
            break
    return pointer


def _message_problems(blocks: list[Json], ready_files: Collection[str]) -> Iterator[str]:
    yield from _repeated_ids(blocks)
    tables = [block for block in blocks if block["type"] == "table"]
    if len(tables) > 1:
        yield "only_one_table_allowed"
    if _size(tables) > _TABLE_LIMIT:
        yield f"a table must be less than {_TABLE_LIMIT + 1} characters"
    for part in walk(blocks):
        if "slack_file" in part and part["slack_file"].get("id") not in ready_files:
            yield "invalid slack file"


def _repeated_ids(blocks: list[Json]) -> Iterator[str]:
    scopes = [("block_id", blocks), *(("action_id", list(walk(block))) for block in blocks)]
    for key, parts in scopes:
        ids = [part[key] for part in parts if key in part]
        for repeated in sorted({each for each in ids if ids.count(each) > 1}):
            yield f'`{key}` "{repeated}" already exists'


def _size(blocks: list[Json]) -> int:
    strings = (part.get(key) for part in walk(blocks) for key in ("text", "value", "url"))
    text = "".join(each for each in strings if isinstance(each, str))
    # An emoji counts as its :name:, for which its Unicode name stands in.
    emoji = [each for each in text if each >= "\U0001f300" or "\u2600" <= each <= "\u27bf"]
    return len(text) + sum(len(unicodedata.name(each, "")) + 1 for each in emoji)


def _with_ids(blocks: list[Json]) -> list[Json]:
    for block in blocks:
        block.setdefault("block_id", secrets.token_hex(3))
    for part in walk(blocks):
        if part.get("type") in _INTERACTIVE:
            part.setdefault("action_id", secrets.token_hex(3))
    return blocks
