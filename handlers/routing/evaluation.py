"""Scores a model's choice of commands on labelled questions. It runs none of them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from alerts.advice.evaluation import AT_ONCE
from core.errors import Problem, UsageError
from core.files import decode, read_limited
from core.messages import Bullets, Button, Message, Note, Part, Table, Text, code
from core.redaction import redact
from core.results import Result
from core.units import counted
from handlers.declaration import commands
from handlers.parsing import validate
from handlers.proposals import read_command
from handlers.routing.picks import Picks

QUESTIONS = Path(__file__).with_name("questions.jsonl")
# The fleet that those questions are about.
EXAMPLE_FLEET = """Now: Thursday 2026-12-10 09:30 UTC.
Backends (a protected one is production):
- chat degraded · $0.73/h · In use: 9 running · gemma-4-12B-it-qat-w4a16-ct · version 2 · protected
- staging ready · $0.44/h · No requests so far · gemma-4-E4B-it-qat-w4a16-ct · 40 min left
- batch stopped · $0.01/h for its disk · gemma-4-E4B-it-qat-w4a16-ct
Open incidents: 1.
- k3v9x2ma on chat, for 12 min: Slow first tokens"""
MOST_QUESTIONS, MOST_SHOWN = 500, 10
LARGEST_MB = 1
Kind = Literal["question", "change", "neither"]
KINDS: dict[Kind, str] = {"question": "Questions", "change": "Changes", "neither": "Neither"}


class LabelledQuestion(BaseModel):
    question: str = Field(min_length=1, max_length=2000)
    # Any one of these commands is right. Empty where none is called for.
    expect: list[str]

    @property
    def kind(self) -> Kind:
        if not self.expect:
            return "neither"
        return "change" if _changes(read_command(self.expect[0])) else "question"

    def accepts(self, picked: Sequence[Button]) -> bool:
        """A read may add options to what is expected, and a change may not."""
        wanted = list(map(read_command, self.expect))
        right = [each for each in picked if any(_is_like(each, one) for one in wanted)]
        has_stray_change = any(_changes(each) and each not in right for each in picked)
        return bool(right) and not has_stray_change if wanted else not picked


class RoutingMiss(BaseModel):
    question: str
    expect: list[str]
    picked: list[str]
    error: str | None


class RoutingScore(Result):
    backend: str
    model: str
    simulated: bool
    is_built_in: bool
    questions: int
    right: int
    # How many were right, and out of how many.
    by_kind: dict[Kind, tuple[int, int]]
    # Those that asked for no change, and for which one was offered.
    changes_unasked: int
    failed_requests: int
    misses: list[RoutingMiss]

    def to_message(self) -> Message:
        rows = [[KINDS[kind], f"{right} of {of}"] for kind, (right, of) in self.by_kind.items()]
        misses: list[Text] = [
            [f"{miss.question[:100]} → ", code(miss.error or "; ".join(miss.picked) or "nothing")]
            for miss in self.misses[:MOST_SHOWN]
        ]
        facts = (
            self.model + " (simulated engine)" * self.simulated,
            "built-in, model-labelled questions" if self.is_built_in else "your questions",
            f"{counted(self.changes_unasked, 'change')} offered unasked",
            f"{counted(self.failed_requests, 'request')} failed",
        )
        parts: list[Part] = [Table(["", "Right"], rows), *([Bullets(misses)] if misses else [])]
        share = f"{self.right} of {self.questions} ({self.right / self.questions:.0%})"
        return Message(f"{self.backend} routed {share}", [*parts, Note(" · ".join(facts))])


class RoutingAttempt(BaseModel):
    case: LabelledQuestion
    picked: list[Button] = []
    error: str | None = None

    @property
    def is_right(self) -> bool:
        return self.error is None and self.case.accepts(self.picked)


async def attempt_all(
    cases: Sequence[LabelledQuestion], pick: Callable[[str], Awaitable[Picks]]
) -> list[RoutingAttempt]:
    slots = asyncio.Semaphore(AT_ONCE)

    async def attempt(case: LabelledQuestion) -> RoutingAttempt:
        async with slots:
            try:
                picks = await pick(case.question)
            except Problem as problem:
                return RoutingAttempt(case=case, error=problem.message)
            return RoutingAttempt(case=case, picked=[*picks.reads, *picks.offers])

    return await asyncio.gather(*map(attempt, cases))


def scored(attempts: Sequence[RoutingAttempt], **about: str | bool) -> RoutingScore:
    groups = {kind: [a.is_right for a in attempts if a.case.kind == kind] for kind in KINDS}
    unasked = [a for a in attempts if a.case.kind != "change" and any(map(_changes, a.picked))]
    misses = [
        RoutingMiss(
            question=redact(each.case.question),
            expect=each.case.expect,
            picked=[button.label for button in each.picked],
            error=each.error,
        )
        for each in attempts
        if not each.is_right
    ]
    return RoutingScore(
        **about,
        questions=len(attempts),
        right=len(attempts) - len(misses),
        by_kind={kind: (sum(group), len(group)) for kind, group in groups.items() if group},
        changes_unasked=len(unasked),
        failed_requests=sum(each.error is not None for each in attempts),
        misses=misses,
    )


def read_questions(path: Path) -> list[LabelledQuestion]:
    data = read_limited(path, LARGEST_MB)
    lines = [(n, line) for n, line in enumerate(decode(data).split("\n"), 1) if line.strip()]
    if not 0 < len(lines) <= MOST_QUESTIONS:
        raise UsageError(f"{path} must hold 1 to {MOST_QUESTIONS} questions.")
    return [_question(line, f"Line {number} of {path}") for number, line in lines]


def _question(line: str, place: str) -> LabelledQuestion:
    try:
        case = LabelledQuestion.model_validate_json(line)
        for expected in case.expect:
            read_command(expected)
    except ValidationError:
        example = '{"question": "is chat up?", "expect": ["status chat"]}'
        raise UsageError(f"{place} is not JSON such as {example}.") from None
    except Problem as mistake:
        raise UsageError(f"{place} expects what is no command. {mistake.message}") from None
    return case


def _changes(button: Button) -> bool:
    return commands()[button.command].changes


def _is_like(picked: Button, wanted: Button) -> bool:
    """By value, so that 120m is 2h."""
    if picked.command != wanted.command:
        return False
    command = commands()[wanted.command]
    ours, its = (dict(validate(command, each.arguments, "slack")) for each in (wanted, picked))
    judged = ours if command.changes else [name for name in ours if name in wanted.arguments]
    return all(ours[name] == its[name] for name in judged)
