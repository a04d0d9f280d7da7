"""The team's own part of the advice, and the buttons that add to it. Also for `diagnose`."""

import re
from collections.abc import Sequence

from alerts.incidents.experience import Precedent, RunbookSection
from alerts.text import clipped
from core.messages import Button, Buttons, Note, Paragraph, Part, Preformatted, bold
from core.units import now

# These change no server, so they stay when a reply's fixes are withdrawn.
LASTING_COMMANDS = ("verdict", "note", "runbook")
RUNBOOK_CHARACTERS = 900
# What Slack would read as emphasis, code, a quotation or an emoji.
_LOOKS_LIKE_MARKUP = re.compile(r"[*~`]|(?<![^\W_])_|^>|:[a-z_+-]+\d*:", re.MULTILINE)
_FENCE_LINE = re.compile(r"^ *```+\w* *(\n|$)", re.MULTILINE)


def last_time(precedent: Precedent | None, can_act: bool = True) -> list[Part]:
    if precedent is None:
        return []
    at = precedent.at
    day = f"{at.day} {at:%B}" + (f" {at.year}" if at.year != now().year else "")
    what = precedent.what + (f" (on {precedent.elsewhere})" if precedent.elsewhere else "")
    button = [Buttons([precedent.command])] if precedent.command and can_act else []
    caution = [Note(precedent.caution)] if precedent.caution and button else []
    return [*as_written(f"Last time, on {day}: ", what), *button, *caution]


def besides(precedent: Precedent | None, fixes: Sequence[Button]) -> tuple[Button, ...]:
    """Those that last time's button does not offer already."""
    offered = precedent and precedent.command and precedent.command.label
    return tuple(fix for fix in fixes if fix.label != offered)


def as_written(lead: str, text: str) -> list[Part]:
    """Only a code block keeps Slack from taking `rm *.log *.tmp` for bold."""
    if _LOOKS_LIKE_MARKUP.search(text):
        return [Paragraph(lead.rstrip()), Preformatted(text)]
    return [Paragraph(lead + text)]


def runbook(section: RunbookSection | None, advice: str | None = None) -> list[Part]:
    """With the id of its advice, a long section is cut short and offers the rest."""
    if section is None:
        return []
    whole = _FENCE_LINE.sub("", section.text).strip()  # It is all shown as one block.
    text = clipped(whole, RUNBOOK_CHARACTERS) if advice else whole
    heading = Paragraph([bold("Runbook"), f" {section.file}: {clipped(section.heading, 150)}"])
    rest = Buttons([Button("The whole section", "runbook", {"advice": advice})])
    return [heading, Preformatted(text), *([rest] if text != whole else [])]


def verdicts(advice: str, incident: str | None = None) -> Buttons:
    judge = [
        Button(word.capitalize(), "verdict", {"advice": advice, "verdict": word})
        for word in ("right", "wrong")
    ]
    return Buttons([*judge, add_a_note(incident)] if incident else judge)


def add_a_note(incident: str) -> Button:
    return Button("Add a note", "note", {"incident": incident})


def what_fixed_it(incident: str) -> Buttons:
    return Buttons([Button("What fixed it?", "note", {"incident": incident, "fixed": True})])
