"""Advice in words, the same in an incident's thread and on demand."""

from collections.abc import Sequence

from pydantic import BaseModel, computed_field

from alerts.text import bare, clipped
from core.messages import Bullets, Button, Buttons, Note, Paragraph, Part, Preformatted

# Of a diagnosis's evidence. Everyone in its channel reads them.
QUOTED_LINES = 2


class Analysis(BaseModel):
    """What is left of a model's answer once code has checked it."""

    model: str
    backend: str
    summary: str | None = None
    # Only where the rules name none.
    cause: str | None = None
    quote: str | None = None
    steps: tuple[str, ...] = ()
    buttons: tuple[Button, ...] = ()
    # Ours, on what a button would cost callers.
    caution: str | None = None
    dropped: tuple[str, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def next_step(self) -> str | None:
        return next(iter(self.steps), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def action(self) -> Button | None:
        return next(iter(self.buttons), None)

    @property
    def is_empty(self) -> bool:
        return not (self.summary or self.quote or self.steps or self.buttons)

    def parts(self) -> list[Part]:
        parts: list[Part] = [Paragraph(self.summary)] if self.summary else []
        if self.cause:
            parts.append(Paragraph(f"Its guess at the cause: {self.cause.replace('_', ' ')}"))
        if self.steps:
            parts.append(Bullets(self.steps, "number"))
        if self.buttons:
            parts += [Buttons(self.buttons), *([Note(self.caution)] if self.caution else [])]
        if self.quote:
            parts.append(Preformatted(self.quote))
        if self.is_empty:
            parts.append(Paragraph("Nothing in its answer passed the checks."))
        return [*parts, Note(f"From {self.model} on {self.backend}. {caveat(self.dropped)}")]


def caveat(dropped: Sequence[str]) -> str:
    return "It may be wrong." + (f" Dropped: {'; '.join(dropped)}." if dropped else "")


def rules_parts(
    explanation: str,
    evidence: Sequence[str],
    steps: Sequence[str],
    fixes: Sequence[Button],
    runbook: Sequence[Part] = (),
) -> list[Part]:
    """For a phone: the cause, what to do, and then the strongest of the evidence."""
    quotes = "\n".join(clipped(bare(line), 400) for line in evidence[:QUOTED_LINES])
    return [
        Paragraph(explanation),
        *([Buttons(fixes)] if fixes else []),
        Bullets(steps, "number"),
        *runbook,
        *([Preformatted(quotes)] if quotes else []),
    ]
