"""Messages that are posted once, and edited when they have stopped being true."""

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from core.database import insert
from core.messages import Message
from core.origin import Address
from core.runtime import Core
from deploy.money.tables import Notice

_OPEN = select(Notice).where(Notice.is_open)
_OPEN_ABOUT = _OPEN.where(Notice.subject == bindparam("subject"))


def tell_once(
    session: Session, core: Core, topic: str, subject: str, about: str, news: Message, to: Address
) -> bool:
    """`about` tells one occasion from the next. Returns whether this one is new."""
    key = key_of(topic, subject, about)
    row = insert(session, Notice).values(key=key, topic=topic, subject=subject, is_open=True)
    is_new = session.scalar(row.on_conflict_do_nothing().returning(Notice.key)) is not None
    if is_new:
        core.outbox.put(session, key, news, to)
    return is_new


def key_of(topic: str, subject: str, about: str) -> str:
    return f"{topic}:{subject}:{about}"


def still_open(session: Session, *topics: str, subject: str | None = None) -> list[Notice]:
    notices = session.scalars(_OPEN_ABOUT if subject else _OPEN, {"subject": subject})
    return [notice for notice in notices if notice.topic in topics]


def close(session: Session, core: Core, notice: Notice, ending: Message) -> None:
    notice.is_open = False
    core.outbox.put(session, notice.key, ending)
