"""What `cost` shows."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from core.errors import BadArgument, suggestion
from core.messages import (
    Bullets,
    Button,
    Buttons,
    Facts,
    Message,
    Note,
    Paragraph,
    Part,
    Text,
    Tone,
    bold,
)
from core.results import Result
from core.settings import Settings
from core.units import dollars, now, per_hour
from deploy.backend import Backend
from deploy.fleet import Fleet, managed_backends, orphans
from deploy.gateway import usage
from deploy.gateway.tables import Gateway, live_gateway
from deploy.gateway.usage import Counted
from deploy.money import applications, others
from deploy.money.applications import Application
from deploy.money.commitment import still_to_come
from deploy.money.files import cost_files
from deploy.money.meter import read_meters
from deploy.money.period import Period
from deploy.money.spend import Amount, Charge, Share, charges, grouped, month_of, total
from deploy.money.unit_cost import Served, UnitCost
from deploy.planning.prices import PRICES_DATED, source_in_words
from deploy.planning.unmanaged import Unmanaged, UnmanagedMachine, find_unmanaged
from deploy.spec import Kind, State

MOST_LINES = 10


class OwnerShare(Share):
    # `name` is their id.
    full_name: str


class BackendShare(UnitCost, Share):
    team: str | None

    def use_in_words(self) -> str:
        return "" if self.name == Gateway.name else f" · {self.in_brief()}"


class Cost(UnitCost, Result):
    period: str
    first_day: date
    last_day: date
    team: str | None
    is_estimate: bool = True
    # Of the table that stands in where the Cloud Billing Catalog has no price.
    prices_dated: str = PRICES_DATED
    prices_from: str
    # With every Cloud Run instance awake.
    usd_per_hour: float | None
    today_usd: float | None
    usd: float | None
    known_usd: float
    forecast_usd: float | None
    backends: list[BackendShare]
    owners: list[OwnerShare]
    teams: list[Share]
    applications: list[Application]
    # Services whose latest billable time could not be read.
    unread: list[str]
    # In no figure above; and why a platform's could not be listed.
    unmanaged: list[UnmanagedMachine]
    unmanaged_unread: dict[Kind, str]
    card: Message = Field(exclude=True)

    def to_message(self) -> Message:
        return self.card


@dataclass(frozen=True)
class Spending:
    """What the database holds of a period and of today, for one team or for all."""

    found: list[Charge]
    today: Amount
    live: list[Backend]
    burn: Amount
    to_come: Amount
    served: Served

    @classmethod
    def read(
        cls, session: Session, settings: Settings, period: Period, team: str | None
    ) -> "Spending":
        if team:
            _require_team(session, team)
        today, found = now().date(), charges(session, period.start, period.end)
        is_recent = period.first <= today <= period.last
        recent = found if is_recent else charges(session, *month_of(today))
        live = [backend for backend in managed_backends(session) if team in (None, backend.team)]
        return cls(
            found=[charge for charge in found if team in (None, charge.team)],
            today=total(c.amount for c in recent if c.day == today and team in (None, c.team)),
            live=live,
            burn=burn_rate(session, live, team),
            to_come=still_to_come(session, settings, team),
            served=Served.during(session, period),
        )


def burn_rate(session: Session, live: Sequence[Backend], team: str | None = None) -> Amount:
    """Of these managed backends, and for everyone also of what belongs to no team."""
    rates = [server.usd_per_hour for backend in live for server in backend.servers]
    if team is None:
        rates += [server.usd_per_hour for server in orphans(session) if server.backend_id]
        rates += [gateway.usd_per_hour] if (gateway := live_gateway(session)) else []
    return total(map(Amount.of, rates))


async def cost(fleet: Fleet, period: Period, team: str | None, with_files: bool) -> Cost:
    settings = fleet.core.settings
    unread = await read_meters(fleet) if fleet.google.configured else []
    spending = await fleet.core.database.read(lambda s: Spending.read(s, settings, period, team))
    found, spent = spending.found, total(charge.amount for charge in spending.found)
    # The gateway's callers belong to no team, and nor do others' machines.
    unmanaged = Unmanaged() if team else await find_unmanaged(fleet.google)
    use = Counted() if team else await usage.between(fleet, period.start, period.end)
    by_application = applications.applications(use, found)
    backends = _by_backend(spending)
    by_owner = grouped(found, lambda charge: charge.backend.owner)
    by_team = grouped([charge for charge in found if charge.team], lambda c: c.team or "")
    names = await _names_of(fleet, list(by_owner))
    is_this_month = (period.start, period.end) == month_of(now().date())
    expected = spent + spending.to_come if is_this_month else None
    unit_cost = spending.served.unit_cost(found)

    parts: list[Part] = [
        Facts(
            _facts(spending, expected, unit_cost) | ({} if team else _limits(settings, expected))
        ),
        *_listing("By backend", [(b.name, b.amount, b.use_in_words()) for b in backends]),
        *_listing("By team", [(name, amount, "") for name, amount in by_team.items() if not team]),
        *_listing("By owner", [(names[owner], amount, "") for owner, amount in by_owner.items()]),
        *applications.listing(by_application, use),
        *others.listing(unmanaged),
        *_caveats(fleet, spending.live, unread),
    ]
    whose = f", team {team}" if team else ""
    card = Message(f"{period.label}{whose}: {spent.in_words()}, estimated", parts)
    if with_files:
        files = await asyncio.to_thread(cost_files, found, period, spending.served, names)
        card = replace(card, files=files)
    elif found:
        again = {"period": period.name, "files": True} | ({"team": team} if team else {})
        card = replace(card, parts=[*parts, Buttons([Button("Post plot and CSV", "cost", again)])])
    return Cost(
        period=period.name,
        first_day=period.first,
        last_day=period.last,
        team=team,
        usd_per_hour=spending.burn.usd,
        today_usd=spending.today.usd,
        usd=spent.usd,
        known_usd=round(spent.known, 4),
        forecast_usd=expected.usd if expected else None,
        backends=backends,
        owners=[OwnerShare.of(o, amount, full_name=names[o]) for o, amount in by_owner.items()],
        teams=[Share.of(name, amount) for name, amount in by_team.items()],
        applications=by_application,
        unread=unread,
        unmanaged=unmanaged.machines,
        unmanaged_unread=unmanaged.unread,
        prices_from=source_in_words(settings),
        card=card,
        **unit_cost.model_dump(),
    )


def _require_team(session: Session, team: str) -> None:
    rows = session.execute(select(Backend.team, Backend.former_teams))
    teams = (each for latest, former in rows for each in (latest, *(former or {}).values()))
    known = sorted(set(filter(None, teams)))
    if team not in known:
        advice = suggestion(team, known) if known else "Give one with update --team."
        raise BadArgument(f"No backend has had the team {team}. {advice}", argument="team")


async def _names_of(fleet: Fleet, actors: Sequence[str]) -> dict[str, str]:
    """As text, since a mention means nothing in a file or a terminal, and pings in a channel."""
    slack = fleet.core.slack
    names = await asyncio.gather(*map(slack.name_of, actors)) if slack else actors
    return dict(zip(actors, names, strict=True))


def _by_backend(spending: Spending) -> list[BackendShare]:
    shares = []
    for name, amount in grouped(spending.found, lambda charge: charge.backend.name).items():
        own = [charge for charge in spending.found if charge.backend.name == name]
        unit_cost = spending.served.unit_cost(own).model_dump()
        shares.append(BackendShare.of(name, amount, team=own[-1].team, **unit_cost))
    return shares


def _facts(spending: Spending, expected: Amount | None, unit_cost: UnitCost) -> dict[str, Text]:
    varies = any(b.usd_per_hour and b.platform.sure_share(b.spec) < 1 for b in spending.live)
    at_most = "up to " if varies and not spending.burn.has_unknown else ""
    facts: dict[str, Text] = {"Burn rate": at_most + spending.burn.in_words("/h")}
    if expected:
        facts |= {"Today": spending.today.in_words(), "By month's end": expected.in_words()}
    if unit_cost.output_tokens is not None:
        facts["Served"] = unit_cost.tokens_in_words()
    if price := unit_cost.price_in_words():
        facts["Per million tokens"] = price
    return facts


def _limits(settings: Settings, expected: Amount | None) -> dict[str, Text]:
    limit, budget = settings.money.max_usd_per_hour, settings.money.monthly_budget
    return {
        **({"Limit": per_hour(limit)} if limit is not None else {}),
        **({"Budget": dollars(budget)} if budget is not None and expected else {}),
    }


def _listing(heading: str, ranked: Sequence[tuple[str, Amount, str]]) -> list[Part]:
    lines: list[Text] = [f"{name}  {a.in_words()}{more}" for name, a, more in ranked[:MOST_LINES]]
    if rest := ranked[MOST_LINES:]:
        lines.append(f"{len(rest)} more  {total(a for _, a, _ in rest).in_words()}")
    return [Paragraph(bold(heading)), Bullets(lines)] if lines else []


def _caveats(fleet: Fleet, live: Sequence[Backend], unread: Sequence[str]) -> list[Part]:
    parts: list[Part] = []
    if unread:
        stale = f"Monitoring did not answer, so recent use of {', '.join(unread)} is missing."
        parts.append(Paragraph(f"{Tone.WARNING} {stale}"))
    if unpriced := [b.name for b in live if b.usd_per_hour is None]:
        advice = f"No price for {', '.join(unpriced)}. Set it under [money.prices]."
        parts.append(Paragraph(f"{Tone.WARNING} {advice}"))
    if stopped := [b for b in live if b.state is State.STOPPED and b.usd_per_hour]:
        disks = total(Amount.of(b.usd_per_hour, 24) for b in stopped).in_words(" a day")
        names = ", ".join(b.name for b in stopped)
        parts.append(Paragraph(f"Stopped, with disks that cost {disks}: {names}."))
    external = " External backends are left out." if fleet.externals else ""
    basis = (
        f"An estimate, not your bill, from {source_in_words(fleet.core.settings)}. Days are UTC."
    )
    return [*parts, Note(basis + external)]
