from datetime import datetime
from typing import Any

from sqlalchemy.orm import Mapped, mapped_column

from core.columns import Base, Document
from core.messages import Message
from core.origin import Address


class Posting(Base):
    """One Slack message: what it should say, and how far Slack has been told."""

    __tablename__ = "postings"

    key: Mapped[str] = mapped_column(primary_key=True)
    address: Mapped[Address] = mapped_column(Document(Address))
    parent_key: Mapped[str | None] = mapped_column(index=True)
    message: Mapped[Message] = mapped_column(Document(Message))
    revision: Mapped[int]
    created_at: Mapped[datetime] = mapped_column(index=True)
    # Null when Slack is up to date, or is not to be told.
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    claimed_until: Mapped[datetime | None]
    # Counts claims since the last success. After the first, a post may already be there.
    attempts: Mapped[int] = mapped_column(default=0)
    channel: Mapped[str | None]
    thread_ts: Mapped[str | None]
    ts: Mapped[str | None] = mapped_column(index=True)
    sent_at: Mapped[datetime | None]
    # It gives way to other messages when Slack throttles.
    can_wait: Mapped[bool] = mapped_column(default=False)
    # It waits for no other reply in its thread.
    is_page: Mapped[bool] = mapped_column(default=False)
    files_sent: Mapped[bool] = mapped_column(default=False)


class StoredButton(Base):
    __tablename__ = "buttons"

    id: Mapped[str] = mapped_column(primary_key=True)
    command: Mapped[str]
    arguments: Mapped[dict[str, Any]]
    # To within a day.
    offered_at: Mapped[datetime | None]


class PagerEvent(Base):
    """One call to PagerDuty. The routing key is added only when it is sent."""

    __tablename__ = "pager_events"

    id: Mapped[int] = mapped_column(primary_key=True)
    # The key of the message that it is about. One thread's events are sent in order.
    thread: Mapped[str] = mapped_column(index=True)
    action: Mapped[str]
    dedup_key: Mapped[str]
    payload: Mapped[dict[str, Any] | None]
    created_at: Mapped[datetime]
    # Null once it is sent or given up. A sender claims it by moving this ahead.
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    attempts: Mapped[int] = mapped_column(default=0)
