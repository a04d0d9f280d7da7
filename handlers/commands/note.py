from typing import Annotated

from pydantic import Field
from sqlalchemy.orm import Session

from alerts.advice.notes import Notes
from alerts.incidents import store
from core.messages import Message, Note, code
from core.results import Result
from handlers.call import Call, InputNeeded
from handlers.declaration import Args, Form, Lowered, Redacted, Role, command


class NoteArgs(Args):
    incident: Annotated[Lowered, Form.POSITIONAL] = Field(description="The incident's id")
    fixed: bool = Field(False, description="It says what fixed the incident")
    text: Annotated[Redacted | None, Form.REST] = Field(None, description="Words, or a command")


class Noted(Result):
    incident: str
    backend: str
    text: str

    def to_message(self) -> Message:
        return Message("Noted. The next incident like this one will lead with it.")


@command(
    "note",
    role=Role.OPERATOR,
    changes=True,
    listed=False,
    uses=lambda s: (s.incidents.notes,),
)
async def note(args: NoteArgs, call: Call, notes: Notes) -> Noted:
    """Add a note to an incident, for its thread and for the next one like it."""
    incident = await call.read(lambda session: store.find(session, args.incident))
    if args.text is None:
        raise InputNeeded(
            f"The next incident like this one on {incident.name} will lead with your words.",
            Note(["A command, such as ", code("restart"), ", becomes a button then."]),
            argument="text",
            label="What fixed it?" if args.fixed else "Note",
            submit="Save",
        )
    return await add_note(call, notes, incident.id, args.text, args.fixed)


async def add_note(
    call: Call, notes: Notes, incident_id: str, text: str, is_fix: bool = False
) -> Noted:
    def add(session: Session) -> Noted:
        incident = store.locked(session, incident_id)
        added = notes.add(session, incident, call.origin.actor, text, is_fix)
        return Noted(incident=incident.id, backend=incident.name, text=added.text)

    return await call.commit(add)
