"""Events for PagerDuty as rows: written with the change that they report, and sent in order.

Any process writes them, and one that has the routing key sends them. So an acknowledgement from a
laptop arrives too.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from core.columns import new_id
from core.database import Database
from core.errors import Problem, Transient
from core.messages import Message, Paragraph, Tone
from core.outbox.retries import (
    GIVE_UP_AFTER_ATTEMPTS,
    LONGEST_WAIT,
    LOOK_SECONDS,
    backoff,
    seconds_to_send,
)
from core.outbox.tables import PagerEvent
from core.pagerduty import PagerDuty
from core.settings.general import TimingTable
from core.units import now

log = logging.getLogger(__name__)
AT_ONCE = 20
TRIES_BEFORE_TELLING = 5


def trigger(session: Session, thread: str, payload: dict[str, Any]) -> None:
    """Always a new alert. One that was acknowledged, there or here, never notifies again."""
    resolve(session, thread)
    _add(session, thread, "trigger", f"gemma-ops:{thread}:{new_id()}", payload)


def remind(session: Session, thread: str, payload: dict[str, Any]) -> None:
    """PagerDuty escalates an open alert by itself."""
    last = _last(session, thread)
    if last is None or last.action != "trigger":
        trigger(session, thread, payload)


def acknowledge(session: Session, thread: str) -> None:
    if (last := _last(session, thread)) and last.action == "trigger":
        _add(session, thread, "acknowledge", last.dedup_key)


def resolve(session: Session, thread: str) -> None:
    last = _last(session, thread)
    if last is None or last.action == "resolve":
        return
    _add(session, thread, "resolve", last.dedup_key)
    # What no sender has tried by now is withdrawn, or a key added later would page for the past.
    of_this_alert = update(PagerEvent).where(PagerEvent.dedup_key == last.dedup_key)
    untried = of_this_alert.where(
        PagerEvent.action == "trigger",
        PagerEvent.attempts == 0,
        PagerEvent.created_at < now() - LONGEST_WAIT,
    )
    if session.scalar(untried.values(due_at=None).returning(PagerEvent.id)):
        session.execute(of_this_alert.values(due_at=None))


def _last(session: Session, thread: str) -> PagerEvent | None:
    query = select(PagerEvent).where(PagerEvent.thread == thread)
    return session.scalar(query.order_by(PagerEvent.id.desc()).limit(1))


def _add(
    session: Session, thread: str, action: str, key: str, payload: dict[str, Any] | None = None
) -> None:
    event = PagerEvent(thread=thread, action=action, dedup_key=key, payload=payload)
    event.created_at = event.due_at = now()
    session.add(event)
    session.flush()


class Pager:
    def __init__(
        self,
        database: Database,
        pagerduty: PagerDuty,
        timing: TimingTable,
        reply: Callable[[Session, str, Message, str], None],
    ) -> None:
        self._database, self._pagerduty, self._timing = database, pagerduty, timing
        self._reply = reply

    async def flush(self) -> None:
        """Sends what is due: threads side by side, and each thread in order."""
        while due := await self._database.read(_next_of_each_thread):
            if not any(await asyncio.gather(*map(self._deliver, due))):
                return

    async def keep_flushing(self) -> None:
        while True:
            try:
                await self.flush()
            except Exception:
                log.exception("Could not deliver events to PagerDuty")
            await asyncio.sleep(LOOK_SECONDS)

    async def _deliver(self, event: PagerEvent) -> bool:
        """Says whether the next one may go."""
        attempts = event.attempts + 1
        this = update(PagerEvent).where(PagerEvent.id == event.id)
        claim = (
            this.where(PagerEvent.attempts == event.attempts, PagerEvent.due_at <= now())
            .values(attempts=attempts, due_at=now() + self._timing.takeover)
            .returning(PagerEvent.id)
        )
        if not await self._database.write(lambda session: session.scalar(claim)):
            return False
        fault = await self._send(event)
        will_retry = isinstance(fault, Transient) and attempts < GIVE_UP_AFTER_ATTEMPTS

        def settle(session: Session) -> None:
            due_at = now() + backoff(self._timing, attempts) if will_retry else None
            session.execute(this.where(PagerEvent.attempts == attempts).values(due_at=due_at))
            is_worth_telling = attempts >= TRIES_BEFORE_TELLING or (fault and not will_retry)
            if event.action == "trigger" and is_worth_telling:
                key = f"{event.thread}:pagerduty:{event.id}"
                self._reply(session, key, _news(fault, will_retry), event.thread)

        await self._database.write(settle)
        return not will_retry

    async def _send(self, event: PagerEvent) -> Problem | None:
        try:
            async with asyncio.timeout(seconds_to_send(self._timing)):
                await self._pagerduty.send(event.action, event.dedup_key, event.payload)
        except TimeoutError:
            return Transient("PagerDuty does not answer.")
        except Problem as problem:
            log.warning("No %s for %s: %s", event.action, event.thread, problem.message)
            return problem
        return None


def _next_of_each_thread(session: Session) -> list[PagerEvent]:
    unsent = select(func.min(PagerEvent.id)).where(PagerEvent.due_at.is_not(None))
    is_next = PagerEvent.id.in_(unsent.group_by(PagerEvent.thread))
    query = select(PagerEvent).where(is_next, PagerEvent.due_at <= now())
    return list(session.scalars(query.order_by(PagerEvent.due_at).limit(AT_ONCE)))


def _news(fault: Problem | None, will_retry: bool) -> Message:
    if fault is None:
        return Message("PagerDuty has taken the page, after a delay")
    next_step = "I keep trying." if will_retry else "Check the key with /gemma doctor --pager."
    reason = Paragraph(f"{fault.message}\nCall on-call yourself. {next_step}")
    return Message("The page has not reached PagerDuty", [reason], Tone.WARNING)
