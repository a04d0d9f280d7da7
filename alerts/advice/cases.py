"""Labelled logs, and what counts as the right answer to one."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ValidationError

from core.errors import Problem, suggestion
from core.files import decode, read_limited
from diagnosis import UNKNOWN, Catalogue

LARGEST_MB = 50
# A flag or a variable.
_SETTING = re.compile(r"--[a-z][\w-]+|\b[A-Z]+(?:_[A-Z0-9]+)+")
_WORD = re.compile(r"[a-z]{4,}")
_FILLER = frozenset(["that", "this", "then", "with", "from", "have", "were", "into", "again"])
_STEM = 5

# A harmless log has no cause to name.
Label = Annotated[str, AfterValidator(lambda label: UNKNOWN if label == "none" else label)]


class LabelledLog(BaseModel):
    id: str | int | None = None
    log: str
    cause: Label | None = None
    # Other labels that count as right.
    also: list[Label] = []
    # Where the real cause is not known: the one that was judged wrong.
    not_cause: Label | None = None
    # What fixed it, and a pattern that good steps match.
    fix: str | None = None
    fix_words: str | None = None
    # The server died, hung or did not start.
    fatal: bool = False

    def accepts(self, answer: str) -> bool:
        if self.cause:
            return answer in (self.cause, *self.also)
        return answer not in (self.not_cause, UNKNOWN)

    @property
    def has_fix(self) -> bool:
        return bool(self.fix_words or (self.fix and self.cause != UNKNOWN))

    def is_fixed_by(self, steps: Sequence[str]) -> bool:
        """Without a pattern, they name the fix's flags and variables, or else half of its words."""
        said = " ".join(steps)
        if self.fix_words:
            return bool(re.search(self.fix_words, said, re.IGNORECASE))
        if settings := set(_SETTING.findall(self.fix or "")):
            return settings <= set(_SETTING.findall(said))
        wanted = _stems(self.fix or "")
        return bool(wanted) and 2 * len(wanted & _stems(said)) >= len(wanted)


def _stems(text: str) -> set[str]:
    return {word[:_STEM] for word in _WORD.findall(text.lower()) if word not in _FILLER}


def read_cases(path: Path, catalogue: Catalogue) -> list[LabelledLog]:
    lines = decode(read_limited(path, LARGEST_MB)).split("\n")
    cases = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            case = _case(line, f"Line {number} of {path}", catalogue)
            cases.append(case.model_copy(update={"id": case.id or f"line {number}"}))
    if not cases:
        raise Problem(f"{path} holds no cases.")
    return cases


def _case(line: str, place: str, catalogue: Catalogue) -> LabelledLog:
    incomplete = Problem(f'{place} is not JSON with "log" and "cause".')
    try:
        case = LabelledLog.model_validate_json(line)
        re.compile(case.fix_words or "")
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] and first["type"] != "missing":
            raise Problem(f'{place} has a bad "{first["loc"][0]}": {first["msg"]}.') from None
        raise incomplete from None
    except re.error as error:
        raise Problem(f'{place} has a bad "fix_words": {error}.') from None
    if not (case.cause or case.not_cause):
        raise incomplete
    for label in filter(None, (case.cause, case.not_cause, *case.also)):
        if label not in catalogue.causes:
            advice = suggestion(label, catalogue.causes)
            raise Problem(f"{place} has no known cause {label[:40]}. {advice}")
    return case
