"""How long a backend may run: its lease, its hours, and what an operation has reserved. No I/O."""

from datetime import datetime, timedelta

from pydantic import BaseModel
from sqlalchemy.orm import Mapped, mapped_column

from core.columns import Base, Document
from core.units import now
from deploy.spec import Spec
from deploy.timetable import Shift, Timetable

# The kinds of operation that end a run.
ENDINGS = ("stop", "teardown")


class Lease(BaseModel):
    """One that has yet to begin. With no length, the backend is kept."""

    length: timedelta | None
    # Set by an extension that was given while it waited.
    at_least_until: datetime | None = None
    # Set by a schedule, whose hours end when they do, however late the hardware comes.
    until: datetime | None = None

    def end_from(self, start: datetime) -> datetime | None:
        if not self.length:
            return None
        return max(self.until or start + self.length, self.at_least_until or start)


class Reservation(BaseModel):
    """What the running operation was allowed. The budget counts it, and `accept` applies it."""

    operation_id: str = ""
    spec: Spec
    # Of all its servers together.
    usd_per_hour: float | None
    servers: int = 1
    # Of a server that it adds only while it runs.
    spare_usd_per_hour: float = 0
    # None: the lease in force carries on.
    lease: Lease | None = None
    protected: bool = False


class Leased(Base):
    """The part of a backend that knows nothing of its servers."""

    __abstract__ = True

    # The length of the lease that each start gives. None: it is kept, or scales to zero.
    lease: Mapped[timedelta | None]
    lease_ends_at: Mapped[datetime | None]
    # With one, it is started for each shift, and its lease ends when that does.
    timetable: Mapped[Timetable | None] = mapped_column(Document(Timetable))
    # The end of a shift in which someone stopped it.
    rests_until: Mapped[datetime | None]
    reservation: Mapped[Reservation | None] = mapped_column(Document(Reservation))

    @property
    def is_past_its_lease(self) -> bool:
        return self.lease_ends_at is not None and self.lease_ends_at <= now()

    @property
    def is_resting(self) -> bool:
        return self.rests_until is not None and now() < self.rests_until

    @property
    def due_shift(self) -> Shift | None:
        """The one for which it should be running now."""
        return None if self.is_resting else self._shift_at(now())

    @property
    def next_start(self) -> datetime | None:
        """When its schedule will start it, which may be overdue."""
        if self.timetable is None:
            return None
        free_from = max(filter(None, (now(), self.lease_ends_at, self.rests_until)))
        begins = self.timetable.next_shift(free_from).begins
        return max(begins, free_from)

    @property
    def next_stop(self) -> datetime | None:
        if self.timetable is None or (start := self.next_start) is None:
            return None
        return self.lease_ends_at or self.timetable.next_shift(start).ends

    @property
    def ends_with_its_hours(self) -> bool:
        """As against a lease from a start or an extension outside them."""
        end = self.lease_ends_at
        return end is not None and self._shift_at(end - timedelta.resolution) is not None

    def lease_for_a_run(self, operation_id: str) -> timedelta | None:
        """How long a run that this operation starts now may last."""
        reserved = self.reservation
        if reserved and reserved.lease and reserved.operation_id == operation_id:
            lease = reserved.lease
            return max(lease.until - now(), timedelta(0)) if lease.until else lease.length
        if self.lease and self.lease_ends_at:
            return max(self.lease_ends_at - now(), timedelta(0))
        return self.lease

    def next_lease(self, length: timedelta | None, is_chosen: bool = False) -> Lease:
        """Within its hours a run lasts to their end, or longer if someone chose a length."""
        shift = None if is_chosen else self._shift_at(now())
        shift = shift or self._shift_at(now() + (length or timedelta(0)))
        return Lease(length=length, until=shift.ends if shift else None)

    def reserve(self, operation_id: str, reservation: Reservation) -> None:
        self.reservation = reservation.model_copy(update={"operation_id": operation_id})

    def begin_lease(self, start: datetime) -> None:
        self.lease_ends_at = self.next_lease(self.lease).end_from(start)

    def extend_to(self, end: datetime, length: timedelta) -> None:
        """A backend that had no lease gets one of `length` at later starts too."""
        coming, is_first = self.reservation and self.reservation.lease, self.lease_ends_at is None
        self.lease, self.lease_ends_at = self.lease or length, end
        # If it is about to be kept, more time until then does not undo that.
        if coming and (coming.length or is_first):
            longer = Lease(length=coming.length or length, at_least_until=end, until=coming.until)
            self._reserve_lease(longer)

    def keep(self) -> None:
        self.lease = self.lease_ends_at = None
        if self.reservation and self.reservation.lease:
            self._reserve_lease(Lease(length=None))

    def rest(self) -> None:
        """Someone wants it stopped, so its schedule leaves it until the next shift."""
        shift = self._shift_at(now())
        self.rests_until = shift.ends if shift else None

    def wake(self) -> None:
        self.rests_until = None

    def _shift_at(self, moment: datetime) -> Shift | None:
        return self.timetable.shift_at(moment) if self.timetable else None

    def _reserve_lease(self, lease: Lease | None) -> None:
        assert self.reservation
        self.reservation = self.reservation.model_copy(update={"lease": lease})
