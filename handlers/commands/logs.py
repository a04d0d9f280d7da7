import asyncio
from collections.abc import Iterable
from datetime import timedelta
from functools import partial

from pydantic import Field

from alerts.advice.diagnosis import failure_began, surroundings
from alerts.incidents import store
from alerts.incidents.backends import log_filter_of
from alerts.intake.parsing import entry_text, subject_of_entry
from alerts.text import bare, clipped, safe_text
from core.errors import Problem, UsageError
from core.messages import Message, Note, Paragraph, Part, Preformatted, link
from core.results import Result
from core.units import Duration, counted, now
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.google import Google, labels
from deploy.google.clients import Json
from deploy.log_source import log_project
from handlers.call import Call
from handlers.declaration import Args, Lowered, OptionalBackendRef, Role, command

# Slack would cut a longer message at its end, where the newest lines are.
SLACK_CHARACTERS = 7000
SLACK_LINE = 500


class LogsArgs(Args):
    backend: OptionalBackendRef = None
    filter: str | None = Field(None, max_length=10_000, description="A Cloud Logging filter")
    incident: Lowered | None = Field(None, description="The lines of this incident")
    since: Duration = Field(timedelta(hours=1), description="How far back to look")
    lines: int = Field(40, ge=1, le=1000, description="How many of the newest lines")


class LogLines(Result):
    source: str
    lines: list[str]
    url: str | None
    remark: str | None = None
    is_for_slack: bool = Field(False, exclude=True)

    def to_message(self) -> Message:
        parts: list[Part] = [Note(self.remark)] if self.remark else []
        parts += [Note([link("Open in Logs Explorer", self.url)])] if self.url else []
        if not self.lines:
            caution = Paragraph("That does not mean that it is well: a hung server logs nothing.")
            return Message(f"No log lines for {self.source} in that period", [caution, *parts])
        shown = self._fitting_slack() if self.is_for_slack else self.lines
        title = f"The last {counted(len(shown), 'line')} of {self.source}"
        return Message(title, [Preformatted("\n".join(shown)), *parts])

    def _fitting_slack(self) -> list[str]:
        shown = [clipped(bare(line), SLACK_LINE) for line in self.lines]
        while sum(map(len, shown)) + len(shown) > SLACK_CHARACTERS:
            del shown[0]
        return shown


@command(
    "logs",
    role=Role.OPERATOR,
    shows_logs=True,
    uses=lambda s: (s.fleet,),
    runs_unasked=True,
    examples=["logs l4", "logs l4 --since 6h --lines 100", 'logs --filter "severity>=ERROR"'],
)
async def logs(args: LogsArgs, call: Call, fleet: Fleet) -> LogLines:
    """Show the newest log lines, with secrets hidden."""
    if args.incident and (args.backend or args.filter):
        raise UsageError("Give --incident alone, without a backend or --filter.")
    if args.incident:
        found = await _incident_logs(call, fleet, args.incident, args.lines)
    else:
        is_of_backend = args.backend or not args.filter
        backend = await fleet.find(args.backend) if is_of_backend else None
        found = await read_logs(
            fleet.google, backend, args.filter, args.since, args.lines, names_servers=True
        )
    newest = found.lines[-args.lines :]
    return found.model_copy(update={"lines": newest, "is_for_slack": call.origin.door == "slack"})


async def read_logs(
    google: Google,
    backend: Backend | None,
    log_filter: str | None,
    period: timedelta,
    limit: int,
    names_servers: bool = False,
) -> LogLines:
    """With both a backend and a filter, the entries that match both."""
    filters = [log_filter] if log_filter else []
    if backend:
        if not (own := log_filter_of(backend, google.settings)):
            raise Problem(
                f"{backend.name} is external, and I do not know where its logs are. "
                f"Set log_filter under [backends.{backend.name}], or paste them after diagnose."
            )
        filters.append(own)
    # On lines of their own, because a filter may end in a comment.
    combined = " AND ".join(f"(\n{each}\n)" for each in filters)
    project = log_project(backend)
    entries = await google.logs.read(combined, now() - period, limit, project=project)
    texts = map(entry_text, entries)
    if names_servers and backend and len(backend.servers) > 1:
        texts = map(partial(_with_its_server, backend), entries)
    return LogLines(
        source=backend.name if backend else "the filter",
        lines=await asyncio.to_thread(_split, texts),
        url=google.logs.explorer_link(combined, project=project),
        remark=f"Only the newest {limit:,} entries were read." if len(entries) >= limit else None,
    )


async def _incident_logs(call: Call, fleet: Fleet, incident_id: str, limit: int) -> LogLines:
    incident = await call.read(lambda session: store.find(session, incident_id))
    began, stored = await call.read(
        lambda session: (failure_began(session, incident), store.stored_lines(session, incident))
    )
    project = await call.read(lambda s: log_project(fleet.by_id(s, incident.backend_id)))
    around = await surroundings(
        fleet.google, incident, project, began, incident.resolved_at or now()
    )
    texts = store.in_order(around.lines, stored)[-limit:]
    lines = await asyncio.to_thread(_split, map(safe_text, texts))
    if around.obstacle:
        unread = f"The log of {incident.name} could not be read: {around.obstacle}"
        if not lines:
            raise Problem(unread)
        remark = f"Only the entries that raised the alert. {unread}"
        return LogLines(source=incident.name, lines=lines, url=None, remark=remark)
    url = fleet.google.logs.explorer_link(str(incident.log_filter), incident.first_seen, project)
    return LogLines(source=incident.name, lines=lines, url=url)


def _with_its_server(backend: Backend, entry: Json) -> str:
    """By the end of the name that `status` shows, which is all that differs."""
    subject, text = subject_of_entry(entry), entry_text(entry)
    generation = subject.labels.get(labels.GENERATION, "")
    for server in backend.made:
        if server.id in generation or subject.name.startswith(server.resource.name):
            mark = server.resource.name.rpartition("-")[2]
            return "\n".join(f"[{mark}] {line}" for line in text.split("\n") if line)
    return text


def _split(texts: Iterable[str]) -> list[str]:
    return [line for text in texts for line in text.split("\n") if line]
