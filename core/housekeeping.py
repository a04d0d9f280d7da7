"""Prunes working records once they are old. The audit log, spend and benchmark runs stay."""

from collections.abc import Callable

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from core.events import SeenEvent
from core.operations import ledger
from core.operations.tables import Operation
from core.outbox.buttons import prune_buttons, store_buttons
from core.outbox.tables import PagerEvent, Posting
from core.runtime import Core
from core.units import now

BATCH = 1000
# The newest are kept at any age, so that a quiet installation still shows what happened last.
OPERATIONS_KEPT = 1000


async def prune(core: Core, open_matters: Callable[[Session], list[str]]) -> None:
    """The messages with these keys, and their replies, keep their buttons at any age."""
    from dbos import DBOS

    cutoff = now() - core.settings.timing.keep_history

    def delete_rows(session: Session) -> None:
        session.execute(delete(SeenEvent).where(SeenEvent.at < cutoff))
        is_settled = (
            Posting.due_at.is_(None),
            Posting.sent_at.is_(None) | (Posting.sent_at < cutoff),
        )
        keys = [*open_matters(session), *(each.message_key for each in ledger.running(session))]
        live = select(Posting).where(Posting.key.in_(keys) | Posting.parent_key.in_(keys))
        kept = session.scalars(live).all()
        for posting in kept:
            store_buttons(session, posting.message)
        is_spent = Posting.created_at < cutoff, Posting.key.not_in([each.key for each in kept])
        session.execute(delete(Posting).where(*is_spent, *is_settled))
        is_over = PagerEvent.action == "resolve", PagerEvent.created_at < cutoff
        over = select(PagerEvent.dedup_key).where(*is_over)
        session.execute(delete(PagerEvent).where(PagerEvent.dedup_key.in_(over)))
        prune_buttons(session, cutoff)
        newest = select(Operation.id).order_by(Operation.started_at.desc()).limit(OPERATIONS_KEPT)
        is_old = (Operation.finished_at < cutoff, Operation.id.not_in(newest))
        session.execute(delete(Operation).where(*is_old))

    await core.database.write(delete_rows)
    while finished := await DBOS.list_workflows_async(
        status=["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"],
        end_time=cutoff.isoformat(),
        limit=BATCH,
        load_input=False,
        load_output=False,
    ):
        await DBOS.delete_workflows_async([workflow.workflow_id for workflow in finished])
