"""The list of incidents, and the buttons on their cards."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from alerts.advice.notes import Notes
from alerts.cards.advice import what_fixed_it
from alerts.cards.threads import Threads
from alerts.incidents import events, store
from alerts.incidents.health import trouble_of
from alerts.incidents.incident import BY_HAND, STORM, Incident
from alerts.timeline import Timeline, post_mortem, timeline_of
from core.errors import UsageError, nearest
from core.messages import (
    Attachment,
    Bullets,
    Button,
    Buttons,
    Message,
    Note,
    Paragraph,
    Part,
    Text,
    Tone,
    bold,
    code,
    when,
)
from core.results import Result
from core.units import Duration, counted, now, rough_duration
from deploy.conditions import Condition
from deploy.fleet import Fleet
from handlers.call import Call
from handlers.declaration import Args, Form, Lowered, Redacted, Role, command

WAYS_TO_QUIET = "To end its pages, acknowledge it. If it need not serve, stop it or tear it down."


class IncidentSummary(BaseModel):
    id: str
    name: str
    title: str
    cause: str | None
    state: Literal["open", "acknowledged", "silenced", "resolved"]
    condition: Condition
    severe: bool
    count: int
    first_seen: datetime
    last_seen: datetime
    resolved_at: datetime | None
    resolution: str | None
    # Those that a storm's summary stands for.
    services: list[str]

    def line(self) -> Text:
        sign = Tone.GOOD if self.resolved_at else Tone.ALARM if self.severe else Tone.WARNING
        state = f"\n{self.resolution or self.state.capitalize()} · began "
        began, identity = when(self.first_seen), code(self.id)
        return [f"{sign} ", bold(self.name), f" {self.title}", state, began, " · ", identity]


class IncidentList(Result):
    incidents: list[IncidentSummary]
    # Of all that match, shown or not.
    open: int
    total: int
    name: str | None = None

    def to_message(self) -> Message:
        parts: list[Part] = [Bullets([incident.line() for incident in self.incidents], "none")]
        if len(self.incidents) < self.total:
            parts.append(Note(f"Showing {len(self.incidents)} of {self.total:,}. See --limit."))
        title = counted(self.open, "open incident") if self.open else "No open incidents"
        return Message(f"{title} on {self.name}" if self.name else title, parts)


class OneIncident(IncidentList):
    timeline: Timeline
    markdown: str | None = None

    def to_message(self) -> Message:
        [one] = self.incidents
        title = f"Incident {one.id} is {one.state}"
        if self.markdown:
            file = Attachment(f"incident-{one.id}.md", "For a post-mortem", self.markdown.encode())
            return Message(title, [Paragraph(one.line())], files=[file])
        export = Button("Post-mortem file", "incidents", {"backend": one.id, "markdown": True})
        return Message(title, [Paragraph(one.line()), *self.timeline.parts(), Buttons([export])])


class Handled(Result):
    incident: IncidentSummary
    backend: str
    warning: str | None = None
    asks: bool = Field(False, exclude=True)

    def to_message(self) -> Message:
        if self.warning:
            title = f"{self.backend} has not recovered, so its incident will reopen"
            return Message(title, [Paragraph(self.warning)], Tone.WARNING)
        question = [what_fixed_it(self.incident.id)] if self.asks else []
        return Message(f"The incident on {self.backend} is {self.incident.state}.", question)


class IncidentsArgs(Args):
    backend: Annotated[Lowered | None, Form.POSITIONAL] = Field(
        None,
        description="Only those of this backend or service, or an incident's id for its timeline",
    )
    limit: int = Field(10, ge=1, le=1000, description="How many to show")
    markdown: bool = Field(False, description="With an id, attach a file to begin a post-mortem")


class IncidentArgs(Args):
    incident: Annotated[Lowered, Form.POSITIONAL] = Field(description="The incident's id")


class ResolveArgs(IncidentArgs):
    fix: Annotated[Redacted | None, Form.REST] = Field(None, description="What fixed it")


class SilenceArgs(IncidentArgs):
    duration: Duration = Field(timedelta(hours=1), le=timedelta(days=7), description="How long")


@command(
    "incidents",
    uses=lambda s: (s.fleet,),
    runs_unasked=True,
    examples=["incidents", "incidents l4 --limit 30", "incidents k3v9x2ma --markdown"],
)
async def incidents(args: IncidentsArgs, call: Call, fleet: Fleet) -> IncidentList:
    """List incidents, the open ones first, or show one's timeline."""
    found = await call.read(lambda session: _listing(session, args.backend, args.limit, fleet))
    if not args.markdown:
        return found
    if not isinstance(found, OneIncident):
        raise UsageError("--markdown is for one incident. Give its id, which incidents lists.")
    [one], slack = found.incidents, fleet.core.slack
    people = {moment.by for moment in found.timeline.events if moment.by}
    names = {actor: await slack.name_of(actor) for actor in people} if slack else {}
    found.markdown = post_mortem(f"{one.name}: {one.title}", one.id, found.timeline, names)
    return found


def _listing(session: Session, wanted: str | None, limit: int, fleet: Fleet) -> IncidentList:
    if wanted and (one := session.get(Incident, wanted)):
        timeline = timeline_of(session, one)
        return OneIncident(incidents=[_summary(one)], open=one.is_open, total=1, timeline=timeline)
    where = [func.lower(Incident.name) == wanted] if wanted else []
    found = store.newest(session, limit, *where)
    storm = store.latest_on(session, STORM) if wanted and not found else None
    if storm and wanted in [member.name.lower() for member in (storm.services or {}).values()]:
        where, found = [Incident.id == storm.id], [storm]
    if wanted and not found:
        names = [backend.name for backend in fleet.all(session)]
        if wanted not in names:
            names += session.scalars(select(func.lower(Incident.name)).distinct())
            match = nearest(wanted, [*names, *store.ids(session, store.IS_OPEN)])
            advice = f"Did you mean {match}?" if match else "The command incidents lists them all."
            raise UsageError(f"There is no backend, service or incident {wanted[:80]}. {advice}")
    return IncidentList(
        incidents=[_summary(incident) for incident in found],
        open=store.count(session, store.IS_OPEN, *where),
        total=store.count(session, *where),
        name=wanted,
    )


@command(
    "acknowledge",
    role=Role.OPERATOR,
    changes=True,
    listed=False,
    uses=lambda s: (s.incidents.threads,),
)
async def acknowledge(args: IncidentArgs, call: Call, threads: Threads) -> Handled:
    """Take an incident on, which ends its reminders."""

    def take_on(session: Session, incident: Incident) -> None:
        if incident.acknowledged is None:
            events.record(session, incident, "acknowledged", "Acknowledged", call.origin.actor)
        incident.acknowledge(call.origin.actor, now())

    return await _respond(args, call, threads, take_on)


@command(
    "silence", role=Role.OPERATOR, changes=True, listed=False, uses=lambda s: (s.incidents.threads,)
)
async def silence(args: SilenceArgs, call: Call, threads: Threads) -> Handled:
    """Mention nobody about this backend or service for a while, unless it gets worse."""

    def hush(session: Session, incident: Incident) -> None:
        incident.silence(call.origin.actor, now() + args.duration)
        what = f"Silenced for {rough_duration(args.duration)}"
        events.record(session, incident, "silenced", what, call.origin.actor)

    return await _respond(args, call, threads, hush)


@command(
    "resolve",
    role=Role.OPERATOR,
    changes=True,
    listed=False,
    uses=lambda s: (s.incidents.threads, s.incidents.notes, s.fleet),
)
async def resolve(
    args: ResolveArgs, call: Call, threads: Threads, notes: Notes, fleet: Fleet
) -> Handled:
    """Close an incident. It reopens if its backend has not recovered."""
    by = call.origin.actor

    def close(session: Session) -> Handled:
        incident = store.locked(session, args.incident)
        threads.resolve(session, incident, BY_HAND, by)
        if args.fix:
            notes.add(session, incident, by, args.fix, is_fix=True)
        backend = fleet.by_id(session, incident.backend_id)
        trouble = trouble_of(session, fleet.core.settings, backend) if backend else None
        warning = trouble and f"{trouble.title}. {trouble.detail} {WAYS_TO_QUIET}"
        summary = _summary(incident)
        return Handled(incident=summary, backend=incident.name, warning=warning, asks=not args.fix)

    return await call.commit(close)


async def _respond(
    args: IncidentArgs, call: Call, threads: Threads, change: Callable[[Session, Incident], None]
) -> Handled:
    def respond(session: Session) -> Handled:
        incident = store.locked(session, args.incident)
        change(session, incident)
        threads.show(session, incident)
        return Handled(incident=_summary(incident), backend=incident.name)

    return await call.commit(respond)


def _summary(incident: Incident) -> IncidentSummary:
    is_silenced = incident.is_open and incident.is_silenced(now())
    return IncidentSummary(
        id=incident.id,
        name=incident.name,
        title=incident.title,
        cause=incident.finding.cause if incident.finding else None,
        state="silenced" if is_silenced else incident.state.value,
        condition=incident.condition,
        severe=incident.severe,
        services=[member.name for member in (incident.services or {}).values()],
        count=incident.count,
        first_seen=incident.first_seen,
        last_seen=incident.last_seen,
        resolved_at=incident.resolved_at,
        resolution=incident.resolution.what if incident.resolution else None,
    )
