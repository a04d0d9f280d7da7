"""Follows an open incident to its end: fixes, reminders, and the backend's return."""

from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from alerts.advice.remedies import remedies
from alerts.cards import layout
from alerts.cards.threads import Threads
from alerts.incidents import backends, events, store
from alerts.incidents.backends import OperationHistory
from alerts.incidents.health import served_since, trouble_of
from alerts.incidents.incident import Incident
from core.operations.tables import Operation
from core.runtime import Core
from core.units import now, rough_duration
from deploy.backend import Backend
from deploy.conditions import Condition
from deploy.fleet import Fleet
from deploy.lease import ENDINGS
from deploy.observer import Observer

# With no backend to ask, a severe incident ends this long after its last alert.
FORGOTTEN = timedelta(days=1)
FLAP = timedelta(hours=1)
MOST_FLAPS = 3


class Recovery:
    def __init__(self, core: Core, fleet: Fleet, threads: Threads, observer: Observer) -> None:
        self._database = core.database
        self._settings = core.settings
        self._fleet = fleet
        self._threads = threads
        self._observer = observer

    async def follow(self, incident_id: str) -> None:
        backend = await self._database.write(lambda session: self._review(session, incident_id))
        asked_at = now()
        if backend and await self._observer.answers(backend):
            await self._database.write(lambda s: self._recovered(s, incident_id, asked_at))

    def after_a_check(self, session: Session, backend: Backend, at: datetime) -> Incident | None:
        """A check that began then has passed. Returns the harm that is still open after that."""
        incident = store.harm_on(session, backend.id)
        if incident and len(backend.serving) == 1:
            self._recovered(session, incident.id, at)
        return incident if incident and incident.is_open else None

    def _review(self, session: Session, incident_id: str) -> Backend | None:
        """Does what the database alone can tell. Returns the backend if it is worth probing."""
        incident = store.locked(session, incident_id)
        if not incident.is_open:
            return None
        backend = self._fleet.by_id(session, incident.backend_id)
        trouble = trouble_of(session, self._settings, backend) if backend else None
        history = OperationHistory(session, incident.backend_id)
        self._show_fixes(session, incident, backend, history)
        last = next(iter(history.changes_since(incident.first_seen)), None)
        if ending := None if trouble else _end_of_backend(incident, backend, last):
            self._threads.resolve(session, incident, *ending)
        if not incident.is_open or incident.fixing or incident.news_since:
            return None
        self._threads.page_if_due(session, incident)
        if incident.firing and incident.source == "monitoring":
            return None
        fix = last if last and last.state == "done" else None
        calm, alerts = now() - incident.last_arrival, self._settings.alerts
        is_harm = incident.condition is not Condition.NOISE
        if backend and (is_harm or fix or incident.trouble):
            if calm >= alerts.quiet and self._is_seen_to_serve(session, incident, backend, fix):
                self._recovered(session, incident_id, now())
            elif calm >= FORGOTTEN and backend.scales_to_zero and not trouble:
                self._threads.resolve(session, incident, f"No alerts for {rough_duration(calm)}")
            elif calm >= alerts.quiet and not (trouble or backend.scales_to_zero):
                # One replica's answer says nothing of the others.
                return backend if len(backend.serving) == 1 else None
        elif calm >= (FORGOTTEN if incident.condition.is_outage else alerts.calm):
            self._threads.resolve(session, incident, f"No alerts for {rough_duration(calm)}")
        return None

    def _is_seen_to_serve(
        self, session: Session, incident: Incident, backend: Backend, fix: Operation | None
    ) -> bool:
        if backend.scales_to_zero and fix and fix.started_at > incident.last_seen:
            return True  # The operation saw it healthy, and a probe would keep it awake.
        serving = served_since(session, self._settings, backend, incident.last_arrival)
        return any(serving) if incident.condition.is_outage else all(serving)

    def _show_fixes(
        self,
        session: Session,
        incident: Incident,
        backend: Backend | None,
        history: OperationHistory,
    ) -> None:
        for change in reversed(history.changes_since(incident.first_seen)):
            if change.state == "failed" and change.origin.door != "schedule":
                reply = layout.failed_fix(change.kind, change.error.get("message", ""))
                self._threads.reply(session, incident, f"fix:{change.id}", reply)
        fixes = remedies(incident, backend, self._settings)
        if fixes != incident.fixes:
            self._threads.withdraw_buttons(session, incident, "analysis")
        shown = incident.fixes, incident.fixing, incident.silenced_until
        incident.track_fixes(fixes, next(map(backends.as_act, history.changes_at(now())), None))
        incident.expire_silence(now())
        if shown != (incident.fixes, incident.fixing, incident.silenced_until):
            self._threads.show(session, incident)

    def _recovered(self, session: Session, incident_id: str, seen_well_at: datetime) -> None:
        """It has served a request. That resolves the incident, unless it serves badly."""
        incident = store.locked(session, incident_id)
        backend = self._fleet.by_id(session, incident.backend_id)
        history = OperationHistory(session, incident.backend_id)
        has_news = incident.last_arrival >= seen_well_at or history.changes_at(now())
        if has_news or incident.news_since or backend is None or not incident.is_open:
            return
        changes = history.changes_since(incident.first_seen)
        # A move that still runs has only the old server left to delete.
        is_fixed = bool(changes) and changes[0].state in ("done", "running")
        if trouble := trouble_of(session, self._settings, backend):
            if trouble.condition is Condition.DEGRADED:
                self._ease(session, incident, trouble.title, backend.protected)
        elif is_fixed:
            fix = backends.as_act(changes[0])
            self._threads.resolve(session, incident, f"Fixed with {fix.what}", fix.by)
        elif (
            _is_flapping(session, incident)
            and now() - incident.last_arrival < self._settings.alerts.calm
        ):
            self._ease(session, incident, "Keeps failing and coming back", pages=False)
        elif not (incident.firing and incident.source == "monitoring"):
            again = "answers again" if incident.condition.is_outage else "is well again"
            self._threads.resolve(session, incident, f"{incident.name} {again}")

    def _ease(self, session: Session, incident: Incident, title: str, pages: bool) -> None:
        if incident.condition.is_outage:
            incident.ease(title, pages)
            events.record(session, incident, "note", f"It answers again. {title}")
            self._threads.show(session, incident)


def _end_of_backend(
    incident: Incident, backend: Backend | None, last: Operation | None
) -> tuple[str, str | None] | None:
    """How the backend went out of service, and by whom, if it did."""
    if last and last.kind in ENDINGS and last.state == "done":
        return "Stopped" if last.kind == "stop" else "Deleted", last.origin.actor
    if backend and backend.deleted_at:
        return f"{incident.name} no longer exists", None
    if incident.backend_id and backend is None:
        return f"{incident.name} is no longer in the config", None
    is_taken = not incident.trouble and any(hint in backends.TAKEN_AWAY for hint in incident.hints)
    if backends.was_switched_off(backend) and not (incident.fixing or is_taken):
        return f"{incident.name} was stopped", None
    return None


def _is_flapping(session: Session, incident: Incident) -> bool:
    """A server that keeps failing and coming back should not get a new card each time."""
    recent = Incident.subject == incident.subject, Incident.resolved_at > incident.opened_at - FLAP
    return store.count(session, *recent, Incident.condition != Condition.NOISE) >= MOST_FLAPS
