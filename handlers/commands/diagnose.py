import asyncio
import re
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from alerts.advice.analysis import analyse
from alerts.advice.analysts import Analysts
from alerts.advice.cases import read_cases
from alerts.advice.circumstances import with_circumstances
from alerts.advice.evaluation import Evaluation, evaluate
from alerts.advice.evidence import Investigator, models_advice, with_caution
from alerts.advice.fixes import fixes_for
from alerts.advice.replicas import of_server, worst_log
from alerts.cards import advice as advice_cards
from alerts.cards.wording import Analysis, rules_parts
from alerts.incidents.experience import Precedent, RunbookSection
from alerts.text import safe_text
from core.columns import new_id
from core.errors import Problem, UsageError
from core.messages import Button, Message, Note, Paragraph, Part, bold, code
from core.results import Result
from core.units import Duration, exact_duration, now
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.log_source import source_of
from diagnosis import Fate, Finding
from diagnosis.logfiles import read_log, split_log
from handlers.call import Call
from handlers.commands.logs import read_logs
from handlers.declaration import Args, Form, Lowered, Role, command

ENTRIES_READ = 1000
# The rules wait for a model only so many times as long as Slack waits for an ack.
ACKS_OF_PATIENCE = 5
ANALYSIS = "The model's analysis"
_NAME = r"[a-z0-9][a-z0-9._-]{0,39}(@\w+)?"


class DiagnoseArgs(Args):
    backend: Lowered | None = Field(None, description="The backend that the text or file is from")
    filter: str | None = Field(None, max_length=10_000, description="A Cloud Logging filter")
    since: Duration = Field(timedelta(hours=1), description="How far back to look")
    file: Annotated[Path | None, Form.FILE] = Field(
        None, description="A log as text, or as Cloud Logging's JSON or CSV"
    )
    evaluate: Annotated[Path | None, Form.FILE] = Field(
        None, description='Score rules and model on JSON lines with "log" and "cause"'
    )
    rules_only: bool = Field(False, description="Ask no model")
    text: Annotated[str | None, Form.REST] = Field(
        None, description="A backend's name, or pasted log lines"
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.text and re.fullmatch(rf"{_NAME}( +--[a-z-]+([ =]\S+)?)+", self.text):
            raise ValueError("Options come first, before the backend's name")
        if self.text and not self.backend and re.fullmatch(_NAME, self.text):
            self.backend, self.text = self.text, None
        if sum(map(bool, (self.filter, self.file, self.evaluate, self.text))) > 1:
            raise ValueError("Give only one of --filter, --file, --evaluate and pasted text")
        return self


class Diagnosis(Result):
    cause: str
    title: str
    severe: bool
    fate: Fate | None
    exception: str | None
    explanation: str
    evidence: list[str]
    steps: list[str]
    fixes: list[Button]
    analysis: Analysis | None
    remark: str | None
    last_time: Precedent | None
    runbook: RunbookSection | None
    # Where the advice is stored, so that it can be judged.
    rules_advice: str | None = Field(None, exclude=True)
    models_advice: str | None = Field(None, exclude=True)
    # The asker has been sent the rules' part already.
    is_sequel: bool = Field(False, exclude=True)

    def to_message(self) -> Message:
        remark = [Note(self.remark)] if self.remark else []
        parts = self.analysis.parts() if self.analysis else []
        parts += [advice_cards.verdicts(self.models_advice)] if self.models_advice else []
        if self.is_sequel:
            return Message(ANALYSIS if self.analysis else self.title, [*parts, *remark])
        heading = [Paragraph([bold(ANALYSIS)])] if self.analysis else []
        return Message(self.title, [*self._rules_parts(), *heading, *parts, *remark])

    def _rules_parts(self) -> list[Part]:
        fixes = advice_cards.besides(self.last_time, self.fixes)
        runbook = advice_cards.runbook(self.runbook, self.rules_advice)
        return [
            *advice_cards.last_time(self.last_time),
            *rules_parts(self.explanation, self.evidence, self.steps, fixes, runbook),
            Note(["From the rules: ", code(self.cause)]),
            *([advice_cards.verdicts(self.rules_advice)] if self.rules_advice else []),
        ]


@command(
    "diagnose",
    role=Role.OPERATOR,
    shows_logs=True,
    uses=lambda s: (s.fleet, s.incidents.analysts, s.incidents.investigator),
    runs_unasked=True,
    examples=["diagnose l4", "diagnose --since 6h l4", "diagnose RuntimeError: CUDA out of memory"],
)
async def diagnose(
    args: DiagnoseArgs, call: Call, fleet: Fleet, analysts: Analysts, investigator: Investigator
) -> Diagnosis | Evaluation:
    """Name the cause of a failure from its log, and ask the model about it."""
    if args.evaluate:
        catalogue = await asyncio.to_thread(fleet.catalogue)
        cases = await asyncio.to_thread(read_cases, args.evaluate, catalogue)
        analyst = None if args.rules_only else await analysts.choose(may_wake=False)
        return await evaluate(cases, catalogue, analyst)
    is_of_backend = args.backend or not (args.filter or args.file or args.text)
    backend = await fleet.find(args.backend) if is_of_backend else None
    finding, remark = await _finding(args, backend, fleet)
    if args.file and call.origin.door == "slack":
        remark = f"Read from {safe_text(args.file.name)}."
    finding = await call.read(lambda s: with_circumstances(s, finding, backend, now()))
    occasion, is_in_slack = new_id(), call.origin.door == "slack"
    advice = await call.read(lambda s: investigator.rules_advice(s, occasion, finding, backend))
    if is_in_slack:  # Only there can it be judged.
        await call.database.write(lambda session: session.merge(advice))
    result = Diagnosis(
        cause=finding.cause,
        title=finding.title,
        severe=finding.severe,
        fate=finding.fate,
        exception=finding.exception and safe_text(finding.exception),
        explanation=finding.explanation,
        evidence=[safe_text(line) for line in finding.evidence],
        steps=list(finding.steps),
        fixes=list(fixes_for(finding, backend)),
        analysis=None,
        remark=remark,
        last_time=advice.precedent,
        runbook=advice.runbook,
        rules_advice=advice.id if is_in_slack else None,
    )
    if args.rules_only:
        return result
    asking = asyncio.create_task(_ask_model(finding, backend, call, fleet, analysts, investigator))
    try:
        patience = fleet.core.settings.timing.ack * ACKS_OF_PATIENCE
        await asyncio.wait([asking], timeout=patience.total_seconds())
        if is_in_slack and not asking.done():
            so_far = result.model_copy(update={"remark": "The model's analysis follows."})
            await call.sink.meanwhile(so_far.to_message())
            result.is_sequel = True
        result.analysis = await asking
    except Problem as problem:
        result.remark = f"{remark or ''} No analysis: {safe_text(problem.message)}".strip()
    finally:
        asking.cancel()
    if is_in_slack and result.analysis and not result.analysis.is_empty:
        judgeable = models_advice(occasion, finding, result.analysis)
        await call.database.write(lambda session: session.merge(judgeable))
        result.models_advice = judgeable.id
    return result


async def _finding(
    args: DiagnoseArgs, backend: Backend | None, fleet: Fleet
) -> tuple[Finding, str | None]:
    def by_rules(lines: Iterable[str]) -> Finding:
        return fleet.catalogue().diagnose(lines, source_of(backend), is_whole=True)

    is_given = args.file or args.text or args.filter
    worst = await worst_log(
        None if is_given else backend,
        now() - args.since,
        read=lambda only: read_logs(fleet.google, backend, only, args.since, ENTRIES_READ),
        diagnose=lambda log, server: of_server(by_rules(log.lines), server),
        wins_a_tie=lambda log: bool(log.lines),
    )
    if worst:
        log, finding = worst
        if log.lines:
            return finding, log.remark
    lines, remark = await _lines(args, backend, fleet)
    return await asyncio.to_thread(by_rules, lines), remark


async def _lines(
    args: DiagnoseArgs, backend: Backend | None, fleet: Fleet
) -> tuple[Iterable[str], str | None]:
    """With a remark if they are not all that was asked for. An empty log proves nothing."""
    if args.file:
        return read_log(args.file), None
    if args.text:
        if pasted := await asyncio.to_thread(split_log, args.text.strip("`")):
            return pasted, None
        raise UsageError("The pasted text holds no log lines.")
    found = await read_logs(fleet.google, backend, args.filter, args.since, ENTRIES_READ)
    if not found.lines:
        raise Problem(
            f"No log lines for {found.source} in the last {exact_duration(args.since)}, "
            "so nothing was diagnosed. Try --since, or check."
        )
    return found.lines, found.remark


async def _ask_model(
    finding: Finding,
    backend: Backend | None,
    call: Call,
    fleet: Fleet,
    analysts: Analysts,
    investigator: Investigator,
) -> Analysis:
    analyst = await analysts.choose(backend.id if backend else None)
    if analyst is None:
        raise Problem("No model that may see logs can answer now.")
    case = await call.read(lambda s: investigator.case(s, finding, fleet.catalogue(), backend))
    async with analysts.calling(analyst):
        analysis = await analyse(analyst, case)
    return await call.read(lambda session: with_caution(session, analysis, case))
