"""The way of an alert, from the first sign to the last reply. The function and the bot run it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial

from sqlalchemy import ColumnElement, select

from alerts.advice.analysis_queue import AnalysisQueue
from alerts.advice.analysts import Analysts
from alerts.advice.diagnosis import Diagnoser
from alerts.advice.evidence import Investigator
from alerts.advice.notes import Notes
from alerts.advice.proposals import CommandReader
from alerts.cards.threads import Threads
from alerts.gateway import GatewayWatch
from alerts.incidents import store
from alerts.incidents.alert import Alert
from alerts.incidents.incident import Incident
from alerts.intake.grouping import Grouping
from alerts.intake.shutdowns import Shutdowns
from alerts.recovery import Recovery
from alerts.troubles import Troubles
from core.runtime import Core
from core.schedules import Schedule
from core.units import now
from deploy.fleet import Fleet
from deploy.observer import Observer

log = logging.getLogger(__name__)
CATCH_UP_SECONDS = 1.0


class Incidents:
    def __init__(
        self, core: Core, fleet: Fleet, observer: Observer, read_command: CommandReader
    ) -> None:
        settings = core.settings
        self.catalogue = fleet.catalogue
        if settings.alerts.causes or settings.alerts.cause:
            self.catalogue()  # A mistake stops start-up, rather than the first diagnosis.
        for name in set(settings.alerts.analysts) - settings.backends.keys():
            log.warning("[alerts] analysts names %s, which is not under [backends]", name)
        self.threads = threads = Threads(core, fleet.google)
        self.analysts = Analysts(core, fleet, observer)
        self.investigator = Investigator(fleet, read_command)
        self.notes = Notes(fleet, threads, read_command)
        self._core = core
        self._database = core.database
        self._grouping = Grouping(core, fleet, threads)
        self._shutdowns = Shutdowns(fleet.google)
        self._troubles = Troubles(fleet, self._grouping, threads, self.investigator)
        self._gateway = GatewayWatch(fleet, self._grouping, threads)
        self._diagnoser = Diagnoser(core, fleet, threads, self.investigator)
        self._analyses = AnalysisQueue(core, fleet, threads, self.analysts, self.investigator)
        self.recovery = Recovery(core, fleet, threads, observer)
        self._next_catch_up = 0.0

    async def handle(self, alert: Alert) -> None:
        """Raises only if the alert could not be stored. The schedules mend whatever else fails."""
        if await self._shutdowns.is_echo_of_a_stop(alert):
            return
        outbox = self._core.outbox
        receipt = await self._grouping.record(alert)
        try:
            if card := receipt.to_deliver:
                await outbox.deliver(card)  # Before the model, which may be what broke.
            if incident_id := receipt.to_diagnose:
                await self._diagnoser.diagnose(incident_id)
                await outbox.flush()
                if await self._analyses.has_room():
                    await self._analyses.analyse(incident_id)
                    await outbox.flush()
            await self._catch_up()
        except Exception:
            log.exception("An alert is stored, but its thread is not up to date")

    @property
    def schedules(self) -> list[Schedule]:
        alerts, history = self._core.settings.alerts, self._core.settings.timing.keep_history
        pace = alerts.follow_every
        prune = partial(self._database.write, partial(store.prune, keep=history))
        return [
            Schedule(
                "troubles", min(pace, alerts.probe_every), self._troubles.file, may_overlap=True
            ),
            Schedule("gateway-probe", alerts.probe_every, self._gateway.look),
            Schedule("held-alerts", pace, self._file_held_alerts),
            Schedule("incident-counts", pace, self._draw_counts),
            Schedule("incident-diagnoses", pace, self._diagnose_unclaimed),
            Schedule("incident-analyses", pace, self._analyse_waiting),
            Schedule(
                "incident-recovery", pace, partial(self._each, self.recovery.follow, store.IS_OPEN)
            ),
            Schedule("incident-pruning", min(timedelta(hours=1), history), prune),
        ]

    async def _catch_up(self) -> None:
        """Sends what earlier requests left behind, since there may be no bot to do it."""
        if time.monotonic() < self._next_catch_up:
            return
        self._next_catch_up = float("inf")
        try:
            await self._draw_counts()
            await self._core.outbox.flush()
        finally:
            self._next_catch_up = time.monotonic() + CATCH_UP_SECONDS

    async def _file_held_alerts(self) -> None:
        """Those that still have to wait are held again."""
        if held := await self._database.read(
            lambda s: s.scalars(select(store.HeldAlert.alert)).all()
        ):
            await self._database.write(lambda session: self._grouping.file(session, held))

    async def _draw_counts(self) -> None:
        async def draw(incident_id: str) -> None:
            await self._database.write(
                lambda session: self.threads.draw_card(session, store.locked(session, incident_id))
            )

        is_due = Incident.drawn_at <= now() - self._core.settings.alerts.card_pause
        await self._each(draw, Incident.stale & is_due)

    async def _diagnose_unclaimed(self) -> None:
        is_free = store.is_free(Incident.diagnosing_until)
        await self._each(self._diagnoser.take_over, Incident.news_since.is_not(None) & is_free)

    async def _analyse_waiting(self) -> None:
        is_free = store.is_free(Incident.analysing_until)
        await self._each(self._analyses.analyse, Incident.wants_analysis & is_free)

    async def _each(self, work: Callable[[str], Awaitable[None]], due: ColumnElement[bool]) -> None:
        """Side by side, and one incident's failure does not stop the others."""
        incident_ids = await self._database.read(lambda session: store.ids(session, due))
        for outcome in await asyncio.gather(*map(work, incident_ids), return_exceptions=True):
            if isinstance(outcome, Exception):
                log.error("Could not follow up an incident", exc_info=outcome)
