"""Gives each backend whose callers are harmed an incident, whether or not it logged a thing."""

import asyncio
import logging
from dataclasses import replace
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from alerts.advice.evidence import Investigator
from alerts.advice.remedies import remedies
from alerts.cards import degraded
from alerts.cards.threads import Threads
from alerts.incidents import backends, events, store
from alerts.incidents.alert import Alert, Subject
from alerts.incidents.backends import OperationHistory
from alerts.incidents.harm import harm_of
from alerts.incidents.health import trouble_of
from alerts.incidents.incident import Incident
from alerts.intake.grouping import Grouping
from alerts.text import safe_text
from alerts.timeline import mark_of
from core.units import now
from deploy.backend import Backend
from deploy.chart import chart_of
from deploy.conditions import Condition, Trouble
from deploy.fleet import Fleet, stored
from deploy.history import history_of
from deploy.samples import Sample, fresh_since, suspects
from deploy.windows import window

log = logging.getLogger(__name__)
# In windows: how much of the time before the trouble it is compared with.
BASELINE = 15


class Troubles:
    def __init__(
        self, fleet: Fleet, grouping: Grouping, threads: Threads, investigator: Investigator
    ) -> None:
        self._fleet, self._grouping, self._threads = fleet, grouping, threads
        self._investigator = investigator
        self._core, self._settings = fleet.core, fleet.core.settings

    async def file(self) -> None:
        """Only filed: the schedules diagnose it, so a slow model holds up no other backend."""
        if not (news := await self._core.database.read(self._unfiled)):
            return
        await asyncio.to_thread(self._fleet.catalogue)
        for outcome in await asyncio.gather(*map(self._file, news), return_exceptions=True):
            if isinstance(outcome, Exception):
                log.error("Could not file a backend's trouble", exc_info=outcome)

    def _unfiled(self, session: Session) -> list[Backend]:
        samples = suspects(session, self._settings)
        just_lost = stored(session, Backend.deleted_at > fresh_since(self._settings))
        is_told = store.IS_OPEN, Incident.trouble.is_not(None)
        told = session.execute(select(Incident.backend_id, Incident.trouble).where(*is_told)).all()
        return [
            backend
            for backend in (*self._fleet.all(session), *just_lost)
            if (trouble := self._trouble_of(session, backend, samples))
            and (backend.id, trouble) not in told
        ]

    def _trouble_of(
        self, session: Session, backend: Backend, samples: dict[str, Sample] | None = None
    ) -> Trouble | None:
        trouble = trouble_of(session, self._settings, backend, samples)
        return trouble and replace(trouble, detail=safe_text(trouble.detail))

    async def _file(self, backend: Backend) -> None:
        database = self._core.database
        incident = await database.write(lambda session: self._tell(session, backend.id))
        if incident is None:
            return
        # Drawing takes a second, which the card does not wait for.
        last_hour = await history_of(self._fleet, backend, timedelta(hours=1), [mark_of(incident)])
        if chart := await chart_of(last_hour):
            reply = degraded.last_hour(chart)
            await database.write(lambda s: self._threads.reply(s, incident, "chart", reply))

    def _tell(self, session: Session, backend_id: str) -> Incident | None:
        """Returns the incident if this has made it a degraded one."""
        key = backends.subject_key(backend_id)
        store.lock_subject(session, key)
        backend = self._fleet.by_id(session, backend_id)
        trouble = self._trouble_of(session, backend) if backend else None
        if backend is None or trouble is None or self._is_a_benchmarks(session, backend, trouble):
            return None
        incident, harm = store.latest_on(session, key), harm_of(trouble.condition, backend)
        if incident and _was_closed_too_soon(session, backend, incident, trouble):
            self._threads.reopen(session, incident, trouble.detail)
        if incident is None or not incident.is_open:
            alert = self._alert(backend, trouble)
            incident, is_news = self._grouping.open(session, key, backend, alert, incident), True
        else:
            was_told = incident.trouble and incident.trouble.symptom
            if incident.observe(trouble, harm, now()):
                events.record(session, incident, "worsened", f"{trouble.title}. {trouble.detail}")
                self._threads.tell_owner(session, incident)
            is_news = was_told != trouble.symptom
        is_degraded = is_news and incident.condition is trouble.condition is Condition.DEGRADED
        if is_degraded:
            incident.explain(self._what_changed(session, backend, trouble))
        if is_news:
            incident.track_fixes(remedies(incident, backend, self._settings), incident.fixing)
            self._threads.show(session, incident)
        self._threads.page_if_due(session, incident)
        if is_news and not (incident.finding or incident.news_since):
            advice = self._investigator.file_symptoms_advice(session, incident, backend)
            self._threads.recall(session, incident, advice)
        return incident if is_degraded else None

    def _alert(self, backend: Backend, trouble: Trouble) -> Alert:
        return Alert(
            key="",
            source="probe",
            subject=Subject(backend.id, backend.name),
            at=trouble.since,
            text="",
            hint=self._fleet.catalogue().diagnose([]),
            title=trouble.title,
            trouble=trouble,
        )

    def _is_a_benchmarks(self, session: Session, backend: Backend, trouble: Trouble) -> bool:
        """Its load stays in the window for a while after it has ended."""
        history, aftermath = OperationHistory(session, backend.id), self._settings.alerts.window
        benchmark = history.benchmark_at(now(), aftermath) if trouble.may_be_load else None
        if benchmark and benchmark.finished_at is None:
            self._grouping.note_benchmark(session, backend, benchmark)
        return benchmark is not None

    def _what_changed(self, session: Session, backend: Backend, trouble: Trouble) -> list[str]:
        length = self._settings.alerts.window
        changes = OperationHistory(session, backend.id).changes_since(
            trouble.since - BASELINE * length
        )
        return degraded.what_changed(
            window(session, backend.made, BASELINE * length, trouble.since - length / 2),
            window(session, backend.serving, length),
            next((backends.as_act(change) for change in changes if change.state == "done"), None),
        )


def _was_closed_too_soon(
    session: Session, backend: Backend, incident: Incident, trouble: Trouble
) -> bool:
    """By a person, and the backend has not been seen well since."""
    resolution = incident.resolution
    if not (
        resolution and incident.was_closed_by_hand and incident.condition is not Condition.NOISE
    ):
        return False
    well = select(Sample.id).where(
        Sample.server_id.in_([server.id for server in backend.serving]),
        Sample.at > resolution.at,
        Sample.served_at > resolution.at,
    )
    return trouble.since <= resolution.at or session.scalar(well.limit(1)) is None
