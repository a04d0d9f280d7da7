"""Starting, showing and ending operations. Every method is part of the caller's transaction."""

from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from core import audit
from core.columns import new_id
from core.database import Database, after_commit, lock
from core.errors import BadArgument, Busy, Problem
from core.messages import Button, Buttons, Message, Note, Paragraph, Span, Text, code, mention, when
from core.operations.started import Started
from core.operations.tables import Operation
from core.origin import Origin
from core.outbox import Outbox
from core.redaction import redact
from core.units import now

if TYPE_CHECKING:
    from dbos import DBOSClient

APPLICATION = "gemma-ops"
# Raise it with any change to a workflow's steps. An earlier version's operations are then ended.
WORKFLOW_VERSION = 3
_RUNNING = select(Operation).where(Operation.holds.is_not(None)).order_by(Operation.started_at)


class Operations:
    def __init__(self, database: Database, outbox: Outbox) -> None:
        self._database = database
        self._outbox = outbox
        # Set by a worker in this process, so that it need not wait for its next poll.
        self.on_enqueued: Callable[[str], None] = lambda kind: None

    @cached_property
    def _client(self) -> "DBOSClient":
        from dbos import DBOSClient, DBOSPortableJSONSerializer

        return DBOSClient(
            system_database_engine=self._database.engine,
            application_name=APPLICATION,
            serializer=DBOSPortableJSONSerializer(),
            lazy=True,
        )

    def begin(
        self,
        session: Session,
        kind: str,
        arguments: BaseModel,
        origin: Origin,
        *,
        backend_id: str,
        backend_name: str,
        message: Message,
        change: str = "",
        beside: Collection[str] = (),
    ) -> Started:
        """Locks the backend, posts the operation's message and enqueues its workflow."""
        self.require_idle(session, backend_id, beside)
        identity = new_id()
        operation = Operation(
            id=identity,
            kind=kind,
            backend_id=backend_id,
            backend_name=backend_name,
            holds=f"{backend_id}/{kind}" if beside else backend_id,
            origin=origin,
            arguments=arguments.model_dump(mode="json"),
            change=redact(change),
            version=WORKFLOW_VERSION,
            message_key=origin.grant.message_key if origin.grant else f"operation:{identity}",
            state="running",
            started_at=now(),
        )
        session.add(operation)
        self.show(session, operation, message)
        self._client.enqueue_in_transaction(
            session,
            {
                "workflow_name": kind,
                "queue_name": kind,
                "workflow_id": identity,
                "app_version": str(WORKFLOW_VERSION),
            },
            identity,
        )
        after_commit(session, lambda: self.on_enqueued(kind))
        return Started(operation=identity, kind=kind, backend=backend_name)

    def require_idle(self, session: Session, backend_id: str, beside: Collection[str] = ()) -> None:
        """Raises Busy, or else keeps other operations off the backend until the commit.

        `beside` are the kinds of operation that may go on meanwhile.
        """
        lock(session, f"backend:{backend_id}")
        if other := running_on(session, backend_id, beside):
            started: Text = [
                "Started by ",
                mention(other.origin.actor),
                ", ",
                when(other.started_at),
            ]
            raise Busy(
                f"{other.backend_name} is busy with {other.kind} (operation {other.id}).",
                Paragraph(started),
                Buttons([cancel_button(other.id, f"Cancel that {other.kind}")]),
            )

    def show(
        self,
        session: Session,
        operation: Operation,
        message: Message,
        pause: timedelta = timedelta(0),
    ) -> None:
        origin = operation.origin
        credit: list[str | Span] = ["Asked by ", mention(origin.actor)]
        if origin.grant:
            credit += [" · approved by ", mention(origin.grant.approver)]
        note = Note([*credit, " · operation ", code(operation.id)])
        signed = replace(message, parts=[*message.parts, note])
        self._outbox.put(session, operation.message_key, signed, origin.address, pause=pause)

    def finish(
        self, session: Session, identity: str, state: str, result: dict[str, Any], message: Message
    ) -> Operation | None:
        """None if it had ended already."""
        lock(session, f"backend:{session.get_one(Operation, identity).backend_id}")
        operation = session.get_one(
            Operation, identity, with_for_update=True, populate_existing=True
        )
        if operation.state != "running":
            return None
        operation.state, operation.result = state, result
        operation.holds, operation.finished_at = None, now()
        if state == "failed" and operation.origin.door == "slack" and not any(message.buttons()):
            onwards = Buttons([Button("Status", "status"), Button("Menu", "menu")])
            message = replace(message, parts=[*message.parts, onwards])
        self.show(session, operation, message)
        detail = ". ".join(filter(None, (operation.change, result.get("error", {}).get("message"))))
        audit.record(
            session,
            operation.origin,
            operation.kind,
            operation.backend_name,
            state,
            detail,
            {"operation": identity},
        )
        return operation


def running_on(
    session: Session, backend_id: str, ignoring: Collection[str] = ()
) -> Operation | None:
    """The oldest, if there are two."""
    query = _RUNNING.where(Operation.backend_id == backend_id, Operation.kind.not_in(ignoring))
    return session.scalar(query)


def running(session: Session) -> list[Operation]:
    return list(session.scalars(_RUNNING))


def kinds_running(session: Session) -> set[str]:
    return set(session.scalars(select(Operation.kind).where(Operation.holds.is_not(None))))


def latest(session: Session, limit: int, backend_id: str | None = None) -> list[Operation]:
    query = select(Operation).order_by(Operation.started_at.desc()).limit(limit)
    if backend_id:
        query = query.where(Operation.backend_id == backend_id)
    return list(session.scalars(query))


def named(session: Session, word: str | None) -> Operation:
    """By its id, or as the only one that runs on the backend of that name."""
    if word and (found := session.get(Operation, word)):
        return found
    under_way = running(session)
    matching = [each for each in under_way if word in (None, each.backend_name)]
    if len(matching) == 1:
        return matching[0]
    listed = ", ".join(f"{each.id} ({each.kind} {each.backend_name})" for each in under_way)
    mistake = (
        f"There is no operation {word}, and none on a backend of that name."
        if word and not matching
        else "Name the operation."
    )
    raise BadArgument(f"{mistake} Running: {listed or 'none'}.", argument="operation")


def cancellable(session: Session, word: str | None) -> Operation:
    operation = named(session, word)
    if operation.state != "running":
        raise Problem(f"That {operation.kind} has already ended: {operation.state}.")
    return operation


def cancel_button(operation_id: str, label: str = "Cancel") -> Button:
    return Button(label, "cancel", {"operation": operation_id})
