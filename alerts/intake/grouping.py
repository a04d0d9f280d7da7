"""Files alerts under incidents: one open incident for each subject, and each alert once."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from alerts.cards import layout
from alerts.cards.threads import Threads
from alerts.incidents import backends, events, store
from alerts.incidents.alert import Alert, Subject
from alerts.incidents.backends import OperationHistory
from alerts.incidents.harm import GRAVE_ALERT, Harm, harm_in_log, harm_of
from alerts.incidents.incident import CARD, STORM, Incident
from alerts.incidents.store import HeldAlert, IncidentEntry
from alerts.intake import attribution, storms
from core.database import OUTAGES, insert
from core.operations.tables import Operation
from core.runtime import Core
from core.units import now
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.google import labels
from deploy.log_source import source_of
from diagnosis import UNKNOWN

# How much earlier than an incident's first known entry a straggler of it may be stamped.
STRAGGLER_MARGIN = timedelta(minutes=5)
MOST_TO_RECONSIDER = 100
TRIM_EVERY = 100
ENOUGH_FOR_A_BATCH, LULL_SECONDS = 24, 0.008


@dataclass
class Receipt:
    """An alert, and what is left to do for the request that brought it."""

    alert: Alert
    # The outbox key of a message that should go out now.
    to_deliver: str | None = None
    # An incident whose diagnosis this request has claimed.
    to_diagnose: str | None = None


Waiting = tuple[Alert, asyncio.Future[Receipt]]


class Grouping:
    def __init__(self, core: Core, fleet: Fleet, threads: Threads) -> None:
        self._core = core
        self._fleet = fleet
        self._threads = threads
        self._waiting: list[Waiting] = []
        self._writer: asyncio.Task[None] | None = None

    async def record(self, alert: Alert) -> Receipt:
        """Returns once it is committed. Alerts that come together share a transaction."""
        receipt: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
        self._waiting.append((alert, receipt))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._drain())
        return await asyncio.shield(receipt)

    async def _drain(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            await self._write(batch)
            await self._let_a_batch_fill()

    async def _let_a_batch_fill(self) -> None:
        """A transaction's cost is mostly fixed, so in a storm it waits while more keep coming."""
        seen = 0
        while seen < len(self._waiting) < ENOUGH_FOR_A_BATCH:
            seen = len(self._waiting)
            await asyncio.sleep(LULL_SECONDS)

    async def _write(self, batch: list[Waiting]) -> None:
        alerts = [alert for alert, _ in batch]
        try:
            receipts = await self._core.database.write(lambda s: self.file(s, alerts, claim=True))
        except Exception as error:
            for waiting in batch:
                if len(batch) == 1 or isinstance(error, OUTAGES):
                    waiting[1].set_exception(error)
                else:
                    await self._write([waiting])  # One bad alert must not fail its neighbours.
        else:
            for (_, future), receipt in zip(batch, receipts, strict=True):
                future.set_result(receipt)

    def file(self, session: Session, alerts: Sequence[Alert], claim: bool = False) -> list[Receipt]:
        """Without `claim`, diagnosing is left to the bot's schedule."""
        owners = attribution.Owners(session, self._fleet)
        ours = (None, "", labels.value(self._core.installation))
        receipts = [Receipt(alert) for alert in alerts]
        groups: dict[str, list[Receipt]] = defaultdict(list)
        backend_at: dict[str, Backend] = {}
        for receipt in receipts:
            subject = receipt.alert.subject
            if receipt.alert.closes and (key := store.subject_holding(session, receipt.alert.key)):
                groups[key].append(receipt)  # Its server may have been moved or deleted since.
            elif backend := owners.backend_of(subject):
                backend_at[backends.subject_key(backend.id)] = backend
                groups[backends.subject_key(backend.id)].append(receipt)
            elif subject.labels.get(labels.INSTALLATION) in ours:
                groups[subject.key].append(receipt)
        # In one order everywhere, so that two instances cannot wait for each other.
        for key in sorted(groups):
            store.lock_subject(session, key)
        length = self._core.settings.alerts.longest_lull + self._core.settings.timing.takeover
        for key, group in groups.items():
            incident = store.latest_on(session, key)
            if key not in backend_at and self._joins_a_storm(session, key, incident, group):
                key, incident = STORM, store.latest_on(session, STORM)
            incident = self._file_group(session, key, incident, backend_at.get(key), group)
            if claim and incident and incident.claim_diagnosis(length, now()):
                next((r for r in group if r.to_deliver), group[0]).to_diagnose = incident.id
        return receipts

    def _joins_a_storm(
        self, session: Session, subject: str, latest: Incident | None, group: list[Receipt]
    ) -> bool:
        if (latest and latest.is_open) or group[0].alert.source == "test" or group[0].alert.closes:
            return False
        store.lock_subject(session, STORM)
        return storms.takes(session, subject, any(_harm_of(r.alert, None).pages for r in group))

    def _file_group(
        self,
        session: Session,
        subject: str,
        incident: Incident | None,
        backend: Backend | None,
        group: list[Receipt],
    ) -> Incident | None:
        """`incident` is the subject's latest."""
        history = OperationHistory(session, backend.id if backend else None)
        is_here = IncidentEntry.key.in_([receipt.alert.key for receipt in group])
        seen = set(session.scalars(select(IncidentEntry.key).where(is_here)))
        rows, to_trim = [], set()
        for receipt in group:
            alert, home = receipt.alert, None
            if alert.source == "monitoring":
                session.execute(delete(HeldAlert).where(HeldAlert.key == alert.key))
            if alert.closes and incident and alert.key in incident.firing:
                if incident.close_alert(alert.key):
                    self._threads.resolve(session, incident, "Cloud Monitoring closed its alert")
                receipt.to_deliver = incident.key
            if alert.key in seen or self._sets_aside(session, receipt, backend, history):
                continue
            # A closing gets a row too, so that an opening which it overtook counts as seen.
            if not alert.closes:
                is_expected = attribution.is_expected(alert, backend, history)
                if home := _home_of(session, alert, incident):
                    _add(session, home, alert, backend, is_expected)
                    if home.count % TRIM_EVERY == 0:
                        to_trim.add(home)
                elif is_expected:
                    continue
                else:
                    home = incident = self.open(session, subject, backend, alert, incident)
                    receipt.to_deliver = incident.key
            seen.add(alert.key)
            rows.append(_row(alert, home))
        if rows:
            session.flush()
            session.execute(insert(session, IncidentEntry).on_conflict_do_nothing(), rows)
        for crowded in to_trim:
            store.trim_entries(session, crowded)
        if rows and incident:
            self._reconsider(session, incident, backend)
        return incident

    def open(
        self,
        session: Session,
        key: str,
        backend: Backend | None,
        alert: Alert,
        earlier: Incident | None,
    ) -> Incident:
        address = self._core.team_channel
        if address.channel is None and backend:
            address = backend.address
        if backend:
            log_filter = (
                backends.log_filter_of(backend, self._core.settings) or alert.subject.log_filter
            )
            subject = Subject(
                key,
                backend.name,
                log_filter=log_filter,
                backend_id=backend.id,
                backend_ref=backend.ref,
                owner=backend.owner or None,
            )
            alert = replace(alert, subject=subject)
        harm = _harm_of(alert, backend)
        if key == STORM:
            summary = Alert(
                key="",
                source="storm",
                subject=Subject(key, "Other services"),
                at=alert.at,
                text="",
                hint=self._fleet.catalogue().diagnose([]),
                title="",
            )
            incident = Incident.open(summary, GRAVE_ALERT, address, earlier, now())
            incident.add_service(alert, harm.pages, now())
        else:
            incident = Incident.open(alert, harm, address, earlier, now())
        session.add(incident)
        events.record(session, incident, "opened", incident.title, at=incident.opened_at)
        self._threads.page_in(session, incident, CARD)
        self._threads.draw_card(session, incident)
        return incident

    def _reconsider(self, session: Session, incident: Incident, backend: Backend | None) -> None:
        """Some causes show only in several lines together, so no single entry hints at them."""
        if incident.reported == (UNKNOWN,) and incident.count <= MOST_TO_RECONSIDER:
            lines = store.in_order(store.stored_lines(session, incident))
            finding = self._fleet.catalogue().diagnose(lines, source_of(backend))
            incident.suspect(finding.cause, now())

    def _sets_aside(
        self,
        session: Session,
        receipt: Receipt,
        backend: Backend | None,
        history: OperationHistory,
    ) -> bool:
        """Notes a benchmark's overload in its thread, and holds Monitoring's alerts for later."""
        alert = receipt.alert
        if backend is None or alert.closes:
            return False
        if benchmark := attribution.benchmark_behind(alert, history):
            receipt.to_deliver = self.note_benchmark(session, backend, benchmark)
        is_held = alert.source == "monitoring" and (
            benchmark or attribution.is_expected(alert, backend, history)
        )
        if is_held and not backend.deleted_at:
            # Under the backend's id, since the operation may replace the server that it names.
            subject = replace(alert.subject, labels={labels.DEPLOYMENT: backend.id})
            session.add(HeldAlert(key=alert.key, alert=replace(alert, subject=subject)))
        return bool(benchmark or is_held)

    def note_benchmark(self, session: Session, backend: Backend, benchmark: Operation) -> str:
        """Says once, in its thread, that it overloads the backend. Returns that message's key."""
        on_call = self._core.settings.access.on_call if backend.protected else ()
        key, note = f"overload:{benchmark.id}", layout.benchmark_overload(backend.name, on_call)
        self._core.outbox.put(session, key, note, under=benchmark.message_key)
        return key


def _add(
    session: Session, incident: Incident, alert: Alert, backend: Backend | None, is_expected: bool
) -> None:
    harm = _harm_of(alert, backend)
    if is_expected:
        incident.count_alert()
    elif incident.subject == STORM:
        incident.add_service(alert, harm.pages, now())
    elif incident.add_alert(alert, harm, now()):
        events.record(session, incident, "worsened", incident.title)


def _harm_of(alert: Alert, backend: Backend | None) -> Harm:
    if alert.trouble and backend:
        return harm_of(alert.trouble.condition, backend)
    if alert.source == "monitoring" and alert.is_grave:
        return GRAVE_ALERT
    return harm_in_log(alert.hint, backend, alert.is_grave)


def _home_of(session: Session, alert: Alert, latest: Incident | None) -> Incident | None:
    """An entry that comes late belongs to its own failure, and must not explain the next one."""
    if latest is None or (latest.is_open and alert.at >= latest.first_seen):
        return latest
    earlier: Incident | None = latest
    if latest.is_open:
        earlier = store.latest_on(session, latest.subject, before=latest.opened_at)
    ended = earlier.resolved_at if earlier and alert.source != "monitoring" else None
    if earlier and ended and earlier.first_seen - STRAGGLER_MARGIN <= alert.at <= ended:
        return earlier
    return latest if latest.is_open else None


def _row(alert: Alert, incident: Incident | None) -> dict[str, object]:
    return {
        "key": alert.key,
        "incident_id": incident.id if incident else None,
        "at": alert.at,
        "tiebreak": alert.tiebreak,
        "reading": incident.readings if incident else 0,
        "text": alert.text,
    }
