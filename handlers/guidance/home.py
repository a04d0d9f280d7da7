"""Home, for one person: what needs them now, then each backend, then the spend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from sqlalchemy.orm import Session

from alerts.incidents import store
from alerts.incidents.incident import Incident
from core.messages import (
    Button,
    Buttons,
    Facts,
    Note,
    Paragraph,
    Part,
    Text,
    Tone,
    bold,
    code,
    mention,
    plain,
    when,
)
from core.settings import Settings
from core.units import dollars, now, per_hour, rough_duration
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.money.commitment import still_to_come
from deploy.money.report import burn_rate
from deploy.money.spend import spent_this_month
from deploy.observer import Observation
from deploy.spec import State
from handlers.approvals import Approval, waiting_approvals
from handlers.guidance.backends import Glance, extension, glances, guarded
from handlers.guidance.viewer import ALL_COMMANDS, Viewer, form_button

ENDS_SOON = timedelta(hours=1)
# Of each kind of thing that needs someone.
MOST_NEEDS = 4


@dataclass(frozen=True)
class Tile:
    lines: Sequence[Text]
    buttons: Sequence[Button] = ()
    details: Sequence[Part] = ()


@dataclass(frozen=True)
class Home:
    needs: Sequence[Tile]
    shortcuts: Sequence[Button]
    # The worst first. The last button of each leads to all its actions.
    backends: Sequence[Tile]
    spend: Sequence[Part]


def shortcuts(viewer: Viewer) -> list[Button]:
    return viewer.allowed(
        [
            replace(form_button("Deploy…", "deploy"), style="primary"),
            form_button("Deploy for production…", "deploy", production=True),
            form_button("Ask the model…", "ask"),
            ALL_COMMANDS,
        ]
    )


def read_home(
    session: Session, fleet: Fleet, viewer: Viewer, looks: Mapping[str, Observation]
) -> Home:
    """Asks nothing of Google. `looks` are fresh ones, by server id, where there are any."""
    settings, backends = fleet.core.settings, fleet.all(session)
    needs = [
        *_approvals(waiting_approvals(session), viewer, settings),
        *_incidents(store.all_open(session), {b.id: b for b in backends}, viewer),
        *_leases(backends, viewer, settings),
    ]
    tiles = [
        Tile(
            each.lines(),
            [
                *each.likely_steps(viewer, settings),
                Button("More…", "menu", {"backend": each.backend.ref}),
            ],
        )
        for each in sorted(glances(session, backends, looks), key=_least_pressing)
    ]
    spend = [*spend_parts(session, backends, settings), Buttons([Button("Cost in detail", "cost")])]
    return Home(needs, shortcuts(viewer), tiles, spend)


def _least_pressing(one: Glance) -> tuple[bool, ...]:
    return not one.is_in_trouble, one.state is State.STOPPED, not one.backend.protected


def _approvals(waiting: Sequence[Approval], viewer: Viewer, settings: Settings) -> list[Tile]:
    def tile(approval: Approval) -> Tile:
        asker, request = approval.origin.actor, {"request": approval.id}
        approve = Button("Approve", "approve", request, "danger")
        needs_another = settings.access.two_person and asker == viewer.user
        buttons = [*([] if needs_another else [approve]), Button("Deny", "deny", request)]
        lines: list[Text] = [
            [f"{Tone.ASKING} ", bold(plain(approval.question.title))],
            [mention(asker), " asked for ", code(approval.typed)],
            ["Waits for on-call until ", when(approval.expires_at)],
        ]
        # Nobody should approve what they have not seen.
        shown = [part for part in approval.question.parts if not isinstance(part, Buttons)]
        return Tile(lines, viewer.allowed(buttons), shown if viewer.may("approve") else [])

    mine = [each for each in waiting if viewer.may("approve") or each.origin.actor == viewer.user]
    rest = viewer.allowed([form_button("Approve…", "approve"), form_button("Deny…", "deny")])
    return _first_few(list(map(tile, mine)), "requests", rest)


def _incidents(
    incidents: Sequence[Incident], backends: Mapping[str, Backend], viewer: Viewer
) -> list[Tile]:
    def tile(incident: Incident) -> Tile:
        which, taken = {"incident": incident.id}, incident.acknowledged
        backend = backends.get(incident.backend_id or "")
        fixes = [guarded(fix, backend) for fix in incident.fixes] if backend else []
        buttons = [
            *([] if taken else [Button("Acknowledge", "acknowledge", which, "primary")]),
            *([] if incident.fixing else fixes),
            Button("Logs", "logs", which),
            Button("Resolve", "resolve", which),
        ]
        sign = Tone.ALARM if incident.severe else Tone.WARNING
        age = f"Open for {rough_duration(now() - incident.opened_at)}"
        lines: list[Text] = [
            [f"{sign} ", bold(incident.name), f" {incident.title}"],
            [age, " · ", mention(taken.by), " is on it"] if taken and taken.by else age,
        ]
        return Tile(lines, viewer.allowed(buttons))

    ranked = sorted(incidents, key=lambda i: (not i.severe, not i.backend_id, bool(i.acknowledged)))
    return _first_few(list(map(tile, ranked)), "incidents", [Button("Incidents", "incidents")])


def _leases(backends: Sequence[Backend], viewer: Viewer, settings: Settings) -> list[Tile]:
    soon = now() + max(ENDS_SOON, settings.money.warning)
    ending = [(end, b) for b in backends if (end := b.ends_at) and end <= soon]
    tiles = []
    for end, backend in sorted(ending, key=lambda pair: pair[0]) if viewer.may("extend") else []:
        fate = f" will be {backend.platform.lease_ending} in {rough_duration(end - now())}"
        news: Text = ["⏰ ", bold(backend.name), fate if end > now() else " is past its lease"]
        buttons = [guarded(button, backend) for button in extension(backend, settings)]
        more = Button("More…", "menu", {"backend": backend.ref})
        tiles.append(Tile([news, ["Deployed by ", mention(backend.owner)]], [*buttons, more]))
    return _first_few(tiles, "leases about to end", [form_button("Extend…", "extend")])


def _first_few(tiles: list[Tile], things: str, to_the_rest: Sequence[Button]) -> list[Tile]:
    if len(tiles) <= MOST_NEEDS + 1:
        return tiles
    return [
        *tiles[:MOST_NEEDS],
        Tile([f"And {len(tiles) - MOST_NEEDS} more {things}"], to_the_rest),
    ]


def spend_parts(session: Session, backends: Sequence[Backend], settings: Settings) -> list[Part]:
    money, spent = settings.money, spent_this_month(session)
    expected = spent + still_to_come(session, settings)
    burn = burn_rate(session, [each for each in backends if each.known_spec]).in_words("/h")
    limit, budget = money.max_usd_per_hour, money.monthly_budget
    facts = {
        "This month": spent.in_words() + ("" if budget is None else f" of {dollars(budget)}"),
        "By month's end": expected.in_words(),
        "Now": burn + ("" if limit is None else f" of {per_hour(limit)}"),
    }
    parts: list[Part] = [Facts(facts)]
    if budget is not None and expected.known > budget:
        fate = "is spent" if spent.known > budget else "will be passed"
        parts.append(Paragraph(f"{Tone.WARNING} This month's budget {fate}."))
    note = "Estimated from list prices." + (" No budget is set." if budget is None else "")
    return [*parts, Note(note)]
