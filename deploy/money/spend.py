"""What each backend has cost, day by day. Days and months are UTC."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Self

from pydantic import BaseModel
from sqlalchemy import ColumnElement, ForeignKey, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from core.columns import Base
from core.units import dollars, now
from deploy.backend import Backend
from deploy.fleet import stored
from deploy.gateway.tables import Gateway
from deploy.server import Rate, Server
from deploy.spec import State

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


class MeterReading(Base):
    """A Cloud Run service's billable time on one UTC day. Monitoring keeps it only for weeks."""

    __tablename__ = "meter_readings"

    backend_id: Mapped[str] = mapped_column(ForeignKey(Backend.id), primary_key=True)
    day: Mapped[date] = mapped_column(primary_key=True)
    seconds: Mapped[float]
    usd: Mapped[float]
    # Whether some of those seconds had no price.
    has_unknown: Mapped[bool]
    is_final: Mapped[bool]


@dataclass(frozen=True)
class Amount:
    """Dollars, of which a part may be unknown."""

    known: float = 0.0
    has_unknown: bool = False

    @classmethod
    def of(cls, usd: float | None, times: float = 1) -> "Amount":
        return cls(has_unknown=times > 0) if usd is None else cls(usd * times)

    @property
    def usd(self) -> float | None:
        return None if self.has_unknown else round(self.known, 4)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.known + other.known, self.has_unknown or other.has_unknown)

    def in_words(self, unit: str = "") -> str:
        known = dollars(self.known) + unit
        if not self.has_unknown:
            return known
        return f"{known} + unknown" if round(self.known, 2) else "unknown"


class Share(BaseModel):
    name: str
    # Null if any part is unknown. `known_usd` is the rest.
    usd: float | None
    known_usd: float

    @classmethod
    def of(cls, name: str, amount: Amount, **more: object) -> Self:
        return cls(name=name, usd=amount.usd, known_usd=round(amount.known, 4), **more)

    @property
    def amount(self) -> Amount:
        return Amount(self.known_usd, self.usd is None)


@dataclass(frozen=True)
class Charge:
    day: date
    backend: Backend | Gateway
    amount: Amount

    @property
    def team(self) -> str | None:
        return self.backend.team_on(self.day) if isinstance(self.backend, Backend) else None


def total(amounts: Iterable[Amount]) -> Amount:
    return sum(amounts, Amount())


def grouped(found: Sequence[Charge], key: Callable[[Charge], str]) -> dict[str, Amount]:
    """Dearest first, after those that are unknown."""
    groups: dict[str, Amount] = defaultdict(Amount)
    for charge in found:
        groups[key(charge)] += charge.amount
    return dict(sorted(groups.items(), key=lambda g: (not g[1].has_unknown, -g[1].known)))


def midnight(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)


def month_of(day: date) -> tuple[datetime, datetime]:
    first = day.replace(day=1)
    return midnight(first), midnight((first + 31 * DAY).replace(day=1))


def days_between(start: datetime, end: datetime) -> Iterator[tuple[date, datetime, datetime]]:
    while start < end:
        until = min(end, midnight(start.date()) + DAY)
        yield start.date(), start, until
        start = until


def charges(session: Session, start: datetime, end: datetime) -> list[Charge]:
    """From one midnight to another, as far as that is past."""
    end = min(end, now())
    lived = Server.created_at < end, existed_after(start)
    rates: dict[str, list[Rate]] = defaultdict(list)
    for rate in session.scalars(select(Rate).join(Server).where(*lived).order_by(Rate.id)):
        rates[rate.server_id].append(rate)
    in_period = select(MeterReading).where(MeterReading.day.between(start.date(), end.date()))
    readings = {(r.backend_id, r.day): r for r in session.scalars(in_period)}
    found = []
    for backend in stored(session, Backend.id.in_(select(Server.backend_id).where(*lived))):
        days: dict[date, Amount] = defaultdict(Amount)
        for server in backend.made:
            for day, amount in _by_rate(rates[server.id], start, end):
                days[day] += amount
        # A metered rate is a ceiling, which only tells on which days it could bill. It stands in
        # for the minutes of a deploy that left no service to read.
        if backend.platform.meter and backend.server.resource.location:
            days = {day: _metered(readings.get((backend.id, day))) for day in days}
        found += [Charge(day, backend, amount) for day, amount in sorted(days.items())]
    for gateway in session.scalars(select(Gateway)):
        lifetime = max(start, gateway.created_at), min(end, gateway.deleted_at or end)
        found += [
            Charge(day, gateway, Amount.of(gateway.usd_per_hour, (to - since) / HOUR))
            for day, since, to in days_between(*lifetime)
        ]
    return found


def share_after(session: Session, backend: Backend, moment: datetime) -> float:
    """How much of that day's cost came after the moment, from 0 to 1."""
    start = midnight(moment.date())
    end, spent = min(start + DAY, now()), {start: Amount(), moment: Amount()}
    for server in backend.made:
        rates = session.scalars(server.rates.select().order_by(Rate.id)).all()
        for since in spent:
            spent[since] += total(amount for _, amount in _by_rate(rates, since, end))
    return spent[moment].known / spent[start].known if spent[start].known else 1


def existed_after(moment: datetime) -> ColumnElement[bool]:
    return (Server.state != State.GONE) | (Server.state_since > moment)


def spent_this_month(session: Session) -> Amount:
    return total(charge.amount for charge in charges(session, *month_of(now().date())))


def _metered(reading: MeterReading | None) -> Amount:
    return Amount(reading.usd, reading.has_unknown) if reading else Amount.of(None)


def _by_rate(
    rates: Sequence[Rate], start: datetime, end: datetime
) -> Iterator[tuple[date, Amount]]:
    ends = [*(rate.at for rate in rates[1:]), end]
    for rate, until in zip(rates, ends, strict=False):
        # A rate may be backdated, but no moment is charged twice.
        start = max(start, rate.at)
        if rate.usd_per_hour != 0:
            for day, since, to in days_between(start, min(until, end)):
                yield day, Amount.of(rate.usd_per_hour, (to - since) / HOUR)
