"""Messages about a backend that are posted once, and rewritten when they are no longer true."""

from collections.abc import Callable
from datetime import UTC, datetime
from enum import StrEnum

from sqlalchemy import delete, select
from sqlalchemy.orm import Mapped, Session, mapped_column

from core import audit
from core.columns import Base, new_id
from core.database import insert
from core.messages import (
    Buttons,
    Facts,
    Message,
    Note,
    Paragraph,
    Part,
    Tone,
    mention,
    pieces,
    when,
)
from core.origin import Address, scheduled
from core.outbox.tables import Posting
from core.runtime import Core
from core.units import now
from deploy.backend import Backend
from deploy.server import Server
from deploy.spec import State


class Topic(StrEnum):
    # The newest message that shows a backend's state and its buttons.
    CARD = "card"
    PREEMPTION = "preemption"
    LEASE = "lease"
    OVERDUE = "overdue"
    IDLE = "idle"
    NO_START = "no_start"
    ORPHAN = "orphan"
    BUDGET = "budget"
    OVERRUN = "overrun"


class Notice(Base):
    __tablename__ = "notices"

    # Also its message's key.
    key: Mapped[str] = mapped_column(primary_key=True)
    topic: Mapped[str]
    # A backend's id, an orphan's place or a month.
    subject: Mapped[str] = mapped_column(index=True)
    # What tells this occasion from the next.
    about: Mapped[str]
    # Until its message has been given an ending.
    is_open: Mapped[bool] = mapped_column(index=True)
    at: Mapped[datetime]


def key_of(topic: Topic, subject: str, about: str) -> str:
    return f"{topic}:{subject}:{about}"


def tell_once(
    session: Session, core: Core, topic: Topic, subject: str, about: str, news: Message, to: Address
) -> bool:
    """Returns whether this occasion is new."""
    key = key_of(topic, subject, about)
    is_new = _open(session, key, topic, subject, about)
    if is_new:
        core.outbox.put(session, key, news, to)
    return is_new


def tell(session: Session, core: Core, topic: Topic, backend: Backend, news: Message) -> bool:
    """Once for as long as the backend stays as it is in this respect."""
    about = _OCCASIONS[topic](backend)
    return tell_once(session, core, topic, backend.id, about, news, backend.address)


def about_outage(server: Server) -> str:
    """Each replica's outage has a notice of its own."""
    return _moment(server.outage.noticed_at if server.outage else None)


def show_card(
    session: Session, core: Core, backend: Backend, key: str, card: Message | None = None
) -> None:
    """Makes the message with this key the backend's card, posting it if it is given."""
    if card:
        core.outbox.put(session, key, card, backend.address)
    if backend.deleted_at is None:
        # A card that is shown again after its ending will need another.
        session.execute(delete(Notice).where(Notice.key == key))
        _open(session, key, Topic.CARD, backend.id, _OCCASIONS[Topic.CARD](backend))


def report(session: Session, core: Core, backend: Backend, news: str, *parts: Part) -> None:
    """Tells the owner of something that happened unasked."""
    owner = Paragraph(["Owner: ", mention(backend.owner)])
    message = Message(f"{backend.name} {news}", [owner, *parts], Tone.WARNING)
    show_card(session, core, backend, f"watch:{backend.id}:{new_id()}", message)
    audit.record(session, scheduled(Address()), "notice", backend.name, "done", news)


def settle(session: Session, core: Core, backend: Backend, *reasons: Part) -> None:
    """Gives an ending to each message about the backend that is no longer true."""
    for notice in still_open(session, backend.id):
        topic = Topic(notice.topic)
        # How an outage or a deletion ends is known only when its operation does.
        is_undecided = topic is Topic.PREEMPTION or backend.state is State.DELETING
        if is_undecided and any(server.operation_id for server in backend.serving):
            continue
        if notice.about in _occasions(topic, backend):
            continue
        if topic is not Topic.CARD:
            close(session, core, notice, Message(_ending(topic, backend), reasons))
        elif posting := session.get(Posting, notice.key):
            close(session, core, notice, _as_past(posting.message))
        else:
            notice.is_open = False


def still_open(session: Session, subject: str) -> list[Notice]:
    return list(session.scalars(select(Notice).where(Notice.is_open, Notice.subject == subject)))


def open_keys(session: Session) -> list[str]:
    return list(session.scalars(select(Notice.key).where(Notice.is_open)))


def close(session: Session, core: Core, notice: Notice, ending: Message) -> None:
    notice.is_open = False
    dated = Note(["Changed " if notice.topic == Topic.CARD else "As of ", when(now())])
    core.outbox.put(session, notice.key, Message(ending.title, [*ending.parts, dated]))


def prune_notices(session: Session, cutoff: datetime) -> None:
    session.execute(delete(Notice).where(~Notice.is_open, Notice.at < cutoff))


def _open(session: Session, key: str, topic: Topic, subject: str, about: str) -> bool:
    # What is said of the budget stays true of the moment when it was said.
    is_open = topic not in (Topic.BUDGET, Topic.OVERRUN)
    values = {"topic": topic, "subject": subject, "about": about, "is_open": is_open, "at": now()}
    row = insert(session, Notice).values(key=key, **values).on_conflict_do_nothing()
    return session.scalar(row.returning(Notice.key)) is not None


def _occasions(topic: Topic, backend: Backend) -> list[str]:
    if topic is Topic.PREEMPTION:
        return [about_outage(server) for server in backend.serving]
    return [_OCCASIONS[topic](backend)]


def _as_past(card: Message) -> Message:
    """Its evidence and its credits stay. Its state, times and buttons go."""
    kept = [part for part in card.parts if not isinstance(part, Buttons | Facts | Paragraph)]
    return Message(["Earlier: ", *pieces(card.title)], kept)


def _ending(topic: Topic, backend: Backend) -> str:
    name, state = backend.name, backend.state
    if backend.deleted_at:
        fate = "has been deleted"
    elif topic is Topic.NO_START:
        fate = "is ready now" if state is State.READY else "waits for its next hours"
    elif backend.server.is_down:
        fate = "stays stopped" if topic is Topic.PREEMPTION else "has stopped"
    elif topic is Topic.PREEMPTION:
        is_whole = all(server.state is State.READY for server in backend.serving)
        lack = "is short of a replica" if state is State.READY else "did not come up again"
        fate = "is back" if is_whole else lack
    elif topic is Topic.IDLE:
        fate = "is in use again" if state is State.READY else "has been changed"
    else:
        return f"The lease of {name} has changed"
    was = {
        Topic.PREEMPTION: "was preempted, and ",
        Topic.IDLE: "was idle, and ",
        Topic.NO_START: "did not start on its schedule, and ",
    }
    return f"{name} {was.get(topic, '')}{fate}"


def _moment(moment: datetime | None) -> str:
    return moment.astimezone(UTC).isoformat() if moment else ""


def _end(backend: Backend) -> str:
    """The lease of a server that is down by preemption, or for a resize, runs on."""
    return _moment(backend.lease_ends_at or backend.ends_at)


def _shift_awaited(backend: Backend) -> str:
    shift = backend.due_shift
    is_awaited = shift and backend.state is not State.READY and backend.deleted_at is None
    return f"{_moment(shift.ends)}/{backend.server.ready_at}" if shift and is_awaited else ""


_OCCASIONS: dict[Topic, Callable[[Backend], str]] = {
    Topic.CARD: lambda b: f"{b.fingerprint}/{b.state is State.FAILED}/{_end(b)}/{b.live_name}",
    Topic.LEASE: _end,
    Topic.OVERDUE: _end,
    Topic.NO_START: _shift_awaited,
    Topic.IDLE: lambda b: _moment(b.quiet_since),
}
