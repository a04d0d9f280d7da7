"""An operator's words about an incident: shown in its thread, and kept for the next one like it."""

from sqlalchemy.orm import Session

from alerts.advice.precedents import command_in
from alerts.advice.proposals import CommandReader
from alerts.cards.advice import as_written
from alerts.cards.threads import Threads
from alerts.incidents.experience import IncidentNote
from alerts.incidents.incident import Incident
from alerts.text import storable
from core.columns import new_id
from core.errors import UsageError
from core.messages import Message, Note, mention
from core.redaction import redact
from core.units import now
from deploy.fleet import Fleet

LONGEST_NOTE = 1000


class Notes:
    def __init__(self, fleet: Fleet, threads: Threads, read_command: CommandReader) -> None:
        self._fleet = fleet
        self._threads = threads
        self._read_command = read_command

    def add(
        self, session: Session, incident: Incident, by: str, text: str, is_fix: bool
    ) -> IncidentNote:
        """The caller holds the incident's lock."""
        if not 0 < len(text.strip()) <= LONGEST_NOTE:
            raise UsageError(f"A note has 1 to {LONGEST_NOTE:,} characters.")
        text = redact(storable(text)).strip()
        backends = [backend.name for backend in self._fleet.all(session)]
        note = IncidentNote(
            id=new_id(),
            incident_id=incident.id,
            at=now(),
            by=by,
            text=text,
            is_fix=is_fix,
            command=command_in(text, self._read_command, incident.name, backends),
        )
        session.add(note)
        parts = [*as_written("", text), Note(["From ", mention(by)])]
        reply = Message("What fixed it" if is_fix else "Note", parts)
        self._threads.reply(session, incident, f"note:{note.id}", reply)
        return note
