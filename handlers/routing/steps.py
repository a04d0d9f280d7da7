"""Runs the reads that a model picked, and makes buttons of the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy.orm import Session

from alerts.advice.proposals import fitted
from core.errors import Problem
from core.messages import (
    Button,
    Buttons,
    Message,
    Note,
    Paragraph,
    Part,
    Text,
    code,
    plain,
    plain_part,
)
from core.operations import ledger
from core.origin import Origin
from core.redaction import redact
from deploy.fleet import Fleet
from handlers import parsing
from handlers.declaration import Role, commands
from handlers.dispatch import dispatch
from handlers.guidance.backends import guarded
from handlers.guidance.viewer import Viewer
from handlers.services import Services

# The commands whose own label says more than their words do.
EXPLAINED = ("update", "resize", "rollback")


@dataclass(frozen=True)
class LookUp:
    command: Button
    # What the asker would have seen, had they typed it.
    text: str
    has_run: bool

    @property
    def is_private(self) -> bool:
        return self.has_run and commands()[self.command.command].role is not Role.MEMBER

    @property
    def shows_logs(self) -> bool:
        return self.has_run and commands()[self.command.command].shows_logs


async def look_up(services: Services, origin: Origin, read: Button, may_see_logs: bool) -> LookUp:
    """With the asker's role, as any command is."""
    command = commands()[read.command]
    # The audit log too, which keeps the text of a refused `diagnose`.
    if command.role is not Role.MEMBER and not may_see_logs:
        return LookUp(read, "This model may not see logs.", has_run=False)
    try:
        result = await dispatch(
            services, command, read.arguments, replace(origin, wants_files=False)
        )
    except Problem as problem:
        return LookUp(read, redact(problem.message), has_run=False)
    return LookUp(read, redact(_in_words(result.to_message())), has_run=True)


def results_text(looks: Sequence[LookUp], characters: int) -> str:
    """Each gets an equal share. A log keeps its end, and anything else its start."""
    share = max(1, characters // max(1, len(looks)) - 80)

    def one(look: LookUp) -> str:
        kept = look.text[-share:] if look.command.command == "logs" else look.text[:share]
        outcome = "gave" if look.has_run else "could not run"
        cut = " (shortened)" * (len(look.text) > share)
        return f"`{look.command.label}` {outcome}{cut}:\n{kept}"

    return "\n\n".join(map(one, looks))


def what_ran(looks: Sequence[LookUp]) -> list[Part]:
    """With a button for each, so that the model's account can be checked."""
    ran = [look.command for look in looks if look.has_run]
    names = [piece for each in ran for piece in (", ", code(each.label))][1:]
    refusals: list[Text] = [
        ["Did not run ", code(look.command.label), f": {look.text}"]
        for look in looks
        if not look.has_run
    ]
    parts: list[Part] = [Note(["Ran ", *names, "."])] if ran else []
    return [*parts, *map(Note, refusals), *([Buttons(ran)] if ran else [])]


def offered(session: Session, fleet: Fleet, viewer: Viewer, offers: Sequence[Button]) -> list[Part]:
    """Each as the exact command on a button, or with the reason why it cannot be done."""
    parts: list[Part] = []
    for offer in offers:
        try:
            button, effect = _tied(session, fleet, offer)
        except Problem as problem:
            parts.append(Paragraph([code(offer.label), f" would not work: {problem.message}"]))
            parts += [part for part in problem.parts if isinstance(part, Buttons)]
            continue
        who = "" if viewer.may(button.command) else " Only an operator can run it."
        parts += [Paragraph([code(button.label), f"{effect}{who}"]), Buttons([button])]
    return parts


def _tied(session: Session, fleet: Fleet, offer: Button) -> tuple[Button, str]:
    """It names its backend or its operation, and does nothing once that has changed."""
    command = commands()[offer.command]
    if command.name == "cancel":
        return _for_its_operation(session, offer)
    fields = command.fields("slack")
    # To `audit` or `incidents` a backend is only a filter, and without one they show all.
    is_filter = command.runs_unasked and not command.needs_server
    if "backend" not in fields or is_filter:
        return replace(offer, label=_exactly(offer.command, offer.arguments)), ""
    ref = getattr(parsing.validate(command, offer.arguments, "slack"), "backend", None)
    backend = fleet.get(session, ref)
    arguments = dict(offer.arguments)
    first_word = arguments.pop("backend", None)
    if first_word and ref is None:  # In `extend 2h` and `objective 2s` it is the second argument.
        placed = [name for name, field in fields.items() if parsing.is_placed(field)]
        arguments[placed[1]] = first_word
    button = fitted(replace(offer, arguments=arguments), backend, fleet.core.settings)
    effect = f" {button.label}." if command.name in EXPLAINED else ""
    kept = {name: value for name, value in button.arguments.items() if name != "backend"}
    label = _exactly(command.name, {"backend": backend.name, **kept})
    return guarded(replace(button, label=label), backend), effect


def _for_its_operation(session: Session, offer: Button) -> tuple[Button, str]:
    """By the time of the tap, a backend's name could mean its next operation."""
    word = offer.arguments.get("operation")
    operation = ledger.cancellable(session, word and word.lower())
    button = ledger.cancel_button(operation.id, f"cancel {operation.id}")
    return button, f" Ends the {operation.kind} of {operation.backend_name}."


def _exactly(command: str, arguments: Mapping[str, Any]) -> str:
    """What the button does, which is not always what the model wrote: a `--yes` is left out."""
    return parsing.typed_form(command, arguments).partition(" ")[2]


def _in_words(message: Message) -> str:
    parts = (plain_part(part) for part in message.parts if not isinstance(part, Buttons))
    return "\n".join(filter(None, [plain(message.title), *parts]))
