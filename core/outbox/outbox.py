"""Messages as rows: written with the change that they report, and sent when Slack allows."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from core.database import Database, after_commit, lock
from core.messages import Message, Note
from core.origin import Address
from core.outbox.buttons import store_buttons
from core.outbox.courier import LASTING, Courier
from core.outbox.order import in_its_turn, may_go
from core.outbox.pager import Pager
from core.outbox.retries import (
    GIVE_UP_AFTER,
    GIVE_UP_AFTER_ATTEMPTS,
    LONGEST_WAIT,
    LOOK_SECONDS,
    backoff,
    seconds_to_send,
)
from core.outbox.tables import Posting
from core.pagerduty import PagerDuty
from core.settings.general import AccessTable, TimingTable
from core.slack.client import Slack, SlackError
from core.units import now

log = logging.getLogger(__name__)
BATCH = 50
# When Slack throttles a channel, an incident's card must not queue behind replies to older ones.
REPLIES_GIVE_WAY = timedelta(seconds=1.5)
# Longer than that, since a backend's page may be a reply.
OTHERS_GIVE_WAY = timedelta(seconds=2)
# Of `[timing] shutdown`.
CLOSING_SHARE = 0.1
MOST_COPIES = 10


class Outbox:
    def __init__(
        self,
        database: Database,
        slack: Slack | None,
        timing: TimingTable,
        access: AccessTable,
        pagerduty: PagerDuty | None = None,
    ) -> None:
        self._database = database
        self._slack = slack
        self._responders = access.on_call or access.operators
        self._courier = Courier(slack) if slack else None
        self._pager = Pager(database, pagerduty, timing, self._page) if pagerduty else None
        self._timing = timing
        self._changed = asyncio.Event()
        self._deliveries: dict[asyncio.Task[None], str] = {}

    def put(
        self,
        session: Session,
        key: str,
        message: Message,
        to: Address | None = None,
        *,
        under: str | None = None,
        pause: timedelta = timedelta(0),
        can_wait: bool = False,
        is_page: bool = False,
    ) -> None:
        """Posts a message at an address or `under` another's key, or edits the one with this key.

        An edit waits until `pause` has passed since the last one, and only the newest is sent.
        """
        assert not message.is_secret
        lock(session, f"posting:{key}")
        store_buttons(session, message)
        posting = session.get(Posting, key, populate_existing=True)
        if posting is None:
            parent = session.get(Posting, under) if under else None
            address = parent.address if parent else to or Address()
            posting = Posting(key=key, address=address, revision=0, created_at=now())
            posting.parent_key = parent.key if parent else None
            posting.can_wait, posting.is_page = can_wait, is_page
            session.add(posting)
        elif posting.message == message:
            return
        posting.message = message
        posting.revision += 1
        if posting.address.channel:
            posting.due_at = _next_delivery(posting, pause)
        session.flush()
        after_commit(session, self._changed.set)

    def adopt(self, session: Session, key: str, thread: Address, ts: str) -> None:
        """Makes a message that was just `put` an edit of one that is in Slack already."""
        posting = session.get_one(Posting, key)
        posting.channel, posting.thread_ts, posting.ts = thread.channel, thread.thread_ts, ts

    async def send(
        self, key: str, message: Message, to: Address | None = None, *, under: str | None = None
    ) -> None:
        """Stores a message in a transaction of its own, and tries to deliver it now."""
        await self._database.write(lambda session: self.put(session, key, message, to, under=under))
        await self.deliver(key)

    async def deliver(self, key: str) -> None:
        """Sends the message if it may go now. Slack's faults are kept."""
        if self._courier is None:
            return
        # Cut off with its caller, it would leave a claim that holds the message until a takeover.
        delivery = asyncio.create_task(self._deliver(self._courier, key))
        self._deliveries[delivery] = key
        delivery.add_done_callback(self._deliveries.pop)
        await asyncio.shield(delivery)

    async def thread(self, key: str) -> Address:
        """Delivers a message, and gives the address for replies, which is empty if that failed."""
        await self.deliver(key)
        if under_way := [task for task, its_key in self._deliveries.items() if its_key == key]:
            await asyncio.wait(under_way)
        posting = await self._database.read(lambda session: session.get_one(Posting, key))
        return (
            Address(posting.channel, posting.thread_ts or posting.ts) if posting.ts else Address()
        )

    async def flush(self) -> None:
        """Tries up to a batch of messages once each, with those that were waiting for them."""

        async def post() -> None:
            tried: list[str] = []
            while keys := await self._due(but=tried):
                await asyncio.gather(*map(self.deliver, keys))
                tried += keys

        await asyncio.gather(post(), *([self._pager.flush()] if self._pager else []))

    async def keep_flushing(self) -> None:
        """As `flush`, but without waiting for one message before looking for the next."""
        busy: set[str] = set()

        async def work_off(key: str) -> None:
            try:
                await self.deliver(key)
                self._changed.set()
            except Exception:
                log.exception("Could not deliver a message")
            busy.remove(key)

        async with asyncio.TaskGroup() as tasks:
            if self._pager:
                tasks.create_task(self._pager.keep_flushing())
            while True:
                self._changed.clear()
                try:
                    for key in await self._due(but=busy):
                        busy.add(key)
                        tasks.create_task(work_off(key))
                except Exception:
                    log.exception("Could not look for messages to deliver")
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await self._changed.wait()

    async def close(self) -> None:
        """Gives the deliveries under way a moment to end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timing.shutdown.total_seconds() * CLOSING_SHARE):
                await asyncio.gather(*self._deliveries, return_exceptions=True)

    def _page(self, session: Session, key: str, message: Message, under: str) -> None:
        self.put(session, key, message, under=under, is_page=True)

    async def _due(self, but: Collection[str]) -> Sequence[str]:
        if self._courier is None:
            return []
        due = select(Posting.key).where(may_go(self._timing.takeover), Posting.key.not_in([*but]))
        query = due.order_by(Posting.can_wait, Posting.created_at).limit(BATCH - len(but))
        return await self._database.read(lambda session: session.scalars(query).all())

    async def _deliver(self, courier: Courier, key: str) -> None:
        while posting := await self._database.write(lambda session: self._claim(session, key)):
            try:
                async with asyncio.timeout(seconds_to_send(self._timing)):
                    await courier.bring(posting)
            except SlackError as error:
                if error.code in LASTING and posting.address.user is None:
                    error = await self._copy_to_responders(posting, error)
                await self._settle(posting, error)
                return
            except Exception as error:
                # Left claimed, a message that always fails would hold its thread up for ever.
                if not isinstance(error, TimeoutError):
                    log.exception("Could not deliver message %s", key)
                await self._settle(posting, SlackError("unreachable"))
                return
            if not await self._settle(posting, None):
                return

    async def _copy_to_responders(self, refused: Posting, refusal: SlackError) -> SlackError:
        """What the team's channel cannot be told, on-call is. Returns the error to act on."""
        assert self._slack is not None
        people: list[str] = []
        for entry in self._responders:
            try:
                people += await self._slack.members(entry)
            except SlackError as error:
                log.warning("Could not list %s: %s", entry, error.code)
                refusal = error if error.may_pass else refusal
        why = Note(
            f"This was for the team's channel, {refused.address.channel}, where Slack does not "
            "let me post. Invite me there, or run /gemma doctor."
        )
        copy = replace(refused.message, parts=[*refused.message.parts, why])

        def store(session: Session) -> None:
            for user in sorted(set(people))[:MOST_COPIES]:
                under = refused.parent_key and f"copy:{user}:{refused.parent_key}"
                to = Address(user, user=user)
                key = f"copy:{user}:{refused.key}"
                self.put(session, key, copy, to, under=under, is_page=refused.is_page)

        await self._database.write(store)
        return refusal

    def _claim(self, session: Session, key: str) -> Posting | None:
        lock(session, f"posting:{key}")
        this = select(Posting).where(Posting.key == key)
        posting = session.scalar(this.where(may_go(self._timing.takeover)))
        if posting is None:
            return None
        if posting.parent_key and posting.ts is None:
            parent = session.get(Posting, posting.parent_key)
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
        retry_at = self._next_try(sent, error) if error else None
        if error:
            log.warning("Slack did not take message %s: %s", sent.key, error.code)
            if sent.ts is None and not error.may_have_acted:
                # It was surely not posted, so this is no reason to search the history.
                values["attempts"] = sent.attempts - 1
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
            has_changed = bool(revision != sent.revision)
            if retry_at:
                due_at = retry_at if sent.ts else in_its_turn(session, sent.key, retry_at)
                session.execute(this.values(due_at=due_at))
            elif not has_changed:
                session.execute(this.values(due_at=None))
            elif error:
                session.execute(this.values(due_at=now()))
            after_commit(session, self._changed.set)  # Replies may be waiting for this one.
            return has_changed

        return await self._database.write(write)

    def _next_try(self, sent: Posting, error: SlackError) -> datetime | None:
        # A post that is refused uses up no attempt, so its age tells how long that has gone on.
        is_refused_post = sent.ts is None and not error.may_pass
        refused_for = now() - sent.created_at if is_refused_post else timedelta(0)
        is_spent = refused_for > GIVE_UP_AFTER or sent.attempts >= GIVE_UP_AFTER_ATTEMPTS
        if is_spent or error.code in LASTING:
            log.error("Gave up on message %s: %s", sent.key, error.code)
            return None
        usual = max(backoff(self._timing, sent.attempts), refused_for)
        wait = timedelta(seconds=error.retry_after or 0) or min(usual, LONGEST_WAIT)
        if error.code == "ratelimited" and sent.thread_ts and sent.ts is None:
            wait += REPLIES_GIVE_WAY
        if error.code == "ratelimited" and sent.can_wait:
            wait += OTHERS_GIVE_WAY
        due: datetime = now() + wait
        return due


def _next_delivery(posting: Posting, pause: timedelta) -> datetime:
    is_backing_off = posting.attempts and posting.claimed_until is None
    if posting.due_at and is_backing_off:
        return posting.due_at
    last = now() if posting.claimed_until else posting.sent_at
    due = last + pause if last else now()
    return min(due, posting.due_at or due)
