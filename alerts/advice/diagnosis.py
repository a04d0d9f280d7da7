"""The rules' diagnosis of an incident, from its entries and the log around them."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from alerts.advice.circumstances import with_circumstances
from alerts.advice.evidence import Investigator
from alerts.advice.remedies import for_the_symptom, remedies, while_we_mend
from alerts.advice.replicas import worst_log
from alerts.cards.threads import Threads
from alerts.incidents import events, store
from alerts.incidents.backends import OperationHistory, as_act
from alerts.incidents.harm import harm_in_log
from alerts.incidents.incident import Incident
from alerts.incidents.store import LogLine, ModelCall, in_order
from alerts.intake.parsing import entry_key, entry_order, entry_text
from alerts.text import safe_text
from core.errors import Problem
from core.runtime import Core
from core.units import now
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.google import Google
from deploy.log_source import log_project, source_of
from diagnosis import UNKNOWN, Finding, Source

LOOK_BACK = timedelta(minutes=5)
# The sink lets through only some lines of a traceback, and its last may not be among them.
LOOK_AHEAD = timedelta(milliseconds=500)
LOGGING_SECONDS = 15
# A failure this soon after an unanswered request of ours may be that request's doing.
OWN_DOING = timedelta(minutes=10)
# What follows from a crash, and so is no new cause after one.
CONSEQUENCES = ("startup_timeout", "overloaded")


@dataclass(frozen=True)
class Surroundings:
    """What Cloud Logging has around an incident, or why it could not be read."""

    lines: list[LogLine]
    obstacle: str | None = None


class Diagnoser:
    def __init__(
        self, core: Core, fleet: Fleet, threads: Threads, investigator: Investigator
    ) -> None:
        self._database = core.database
        self._settings = core.settings
        self._claim = core.settings.alerts.longest_lull + core.settings.timing.takeover
        self._fleet = fleet
        self._threads = threads
        self._investigator = investigator

    async def take_over(self, incident_id: str) -> None:
        def claim(session: Session) -> bool:
            return store.locked(session, incident_id).claim_diagnosis(self._claim, now())

        if await self._database.write(claim):
            await self.diagnose(incident_id)

    async def diagnose(self, incident_id: str) -> None:
        """For the holder of the claim, who goes on for as long as news keeps coming."""
        while await self._diagnose_once(incident_id):
            pass

    async def _diagnose_once(self, incident_id: str) -> bool:
        def begin(session: Session) -> tuple[Incident, datetime, list[LogLine], list[LogLine]]:
            incident = store.locked(session, incident_id)
            unread = store.stored_lines(session, incident, incident.readings)
            lines = store.stored_lines(session, incident) if incident.readings else unread
            incident.begin_reading()
            return incident, failure_began(session, incident), lines, unread

        await self._wait_for_quiet(incident_id)
        incident, began, lines, unread = await self._database.write(begin)
        backend = await self._database.read(lambda s: self._fleet.by_id(s, incident.backend_id))
        around = await self._log_around(incident, backend, began, lines)
        source = source_of(backend)
        finding = await asyncio.to_thread(self._conclude, incident, source, around, lines, unread)
        return await self._database.write(lambda session: self._report(session, incident, finding))

    async def _log_around(
        self, incident: Incident, backend: Backend | None, began: datetime, lines: list[LogLine]
    ) -> Surroundings:
        alerted, source = {line.key for line in lines}, source_of(backend)
        until = incident.last_seen + LOOK_AHEAD
        read = partial(
            surroundings, self._fleet.google, incident, log_project(backend), began, until
        )
        worst = await worst_log(
            backend,
            began,
            read,
            diagnose=lambda log, _: self._fleet.catalogue().diagnose(in_order(log.lines), source),
            wins_a_tie=lambda log: any(line.key in alerted for line in log.lines),
        )
        return worst[0] if worst else await read()

    async def _wait_for_quiet(self, incident_id: str) -> None:
        """A traceback arrives line by line, and its first line is rarely the cause."""
        deadline = now() + self._settings.alerts.longest_lull
        while True:
            incident = await self._database.read(lambda session: store.find(session, incident_id))
            wait = min(incident.last_arrival + self._settings.alerts.quiet, deadline) - now()
            if wait <= timedelta(0):
                return
            await asyncio.sleep(wait.total_seconds())

    def _conclude(
        self,
        incident: Incident,
        source: Source | None,
        around: Surroundings,
        lines: list[LogLine],
        unread: list[LogLine],
    ) -> Finding | None:
        """None if there is nothing to add to what the thread already says."""
        # The lines stop at the last error, which is the log's end only if the server is down.
        is_outage = incident.condition.is_outage
        diagnose = partial(self._fleet.catalogue().diagnose, source=source, is_whole=is_outage)
        finding = diagnose(in_order(around.lines, lines))
        if finding.cause == UNKNOWN and around.lines and not finding.fate:
            # Requests that were served around an error can make it look outlived.
            alone = diagnose(in_order(lines))
            finding = alone if alone.severe or alone.cause != UNKNOWN else finding
        if is_outage and finding.callers_mistake:
            finding = diagnose([])  # Callers make mistakes all day, and no server dies of them.
        if incident.finding is None or (is_outage and not incident.finding.severe):
            return _unexplained(incident, finding, around) if finding.cause == UNKNOWN else finding
        if incident.finding.cause != UNKNOWN and finding.cause in (UNKNOWN, *incident.reported):
            # In the whole log the first failure outweighs a second.
            finding = diagnose(in_order(unread), is_whole=False)
            if finding.cause in CONSEQUENCES and incident.finding.severe:
                return None
        return None if finding.cause in (UNKNOWN, *incident.reported) else finding

    def _report(self, session: Session, as_read: Incident, finding: Finding | None) -> bool:
        """Says whether more news came meanwhile, in which case the claim is kept."""
        incident = store.locked(session, as_read.id)
        if finding and finding.cause not in incident.reported:
            self._adopt(session, incident, finding)
        if incident.source == "test" and incident.is_open:
            self._threads.resolve(session, incident, "This was a test, and alerts get through")
        self._threads.show(session, incident)
        self._threads.page_if_due(session, incident)
        incident.end_diagnosis(as_read.hints, now())
        return incident.claim_diagnosis(self._claim, now())

    def _adopt(self, session: Session, incident: Incident, finding: Finding) -> None:
        self._threads.draw_diagnosis(session, incident, is_current=False)
        self._threads.withdraw_buttons(session, incident, "analysis")
        backend = self._fleet.by_id(session, incident.backend_id)
        changes = OperationHistory(session, incident.backend_id).changes
        last = next((as_act(c) for c in changes if c.started_at <= incident.first_seen), None)
        unanswered = select(ModelCall.id).where(
            ModelCall.backend_id == incident.backend_id,
            ~ModelCall.answered,
            ModelCall.at.between(incident.first_seen - OWN_DOING, incident.first_seen),
        )
        finding = with_circumstances(session, finding, backend, incident.first_seen)
        finding = while_we_mend(finding, backend)
        incident.adopt(finding, harm_in_log(finding, backend), last)
        incident.track_fixes(remedies(incident, backend, self._settings), incident.fixing)
        events.record(session, incident, "cause", finding.title)
        self._investigator.file_rules_advice(session, finding, backend, incident)
        incident.request_analysis(is_own_doing=session.scalar(unanswered.limit(1)) is not None)
        self._threads.page_in(session, incident, finding.cause)


def failure_began(session: Session, incident: Incident) -> datetime:
    """No line from before the last recovery or change can explain this failure."""
    earlier = store.latest_on(session, incident.subject, before=incident.opened_at)
    bounds = [incident.first_seen - LOOK_BACK, earlier.resolved_at if earlier else None]
    bounds += [c.finished_at for c in OperationHistory(session, incident.backend_id).changes]
    return max(bound for bound in bounds if bound and bound <= incident.first_seen)


async def surroundings(
    google: Google,
    incident: Incident,
    project: str,
    since: datetime,
    until: datetime,
    only: str = "",
) -> Surroundings:
    """`only` is a filter that stands in for the incident's."""

    def line(entry: Mapping[str, Any]) -> LogLine:
        return LogLine(*entry_order(entry), entry_key(entry), entry_text(entry))

    if not (google.configured and incident.log_filter):
        return Surroundings([], "I do not know where it is.")
    try:
        async with asyncio.timeout(LOGGING_SECONDS):
            entries = await google.logs.read(
                only or incident.log_filter, since, 500, until, project
            )
    except Problem as problem:
        return Surroundings([], safe_text(problem.message))
    except TimeoutError:
        return Surroundings([], f"Cloud Logging did not answer in {LOGGING_SECONDS} s.")
    return Surroundings(await asyncio.to_thread(lambda: [line(entry) for entry in entries]))


def _unexplained(incident: Incident, finding: Finding, around: Surroundings) -> Finding:
    """A log that was not read has not shown that there is no cause."""
    finding = for_the_symptom(finding, incident, is_log_read=not around.obstacle)
    unread = f" Its log could not be read: {around.obstacle}" if around.obstacle else ""
    return replace(finding, explanation=finding.explanation + unread)
