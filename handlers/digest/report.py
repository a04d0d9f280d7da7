"""What is running, what happened, what it costs and what is about to end. It holds no log text."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from statistics import median

from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from alerts.incidents import store
from alerts.incidents.incident import Incident
from core.audit import AuditEvent
from core.messages import Bullets, Button, Buttons, Message, Note, Paragraph, Part, Text, bold, when
from core.operations.tables import Operation
from core.results import Result
from core.units import now, per_hour, rough_duration
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.history import operation_in_words
from deploy.money.commitment import still_to_come
from deploy.money.spend import charges, spent_this_month, total
from deploy.spec import State
from handlers.approvals import waiting_approvals
from handlers.guidance.backends import Glance, glances
from handlers.guidance.home import spend_parts
from handlers.services import Services

ENDS_SOON = timedelta(hours=24)
# So that the whole fits one message.
MOST_LINES, LONGEST_CHANGE = 10, 120
# Changes that are made at once, with no operation to record them.
WITHOUT_AN_OPERATION = ("extend", "renew", "objective", "schedule")


class DigestBackend(BaseModel):
    name: str
    state: str
    owner: str | None
    usd_per_hour: float | None
    idle_since: datetime | None
    ends_at: datetime | None
    # What its lease's end does, such as "stopped".
    fate: str = Field(exclude=True)


class DigestIncident(BaseModel):
    id: str
    name: str
    title: str
    began_at: datetime
    acknowledged_by: str | None
    # From its first sign. None while it is open.
    seconds_to_recover: float | None
    severe: bool


class DigestChange(BaseModel):
    at: datetime
    by: str
    backend: str
    what: str


class Digest(Result):
    since: datetime
    backends: list[DigestBackend]
    incidents: list[DigestIncident]
    changes: list[DigestChange]
    approvals: list[str]
    # Estimates. Cloud Run's billed time is known only by whole UTC days.
    period_usd: float | None
    month_usd: float | None
    forecast_usd: float | None
    period_in_words: str = Field(exclude=True)
    spend: list[Part] = Field(exclude=True)
    # People by their ids. A mention would ping each of them with every digest.
    names: Mapping[str, str] = Field({}, exclude=True)

    def to_message(self) -> Message:
        running = [each for each in self.backends if each.state != State.STOPPED]
        stopped = ", ".join(each.name for each in self.backends if each not in running)
        changes: list[Text] = [
            [when(c.at), f" · {c.backend} · {c.what[:LONGEST_CHANGE]} · {self._name(c.by)}"]
            for c in self.changes
        ]
        parts = [
            *_section("Waiting for on-call", self.approvals),
            *_section("Running", list(map(self._running, running)), "Nothing."),
            *([Note(f"Stopped: {stopped[:300]}")] if stopped else []),
            *_section("Idle or about to end", self._idle_or_ending(), "Nothing."),
            *_section(
                self._incidents_heading(), list(map(self._incident, self.incidents)), "None."
            ),
            *_section("Changes", changes, "None."),
            Bullets([bold("Spend"), f"In this period: {self.period_in_words}"], "none"),
            *self.spend,
            Buttons(
                [Button(n.capitalize(), n) for n in ("status", "incidents", "operations", "cost")]
            ),
        ]
        return Message(f"Digest of the last {rough_duration(now() - self.since)}", parts)

    def _name(self, actor: str) -> str:
        return self.names.get(actor, actor)

    def _running(self, backend: DigestBackend) -> Text:
        owner = self._name(backend.owner) if backend.owner else "external"
        return [
            bold(backend.name),
            f" {backend.state} · {per_hour(backend.usd_per_hour)} · {owner}",
        ]

    def _idle_or_ending(self) -> list[Text]:
        ending = [
            (b.ends_at, b) for b in self.backends if b.ends_at and b.ends_at < now() + ENDS_SOON
        ]
        lines: list[Text] = [
            [bold(backend.name), f" will be {backend.fate} in {rough_duration(end - now())}"]
            for end, backend in sorted(ending, key=lambda pair: pair[0])
        ]
        return lines + [
            [bold(backend.name), f" has been idle for {rough_duration(now() - backend.idle_since)}"]
            for backend in self.backends
            if backend.idle_since
        ]

    def _incidents_heading(self) -> str:
        times = [i.seconds_to_recover for i in self.incidents if i.seconds_to_recover is not None]
        if not self.incidents:
            return "Incidents"
        typical = f", median {_duration(median(times))} to recover" if len(times) > 1 else ""
        return f"Incidents: {len(self.incidents) - len(times)} open, {len(times)} resolved{typical}"

    def _incident(self, incident: DigestIncident) -> Text:
        if incident.seconds_to_recover is not None:
            state = f"recovered in {_duration(incident.seconds_to_recover)}"
        else:
            taken = incident.acknowledged_by
            state = f"open for {rough_duration(now() - incident.began_at)}, "
            state += f"with {self._name(taken)}" if taken else "not acknowledged"
        return [bold(incident.name), f" {incident.title[:LONGEST_CHANGE]} · {state}"]


async def make_digest(services: Services, since: datetime) -> Digest:
    """From the database alone, so it wakes nothing and comes while Google is down."""
    digest = await services.core.database.read(lambda s: _read(s, services.fleet, since))
    if slack := services.core.slack:
        actors = {
            *(backend.owner for backend in digest.backends),
            *(incident.acknowledged_by for incident in digest.incidents[:MOST_LINES]),
            *(change.by for change in digest.changes[:MOST_LINES]),
        }
        people = sorted(filter(None, actors))
        names = await asyncio.gather(*map(slack.name_of, people))
        digest.names = dict(zip(people, names, strict=True))
    return digest


def _read(session: Session, fleet: Fleet, since: datetime) -> Digest:
    settings, backends = fleet.core.settings, fleet.all(session)
    seen = sorted(
        glances(session, backends, {}), key=lambda g: (not g.is_in_trouble, not g.backend.protected)
    )
    charged = charges(session, since, now())
    period = total(charge.amount for charge in charged)
    is_metered = any(isinstance(c.backend, Backend) and c.backend.platform.meter for c in charged)
    month = spent_this_month(session)
    return Digest(
        since=since,
        backends=[_backend(each, settings.money.idle) for each in seen],
        incidents=_incidents(session, since),
        changes=_changes(session, since),
        approvals=[approval.typed for approval in waiting_approvals(session)],
        period_usd=period.usd,
        period_in_words=period.in_words() + ", with Cloud Run by whole days" * is_metered,
        month_usd=month.usd,
        forecast_usd=(month + still_to_come(session, settings)).usd,
        spend=spend_parts(session, backends, settings),
    )


def _backend(seen: Glance, idle_after: timedelta) -> DigestBackend:
    backend = seen.backend
    sampled_at = backend.traffic.sampled_at
    quiet = backend.quiet_since if sampled_at and not backend.traffic.running else None
    return DigestBackend(
        name=backend.name,
        state=seen.state if seen.is_current else "cannot be seen",
        owner=backend.owner or None,
        usd_per_hour=backend.usd_per_hour,
        idle_since=quiet if quiet and sampled_at and sampled_at - quiet >= idle_after else None,
        ends_at=backend.ends_at,
        fate=backend.platform.lease_ending if backend.ends_at else "",
    )


def _incidents(session: Session, since: datetime) -> list[DigestIncident]:
    """The open ones first, and of each kind those that paged."""
    in_period = store.IS_OPEN | (Incident.resolved_at >= since), Incident.source != "test"
    found = session.scalars(select(Incident).where(*in_period).order_by(Incident.opened_at.desc()))
    return [
        DigestIncident(
            id=each.id,
            name=each.name,
            title=each.title,
            began_at=each.first_seen,
            acknowledged_by=each.acknowledged.by if each.acknowledged else None,
            seconds_to_recover=(
                max(0, (each.resolved_at - each.first_seen).total_seconds())
                if each.resolved_at
                else None
            ),
            severe=each.severe,
        )
        for each in sorted(found, key=lambda each: (not each.is_open, not each.severe))
    ]


def _changes(session: Session, since: datetime) -> list[DigestChange]:
    """The newest first."""
    in_period = Operation.finished_at.is_(None) | (Operation.finished_at >= since)
    changes = [
        DigestChange(
            at=each.started_at,
            by=each.origin.actor,
            backend=each.backend_name,
            what=operation_in_words(each),
        )
        for each in session.scalars(select(Operation).where(in_period))
    ]
    done = AuditEvent.action.in_(WITHOUT_AN_OPERATION), AuditEvent.outcome == "done"
    changes += [
        DigestChange(
            at=each.at,
            by=each.actor,
            backend=each.target or "",
            what=f"{each.action}: {each.detail}".removesuffix(": "),
        )
        for each in session.scalars(select(AuditEvent).where(*done, AuditEvent.at >= since))
    ]
    return sorted(changes, key=lambda change: change.at, reverse=True)


def _section(heading: str, lines: Sequence[Text], otherwise: str = "") -> list[Part]:
    more = [f"And {len(lines) - MOST_LINES} more"] if len(lines) > MOST_LINES else []
    shown = [*lines[:MOST_LINES], *more] or [otherwise]
    return [Paragraph(bold(heading)), Bullets(shown)] if lines or otherwise else []


def _duration(seconds: float) -> str:
    return rough_duration(timedelta(seconds=seconds))
