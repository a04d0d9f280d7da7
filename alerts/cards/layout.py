"""An incident's card and the replies under it, drawn from its row."""

from collections import defaultdict

from alerts.cards.advice import add_a_note, besides, last_time, runbook, verdicts, what_fixed_it
from alerts.cards.wording import Analysis, rules_parts
from alerts.incidents.experience import Advice
from alerts.incidents.incident import Act, Incident, StormMember
from alerts.text import bare, clipped, safe_text
from core.messages import (
    Bullets,
    Button,
    Buttons,
    Message,
    Note,
    Paragraph,
    Part,
    Preformatted,
    Span,
    Tone,
    bold,
    code,
    link,
    mention,
    mentions,
    when,
)
from core.units import now, rough_duration
from deploy.conditions import Condition, Symptom
from diagnosis import UNKNOWN, Finding

Line = list[str | Span]
MOST_TITLES = 3


def card(incident: Incident, logs_url: str | None, paged: tuple[str, ...]) -> Message:
    title = f"{incident.name}: {incident.title}"
    small_print = Note(_small_print(incident, logs_url))
    logs = Button("Logs", "logs", {"incident": incident.id})
    if incident.resolution:
        state = Paragraph(_resolution(incident, incident.resolution))
        return Message(f"Resolved · {title}", [state, small_print, Buttons([logs])], Tone.GOOD)
    parts: list[Part] = [Paragraph(_state(incident, paged))]
    if incident.trouble:
        parts.append(Paragraph(incident.trouble.detail))
    if incident.differences:
        parts += [Paragraph(bold("What changed")), Bullets(incident.differences)]
    if incident.services:
        parts.append(_services(list(incident.services.values())))
    if incident.headline:
        parts.append(Preformatted(clipped(bare(incident.headline), 120)))
    if incident.fixes and not incident.fixing:
        parts.append(Buttons(incident.fixes[: 1 if incident.finding else 2]))
    parts += [Buttons(_responses(incident)), Buttons(_tools(incident, logs)), small_print]
    return Message(title, parts, Tone.ALARM if incident.severe else Tone.WARNING)


def diagnosis(
    incident: Incident,
    finding: Finding,
    paged: tuple[str, ...],
    is_current: bool,
    advice: Advice | None,
) -> Message:
    known = [cause for cause in incident.reported if cause != UNKNOWN]
    lead = "Cause" if known[:1] == [finding.cause] else "New cause"
    title = finding.title if finding.cause == UNKNOWN else f"{lead}: {finding.title}"
    fixes = incident.fixes if is_current and incident.is_open else ()
    source: Line = ["From the rules: ", code(finding.cause)]
    if is_current and incident.analysis_note:
        source.append(f" · {incident.analysis_note}")
    lead_in: list[Part] = [Paragraph([*mentions(paged), " This is severe."])] if paged else []
    section, judge = [], []
    if advice:
        lead_in += last_time(advice.precedent, can_act=is_current and incident.is_open)
        fixes = besides(advice.precedent, fixes)
        section, judge = runbook(advice.runbook, advice.id), [verdicts(advice.id, incident.id)]
    parts = rules_parts(finding.explanation, finding.evidence, finding.steps, fixes, section)
    return Message(title, [*lead_in, *parts, Note(source), *judge])


def recalled(advice: Advice, incident: Incident) -> Message:
    note = Buttons([add_a_note(incident.id)])
    parts = [*last_time(advice.precedent), *runbook(advice.runbook, advice.id), note]
    return Message("From your team", parts)


def analysis(checked: Analysis, advice: Advice, is_current: bool) -> Message:
    shown = checked if is_current else checked.model_copy(update={"buttons": ()})
    judge = [] if checked.is_empty else [verdicts(advice.id)]
    return Message("The model's analysis", [*shown.parts(), *judge])


def page(incident: Incident, on_call: tuple[str, ...]) -> Message:
    waited = rough_duration(now() - incident.opened_at)
    news = incident.trouble.detail if incident.trouble else "This is severe."
    why = f"Nobody has acknowledged it in {waited}." if incident.reminders else news
    parts: list[Part] = [
        Paragraph([*mentions(on_call), f" {why}"]),
        Buttons(_responses(incident)[:1]),
    ]
    return Message(f"{incident.name}: {incident.title}", parts, Tone.ALARM)


def resolved(incident: Incident, resolution: Act) -> Message:
    lasted = rough_duration(resolution.at - incident.first_seen)
    how = Paragraph([resolution.what, *_by(resolution.by), "."])
    return Message(f"Resolved after {lasted}", [how, what_fixed_it(incident.id)], Tone.GOOD)


def resolved_too_soon(resolution: Act) -> Message:
    how = Paragraph([resolution.what, *_by(resolution.by), ", but it had not recovered."])
    return Message("Reopened", [how], Tone.WARNING)


def for_the_owner(incident: Incident) -> Message:
    detail = incident.trouble.detail if incident.trouble else ""
    told = Paragraph([mention(incident.owner or ""), f" {detail}"])
    return Message(f"{incident.name}: {incident.title}", [told], Tone.WARNING)


def failed_fix(kind: str, reason: str) -> Message:
    title = f"The {kind} did not fix it"
    return Message(title, [Paragraph(safe_text(reason))] if reason else [], Tone.WARNING)


def benchmark_overload(backend: str, on_call: tuple[str, ...]) -> Message:
    """`on_call` is for a protected backend, which has other users."""
    parts: list[Part] = [Note("A sweep is meant to find the limit, so no incident was opened.")]
    if on_call:
        warning = f" {backend} is protected: its users are affected."
        parts.insert(0, Paragraph([*mentions(on_call), warning]))
    return Message(f"{backend} is overloaded by this benchmark", parts, Tone.WARNING)


def _state(incident: Incident, paged: tuple[str, ...]) -> Line:
    if fixing := incident.fixing:
        return [bold("Being fixed"), f": {fixing.what}", *_by(fixing.by)]
    if incident.silenced_until and incident.is_silenced(now()):
        until = when(incident.silenced_until)
        return [bold("Silenced"), *_by(incident.silenced_by), " until ", until]
    if seen := incident.acknowledged:
        return [bold("Acknowledged"), *_by(seen.by), ", ", when(seen.at)]
    told: Line = [" · ", *mentions(paged)] if paged else []
    if incident.owner and incident.condition is Condition.DEGRADED and not incident.severe:
        told = [" · Owner: ", mention(incident.owner)]
    return [bold("Open"), ", not acknowledged", *told]


def _services(members: list[StormMember]) -> Part:
    """By what is wrong, and short, so that the card's buttons stay on a phone's screen."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for member in sorted(members, key=lambda member: not member.severe):
        groups[member.title].append(member.name)
    shown = list(groups.items())[:MOST_TITLES]
    if rest := [name for names in list(groups.values())[MOST_TITLES:] for name in names]:
        shown.append(("Something else", rest))
    return Bullets(
        [
            [bold(f"{title} ({len(names):,})"), f" {clipped(', '.join(names), 100)}"]
            for title, names in shown
        ]
    )


def _resolution(incident: Incident, resolution: Act) -> Line:
    lasted = rough_duration(resolution.at - incident.first_seen)
    return [resolution.what, *_by(resolution.by), f", after {lasted}."]


def _small_print(incident: Incident, logs_url: str | None) -> Line:
    entries = f"{incident.count:,} {'entry' if incident.count == 1 else 'entries'}"
    line: Line = [entries if incident.count else "No error logged"]
    line += [" · first ", when(incident.first_seen), " · last ", when(incident.last_seen), "\n"]
    if change := incident.last_change:
        line += [f"Last change: {change.what}", *_by(change.by), ", ", when(change.at), "\n"]
    for label, url in (("Logs Explorer", logs_url), ("Monitoring", incident.monitoring_url)):
        line += [link(label, url), " · "] if url else []
    return [*line, "incident ", code(incident.id)]


def _responses(incident: Incident) -> list[Button]:
    this = {"incident": incident.id}
    return [
        *([] if incident.acknowledged else [Button("Acknowledge", "acknowledge", this)]),
        *([] if incident.is_silenced(now()) else [Button("Silence", "silence", this)]),
        Button("Resolve", "resolve", this),
    ]


def _tools(incident: Incident, logs: Button) -> list[Button]:
    """A thread allows no slash commands."""
    backend = {"backend": incident.backend_ref}
    check = [Button("Check", "check", backend)] if incident.backend_ref else []
    if incident.condition is Condition.DEGRADED and incident.backend_ref:
        # A restart would drop every request, and the load would be back with it.
        return [*check, logs, Button("Metrics", "metrics", backend)]
    symptom = incident.trouble and incident.trouble.symptom
    is_running = symptom not in (Symptom.STOPPED, Symptom.PREEMPTED, Symptom.DELETED)
    can_restart = "@" in (incident.backend_ref or "") and is_running and not incident.fixing
    return [*check, logs, *([Button("Restart", "restart", backend)] if can_restart else [])]


def _by(actor: str | None) -> Line:
    return [" by ", mention(actor)] if actor else []
