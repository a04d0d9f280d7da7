"""Times, counts and money, read and written as people type them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, WithJsonSchema

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_UNIT = r"ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?"
_AMOUNT = re.compile(rf"(\d{{1,9}}(?:\.\d{{1,9}})?) ?({_UNIT}) ?")
_LONGEST = timedelta(days=3650)


def now() -> datetime:
    return datetime.now(UTC)


def parse_duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    text = str(value).strip().lower()
    if not text or _AMOUNT.sub("", text):
        raise ValueError("write a duration with its unit, such as 90s, 30m or 4h")
    seconds = sum(
        float(amount) * _SECONDS[unit if unit == "ms" else unit[0]]
        for amount, unit in _AMOUNT.findall(text)
    )
    if seconds > _LONGEST.total_seconds():
        raise ValueError(f"the longest duration is {_LONGEST.days}d")
    return timedelta(seconds=seconds)


def parse_count(value: object) -> object:
    """Reads `16k` as 16,384, as context lengths are meant."""
    if isinstance(value, str) and (found := re.fullmatch(r"(\d{1,9})k", value.strip().lower())):
        return int(found[1]) * 1024
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+", value):
        return value.replace(",", "")
    return value


def exact_duration(length: timedelta) -> str:
    """The shortest text that `parse_duration` reads back."""
    milliseconds = round(length.total_seconds() * 1000)
    for unit in ("d", "h", "m", "s"):
        count, rest = divmod(milliseconds, int(_SECONDS[unit] * 1000))
        if count and not rest:
            return f"{count}{unit}"
    return f"{milliseconds}ms"


def parse_objective(value: object) -> str:
    word = "off" if value is False else str(value).strip().lower()
    if word in ("off", "default"):
        return word
    with suppress(ValueError):
        if timedelta(milliseconds=1) <= (length := parse_duration(word)) <= timedelta(hours=1):
            return exact_duration(length)
    raise ValueError("write a time from 1ms to 1h, such as 2s or 800ms, or off, or default")


Duration = Annotated[
    timedelta,
    BeforeValidator(parse_duration),
    PlainSerializer(exact_duration, when_used="json"),
    WithJsonSchema({"type": "string", "examples": ["30m", "4h"]}),
]
Count = Annotated[int, BeforeValidator(parse_count)]
ObjectiveChoice = Annotated[str, BeforeValidator(parse_objective)]


def rough_duration(length: timedelta) -> str:
    seconds = max(0, round(length.total_seconds()))
    if seconds < 90:
        return f"{seconds} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{round(hours / 24)} days"
    return " ".join(f"{n} {unit}" for n, unit in ((hours, "h"), (minutes, "min")) if n)


def latency(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "–"
    if milliseconds < 999.5:
        return f"{milliseconds:.1f} ms" if milliseconds < 9.95 else f"{milliseconds:.0f} ms"
    seconds = milliseconds / 1000
    return f"{seconds:.1f} s" if seconds < 99.5 else f"{seconds:.0f} s"


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"


def per_hour(amount: float | None) -> str:
    return "price unknown" if amount is None else f"{dollars(amount)}/h"


def token_price(usd: float | None) -> str:
    """Of a million tokens, which can cost less than a cent."""
    if usd is None:
        return "–"
    return f"${usd:.4f}" if 0 < usd < 0.01 else f"${usd:.3f}" if usd < 1 else dollars(usd)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
