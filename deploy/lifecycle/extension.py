"""Moves the end of a lease, as far as Google's own limit allows."""

from datetime import datetime, timedelta

from pydantic import Field
from sqlalchemy.orm import Session

from core.columns import new_id
from core.errors import Problem, UsageError
from core.messages import Buttons, Message, Note, Paragraph, Tone, mention, when
from core.operations import ledger
from core.operations.heartbeats import bot_is_live
from core.origin import Origin
from core.results import Result
from core.units import now, per_hour, rough_duration
from deploy import cards, notices
from deploy.backend import Backend
from deploy.fleet import Fleet, locked
from deploy.lease import ENDINGS
from deploy.lifecycle import approvals
from deploy.money import budget
from deploy.money.commitment import commitment_of
from deploy.spec import Provisioning, State


class Extended(Result):
    backend: str
    lease_ends_at: datetime | None
    run_ends_at: datetime | None
    # Whether Google's limit ends the run sooner than was asked for.
    is_cut_short: bool
    usd_per_hour: float | None
    former_end: datetime | None = Field(exclude=True)
    card: Message = Field(exclude=True)

    def to_message(self) -> Message:
        return self.card

    def what_changed(self) -> str:
        ends = (self.former_end, self.lease_ends_at)
        return "lease " + " → ".join(f"{end:%Y-%m-%d %H:%M} UTC" if end else "none" for end in ends)


def can_be_extended(backend: Backend) -> bool:
    end, backstop = backend.lease_ends_at, backend.run_ends_at
    if end is None or backend.spec.provisioning is Provisioning.FLEX_START:
        return False
    return backstop is None or end < backstop


def require_no_schedule(backend: Backend) -> None:
    if backend.timetable:
        raise UsageError(
            f"{backend.name} runs {backend.timetable.in_words()}, and that would give it no end. "
            f"First take its schedule away: schedule {backend.name} off"
        )


def extend(
    session: Session,
    fleet: Fleet,
    ref: str | None,
    origin: Origin,
    length: timedelta | None = None,
    *,
    keep: bool = False,
    ending: datetime | None = None,
) -> Extended:
    """`ending` is the end that a warning was about, so that two clicks extend it once."""
    core, backend = fleet.core, _running(session, fleet, ref)
    if keep:
        require_no_schedule(backend)
    current, backstop = backend.lease_ends_at, backend.run_ends_at
    if ending and ending != current:
        changed = f"The lease of {backend.name} has changed since that warning."
        raise Problem(changed, cards.lease(backend))
    if current is None and length is None:
        advice = "" if keep else f" To give it one: extend {backend.name} 2h"
        raise UsageError(f"{backend.name} has no lease.{advice}")
    is_flex_start = backend.spec.provisioning is Provisioning.FLEX_START
    if current and not can_be_extended(backend) and (is_flex_start or not keep):
        raise Problem(
            f"{backend.name} cannot be extended: Google ends this run.",
            Paragraph(["It ends ", when(backstop or current), "."]),
            *cards.past_the_backstop(backend),
        )
    length = length or core.settings.money.lease
    asked = None if keep else max(now(), current or now()) + length
    end = min((moment for moment in (asked, backstop) if moment), default=None)
    if current is None:
        _allow_first_lease(session, fleet, backend, origin, length)
    # On a refusal the transaction is rolled back, so the budget can judge the backend as changed.
    before = commitment_of(backend, core.settings)
    if asked and end:
        backend.extend_to(end, length)
        backend.carry_on()
    else:
        backend.keep()
    after = commitment_of(backend, core.settings)
    budget.require_room(session, core, backend, before, after, origin)
    card = _card(backend, is_cut_short=end != asked)
    notices.settle(session, core, backend)
    signed = [*card.parts, Note(["By ", mention(origin.actor)])]
    news = Message(card.title, signed, card.tone)
    key = origin.grant.message_key if origin.grant else f"extension:{new_id()}"
    notices.show_card(session, core, backend, key, news)
    return Extended(
        backend=backend.name,
        lease_ends_at=backend.lease_ends_at,
        run_ends_at=backstop,
        is_cut_short=end != asked,
        usd_per_hour=backend.usd_per_hour,
        former_end=current,
        card=card,
    )


def _running(session: Session, fleet: Fleet, ref: str | None) -> Backend:
    """It may be busy: a benchmark or a slow boot is a good reason to extend."""
    backend = locked(session, fleet.managed(session, ref).id)
    operation = ledger.running_on(session, backend.id)
    # The bot's own stop waits for requests to finish, but has been decided.
    if operation and operation.kind in ENDINGS:
        raise Problem(f"Too late: the {operation.kind} of {backend.name} has begun.")
    if backend.scales_to_zero:
        raise UsageError(f"{backend.name} scales to zero, so it has no lease.")
    if (
        backend.state is State.STOPPED
        and not backend.is_in_outage
        and backend.lease_ends_at is None
    ):
        start = Buttons([cards.button("Start", "start", backend)])
        then = "gives it a new lease" if backend.lease else "gives it a lease only with --lease"
        raise Problem(f"{backend.name} is stopped. Starting it {then}.", start)
    is_awaited = backend.lease and backend.lease_ends_at is None
    if is_awaited or backend.state in (State.ENDED, State.GONE):
        raise Problem(f"{backend.name} has no hardware now, so no lease is running.")
    return backend


def _allow_first_lease(
    session: Session, fleet: Fleet, backend: Backend, origin: Origin, length: timedelta
) -> None:
    has_bot = origin.door == "slack" or bot_is_live(session, fleet.core.settings.timing.takeover)
    if not has_bot:
        raise UsageError("No bot is running to end a lease. Run gemma-ops serve first.")
    wait, fate = rough_duration(length), backend.platform.lease_ending
    effect = f"It will be {fate} in {wait}."
    approvals.confirm_if_protected(backend, origin, "Put a lease on", effect)
    if backend.platform.ending == "teardown":
        # Its deploy announced no deletion, so a short lease must not be a way around approval.
        why = Paragraph("It has no lease now, and the end of one deletes it.")
        approvals.approve_deletion(backend, origin, wait, f"Delete {backend.name} in {wait}?", why)


def _card(backend: Backend, is_cut_short: bool) -> Message:
    name, price = backend.name, per_hour(backend.usd_per_hour)
    if is_cut_short and (backstop := backend.run_ends_at):
        done = "is extended only to Google's limit" if backend.lease_ends_at else "has no lease now"
        limit = Paragraph(["Google still ends this run ", when(backstop), "."])
        return Message(f"{name} {done}", [limit, *cards.past_the_backstop(backend)], Tone.WARNING)
    if backend.lease_ends_at is None:
        return Message(f"{name} is kept, at {price}", [cards.lease(backend)], Tone.GOOD)
    left = rough_duration(backend.lease_ends_at - now())
    return Message(f"{name} has {left} left, at {price}", [cards.lease(backend)], Tone.GOOD)
