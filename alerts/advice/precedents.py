"""Earlier incidents like this one, and what fixed them."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import String, cast, select
from sqlalchemy.orm import Session

from alerts.advice.circumstances import context_caution
from alerts.advice.proposals import REMEDIES, CommandReader, fitted
from alerts.incidents.backends import as_act
from alerts.incidents.experience import IncidentNote, Precedent, notes_on
from alerts.incidents.incident import Incident
from alerts.text import bare, clipped
from core.audit import AuditEvent
from core.errors import Problem
from core.messages import Button
from core.operations.tables import Operation
from core.units import now
from deploy.backend import Backend
from deploy.fleet import Fleet
from diagnosis import UNKNOWN, Finding

INCIDENTS_SEARCHED = 50
LONGEST_RECOLLECTION = 500
# In backticks, after the bot's name, or a line by itself.
_MAY_BE_A_COMMAND = (
    re.compile(r"`([^`\n]+)`"),
    re.compile(r"(?:/gemma|gemma-ops) ([^`\n]+?)(?=[.,;]?(?:$|\n)|[.,;] )"),
    re.compile(r"^(.+?)\.?$", re.MULTILINE),
)


@dataclass(frozen=True)
class Earlier:
    incident: Incident
    # Those that say what fixed it first, then the newest.
    notes: list[IncidentNote]

    @property
    def notes_in_short(self) -> str:
        return clipped(" · ".join(note.text for note in self.notes), LONGEST_RECOLLECTION)


def alike(
    session: Session, finding: Finding, name: str | None, but: Incident | None = None
) -> list[Earlier]:
    """Those with a note first; then those with the same error, on the same service, the newest."""
    has_notes = Incident.id.in_(select(IncidentNote.incident_id))
    has_its_cause = cast(Incident.reported, String).contains(f'"{finding.cause}"', autoescape=True)
    error = _error_shape(finding, but)
    # A hang or a slow spell logs no error, and is known by its title.
    symptom = but.title if but and but.trouble and not error else None
    resolved = select(Incident).where(
        Incident.resolved_at.is_not(None),
        Incident.source != "test",
        Incident.id != (but.id if but else ""),
        has_its_cause | (Incident.title == symptom),
    )
    newest = resolved.order_by(has_notes.desc(), Incident.resolved_at.desc())

    def is_same_error(other: Incident) -> bool:
        return bool(error and other.finding and _error_shape(other.finding, other) == error)

    def is_alike(other: Incident) -> bool:
        return finding.cause != UNKNOWN or is_same_error(other) or other.title == symptom

    found = [
        Earlier(other, sorted(notes_on(session, other.id), key=_weight, reverse=True))
        for other in filter(is_alike, session.scalars(newest.limit(INCIDENTS_SEARCHED)).all())
    ]
    return sorted(
        found, key=lambda e: (not e.notes, not is_same_error(e.incident), e.incident.name != name)
    )


def precedent(
    session: Session,
    fleet: Fleet,
    earlier: list[Earlier],
    name: str | None,
    backend: Backend | None,
) -> Precedent | None:
    """Of the first that has something to teach. One that only cleared by itself has not."""
    for each in earlier:
        incident = each.incident
        operation = _fixing_command(session, incident)
        if what := each.notes_in_short or (operation and operation.label):
            command = next((note.command for note in each.notes if note.command), operation)
            button = command and _as_of_now(session, fleet, command, backend)
            elsewhere = None if incident.name == name else incident.name
            caution = context_caution(session, [button], backend, now()) if button else None
            return Precedent(incident.first_seen, elsewhere, what, button, caution)
    return None


def command_in(text: str, read: CommandReader, name: str, backends: list[str]) -> Button | None:
    """The remedy that a note about the service `name` holds, if any."""
    for line in (line for pattern in _MAY_BE_A_COMMAND for line in pattern.findall(text)):
        with suppress(Problem):
            command = read(line)
            target = str(command.arguments.get("backend") or name).lower()
            if command.command in REMEDIES and target in backends:
                arguments = {**command.arguments, "backend": None if target == name else target}
                return replace(command, arguments=arguments)
    return None


def _fixing_command(session: Session, incident: Incident) -> Button | None:
    """The operation that its resolution credits, as the audit log says that it was asked for."""
    if not (incident.backend_id and incident.resolution):
        return None
    operation = session.scalar(
        select(Operation)
        .where(Operation.backend_id == incident.backend_id, Operation.kind.in_(REMEDIES))
        .where(Operation.started_at.between(incident.first_seen, incident.resolution.at))
        .order_by(Operation.started_at.desc())
    )
    if operation is None or (what := as_act(operation).what) not in incident.resolution.what:
        return None
    asked = session.scalar(
        select(AuditEvent)
        .where(AuditEvent.target == operation.backend_name, AuditEvent.outcome == "started")
        .where(AuditEvent.action.in_(REMEDIES), AuditEvent.at >= operation.started_at)
        .order_by(AuditEvent.at)
    )
    if asked is None or asked.at > incident.resolution.at:
        return None
    return Button(what, asked.action, {**asked.arguments, "backend": None})


def _as_of_now(
    session: Session, fleet: Fleet, command: Button, backend: Backend | None
) -> Button | None:
    with suppress(Problem):
        other = command.arguments.get("backend")
        if target := fleet.get(session, other) if other else backend:
            button = fitted(command, target, fleet.core.settings)
            return replace(button, label=f"{other}: {button.label}") if other else button
    return None


def _weight(note: IncidentNote) -> tuple[bool, datetime]:
    return note.is_fix, note.at


def _error_shape(finding: Finding, incident: Incident | None) -> str:
    """Without the numbers and ids that differ each time."""
    lines = finding.evidence[:1] or ([incident.headline] if incident else finding.excerpt[-1:])
    return re.sub(r"[\w.-]*\d[\w.-]*", "0", bare("".join(lines))).strip()
