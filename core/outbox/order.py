"""Which message may go now. The rule is a query, so that it binds every sender."""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, and_, exists, func, or_, select
from sqlalchemy.orm import Session, aliased

from core.outbox.retries import LOOK_SECONDS
from core.outbox.tables import Posting
from core.units import now

_Other = aliased(Posting)
_IS_UNPOSTED = and_(_Other.ts.is_(None), _Other.due_at.is_not(None))
_AWAITS_ITS_PARENT = exists().where(_Other.key == Posting.parent_key, _IS_UNPOSTED)
_IS_AHEAD = and_(
    _Other.parent_key == Posting.parent_key,
    _Other.created_at < Posting.created_at,
    _IS_UNPOSTED,
    ~Posting.is_page,
)


def may_go(stuck_after: timedelta) -> ColumnElement[bool]:
    """It is due, nobody is sending it, and no earlier post of its thread is on its way.

    A reply that Slack has not taken by `stuck_after` is passed between its tries.
    """
    moment = now()
    is_free = or_(Posting.claimed_until.is_(None), Posting.claimed_until <= moment)
    is_on_its_way = or_(
        _Other.created_at > moment - stuck_after,
        _Other.claimed_until.is_not(None),
        _Other.due_at <= moment + timedelta(seconds=LOOK_SECONDS),
    )
    must_wait = or_(_AWAITS_ITS_PARENT, exists().where(_IS_AHEAD, is_on_its_way))
    return and_(Posting.due_at <= moment, is_free, or_(Posting.ts.is_not(None), ~must_wait))


def in_its_turn(session: Session, key: str, retry_at: datetime) -> datetime:
    """Not before the replies ahead of it, so that a thread comes out of an outage in order."""
    ahead = select(func.max(_Other.due_at)).join(Posting, _IS_AHEAD).where(Posting.key == key)
    return max(retry_at, session.scalar(ahead) or retry_at)
