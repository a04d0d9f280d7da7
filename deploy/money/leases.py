"""Warns before a lease ends, and ends it."""

import logging
from datetime import datetime
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from core import audit
from core.messages import Buttons, Message, Note, Paragraph, Part, Tone, mention, mentions, when
from core.operations import ledger
from core.operations.tables import Operation
from core.origin import Address, scheduled
from core.runtime import Core
from core.units import now, per_hour, rough_duration
from deploy.fleet import Fleet
from deploy.lifecycle import cards, records
from deploy.lifecycle.service import Lifecycle
from deploy.money import notices
from deploy.planning.terms import lease_in_force
from deploy.spec import Provisioning, State
from deploy.tables import Backend

log = logging.getLogger(__name__)
ENDING = ("stop", "teardown")
LONGEST_WAIT_IN_SWEEPS = 32
WARNING, OVERDUE = "lease", "overdue"


class Leases:
    def __init__(self, fleet: Fleet, lifecycle: Lifecycle) -> None:
        self._fleet, self._core, self._lifecycle = fleet, fleet.core, lifecycle
        self._settings = fleet.core.settings

    async def look(self) -> None:
        def needing_a_look(session: Session) -> set[str]:
            soon = now() + self._settings.money.warning
            backends = self._fleet.all_managed(session)
            due = {b.id for b in backends if (end := end_of(b)) and end <= soon}
            return due | {one.subject for one in notices.still_open(session, WARNING, OVERDUE)}

        for identity in await self._core.database.read(needing_a_look):
            try:
                await self._core.database.write(partial(self._look_at, identity))
            except Exception:
                # One backend's trouble must not leave the others billing.
                log.exception("Could not enforce the lease of backend %s", identity)

    def _look_at(self, identity: str, session: Session) -> None:
        backend = records.locked(session, identity)
        if backend.state is State.STOPPED and backend.lease_ends_at:
            return  # Down for a resize or by preemption, and meant to come back.
        close_outdated(session, self._core, backend)
        end = end_of(backend)
        if end is None or end > now() + self._settings.money.warning:
            return
        if end > now():
            self._tell(session, WARNING, backend, end, self._warning(backend, end))
        elif backend.lease_ends_at:
            self._end(session, backend, end)

    def _end(self, session: Session, backend: Backend, end: datetime) -> None:
        timing = self._settings.timing
        if operation := ledger.running_on(session, backend.id):
            self._end_after(session, backend, end, operation)
            return
        tries = select(Operation).where(
            Operation.backend_id == backend.id,
            Operation.kind.in_(ENDING),
            Operation.state != "done",
            Operation.started_at >= end,
        )
        failed = session.scalars(tries.order_by(Operation.started_at)).all()
        if failed:
            last = failed[-1]
            self._overdue(session, backend, end, (last.result or {})["error"]["message"])
            wait = timing.sweep * min(2 ** len(failed), LONGEST_WAIT_IN_SWEEPS)
            if last.finished_at and now() < last.finished_at + wait:
                return
        # A repeat has no message of its own: the overdue notice tells how it ends.
        origin = scheduled(Address() if failed else backend.address)
        if backend.platform.can_stop:
            self._lifecycle.begin_stop(session, backend.ref, origin, "its lease ended")
        else:
            self._lifecycle.begin_teardown(session, backend.ref, origin, "its lease ended")

    def _end_after(
        self, session: Session, backend: Backend, end: datetime, operation: Operation
    ) -> None:
        timing = self._settings.timing
        patience = timing.patience
        if operation.kind != "move":
            self._make_way(session, operation)
        elif backend.spec.provisioning is Provisioning.FLEX_START:
            # Google ends the old TPU by itself, and the new one may be hours into its wait.
            if not records.has_no_hardware(backend):
                records.mark_tpu_ended(session, backend)
            return
        else:
            # On-call approved it with a new lease. If it fails, the old one is enforced then.
            patience += timing.boot
        if now() - max(end, operation.started_at) > patience:
            self._overdue(session, backend, end, f"Its {operation.kind} has not ended yet.")

    def _make_way(self, session: Session, operation: Operation) -> None:
        if operation.kind in ENDING or operation.cancelled_by:
            return
        bot, name = scheduled(Address()), operation.backend_name
        operation.cancelled_by = bot.actor
        title = (mention(operation.origin.actor), f" The lease of {name} has ended")
        news = Message(title, [Paragraph(f"Cancelling this {operation.kind}.")], Tone.WARNING)
        key = f"operation:{operation.id}:lease"
        self._core.outbox.put(session, key, news, under=operation.message_key)
        details = {"operation": operation.id}
        audit.record(session, bot, "cancel", name, "done", "its lease ended", details)

    def _overdue(self, session: Session, backend: Backend, end: datetime, why: str) -> None:
        people = list(dict.fromkeys([backend.owner, *self._settings.access.on_call]))
        title = f"{backend.name} is past its lease, at {per_hour(backend.usd_per_hour)}"
        parts: list[Part] = [
            Paragraph(why),
            Paragraph([*mentions(people), ": the bot will keep trying to end it."]),
            Buttons(cards.ending_buttons(backend)),
        ]
        self._tell(session, OVERDUE, backend, end, Message(title, parts, Tone.BAD))

    def _warning(self, backend: Backend, end: datetime) -> Message:
        fate = backend.platform.lease_ending
        title = f"{backend.name} will be {fate} in {rough_duration(end - now())}"
        price = per_hour(backend.usd_per_hour)
        parts: list[Part] = [
            Paragraph([mention(backend.owner), " It ends ", when(end), f". It costs {price}."])
        ]
        if can_be_extended(backend):
            more = self._settings.money.lease
            more = min(more, backend.run_ends_at - end) if backend.run_ends_at else more
            label = f"Extend {rough_duration(more)}"
            extend = cards.button(label, "renew", backend, ending=end.isoformat())
            parts.append(Buttons([extend, *cards.ending_buttons(backend)[:1]]))
        else:
            parts += past_the_backstop(backend)
        return Message(title, parts, Tone.WARNING)

    def _tell(
        self, session: Session, topic: str, backend: Backend, end: datetime, news: Message
    ) -> None:
        about = end.isoformat()
        notices.tell_once(session, self._core, topic, backend.id, about, news, backend.address)


def end_of(backend: Backend) -> datetime | None:
    """When its lease, or else Google, ends this run. None if it is not running or has no end."""
    if backend.deleted_at or backend.resource is None or backend.state is State.STOPPED:
        return None
    return backend.lease_ends_at or backend.run_ends_at


def can_be_extended(backend: Backend) -> bool:
    end, backstop = backend.lease_ends_at, backend.run_ends_at
    if end is None or backend.spec.provisioning is Provisioning.FLEX_START:
        return False
    return backstop is None or end < backstop


def past_the_backstop(backend: Backend) -> list[Part]:
    """How to run for longer than Google's own limit, which is fixed while the server runs."""
    name = backend.name
    if not backend.platform.can_stop:
        advice = (
            "Google's limit on a TPU cannot be changed. To go on, request another with "
            f"move {name} --lease 1d. That may wait in a queue, and on-call approves it."
        )
        return [Paragraph(advice), Buttons([cards.button("Request another", "move", backend)])]
    advice = (
        "Google's limit cannot be changed while the VM runs. To run for longer, stop it, then "
        f"start {name} with --lease or --keep. It is down until the model has loaded again."
    )
    return [Paragraph(advice), Buttons([cards.button("Stop", "stop", backend)])]


def close_outdated(session: Session, core: Core, backend: Backend, by: str | None = None) -> None:
    """Rewrites the warnings about an end that has passed or moved."""
    end = end_of(backend)
    for notice in notices.still_open(session, WARNING, OVERDUE, subject=backend.id):
        if end and notice.key == notices.key_of(notice.topic, backend.id, end.isoformat()):
            continue
        if backend.deleted_at:
            ending = Message(f"{backend.name} has been deleted")
        elif backend.state is State.STOPPED:
            ending = Message(f"{backend.name} has stopped", cards.stopped(backend))
        else:
            terms = lease_in_force(backend.spec, backend.lease_ends_at, backend.run_ends_at)
            credit = [Note(["Extended by ", mention(by)])] if by else []
            ending = Message(
                f"The lease of {backend.name} has changed", [Paragraph(terms), *credit]
            )
        notices.close(session, core, notice, ending)
