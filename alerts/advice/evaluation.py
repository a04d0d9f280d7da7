"""Scores the rules, a model, and both together on labelled logs."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Self

from pydantic import BaseModel

from alerts.advice.analysis import Analyst, analyse
from alerts.advice.cases import LabelledLog
from alerts.advice.prompt import Case
from alerts.cards.wording import Analysis
from core.errors import Problem
from core.messages import Message, Note, Part, Table
from core.results import Result
from core.units import counted
from diagnosis import UNKNOWN, Catalogue, Finding
from diagnosis.logfiles import split_log

AT_ONCE = 2


class Score(BaseModel):
    right: int
    # Named a cause, and not the right one.
    wrong: int
    # Said "unknown" of a log that has a cause.
    missed: int
    wrong_cases: list[str]


class PassCount(BaseModel):
    """How many of the cases that can be judged on a point passed it."""

    passed: int
    of: int
    failed_cases: list[str]

    @classmethod
    def count(cls, outcomes: Iterable[tuple[LabelledLog, bool]]) -> Self:
        judged = list(outcomes)
        failed = [str(case.id) for case, passed in judged if not passed]
        return cls(passed=len(judged) - len(failed), of=len(judged), failed_cases=failed)

    def __str__(self) -> str:
        return f"{self.passed} of {self.of} ({self.passed / self.of:.0%})" if self.of else "-"


class Evaluation(Result):
    cases: int
    rules: Score
    model: Score | None
    both: Score | None
    # Whether the steps hold the real fix, by "rules", "model" and "both".
    steps: dict[str, PassCount]
    deaths_severe: PassCount
    callers_mistakes_not_severe: PassCount
    model_name: str | None
    model_failures: int | None

    def to_message(self) -> Message:
        scores = {"Rules": self.rules, "Model": self.model, "Both": self.both}
        rows = [
            [name, *(f"{n} ({n / self.cases:.0%})" for n in (s.right, s.wrong, s.missed))]
            for name, s in scores.items()
            if s
        ]
        parts: list[Part] = [Table(["", "Right", "Wrong cause", "Said unknown"], rows)]
        tallies = {f"Fix in the steps: {who}": tally for who, tally in self.steps.items()}
        tallies["Deaths called severe"] = self.deaths_severe
        tallies["Callers' mistakes not severe"] = self.callers_mistakes_not_severe
        if facts := [(name, str(tally)) for name, tally in tallies.items() if tally.of]:
            parts.append(Table(["", "Passed"], facts))
        if self.model:
            failed = f"{counted(self.model_failures or 0, 'request')} failed"
            parts.append(Note(f"Model: {self.model_name or 'no answer'} · {failed}"))
        else:
            parts.append(Note("No model was asked, so only the rules are scored."))
        return Message(f"Diagnosis of {counted(self.cases, 'case')}", parts)


async def evaluate(
    cases: Sequence[LabelledLog], catalogue: Catalogue, analyst: Analyst | None
) -> Evaluation:
    slots = asyncio.Semaphore(AT_ONCE)

    async def attempt(case: LabelledLog) -> tuple[Finding, Analysis | None]:
        """The rules' finding, and the model's analysis if it gave one."""
        async with slots:
            finding = await asyncio.to_thread(
                catalogue.diagnose, split_log(case.log), is_whole=True
            )
            # The model is told neither the rules' cause, nor their steps or the lines they picked.
            blind = Case(replace(finding, cause=UNKNOWN, evidence=(), steps=()), catalogue)
            with suppress(Problem):
                return finding, await analyse(analyst, blind) if analyst else None
            return finding, None

    def score(answers: Sequence[str]) -> Score:
        misses = [
            (case, answer)
            for case, answer in zip(cases, answers, strict=True)
            if not case.accepts(answer)
        ]
        wrong = [str(case.id) for case, answer in misses if answer != UNKNOWN]
        right, missed = len(cases) - len(misses), len(misses) - len(wrong)
        return Score(right=right, wrong=len(wrong), missed=missed, wrong_cases=wrong)

    def fixed(advice: Sequence[Sequence[str]]) -> PassCount:
        pairs = zip(cases, advice, strict=True)
        return PassCount.count(
            (case, case.is_fixed_by(said)) for case, said in pairs if case.has_fix
        )

    attempts = await asyncio.gather(*map(attempt, cases))
    findings = list(zip(cases, (finding for finding, _ in attempts), strict=True))
    rules = [finding.cause for _, finding in findings]
    steps = {"rules": [finding.steps for _, finding in findings]}
    if analyst:
        steps["model"] = [analysis.steps if analysis else () for _, analysis in attempts]
        steps["both"] = [ours + its for ours, its in zip(*steps.values(), strict=True)]
    guesses = [(analysis and analysis.cause) or UNKNOWN for _, analysis in attempts]
    # As in an incident, the model's guess counts only where the rules name no cause.
    both = [guess if rule == UNKNOWN else rule for rule, guess in zip(rules, guesses, strict=True)]
    answered = [analysis for _, analysis in attempts if analysis]
    return Evaluation(
        cases=len(cases),
        rules=score(rules),
        model=score(guesses) if analyst else None,
        both=score(both) if analyst else None,
        steps={who: fixed(advice) for who, advice in steps.items()},
        deaths_severe=PassCount.count(
            (case, found.severe) for case, found in findings if case.fatal
        ),
        callers_mistakes_not_severe=PassCount.count(
            (case, not found.severe)
            for case, found in findings
            if not case.fatal and case.cause and catalogue.causes[case.cause].callers_mistake
        ),
        model_name=answered[0].model if answered else None,
        model_failures=len(cases) - len(answered) if analyst else None,
    )
