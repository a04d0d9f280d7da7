import json
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from alerts.incidents.experience import Advice, notes_on
from core.messages import Attachment, Message, Note, code
from core.results import Result
from core.units import counted
from handlers.call import Call
from handlers.declaration import Args, Role, command


class JudgedCase(BaseModel):
    """A line for `diagnose --evaluate`."""

    id: str
    log: str
    # Null where the advice was wrong and nobody named the real cause.
    cause: str | None
    not_cause: str | None
    fix: str | None
    verdict: Literal["right", "wrong"]
    author: str


class JudgedCases(Result):
    cases: list[JudgedCase]

    def to_message(self) -> Message:
        if not self.cases:
            return Message("No verdicts yet. Tap Right or Wrong under a piece of advice.")
        lines = "".join(f"{json.dumps(case.model_dump())}\n" for case in self.cases)
        return Message(
            f"{counted(len(self.cases), 'case')} from your verdicts",
            [Note(["Score them with ", code("gemma-ops diagnose --evaluate cases.jsonl"), "."])],
            files=[Attachment("cases.jsonl", "Cases", lines.encode())],
        )


@command("verdicts", role=Role.OPERATOR, shows_logs=True, examples=["verdicts"])
async def verdicts(args: Args, call: Call) -> JudgedCases:
    """Export the Right and Wrong verdicts on advice, as cases for diagnose --evaluate."""

    def export(session: Session) -> JudgedCases:
        judged = select(Advice).where(Advice.is_right.is_not(None)).order_by(Advice.at)
        by_log: dict[str, list[Advice]] = {}
        for advice in session.scalars(judged):
            by_log.setdefault(advice.id.removesuffix("-model"), []).append(advice)
        return JudgedCases(cases=[_case(session, *each) for each in by_log.items()])

    return await call.read(export)


def _case(session: Session, identity: str, judged: list[Advice]) -> JudgedCase:
    """The rules and a model advise on one log. The verdict that says most makes its case."""
    advice = max(judged, key=lambda one: (bool(one.real_cause), one.is_own_cause, one.is_right))
    # A model that was wrong about a cause that it was given was wrong in its words or steps.
    stands = advice.is_right or not advice.is_own_cause
    cause = advice.real_cause or (advice.cause if stands else None)
    notes = notes_on(session, advice.incident_id) if advice.incident_id else []
    fixes = [one.steps[0] for one in judged if one.is_right and one.steps]
    fixes += [note.text for note in notes if note.is_fix]
    return JudgedCase(
        id=identity,
        log=advice.log,
        cause=cause,
        not_cause=None if cause else advice.cause,
        fix=fixes[-1] if fixes else None,
        verdict="right" if advice.is_right else "wrong",
        author=advice.author,
    )
