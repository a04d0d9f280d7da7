"""What the observer stores of each look at a server."""

from datetime import datetime, timedelta
from typing import Self

from sqlalchemy import BigInteger, Index, Integer, delete, func, or_, select
from sqlalchemy.orm import Mapped, Session, defer, mapped_column

from core.columns import Base, Document
from core.settings import Settings
from core.units import now
from deploy.conditions import Symptom, Trouble, ends_with_an_answer, unanswered
from deploy.probing import Look
from deploy.server import Server
from deploy.spec import State
from serving.metrics import Load

KEPT_FOR = timedelta(days=7)


class Sample(Base):
    __tablename__ = "samples"
    __table_args__ = (Index(None, "server_id", "at"),)

    id: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    # Not a foreign key: an external server has no row.
    server_id: Mapped[str]
    at: Mapped[datetime] = mapped_column(index=True)
    # None when we could not see.
    state: Mapped[State | None] = mapped_column(Document(State))
    detail: Mapped[str]
    load: Mapped[Load | None] = mapped_column(Document(Load))
    # How long this look's probe took, if it made one that was answered.
    probe_ms: Mapped[float | None]
    # When a probe, or tokens that flowed, last put it to the test; and when it last passed.
    tested_at: Mapped[datetime]
    served_at: Mapped[datetime | None]
    # Failed looks in a row, and how the last of them failed.
    failures: Mapped[int]
    failing_since: Mapped[datetime | None]
    failed_as: Mapped[Symptom | None] = mapped_column(Document(Symptom))
    # What the rules make of this look and those before it.
    trouble: Mapped[Trouble | None] = mapped_column(Document(Trouble))

    @classmethod
    def following(cls, last: Self | None, server: Server) -> Self:
        """What holds until a look shows otherwise."""
        if last is None:
            return cls(server_id=server.id, tested_at=now(), failures=0)
        return cls(
            server_id=server.id,
            tested_at=last.tested_at,
            served_at=last.served_at,
            failures=last.failures,
            failing_since=last.failing_since,
            failed_as=last.failed_as,
            trouble=last.trouble,
        )

    def record(self, look: Look) -> None:
        self.load, self.probe_ms = look.load, look.probe_ms
        self.tested_at = look.tested_at or self.tested_at
        if look.problem and look.symptom:
            since = (self.failures and self.failing_since) or look.tested_at or now()
            self.failures += 1
            self.failing_since, self.failed_as = since, look.symptom
            found = unanswered(look.symptom, look.problem.message, self.failures, since)
            self.trouble = found or self.trouble
        elif look.tested_at:
            self.served_at = look.tested_at
            self.failures, self.failing_since, self.failed_as = 0, None, None
            if self.trouble and ends_with_an_answer(self.trouble):
                self.trouble = None

    def is_about(self, server: Server) -> bool:
        """Whether it is of the engine that the server runs now."""
        return server.backend_id is None or self.at >= server.state_since


def latest_sample(session: Session, server: Server) -> Sample | None:
    """Of the engine that it runs now."""
    query = select(Sample).where(Sample.server_id == server.id).order_by(Sample.at.desc())
    sample = session.scalar(query.limit(1))
    return sample if sample and sample.is_about(server) else None


def last_seen_well(latest: Sample | None, came_up_at: datetime | None) -> datetime | None:
    """When it last served a request, unless a look has failed since."""
    if latest is None:
        return came_up_at
    return None if latest.failures else latest.served_at or came_up_at


def fresh_since(settings: Settings) -> datetime:
    """An older sample says nothing of the present."""
    return now() - 2 * (settings.timing.sweep + settings.alerts.probe_timeout)


def suspects(session: Session, settings: Settings) -> dict[str, Sample]:
    """The latest sample, without its load, of each server that failed it or is in trouble."""
    latest = select(func.max(Sample.id)).where(Sample.at > fresh_since(settings))
    query = select(Sample).where(
        Sample.id.in_(latest.group_by(Sample.server_id)),
        Sample.state.is_not(None),
        or_(Sample.failures > 0, Sample.trouble.is_not(None)),
    )
    return {s.server_id: s for s in session.scalars(query.options(defer(Sample.load)))}


def prune_samples(session: Session) -> None:
    session.execute(delete(Sample).where(Sample.at < now() - KEPT_FOR))
