"""Each application's requests, and its share of the bill."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from core.messages import Bullets, Note, Paragraph, Part, Text, bold, when
from core.units import counted
from deploy.gateway.tables import Gateway
from deploy.gateway.usage import Counted, RequestCount
from deploy.money.spend import Amount, Charge, Share, total

MOST_LINES = 10
BASIS = (
    "A backend's cost is shared by the time that it spent on each application's requests, "
    "and the gateway's by their number."
)


class Application(Share):
    usd: float | None = 0
    known_usd: float = 0
    requests: int = 0
    errors: int = 0
    # Of the period's whole bill, from 0 to 1.
    share: float = 0

    def in_words(self) -> str:
        use = f"{counted(self.requests, 'request')}, {counted(self.errors, 'error')}"
        return f"{use}, {self.amount.in_words()} ({self.share:.0%} of the bill)"


def applications(use: Counted, found: Sequence[Charge]) -> list[Application]:
    """Dearest first. What no application used stays on nobody's bill."""
    tallies: dict[str, RequestCount] = defaultdict(RequestCount)
    weights: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (_, app, backend), tally in use.tallies.items():
        if app:
            tallies[app] += tally
            weights[backend][app] += tally.seconds
            weights[Gateway.name][app] += tally.requests
    costs: dict[str, Amount] = defaultdict(Amount)
    for charge in found:
        for app, part in _parts_of(weights[charge.backend.name]).items():
            costs[app] += Amount(charge.amount.known * part, charge.amount.has_unknown)
    bill = total(charge.amount for charge in found).known
    return [
        Application.of(
            app,
            costs[app],
            requests=tallies[app].requests,
            errors=tallies[app].errors,
            share=round(costs[app].known / bill, 4) if bill else 0,
        )
        for app in sorted(tallies, key=lambda app: (-costs[app].known, app))
    ]


def listing(ranked: Sequence[Application], use: Counted) -> list[Part]:
    lines: list[Text] = [f"{app.name}  {app.in_words()}" for app in ranked[:MOST_LINES]]
    if rest := ranked[MOST_LINES:]:
        lines.append(f"{len(rest)} more: see keys")
    shown: list[Part] = [Paragraph(bold("By application")), Bullets(lines), Note(BASIS)]
    return [*(shown if lines else []), *staleness(use)]


def staleness(use: Counted) -> list[Part]:
    return (
        [Note(["Requests after ", when(use.as_of), " are not counted yet."])] if use.as_of else []
    )


def _parts_of(weights: Mapping[str, float]) -> dict[str, float]:
    whole = sum(weights.values())
    return {app: weight / whole for app, weight in weights.items() if weight}
