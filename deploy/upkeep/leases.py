"""Warns before a lease ends, and ends it."""

import logging
from datetime import datetime
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from core import audit
from core.messages import Buttons, Facts, Message, Paragraph, Part, Tone, mention, mentions, when
from core.operations import ledger
from core.operations.tables import Operation
from core.origin import Address, scheduled
from core.units import now, per_hour, rough_duration
from deploy import cards, notices
from deploy.backend import Backend
from deploy.fleet import Fleet, locked, managed_backends
from deploy.lease import ENDINGS
from deploy.lifecycle.approvals import traffic_in_words
from deploy.lifecycle.extension import can_be_extended
from deploy.lifecycle.recovery import back_off
from deploy.lifecycle.service import Lifecycle
from deploy.notices import Topic
from deploy.traffic import IN_USE

log = logging.getLogger(__name__)


class Leases:
    def __init__(self, fleet: Fleet, lifecycle: Lifecycle) -> None:
        self._core, self._settings, self._lifecycle = fleet.core, fleet.core.settings, lifecycle

    async def look(self) -> None:
        for backend in await self._core.database.read(managed_backends):
            try:
                if self._near_end(backend):
                    await self._core.database.write(partial(self._look_at, backend.id))
            except Exception:
                # One backend's trouble must not leave the others billing.
                log.exception("Could not enforce the lease of %s", backend.name)

    def _near_end(self, backend: Backend) -> datetime | None:
        end = backend.ends_at
        return end if end and end <= now() + self._settings.money.warning else None

    def _look_at(self, identity: str, session: Session) -> None:
        backend = locked(session, identity)
        operation = ledger.running_on(session, identity)
        if backend.timetable and not (operation and operation.kind in ENDINGS):
            backend.carry_on()
            notices.settle(session, self._core, backend)
        if (end := self._near_end(backend)) is None:
            return
        if end > now():
            # The usual end of its hours is news only to those who are still using it.
            if not backend.ends_with_its_hours or backend.traffic.fingerprint == IN_USE:
                notices.tell(session, self._core, Topic.LEASE, backend, self._warning(backend, end))
        elif backend.lease_ends_at and operation:
            self._end_after(session, backend, end, operation)
        elif backend.lease_ends_at:
            self._end(session, backend, end)

    def _end(self, session: Session, backend: Backend, end: datetime) -> None:
        tries = select(Operation).where(
            Operation.backend_id == backend.id,
            Operation.kind.in_(ENDINGS),
            Operation.state != "done",
            Operation.started_at >= end,
        )
        if failed := session.scalars(tries.order_by(Operation.started_at)).all():
            last = failed[-1]
            self._overdue(session, backend, last.error["message"])
            wait = back_off(self._settings.timing.sweep, len(failed))
            if last.finished_at and now() < last.finished_at + wait:
                return
        # A repeat has no message of its own: the overdue notice tells how it ends.
        origin = scheduled(Address() if failed else backend.address)
        begin = {"stop": self._lifecycle.begin_stop, "teardown": self._lifecycle.begin_teardown}
        begin[backend.platform.ending](session, backend.ref, origin, _why_it_ends(backend))

    def _end_after(
        self, session: Session, backend: Backend, end: datetime, operation: Operation
    ) -> None:
        timing = self._settings.timing
        # An ending first lets requests finish. On-call approved a move with a new lease, and if
        # that fails, the old one is enforced then.
        patience = timing.patience + (timing.boot if operation.kind == "move" else timing.patience)
        if operation.kind not in ("move", *ENDINGS) and not operation.cancelled_by:
            self._make_way(session, operation)
        if now() - max(end, operation.started_at) > patience and not backend.server.is_down:
            self._overdue(session, backend, f"Its {operation.kind} has not ended yet.")

    def _make_way(self, session: Session, operation: Operation) -> None:
        bot, name = scheduled(Address()), operation.backend_name
        operation.cancelled_by = bot.actor
        title = (mention(operation.origin.actor), f" The lease of {name} has ended")
        news = Message(title, [Paragraph(f"Cancelling this {operation.kind}.")], Tone.WARNING)
        key = f"operation:{operation.id}:lease"
        self._core.outbox.put(session, key, news, under=operation.message_key)
        details = {"operation": operation.id}
        audit.record(session, bot, "cancel", name, "done", "its lease ended", details)

    def _overdue(self, session: Session, backend: Backend, why: str) -> None:
        people = list(dict.fromkeys([backend.owner, *self._settings.access.on_call]))
        title = f"{backend.name} is past its lease, at {per_hour(backend.usd_per_hour)}"
        parts: list[Part] = [
            Paragraph(why),
            Paragraph([*mentions(people), ": the bot will keep trying to end it."]),
            Buttons(cards.ending_buttons(backend)),
        ]
        notices.tell(session, self._core, Topic.OVERDUE, backend, Message(title, parts, Tone.BAD))

    def _warning(self, backend: Backend, end: datetime) -> Message:
        fate, backstop = backend.platform.lease_ending, backend.run_ends_at
        title = f"{backend.name} will be {fate} in {rough_duration(end - now())}"
        price = per_hour(backend.usd_per_hour)
        lead = (
            ["It ends "] if backend.ends_with_its_hours else [mention(backend.owner), " It ends "]
        )
        parts: list[Part] = [
            Paragraph([*lead, when(end), f". It costs {price}."]),
            Facts({"Traffic": traffic_in_words(backend)}),
        ]
        if not can_be_extended(backend):
            return Message(title, [*parts, *cards.past_the_backstop(backend)], Tone.WARNING)
        more = self._settings.money.lease
        label = f"Extend {rough_duration(min(more, backstop - end) if backstop else more)}"
        extend = cards.button(label, "renew", backend, ending=end.isoformat())
        offers = Buttons([extend, *cards.ending_buttons(backend)[:1]])
        return Message(title, [*parts, offers], Tone.WARNING)


def _why_it_ends(backend: Backend) -> str:
    if backend.timetable is None:
        return "its lease ended"
    return "its run reached Google's limit" if backend.due_shift else "it is outside its hours"
