"""Moves the end of a lease, as far as Google's own limit allows."""

from datetime import datetime, timedelta

from pydantic import Field
from sqlalchemy.orm import Session

from core.errors import Problem, UsageError
from core.messages import Buttons, Message, Paragraph, Part, Tone, when
from core.operations import ledger
from core.operations.heartbeats import bot_is_live
from core.origin import Origin
from core.results import Result
from core.units import now, per_hour, rough_duration
from deploy.fleet import Fleet
from deploy.lifecycle import approvals, cards, records
from deploy.money import leases
from deploy.money.budget import Commitment, require_room
from deploy.planning.terms import lease_in_force
from deploy.spec import Provisioning, State
from deploy.tables import Backend


class Extended(Result):
    backend: str
    lease_ends_at: datetime | None
    run_ends_at: datetime | None
    # Whether Google's limit ends the run sooner than was asked for.
    is_cut_short: bool
    usd_per_hour: float | None
    card: Message = Field(exclude=True)

    def to_message(self) -> Message:
        return self.card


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
    current, backstop = backend.lease_ends_at, backend.run_ends_at
    if ending and ending != current:
        raise Problem(
            f"The lease of {backend.name} has changed since that warning.", _terms(backend)
        )
    if current is None and length is None:
        advice = "" if keep else f" To give it one: extend {backend.name} 2h"
        raise UsageError(f"{backend.name} has no lease.{advice}")
    is_flex_start = backend.spec.provisioning is Provisioning.FLEX_START
    if current and not leases.can_be_extended(backend) and (is_flex_start or not keep):
        raise Problem(
            f"{backend.name} cannot be extended: Google ends this run.",
            Paragraph(["It ends ", when(backstop or current), "."]),
            *leases.past_the_backstop(backend),
        )
    length = length or core.settings.money.lease
    asked = None if keep else max(now(), current or now()) + length
    end = min((moment for moment in (asked, backstop) if moment), default=None)
    if current is None:
        _allow_first_lease(session, fleet, backend, origin, length)
        backend.lease = length
    else:
        wanted = Commitment(backend.name, backend.spec, backend.usd_per_hour, end)
        require_room(session, core, backend, wanted, origin)
    if keep:
        backend.lease = None
    backend.lease_ends_at = None if keep else end
    leases.close_outdated(session, core, backend, by=origin.actor)
    return Extended(
        backend=backend.name,
        lease_ends_at=backend.lease_ends_at,
        run_ends_at=backstop,
        is_cut_short=end != asked,
        usd_per_hour=backend.usd_per_hour,
        card=_card(backend, is_cut_short=end != asked),
    )


def _running(session: Session, fleet: Fleet, ref: str | None) -> Backend:
    """It may be busy: a benchmark or a slow boot is a good reason to extend."""
    backend = records.locked(session, fleet.managed(session, ref).id)
    operation = ledger.running_on(session, backend.id)
    if operation and operation.kind in leases.ENDING:
        raise Problem(f"Too late: the {operation.kind} of {backend.name} has begun.")
    if backend.spec.scales_to_zero:
        raise UsageError(f"{backend.name} scales to zero, so it has no lease.")
    if backend.deleted_at or (backend.state is State.FAILED and backend.usd_per_hour == 0):
        raise Problem(f"{backend.name} has no hardware now, so no lease is running.")
    if backend.state is State.STOPPED and backend.outage is None:
        start = Buttons([cards.button("Start", "start", backend)])
        then = "gives it a new lease" if backend.lease else "gives it a lease only with --lease"
        raise Problem(f"{backend.name} is stopped. Starting it {then}.", start)
    if operation and backend.lease_ends_at is None:
        # The operation would put back the terms that it began with.
        fleet.core.operations.require_idle(session, backend.id)
    return backend


def _allow_first_lease(
    session: Session, fleet: Fleet, backend: Backend, origin: Origin, length: timedelta
) -> None:
    has_bot = origin.door == "slack" or bot_is_live(session, fleet.core.settings.timing.takeover)
    if not has_bot:
        raise UsageError("No bot is running to end a lease. Run gemma-ops serve first.")
    wait = rough_duration(length)
    if not backend.platform.can_stop and backend.resource:
        # Its deploy announced no deletion, so a short lease must not be a way around approval.
        exact = f"{backend.id}/{backend.resource.location}/{backend.resource.name}"
        origin.require_approval(
            f"delete:{exact}>lease",
            f"Delete {backend.name} in {wait}?",
            Paragraph("It has no lease now, and the end of one deletes it."),
            backend=backend.name,
            protected=backend.protected,
        )
    approvals.confirm_if_protected(backend, origin, "Put a lease on", f"It will stop in {wait}.")


def _card(backend: Backend, is_cut_short: bool) -> Message:
    name, price = backend.name, per_hour(backend.usd_per_hour)
    if is_cut_short and backend.run_ends_at:
        done = "is extended only to Google's limit" if backend.lease_ends_at else "has no lease now"
        limit = Paragraph(["Google still ends this run ", when(backend.run_ends_at), "."])
        return Message(f"{name} {done}", [limit, *leases.past_the_backstop(backend)], Tone.WARNING)
    if backend.lease_ends_at is None:
        return Message(f"{name} is kept, at {price}", [_terms(backend)], Tone.GOOD)
    left = rough_duration(backend.lease_ends_at - now())
    return Message(f"{name} has {left} left, at {price}", [_terms(backend)], Tone.GOOD)


def _terms(backend: Backend) -> Part:
    return Paragraph(lease_in_force(backend.spec, backend.lease_ends_at, backend.run_ends_at))
