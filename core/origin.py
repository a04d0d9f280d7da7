"""Who asked for something, where they expect the answer, and what they have been allowed."""

from dataclasses import dataclass
from typing import Literal

from core.errors import Problem
from core.messages import Part, Tone

Door = Literal["slack", "cli", "mcp", "schedule"]


@dataclass(frozen=True)
class Address:
    """With no channel a message is only stored, and the CLI reads it from there."""

    channel: str | None = None
    thread_ts: str | None = None
    # If the bot cannot post in the channel, it writes to this user and says so at this URL.
    user: str | None = None
    response_url: str | None = None


@dataclass(frozen=True)
class Grant:
    scopes: tuple[str, ...]
    approver: str
    # The approval card, which goes on to show the operation.
    message_key: str


class ApprovalNeeded(Problem):
    """The message is the card's title, such as "Delete l4?", and the parts are its body."""

    code = "approval_needed"
    scope = ""
    backend = ""
    protected = False


class ConfirmationNeeded(Problem):
    code = "confirmation_needed"
    tone = Tone.ASKING


@dataclass(frozen=True)
class Origin:
    actor: str
    door: Door
    address: Address = Address()
    grant: Grant | None = None
    confirmed: bool = False
    # False when nobody would see a plot, which then need not be drawn.
    wants_files: bool = True

    def require_approval(
        self, scope: str, question: str, *parts: Part, backend: str, protected: bool = False
    ) -> None:
        """Raises unless on-call approved this very scope, which must name the exact resources."""
        if self.grant is None or scope not in self.grant.scopes:
            needed = ApprovalNeeded(question, *parts)
            needed.scope, needed.backend, needed.protected = scope, backend, protected
            raise needed

    def require_confirmation(self, question: str, *parts: Part) -> None:
        if not (self.confirmed or self.grant):
            raise ConfirmationNeeded(question, *parts)


def scheduled(address: Address) -> Origin:
    """The bot acting on its own."""
    return Origin("gemma-ops", "schedule", address, confirmed=True)
