from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from core.errors import UsageError, suggestion
from core.messages import (
    Button,
    Buttons,
    Message,
    Note,
    Paragraph,
    Part,
    Tone,
    bold,
    code,
    mention,
    plain,
    when,
)
from core.operations import ledger
from core.operations.started import Started
from core.operations.tables import Operation
from core.outbox.tables import Posting
from core.results import Result
from core.units import counted
from deploy.fleet import Fleet
from handlers.call import Call
from handlers.declaration import Args, Form, Lowered, Role, command

RECENT = 5
SIGNS = {"running": Tone.WORKING, "done": Tone.GOOD, "failed": Tone.BAD, "cancelled": Tone.WARNING}


class OperationsArgs(Args):
    operation: Annotated[Lowered | None, Form.POSITIONAL] = Field(
        None, description="Its id, or a backend for that one's operations"
    )


class OperationArgs(Args):
    operation: Annotated[Lowered | None, Form.POSITIONAL] = Field(
        None, description="Its id or its backend, if several are running"
    )


class OperationSummary(BaseModel):
    id: str
    kind: str
    backend: str
    actor: str
    state: str
    progress: str
    started_at: datetime
    finished_at: datetime | None
    result: dict[str, Any] | None

    def without_evidence(self) -> Self:
        """A failure's evidence may quote the server's log, which is not for every caller."""
        if not (error := (self.result or {}).get("error")):
            return self
        bare = {"code": error["code"], "message": error["message"]}
        return self.model_copy(update={"result": {**(self.result or {}), "error": bare}})

    def parts(self) -> list[Part]:
        heading = (f"{SIGNS[self.state]} ", bold(f"{self.kind} {self.backend}"), " ", code(self.id))
        credit = ("\n", mention(self.actor), ", ", when(self.started_at))
        cancel = Button(f"Cancel {self.kind}", "cancel", {"operation": self.id})
        return [
            Paragraph([*heading, f"\n{self.progress}", *credit]),
            *([Buttons([cancel])] if self.state == "running" else []),
        ]


class OperationList(Result):
    operations: list[OperationSummary]
    # How many there are, with the older ones that are not listed.
    total: int
    # The id or the backend that was asked for.
    asked: str | None = Field(exclude=True)

    def to_message(self) -> Message:
        parts = [part for summary in self.operations for part in summary.parts()]
        if [summary.id for summary in self.operations] == [self.asked]:
            return Message(f"Operation {self.asked}: {self.operations[0].state}", parts)
        if older := self.total - len(self.operations):
            parts.append(Note(f"Not shown: {counted(older, 'older operation')}."))
        running = sum(summary.state == "running" for summary in self.operations)
        where = f" on {self.asked}" if self.asked else ""
        return Message(f"{running or 'Nothing is'} running{where}", parts)


class Cancelling(Result):
    operation: str
    kind: str
    backend: str

    def what_changed(self) -> str:
        return f"{self.kind}, operation {self.operation}"

    def to_message(self) -> Message:
        title = f"Cancelling {self.kind} of {self.backend}"
        return Message(title, [Paragraph("Its message will say how that ends.")])


@command(
    "operations",
    uses=lambda s: (s.fleet,),
    runs_unasked=True,
    examples=["operations", "operations l4"],
)
async def operations(args: OperationsArgs, call: Call, fleet: Fleet) -> OperationList:
    """Show running and recent operations."""

    def look(session: Session) -> tuple[list[OperationSummary], int]:
        found, total = _recent(session, args.operation)
        names = [backend.name for backend in fleet.all(session)] if not found else []
        if args.operation and not found and args.operation not in names:
            advice = f" {suggestion(args.operation, names)}" if names else ""
            raise UsageError(f"There is no operation or backend {args.operation}.{advice}")
        return _summarize(session, found), total

    listed, total = await call.read(look)
    if call.origin.door != "cli":
        listed = [summary.without_evidence() for summary in listed]
    return OperationList(operations=listed, total=total, asked=args.operation)


@command("cancel", role=Role.OPERATOR, changes=True, destructive=True, examples=["cancel l4"])
async def cancel(args: OperationArgs, call: Call) -> Cancelling:
    """End a running operation, and undo what it made."""

    def flag(session: Session) -> Cancelling:
        operation = ledger.cancellable(session, args.operation)
        operation.cancelled_by = call.origin.actor
        return Cancelling(
            operation=operation.id, kind=operation.kind, backend=operation.backend_name
        )

    return await call.commit(flag)


@command("resume", role=Role.OPERATOR, doors=("cli",))
async def resume(args: OperationArgs, call: Call) -> Started:
    """Wait for an operation, carrying it on if no bot is running."""
    operation = await call.read(lambda session: ledger.named(session, args.operation))
    return Started(operation=operation.id, kind=operation.kind, backend=operation.backend_name)


def _recent(session: Session, word: str | None) -> tuple[list[Operation], int]:
    """Those that are running and the last few that ended, and how many there are in all."""
    named = [(Operation.id == word) | (Operation.backend_name == word)] if word else []
    these = select(Operation).where(*named)
    running = these.where(Operation.state == "running").order_by(Operation.started_at)
    ended = these.where(Operation.state != "running").order_by(Operation.started_at.desc())
    total = session.scalars(select(func.count(Operation.id)).where(*named)).one()
    return [*session.scalars(running), *session.scalars(ended.limit(RECENT))], total


def _summarize(session: Session, found: list[Operation]) -> list[OperationSummary]:
    keys = [operation.message_key for operation in found]
    shown = session.execute(select(Posting.key, Posting.message).where(Posting.key.in_(keys)))
    progress = {key: plain(message.title) for key, message in shown}
    return [
        OperationSummary(
            id=operation.id,
            kind=operation.kind,
            backend=operation.backend_name,
            actor=operation.origin.actor,
            state=operation.state,
            progress=progress.get(operation.message_key, operation.state),
            started_at=operation.started_at,
            finished_at=operation.finished_at,
            result=operation.result,
        )
        for operation in found
    ]
