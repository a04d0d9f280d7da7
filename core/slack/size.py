"""How much room text takes in Slack, which counts an emoji as its :name:."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable

# The gap is lines and bars, as in a log's progress bar.
_MAY_BE_EMOJI = re.compile("[\u2300-\u24ff\u25a0-\u2bff\U0001f000-\U0010ffff]")
_USUAL_NAME = 10


def characters(text: str) -> int:
    return len(text) + _emoji_names(text)


def utf8_bytes(text: str) -> int:
    return len(text.encode()) + _emoji_names(text)


def start_within(text: str, limit: int, size: Callable[[str], int] = characters) -> str:
    """The longest start of the text that fits."""
    start = text[: max(0, limit)]
    if size(start) <= limit:
        return start
    return start[: bisect_right(range(len(start)), limit, key=lambda last: size(start[: last + 1]))]


def _emoji_names(text: str) -> int:
    """Slack's name for one is seldom longer than Unicode's."""
    names = (unicodedata.name(emoji, "") for emoji in _MAY_BE_EMOJI.findall(text))
    return sum(max(len(name), _USUAL_NAME) + 1 for name in names)
