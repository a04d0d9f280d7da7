"""The one path that every command, button, form and mention takes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from sqlalchemy.orm import Session

from alerts.incidents.incident import Incident
from core.columns import new_id
from core.database import OUTAGES
from core.errors import Problem, Refused, Transient, unexpected
from core.events import is_new
from core.messages import Buttons
from core.migrations import NewerSchema
from core.operations.tables import Operation
from core.origin import ApprovalNeeded, Confirmation, ConfirmationNeeded, Door, Origin
from core.redaction import redact
from core.results import Result
from core.units import now, rough_duration
from deploy.fleet import Fleet
from handlers.approvals import Approval
from handlers.buttons import button_for
from handlers.call import AnswerSink, Call, InputNeeded
from handlers.declaration import Command, Role
from handlers.parsing import CONFIRM, TYPED, validate, works_only_in
from handlers.services import Services
from handlers.staleness import SEEN, require_as_seen

# The commands whose names can end the sentence "Only operators can".
VERBS = {"deploy", "start", "stop", "restart", "update", "resize", "move", "approve", "deny"}

YES_HOLDS_FOR = timedelta(minutes=10)
CANNOT_SEE = "I cannot see: my database is not answering. That says nothing about your servers."


async def dispatch(
    services: Services,
    command: Command,
    arguments: Mapping[str, Any],
    origin: Origin,
    sink: AnswerSink | None = None,
    is_outsider: bool = False,
) -> Result:
    """Checks, runs and audits a command. Whatever goes wrong is raised as a Problem."""
    database, yes = services.core.database, arguments.get(CONFIRM)
    beside = (CONFIRM, SEEN) if origin.door == "slack" else (CONFIRM,)
    given = {name: value for name, value in arguments.items() if name not in beside}
    declared = {name: value for name, value in given.items() if name in command.fields("cli")}
    origin = replace(origin, confirmed=yes == TYPED or (yes is True and origin.door != "slack"))
    subject = partial(_subject, services.fleet, command, declared)
    call = Call(database, origin, command.name, declared, subject, sink or AnswerSink())
    try:
        await authorize(services, command, origin, is_outsider)
        checked = validate(command, given, origin.door)
        if yes and not origin.confirmed and origin.door == "slack":
            origin = replace(origin, confirmation=await database.write(lambda s: _redeem(s, yes)))
        call = replace(call, origin=origin, arguments=_storable(declared, checked))
        if origin.door == "slack" and SEEN in arguments:
            call = replace(call, decide=partial(require_as_seen, arguments[SEEN]))
        try:
            return await command.run(checked, call, services)
        except ApprovalNeeded as needed:
            return await services.approvals.request(call, needed)
    except InputNeeded:
        raise
    except ConfirmationNeeded as question:
        raise _with_way_to_confirm(question, origin.door, command, call.arguments) from None
    except OUTAGES as outage:
        raise not_confirmed() if command.changes else Transient(CANNOT_SEE) from outage
    except Exception as error:
        doing = f"{command.name} command"
        problem = error if isinstance(error, Problem) else unexpected(error, doing)
        if command.changes or isinstance(problem, Refused):
            outcome = "refused" if isinstance(problem, Refused) else "failed"
            with suppress(NewerSchema, *OUTAGES):
                await database.write(lambda session: call.record(session, outcome, problem.message))
        raise problem from None


def not_confirmed() -> Transient:
    return Transient("Not confirmed: the database is not answering. Try again.")


async def authorize(
    services: Services, command: Command, origin: Origin, is_outsider: bool = False
) -> None:
    if is_outsider:
        raise Refused("gemma-ops answers only people of its own workspace.")
    if origin.door not in command.doors:
        raise Refused(works_only_in(command))
    if origin.door == "mcp" and command.shows_logs and not services.settings.mcp.share_logs:
        raise Refused(
            f"The {command.name} command shows log text, which needs [mcp] share_logs = true."
        )
    action = command.name if command.name in VERBS else f"use the {command.name} command"
    if command.role is Role.OPERATOR:
        await services.access.require_operator(origin, action)
    elif command.role is Role.ON_CALL:
        await services.access.require_on_call(origin, action)


def _storable(given: Mapping[str, Any], checked: BaseModel) -> dict[str, Any]:
    """Text is kept as its argument's type left it, which for free text is with secrets hidden."""
    texts = {name: str(value) for name, value in checked if isinstance(value, str)}
    paths = [name for name, value in checked if isinstance(value, Path)]
    texts |= {name: redact(given[name]) for name in paths if isinstance(given[name], str)}
    return {name: texts.get(name, value) for name, value in given.items()}


def _subject(
    fleet: Fleet, command: Command, arguments: Mapping[str, Any], session: Session
) -> str | None:
    """The backend that a command is about, although it may have been refused or be mistyped."""

    def word(name: str) -> str:
        value = arguments.get(name)
        return value[:100].replace("\0", "").lower() if isinstance(value, str) else ""

    if word("request") and (approval := session.get(Approval, word("request"))):
        return approval.backend
    if word("operation") and (operation := session.get(Operation, word("operation"))):
        return operation.backend_name
    if word("incident") and (incident := session.get(Incident, word("incident"))):
        return incident.name
    names: tuple[str, ...] = ("backend", "on", "operation", "name", "server", "preset")
    fields = command.fields("cli")
    if "backend" in fields:
        names = ("backend",)  # The preset of a benchmark names no backend.
    if named := next(filter(None, map(word, names)), None):
        return named.partition("@")[0]
    backends = fleet.all(session) if fields.keys() & {"backend", "on", "operation"} else []
    return backends[0].name if len(backends) == 1 else None


def _with_way_to_confirm(
    question: ConfirmationNeeded, door: Door, command: Command, arguments: Mapping[str, Any]
) -> ConfirmationNeeded:
    if door != "slack":
        switch = "--yes" if door == "cli" else "yes=true"
        return question.reworded(f"{question.message} Repeat it with {switch}.", *question.parts)
    # A button's arguments stay in our database, so nobody can edit the ticket.
    ticket = {"id": new_id(), "shown": question.shown, "asked_at": now().isoformat()}
    verb = command.name.split()[-1]
    button = button_for(command, f"Yes, {verb}", {**arguments, CONFIRM: ticket})
    return question.reworded(
        question.message, *question.parts, Buttons([replace(button, style="danger")])
    )


def _redeem(session: Session, ticket: object) -> Confirmation:
    """Uses up what a Yes button carried. The first release's buttons carry only `true`."""
    if not isinstance(ticket, dict):
        return Confirmation("", "that Yes is from before an upgrade")
    lapse = ""
    if now() - datetime.fromisoformat(ticket["asked_at"]) > YES_HOLDS_FOR:
        lapse = f"a Yes holds for only {rough_duration(YES_HOLDS_FOR)}"
    elif not is_new(session, f"confirmation:{ticket['id']}"):
        lapse = "that Yes has been used already"
    return Confirmation(ticket["shown"], lapse)
