"""The incidents that wait for a model, a few at a time."""

import asyncio
import logging
from datetime import timedelta

from sqlalchemy.orm import Session

from alerts.advice.analysis import Analyst, analyse
from alerts.advice.analysts import Analysts
from alerts.advice.evidence import Investigator, models_advice, symptoms_occasion, with_caution
from alerts.advice.prompt import Case
from alerts.cards import layout
from alerts.cards.threads import Threads
from alerts.cards.wording import Analysis
from alerts.incidents import store
from alerts.incidents.inquiry import MOST_MODEL_CALLS
from alerts.text import safe_text
from core.errors import Problem
from core.operations import heartbeats
from core.runtime import Core
from core.units import now
from deploy.fleet import Fleet
from diagnosis import Catalogue

log = logging.getLogger(__name__)

ANALYSES_AT_ONCE = 2
# Half of the function's requests at most may wait for a model. The rest are for cards.
MOST_WAITING = 16


class AnalysisQueue:
    """Adds a model's analysis to an incident's thread: at once, or when a model is back."""

    def __init__(
        self,
        core: Core,
        fleet: Fleet,
        threads: Threads,
        analysts: Analysts,
        investigator: Investigator,
    ) -> None:
        self._database = core.database
        self._takeover = core.settings.timing.takeover
        self._fleet = fleet
        self._threads = threads
        self._analysts = analysts
        self._investigator = investigator
        self._slots = asyncio.Semaphore(ANALYSES_AT_ONCE)
        # Those being analysed and those waiting for their turn.
        self._in_hand = 0

    async def has_room(self) -> bool:
        """A request waits for its turn only if there is no bot to leave the analysis to."""
        if self._in_hand < ANALYSES_AT_ONCE:
            return True
        has_help = await self._database.read(lambda s: heartbeats.bot_is_live(s, self._takeover))
        return not has_help and self._in_hand < MOST_WAITING

    async def analyse(self, incident_id: str) -> None:
        self._in_hand += 1
        try:
            async with self._slots:
                while await self._analyse_once(incident_id):
                    pass
        finally:
            self._in_hand -= 1

    async def _analyse_once(self, incident_id: str) -> bool:
        """Says whether a newer cause now waits for its own analysis."""
        incident = await self._database.read(lambda session: store.find(session, incident_id))
        if not incident.is_analysis_due(now()):
            return False
        may_wake = incident.is_open and incident.source != "test" and bool(incident.finding)
        analyst = await self._analysts.choose(incident.backend_id, may_wake)
        rules = await asyncio.to_thread(self._fleet.catalogue)
        claimed = await self._database.write(lambda s: self._claim(s, incident_id, analyst, rules))
        if not (analyst and claimed):
            return False
        case, cause, booking = claimed
        outcome: Analysis | Problem
        try:
            as_ours = self._analysts.observer.own_request(analyst.backend.server)
            async with as_ours, self._analysts.calling(analyst, booking):
                outcome = await analyse(analyst, case)
        except Problem as problem:
            log.warning("No analysis of incident %s: %s", incident_id, problem.message)
            outcome = problem
        return await self._database.write(
            lambda session: self._report(session, incident_id, case, cause, outcome)
        )

    def _claim(
        self, session: Session, incident_id: str, analyst: Analyst | None, rules: Catalogue
    ) -> tuple[Case, str | None, int] | None:
        incident = store.locked(session, incident_id)
        if not incident.is_analysis_due(now()):
            return None
        has_passed = incident.finding is None and not incident.is_open
        # The callers of so many died before they reported.
        if has_passed or incident.model_calls >= MOST_MODEL_CALLS:
            incident.abandon_analysis()
            return None
        if analyst is None or (booking := self._analysts.book(session, analyst)) is None:
            incident.postpone_analysis(now())
            self._threads.draw_diagnosis(session, incident)
            return None
        incident.claim_analysis(now() + timedelta(seconds=analyst.timeout) + self._takeover)
        return self._investigator.case_of(session, incident, rules), incident.latest_cause, booking

    def _report(
        self,
        session: Session,
        incident_id: str,
        case: Case,
        cause: str | None,
        outcome: Analysis | Problem,
    ) -> bool:
        incident = store.locked(session, incident_id)
        is_outdated = incident.latest_cause != cause
        if isinstance(outcome, Analysis):
            outcome = with_caution(session, outcome, case)
            occasion = incident.id if cause else symptoms_occasion(incident)
            advice = session.merge(models_advice(occasion, case.finding, outcome, incident))
            reply = layout.analysis(
                outcome, advice, is_current=incident.is_open and not is_outdated
            )
            self._threads.reply(session, incident, f"analysis:{cause or 'symptom'}", reply)
        failure = safe_text(outcome.message) if isinstance(outcome, Problem) else None
        incident.end_analysis(cause, failure, retry_at=now() + self._takeover)
        self._threads.draw_diagnosis(session, incident)
        return is_outdated
