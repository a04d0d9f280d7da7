import json
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from core.audit import AuditEvent
from core.errors import UsageError, suggestion
from core.files import to_csv
from core.messages import Attachment, Bullets, Message, Note, Text, bold, mention, when
from core.results import Result
from core.units import Duration, counted, exact_duration, now
from deploy.fleet import Fleet
from handlers.call import Call
from handlers.declaration import Args, Form, Lowered, Role, command
from handlers.words import as_words

SHOWN = 20
DEFAULT_LIMIT = 200
LONGEST_REMARK = 200
# Arguments that only say which backend a row is about.
REFERENCES = ("backend", "request", "operation", "incident")


class AuditArgs(Args):
    backend: Annotated[Lowered | None, Form.POSITIONAL] = Field(None, description="Only this one")
    since: Duration | None = Field(None, description="How far back, such as 7d")
    limit: int | None = Field(
        None, ge=1, description=f"The most events. Default: {DEFAULT_LIMIT}, or all with --csv"
    )
    csv: bool = Field(False, description="Attach the events as CSV")


class AuditRow(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    at: datetime
    actor: str
    door: str
    action: str
    target: str | None
    arguments: dict[str, Any]
    outcome: str
    detail: str

    def line(self) -> Text:
        deed = bold(f"{self.action} {self.target or ''}".rstrip())
        given = {name: value for name, value in self.arguments.items() if name not in REFERENCES}
        options = f" {_short(as_words(given, ()))}".rstrip()
        outcome = " · ".join(filter(None, [self.outcome, _short(self.detail)]))
        return [when(self.at), " ", mention(self.actor), " ", deed, f"{options}: {outcome}"]

    def cells(self) -> list[object]:
        cells = {**dict(self), "at": self.at.isoformat(), "arguments": json.dumps(self.arguments)}
        return list(cells.values())


class Audit(Result):
    events: list[AuditRow]
    # How many there are, whatever the limit.
    total: int
    asked: AuditArgs = Field(exclude=True)

    def to_message(self) -> Message:
        asked = self.asked
        shown = self.events if asked.csv else self.events[:SHOWN]
        title = counted(self.total, "audit event")
        title += f" about {asked.backend}" if asked.backend else ""
        title += f" in the last {exact_duration(asked.since)}" if asked.since is not None else ""
        if is_cut := len(shown) < self.total:
            title += f": the newest {len(shown):,}"
        elif shown:
            title += ", newest first"
        if asked.csv:
            table = to_csv(list(AuditRow.model_fields), (event.cells() for event in shown))
            return Message(title, files=[Attachment("audit.csv", "Audit log", table)])
        lines = [Bullets([event.line() for event in shown], "none")] if shown else []
        return Message(title, [*lines, *([Note("--csv gives them all.")] if is_cut else [])])


@command(
    "audit",
    uses=lambda s: (s.fleet,),
    role=Role.OPERATOR,
    runs_unasked=True,
    examples=["audit l4", "audit --since 7d --csv"],
)
async def audit(args: AuditArgs, call: Call, fleet: Fleet) -> Audit:
    """Show who did what, and who was refused."""
    name, limit = args.backend, args.limit or (None if args.csv else DEFAULT_LIMIT)
    where = [AuditEvent.target == name] if name else []
    where += [AuditEvent.at >= now() - args.since] if args.since is not None else []
    newest = select(AuditEvent).where(*where).order_by(AuditEvent.id.desc()).limit(limit)

    def look(session: Session) -> Audit:
        events = [AuditRow.model_validate(row) for row in session.scalars(newest)]
        if name and not events:
            targets = filter(None, session.scalars(select(AuditEvent.target).distinct()))
            known = sorted({*targets, *(backend.name for backend in fleet.all(session))})
            if name not in known:
                advice = f" {suggestion(name, known)}" if known else ""
                raise UsageError(f"No backend has been called {name}.{advice}")
        total = session.scalars(select(func.count(AuditEvent.id)).where(*where)).one()
        return Audit(events=events, total=total, asked=args)

    return await call.read(look)


def _short(text: str) -> str:
    return text if len(text) <= LONGEST_REMARK else f"{text[:LONGEST_REMARK]}…"
