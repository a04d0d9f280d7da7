"""Keeps an incident's thread true to its row. The caller holds the incident's lock."""

from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from alerts.cards import layout
from alerts.cards.advice import LASTING_COMMANDS
from alerts.incidents import events
from alerts.incidents.experience import Advice, advice_id
from alerts.incidents.incident import CARD, Incident, IncidentState
from core.messages import Buttons, Message, Part
from core.outbox.tables import Posting
from core.runtime import Core
from core.units import now
from deploy.backend import Backend
from deploy.conditions import Condition
from deploy.google import Google
from deploy.log_source import log_project


class Threads:
    def __init__(self, core: Core, google: Google) -> None:
        self._outbox = core.outbox
        self._google = google
        self._remind_after = core.settings.alerts.remind_after
        self._on_call = core.settings.access.on_call

    def show(self, session: Session, incident: Incident) -> None:
        """After any change of state. The outbox sends only what differs."""
        self.draw_card(session, incident)
        self.draw_diagnosis(session, incident)
        if incident.state is not IncidentState.OPEN:
            self.withdraw_buttons(session, incident, "page")
        if resolution := incident.resolution:
            self.withdraw_buttons(session, incident, "analysis")
            self.withdraw_buttons(session, incident, "recalled")
            ending = layout.resolved(incident, resolution)
            self.reply(session, incident, f"resolved{_round(session, incident)}", ending)

    def resolve(
        self, session: Session, incident: Incident, how: str, by: str | None = None
    ) -> None:
        incident.resolve(how, by, now())
        events.record(session, incident, "resolved", how, by)
        self.show(session, incident)

    def reopen(self, session: Session, incident: Incident, why: str) -> None:
        """Its earlier ending is taken back, and the next one will be a new reply."""
        assert incident.resolution
        taken_back = layout.resolved_too_soon(incident.resolution)
        self.reply(session, incident, f"resolved{_round(session, incident)}", taken_back)
        incident.reopen(now())
        events.record(session, incident, "reopened", why)
        self.show(session, incident)

    def draw_card(self, session: Session, incident: Incident) -> None:
        url = None
        if incident.log_filter and self._google.configured:
            backend = session.get(Backend, incident.backend_id) if incident.backend_id else None
            project = log_project(backend)
            url = self._google.logs.explorer_link(incident.log_filter, incident.first_seen, project)
        incident.mark_drawn(now())
        card = layout.card(incident, url, self._on_call if incident.paged_in == CARD else ())
        self._outbox.put(
            session, incident.key, card, incident.address, can_wait=_can_wait(incident)
        )

    def draw_diagnosis(self, session: Session, incident: Incident, is_current: bool = True) -> None:
        if finding := incident.finding:
            paged = self._on_call if incident.paged_in == finding.cause else ()
            advice = session.get(Advice, advice_id(incident.id, finding.cause))
            message = layout.diagnosis(incident, finding, paged, is_current, advice)
            self.reply(session, incident, f"cause:{finding.cause}", message, is_page=bool(paged))

    def recall(self, session: Session, incident: Incident, advice: Advice) -> None:
        """For an incident with no diagnosis to carry the team's runbook and experience."""
        if advice.precedent or advice.runbook:
            self.reply(session, incident, "recalled:symptom", layout.recalled(advice, incident))

    def page_in(self, session: Session, incident: Incident, new_message: str) -> None:
        if incident.page_in(new_message, now()):
            events.record(session, incident, "paged", "Paged on-call")

    def page_if_due(self, session: Session, incident: Incident) -> None:
        """Always as a new reply: Slack notifies nobody of a mention that an edit adds."""
        moment = now()
        if not incident.page_if_due(self._remind_after, moment):
            return
        if incident.reminders:
            events.record(session, incident, "reminded", "Reminded on-call")
        else:
            events.record(session, incident, "paged", "Paged on-call")
            self.draw_card(session, incident)
        if self._on_call:
            page = layout.page(incident, self._on_call)
            self.reply(session, incident, f"page:{moment.isoformat()}", page, is_page=True)

    def tell_owner(self, session: Session, incident: Incident) -> None:
        """That a card which mentioned nobody now stands for a degraded backend."""
        if incident.condition is Condition.DEGRADED and incident.owner and not incident.severe:
            self.reply(session, incident, "owner", layout.for_the_owner(incident))

    def reply(
        self,
        session: Session,
        incident: Incident,
        name: str,
        message: Message,
        is_page: bool = False,
    ) -> None:
        key, can_wait = f"{incident.key}:{name}", _can_wait(incident)
        self._outbox.put(
            session, key, message, under=incident.key, can_wait=can_wait, is_page=is_page
        )

    def withdraw_buttons(self, session: Session, incident: Incident, kind: str) -> None:
        """From the replies of one kind, whose words stay."""
        is_of_kind = Posting.key.startswith(f"{incident.key}:{kind}:", autoescape=True)
        replies = select(Posting).where(Posting.parent_key == incident.key, is_of_kind)
        for reply in session.scalars(replies.order_by(Posting.key)).all():
            parts = [part for part in reply.message.parts if not _acts(part)]
            if len(parts) < len(reply.message.parts):
                self._outbox.put(session, reply.key, replace(reply.message, parts=parts))


def _acts(part: Part) -> bool:
    return isinstance(part, Buttons) and part.items[0].command not in LASTING_COMMANDS


def _can_wait(incident: Incident) -> bool:
    """Backends' incidents and approvals go first."""
    return incident.backend_id is None


def _round(session: Session, incident: Incident) -> str:
    """Tells one ending of an incident from the next."""
    times = sum(event.kind == "reopened" for event in events.events_of(session, incident.id))
    return f":{times}" if times else ""
