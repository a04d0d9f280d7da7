"""The commands behind buttons, of which only an id travels to Slack."""

from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from core.database import insert
from core.messages import Message
from core.outbox.tables import StoredButton
from core.slack.blocks import button_id
from core.units import now


def store_buttons(session: Session, message: Message) -> None:
    buttons = {button_id(button): button for button in message.buttons()}
    if not buttons:
        return
    # Most messages offer the same few buttons, which need no write, and no lock, each time.
    is_fresh = StoredButton.id.in_(buttons), StoredButton.offered_at > now() - timedelta(days=1)
    new = sorted(buttons.keys() - session.scalars(select(StoredButton.id).where(*is_fresh)))
    rows = [
        {"id": each, "command": buttons[each].command, "arguments": dict(buttons[each].arguments)}
        for each in new
    ]
    if rows:
        offered = {"offered_at": now()}
        upsert = insert(session, StoredButton).values([row | offered for row in rows])
        session.execute(upsert.on_conflict_do_update(index_elements=["id"], set_=offered))


def prune_buttons(session: Session, cutoff: datetime) -> None:
    """Keeps every button that a message has offered since then."""
    session.execute(
        delete(StoredButton).where(StoredButton.offered_at < cutoff - timedelta(days=1))
    )
