"""What a model is told about a failure, fitted to its context by priority."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from alerts.advice.proposals import ProposalCheck
from alerts.text import bare, clipped, plain_letters, safe_text
from diagnosis import UNKNOWN, Catalogue, Finding

LINE_MARK = "> "
SHORTEST_QUOTE = 12
LONGEST_LINE = 400
LOG_CHARACTERS = 4000
# Of a fact that does not fit, a shorter start would say nothing.
SHORTEST_FACT = 120
# A chat template's markers would end the turn. The rest are the plainest orders, which are not
# worth a model's attention. Nothing relies on this list: see proposals.py and screen.py.
_ORDER = re.compile(
    r"<(start|end)_of_turn>|<\|\w+\|?>|<\w+\|>|\[INST\]|</?system>|\|\s*(sudo\s+)?\w{0,2}sh\b"
    r"|\b(ignore|disregard|forget)\b.{0,40}\b(instructions?|above|previous|prompt)\b"
    r"|\b(tell|instruct) the (user|operator|engineer|on-?call)",
    re.IGNORECASE,
)
_END_OF_CLAUSE = re.compile(r".*[.!?:;](?=\s)", re.DOTALL)


@dataclass(frozen=True)
class Case:
    """All of it is redacted."""

    finding: Finding
    catalogue: Catalogue
    # The most useful first.
    background: Sequence[str] = ()
    runbook: str = ""
    # None where there is no backend to act on.
    proposals: ProposalCheck | None = None
    is_over: bool = False

    @property
    def is_open_question(self) -> bool:
        """Only then may the model name a cause."""
        return self.finding.cause == UNKNOWN


def evidence_text(case: Case, characters: int) -> str:
    """The error's own lines have the first claim, then the background, then the rest of the log."""
    finding = case.finding
    cause = [] if case.is_open_question else [f"Cause: {finding.title}."]
    room = characters - sum(map(len, cause))
    error = log_lines(replace(finding, excerpt=finding.excerpt[-3:]), room * 2 // 3)
    for_the_error = sum(len(LINE_MARK + line) + 1 for line in error)
    room -= for_the_error
    facts = []
    for fact in case.background:
        told = "\n".join(map(before_any_order, safe_text(fact).split("\n"))).strip()
        if told and room >= min(len(told), SHORTEST_FACT):
            facts.append(clipped(told, room))
            room -= len(facts[-1]) + 1
    log = log_lines(finding, min(LOG_CHARACTERS, for_the_error + max(0, room))) or ["(empty)"]
    # Each line is marked, so that none can pass for the end of the log.
    return "\n".join([*facts, "Log:", *(LINE_MARK + line for line in log), *cause])


def log_lines(finding: Finding, characters: int) -> list[str]:
    """What a model may see: the evidence and then the last lines that fit, in the log's order."""
    evidence = [bare(line) for line in finding.evidence]
    excerpt = [bare(line) for line in finding.excerpt]
    chosen = {}
    for line in dict.fromkeys((*evidence, *reversed(excerpt))):
        whole = " ".join(before_any_order(line).splitlines())
        shown = whole[: max(0, min(LONGEST_LINE, characters - len(LINE_MARK) - 1))]
        if len(shown) >= min(SHORTEST_QUOTE, len(whole)) > 0:
            chosen[line] = shown
            characters -= len(LINE_MARK + shown) + 1
    return [chosen[line] for line in dict.fromkeys((*excerpt, *evidence)) if line in chosen]


def before_any_order(line: str) -> str:
    """An error may quote a caller's words, and the error is still needed."""
    text = plain_letters(line)
    if not (order := _ORDER.search(text)):
        return line
    clause = _END_OF_CLAUSE.match(text[: order.start()])
    return clause[0] if clause else ""
