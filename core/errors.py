"""Errors meant for the person who asked. Any other exception is a bug or an outage."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from core.messages import Message, Part, Tone
from core.redaction import redact

log = logging.getLogger(__name__)


class Problem(Exception):
    """Says what went wrong and what to do next.

    Durable steps store exceptions, so a subclass must be constructible from the message alone.
    """

    code = "failed"
    tone = Tone.BAD

    def __init__(self, message: str, *parts: Part) -> None:
        super().__init__(message)
        self.message = message
        self.parts = parts

    def to_message(self) -> Message:
        return Message(self.message, self.parts, self.tone)

    def to_json(self) -> dict[str, Any]:
        return {"error": {"code": self.code, "message": self.message}}


class UsageError(Problem):
    code = "usage"


class BadSettings(Problem):
    code = "settings"


class Refused(Problem):
    """The caller may not do this."""

    code = "refused"


class Busy(Problem):
    code = "busy"


class Transient(Problem):
    """May work if tried again. A durable step that raises it is repeated for a while."""

    code = "unavailable"


class Cancelled(Problem):
    code = "cancelled"
    tone = Tone.WARNING


def unexpected(error: Exception, doing: str) -> Problem:
    """Logs a bug or an outage in full, and gives the person a line about it."""
    log.error("The %s failed", doing, exc_info=error)
    reason = redact(str(error)).partition("\n")[0][:300]
    return Problem(f"The {doing} failed unexpectedly. {type(error).__name__}: {reason}")


def nearest(word: str, choices: Iterable[str]) -> str | None:
    matches = get_close_matches(word[:100].lower(), list(choices), n=1, cutoff=0.55)
    return matches[0] if matches else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest valid form, or else the first valid ones."""
    valid = list(choices)
    if match := nearest(word, valid):
        return f"Did you mean {match}?"
    return f"Choose from: {', '.join(valid[:20])}{'…' if len(valid) > 20 else '.'}"
