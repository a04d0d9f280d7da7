"""What backends, orphans and the gateway will bill from now on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from core.settings import Settings
from core.units import now, rough_duration
from deploy.backend import Backend
from deploy.fleet import managed_backends, orphans
from deploy.gateway.tables import NAME, Gateway, live_gateway
from deploy.lease import Reservation
from deploy.money.spend import HOUR, Amount, month_of, total
from deploy.planning.prices import running_price, stopped_price, sum_of
from deploy.planning.request import run_limit
from deploy.spec import Provisioning, State
from deploy.timetable import Timetable

# Two ends that are worked out a moment apart.
SAME_END = timedelta(seconds=0.5)
# For how long the budget counts the server that a rollout adds.
ROLLOUT_ALLOWED = timedelta(hours=2)


@dataclass(frozen=True)
class Commitment:
    """What something will bill, and until when. With no end, until someone ends it."""

    name: str
    usd_per_hour: float | None
    ends_at: datetime | None = None
    hardware: str = ""
    # Cloud Run's rate is a ceiling. Only the instances that never sleep are sure to bill.
    sure_share: float = 1
    afterwards_usd_per_hour: float = 0
    # More, for the length of a rollout.
    spare_usd_per_hour: float = 0
    # The hours in which it runs again, after that end and any rest.
    timetable: Timetable | None = None
    rests_until: datetime | None = None
    # What it bills if the operation that reserved this is cancelled or rolled back.
    if_undone: "Commitment | None" = None

    def hourly(self) -> Amount:
        own = Amount.of(self.usd_per_hour) + Amount.of(self.spare_usd_per_hour)
        return _dearer(own, self.if_undone.hourly()) if self.if_undone else own

    def between(self, start: datetime, end: datetime) -> Amount:
        until = max(start, min(self.ends_at or end, end))
        running = until - start
        if self.timetable:
            running += self.timetable.billed_between(max(until, self.rests_until or until), end)
        own = Amount.of(self.usd_per_hour, self.sure_share * (running / HOUR))
        own += Amount.of(self.afterwards_usd_per_hour, (end - start - running) / HOUR)
        rolling = max(start, min(now() + ROLLOUT_ALLOWED, end)) - start
        own += Amount.of(self.spare_usd_per_hour, rolling / HOUR)
        return _dearer(own, self.if_undone.between(start, end)) if self.if_undone else own

    def exceeds(self, other: "Commitment") -> bool:
        if self.usd_per_hour is None or other.usd_per_hour is None:
            return True
        if self.if_undone and other.if_undone and self.if_undone.exceeds(other.if_undone):
            return True
        runs_longer = other.ends_at is not None and (
            self.ends_at is None or self.ends_at > other.ends_at + SAME_END
        )
        return (
            runs_longer
            or self._share_of_the_week() > other._share_of_the_week()
            or self.spare_usd_per_hour > other.spare_usd_per_hour
            or self.usd_per_hour > other.usd_per_hour
            or self.usd_per_hour * self.sure_share > other.usd_per_hour * other.sure_share
        )

    def length_in_words(self) -> str:
        if self.timetable:
            return self.timetable.in_words()
        return f"for {rough_duration(self.ends_at - now())}" if self.ends_at else "with no end"

    def _share_of_the_week(self) -> float:
        """In the long run."""
        return self.timetable.share if self.timetable else float(self.ends_at is None)


def _dearer(*amounts: Amount) -> Amount:
    return max(amounts, key=lambda amount: (amount.has_unknown, amount.known))


def commitment_of(backend: Backend, settings: Settings) -> Commitment:
    """With what its operation has reserved, which frees no room while it may yet be undone."""
    server = backend.server
    terms = Reservation(
        spec=backend.spec, usd_per_hour=_rate_in_force(backend, settings), servers=backend.replicas
    )
    may_run_anew = backend.spec.provisioning is Provisioning.SPOT
    in_force = commitment_for(backend, terms, settings, may_run_anew)
    if backend.reservation is None:
        return in_force
    reserved = commitment_for(backend, backend.reservation, settings)
    return replace(reserved, if_undone=in_force) if server.granted_at or server.outage else reserved


def _rate_in_force(backend: Backend, settings: Settings) -> float | None:
    """A server in an outage is meant to come back. So is a lost replica, and a scheduled one."""
    is_replaced = backend.replicas > 1 and not backend.is_past_its_lease
    rates = [
        running_price(backend.spec_on(server), settings, server.resource.location)
        if server.outage
        or (is_replaced and server.state is State.ENDED)
        or (backend.timetable and server.is_down)
        else server.usd_per_hour
        for server in backend.serving
    ]
    if backend.server.granted_at or backend.timetable:
        rates += [running_price(backend.spec, settings, backend.zone)] * (
            backend.replicas - len(rates)
        )
    return sum_of(rates)


def commitment_for(
    backend: Backend, terms: Reservation, settings: Settings, may_run_anew: bool = True
) -> Commitment:
    """Google's limit on the present run does not bind the next run of a backend that is kept."""
    limits = (server.run_ends_at for server in backend.serving)
    spec, end = terms.spec, backend.lease_ends_at or max(filter(None, limits), default=None)
    if terms.lease or (backend.lease is None and may_run_anew):
        limit = run_limit(spec, None, settings)
        end = (terms.lease and terms.lease.end_from(now())) or (now() + limit if limit else None)
    if backend.timetable and end is None:
        end = shift.ends if (shift := backend.due_shift) else now()
    return Commitment(
        backend.name,
        terms.usd_per_hour,
        ends_at=end,
        hardware=f"{terms.servers} × {spec.hardware}" if terms.servers > 1 else spec.hardware,
        sure_share=backend.platform.sure_share(spec),
        afterwards_usd_per_hour=stopped_price(spec, settings) * terms.servers,
        spare_usd_per_hour=terms.spare_usd_per_hour,
        timetable=backend.timetable,
        rests_until=backend.rests_until,
    )


def commitment_of_gateway(gateway: Gateway) -> Commitment:
    return Commitment(NAME, gateway.usd_per_hour, hardware="HAProxy on Cloud Run")


def all_commitments(session: Session, settings: Settings) -> dict[str, Commitment]:
    left_behind = [server for server in orphans(session) if server.backend_id]
    gateway = live_gateway(session)
    return {
        **({gateway.id: commitment_of_gateway(gateway)} if gateway else {}),
        **{s.id: Commitment(s.resource.name, s.usd_per_hour, s.run_ends_at) for s in left_behind},
        **{b.id: commitment_of(b, settings) for b in managed_backends(session)},
    }


def still_to_come(session: Session, settings: Settings, team: str | None = None) -> Amount:
    """The rest of the month's cost, if every lease runs out and nothing else changes."""
    rest = next(months_ahead())
    planned = all_commitments(session, settings)
    counted = [b.id for b in managed_backends(session) if b.team == team] if team else planned
    return total(planned[identity].between(*rest) for identity in counted)


def months_ahead() -> Iterator[tuple[datetime, datetime]]:
    """What is left of this one, then each whole one."""
    start = now()
    while True:
        _, end = month_of(start.date())
        yield start, end
        start = end
