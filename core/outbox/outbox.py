"""Messages as rows: written with the change that they report, and sent when Slack allows."""

import asyncio
import logging
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, and_, or_, select, update
from sqlalchemy.orm import Session

from core.database import Database, after_commit, insert, lock
from core.messages import Message
from core.origin import Address
from core.outbox.courier import Courier
from core.outbox.tables import Posting, StoredButton
from core.settings.general import TimingTable
from core.slack.blocks import button_id
from core.slack.client import Slack, SlackError
from core.units import now

log = logging.getLogger(__name__)
BATCH = 50
# Between looks for retries, and for what another process has written.
LOOK_SECONDS = 1
LONGEST_WAIT = timedelta(minutes=1)
# When Slack throttles a channel, an incident's card must not queue behind replies to older ones.
REPLIES_GIVE_WAY = timedelta(seconds=1.5)
GIVE_UP_AFTER_ATTEMPTS = 1500  # About a day.
CLOSING_SECONDS = 1


class Outbox:
    def __init__(self, database: Database, slack: Slack | None, timing: TimingTable) -> None:
        self._database = database
        self._courier = Courier(slack) if slack else None
        self._timing = timing
        self._changed = asyncio.Event()
        self._deliveries: set[asyncio.Task[None]] = set()

    def put(
        self,
        session: Session,
        key: str,
        message: Message,
        to: Address | None = None,
        *,
        under: str | None = None,
        pause: timedelta = timedelta(0),
    ) -> None:
        """Posts a message at an address or `under` another's key, or edits the one with this key.

        An edit waits until `pause` has passed since the last one, and only the newest is sent.
        """
        lock(session, f"posting:{key}")
        store_buttons(session, message)
        posting = session.get(Posting, key, populate_existing=True)
        if posting is None:
            parent = session.get(Posting, under) if under else None
            address = parent.address if parent else to or Address()
            posting = Posting(key=key, address=address, revision=0, created_at=now())
            posting.parent_key = parent.key if parent else None
            session.add(posting)
        elif posting.message == message:
            return
        posting.message = message
        posting.revision += 1
        if posting.address.channel:
            posting.due_at = _next_delivery(posting, pause)
        session.flush()
        after_commit(session, self._changed.set)

    async def send(
        self, key: str, message: Message, to: Address | None = None, *, under: str | None = None
    ) -> None:
        """Stores a message in a transaction of its own, and tries to deliver it now."""
        await self._database.write(lambda session: self.put(session, key, message, to, under=under))
        await self.deliver(key)

    async def deliver(self, key: str) -> None:
        """Sends the message if it is due and nobody else is sending it. Slack's faults are kept."""
        if self._courier is None:
            return
        # Cut off with its caller, it would leave a claim that holds the message until a takeover.
        delivery = asyncio.create_task(self._deliver(self._courier, key))
        self._deliveries.add(delivery)
        delivery.add_done_callback(self._deliveries.discard)
        await asyncio.shield(delivery)

    async def flush(self) -> None:
        """Delivers what is due: threads side by side, and each thread in order."""
        if self._courier is None:
            return
        due = select(Posting.key, Posting.parent_key).where(_is_free_and_due())
        query = due.order_by(Posting.created_at).limit(BATCH)
        threads: dict[str, list[str]] = {}
        for key, parent_key in await self._database.read(lambda s: s.execute(query).all()):
            threads.setdefault(parent_key or key, []).append(key)

        async def in_order(keys: list[str]) -> None:
            for key in keys:
                await self.deliver(key)

        await asyncio.gather(*map(in_order, threads.values()))

    async def keep_flushing(self) -> None:
        while True:
            self._changed.clear()
            try:
                await self.flush()
            except Exception:
                log.exception("Could not deliver messages")
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_SECONDS):
                    await self._changed.wait()

    async def close(self) -> None:
        """Gives the deliveries under way a moment to end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await asyncio.gather(*self._deliveries, return_exceptions=True)

    async def _deliver(self, courier: Courier, key: str) -> None:
        while posting := await self._database.write(lambda session: self._claim(session, key)):
            try:
                async with asyncio.timeout(self._timing.takeover.total_seconds() * 0.8):
                    await courier.bring(posting)
            except SlackError as error:
                await self._settle(posting, error)
                return
            except TimeoutError:
                await self._settle(posting, SlackError("unreachable"))
                return
            if not await self._settle(posting, None):
                return

    def _claim(self, session: Session, key: str) -> Posting | None:
        lock(session, f"posting:{key}")
        posting = session.scalar(select(Posting).where(Posting.key == key, _is_free_and_due()))
        if posting is None:
            return None
        if posting.parent_key and posting.ts is None:
            parent = session.get(Posting, posting.parent_key)
            if parent and parent.ts is None and parent.due_at:
                posting.due_at = parent.due_at
                return None
            if parent and parent.ts:
                posting.channel, posting.thread_ts = parent.channel, parent.thread_ts or parent.ts
        if posting.channel is None:
            posting.channel, posting.thread_ts = posting.address.channel, posting.address.thread_ts
        posting.claimed_until = posting.due_at = now() + self._timing.takeover
        posting.attempts += 1
        return posting

    async def _settle(self, sent: Posting, error: SlackError | None) -> bool:
        """Records how a delivery went, and says whether a newer revision is waiting."""
        values: dict[str, object] = {
            "channel": sent.channel,
            "thread_ts": sent.thread_ts,
            "ts": sent.ts,
            "files_sent": sent.files_sent,
            "claimed_until": None,
        }
        if error:
            log.warning("Slack did not take message %s: %s", sent.key, error.code)
            wait = min(self._timing.poll * 2 ** min(sent.attempts - 1, 12), LONGEST_WAIT)
            due = now() + (timedelta(seconds=error.retry_after) if error.retry_after else wait)
            if error.code == "ratelimited" and sent.ts is None:
                # It was surely not posted, so this is no reason to search the history.
                values["attempts"] = sent.attempts - 1
                due += REPLIES_GIVE_WAY if sent.thread_ts else timedelta(0)
            values["due_at"] = due if sent.attempts < GIVE_UP_AFTER_ATTEMPTS else None
        else:
            values |= {"attempts": 0, "sent_at": now()}

        def write(session: Session) -> bool:
            lock(session, f"posting:{sent.key}")
            this = update(Posting).where(Posting.key == sent.key)
            still_ours = this.where(Posting.claimed_until == sent.claimed_until)
            revision = session.scalar(still_ours.values(values).returning(Posting.revision))
            if revision is None:
                # Another sender has taken over, and our late edit may have covered its newer one.
                session.execute(this.values(due_at=now(), revision=Posting.revision + 1))
                return True
            if not error and revision == sent.revision:
                session.execute(this.values(due_at=None))
            if sent.ts:
                self._release_replies(session, sent.key)
            return bool(revision != sent.revision)

        return await self._database.write(write)

    def _release_replies(self, session: Session, key: str) -> None:
        untried = Posting.parent_key == key, Posting.ts.is_(None), Posting.attempts == 0
        waiting = update(Posting).where(*untried, Posting.due_at.is_not(None))
        if session.scalars(waiting.values(due_at=now()).returning(Posting.key)).all():
            after_commit(session, self._changed.set)


def store_buttons(session: Session, message: Message) -> None:
    rows = [
        {"id": button_id(button), "command": button.command, "arguments": dict(button.arguments)}
        for button in message.buttons()
    ]
    if rows:
        session.execute(insert(session, StoredButton).values(rows).on_conflict_do_nothing())


def _next_delivery(posting: Posting, pause: timedelta) -> datetime:
    is_backing_off = posting.attempts and posting.claimed_until is None
    if posting.due_at and is_backing_off:
        return posting.due_at
    last = now() if posting.claimed_until else posting.sent_at
    due = last + pause if last else now()
    return min(due, posting.due_at or due)


def _is_free_and_due() -> ColumnElement[bool]:
    moment = now()
    is_free = or_(Posting.claimed_until.is_(None), Posting.claimed_until <= moment)
    return and_(Posting.due_at <= moment, is_free)
