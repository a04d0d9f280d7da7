"""The gate for every change that raises spending."""

from itertools import islice

from sqlalchemy.orm import Session

from core.database import lock
from core.messages import Button, Buttons, Facts, Message, Note, Paragraph, Text, Tone, mentions
from core.origin import Origin
from core.runtime import Core
from core.settings import Settings
from core.units import dollars, now, per_hour
from deploy import notices
from deploy.backend import Backend
from deploy.gateway.tables import NAME, Gateway
from deploy.lease import Reservation
from deploy.money.commitment import (
    Commitment,
    all_commitments,
    commitment_for,
    commitment_of,
    commitment_of_gateway,
    months_ahead,
    still_to_come,
)
from deploy.money.spend import Amount, spent_this_month, total
from deploy.notices import Topic
from deploy.spec import State

# The months ahead hold nothing new once each of their lengths has been judged.
MONTHS_JUDGED = 4
SIZE = {"hardware", "provisioning", "min_instances", "max_instances", "cpu", "memory_gib"}
COST = Buttons([Button("Show cost", "cost")])


def allow(
    session: Session, core: Core, backend: Backend, wanted: Reservation, origin: Origin
) -> None:
    """Raises for approval, unless this fits, spends less, or only ends an outage."""
    server, after = backend.server, commitment_for(backend, wanted, core.settings)
    is_down = server.outage or server.state in (State.FAILED, State.ENDED, State.GONE)
    is_same_size = wanted.spec.model_dump(include=SIZE) == backend.spec.model_dump(include=SIZE)
    is_same_size &= wanted.servers == backend.replicas
    is_same_lease = wanted.lease is None or wanted.lease.length == backend.lease
    if is_down and server.ready_at and is_same_size and is_same_lease:
        announce_overrun(session, core, backend, after)
    else:
        require_room_for(session, core, backend, wanted, origin)


def require_room_for(
    session: Session, core: Core, backend: Backend, wanted: Reservation, origin: Origin
) -> None:
    before = commitment_of(backend, core.settings)
    after = commitment_for(backend, wanted, core.settings)
    require_room(session, core, backend, before, after, origin)


def allow_gateway(session: Session, core: Core, gateway: Gateway, origin: Origin) -> None:
    require_room(
        session, core, gateway, Commitment(NAME, 0), commitment_of_gateway(gateway), origin
    )


def require_room(
    session: Session,
    core: Core,
    backend: Backend | Gateway,
    before: Commitment,
    after: Commitment,
    origin: Origin,
) -> None:
    overruns = _overruns(session, core.settings, backend, after)
    if not overruns or not after.exceeds(before):
        return
    asked = f"{after.hardware}, {per_hour(after.usd_per_hour)}, {after.length_in_words()}"
    length = after.timetable.in_words() if after.timetable else after.ends_at is None
    if spare := after.spare_usd_per_hour:
        asked = f"One more server for a rollout, {per_hour(spare)}. With --in-place it needs none"
    origin.require_approval(
        # Not the id: a deploy gets a new one when it is run again after approval.
        f"budget:{backend.name}/{after.hardware}/{after.usd_per_hour}/{length}",
        f"Let {backend.name} pass the spending limit?",
        Facts({"Asks for": asked, **overruns}),
        Note("Estimated from list prices."),
        backend=after.name,
    )


def announce_overrun(session: Session, core: Core, backend: Backend, after: Commitment) -> None:
    if overruns := _overruns(session, core.settings, backend, after):
        why = ["An outage does not wait for approval. ", *mentions(core.settings.access.on_call)]
        title = f"Restoring {backend.name} passes the spending limit"
        news = Message(title, [Facts(overruns), Paragraph(why), COST], Tone.WARNING)
        # Every try in one outage follows the same last start.
        outage = f"{backend.server.ready_at}/{after.usd_per_hour}"
        to = core.team_channel if core.team_channel.channel else backend.address
        notices.tell_once(session, core, Topic.OVERRUN, backend.id, outage, news, to)


def announce_forecast(core: Core, session: Session) -> None:
    """Approved, kept and scale-to-zero backends can use up the budget with nobody asking."""
    if (budget := core.settings.money.monthly_budget) is None:
        return
    spent = spent_this_month(session)
    expected = spent + still_to_come(session, core.settings)
    if spent.known > budget:
        title, figures, about = "is spent", f"{spent.in_words()} so far", f"{budget}"
    elif expected.known > budget:
        title, figures = "will be passed", f"{expected.in_words()} by the month's end"
        about = f"{budget}:forecast"
    else:
        return
    figures += f", estimated, against {dollars(budget)}. Nothing was stopped. "
    text = Paragraph([figures, *mentions(core.settings.access.on_call)])
    news = Message(f"This month's budget {title}", [text, COST], Tone.WARNING)
    notices.tell_once(session, core, Topic.BUDGET, f"{now():%Y-%m}", about, news, core.team_channel)


def _overruns(
    session: Session, settings: Settings, backend: Backend | Gateway, wanted: Commitment
) -> dict[str, Text]:
    """Each limit that this passes, or cannot be shown to keep."""
    limit, budget = settings.money.max_usd_per_hour, settings.money.monthly_budget
    if limit is None and budget is None:
        return {}
    # Held until the commit, so that the next request counts this one.
    lock(session, "budget")
    planned = list((all_commitments(session, settings) | {backend.id: wanted}).values())
    unpriced = [one.name for one in planned if one.usd_per_hour is None]
    overruns: dict[str, Text] = {}
    hourly = total(one.hourly() for one in planned)
    if limit is not None and (unpriced or round(hourly.known, 4) > limit):
        overruns["All backends"] = f"{hourly.in_words('/h')}; the limit is {per_hour(limit)}"
    for number, (start, end) in enumerate(islice(months_ahead(), MONTHS_JUDGED)):
        has_ended = wanted.ends_at and wanted.ends_at <= start and not wanted.timetable
        if budget is None or (number and has_ended):
            break
        cost = total(one.between(start, end) for one in planned)
        cost += Amount() if number else spent_this_month(session)
        if unpriced or cost.known > budget:
            month = f"{start:%B}" if number else "This month"
            overruns[month] = f"{cost.in_words()}; the budget is {dollars(budget)}"
            if number:
                break
    if unpriced:
        overruns["No price"] = f"{', '.join(unpriced)}. Set it under [money.prices]"
    return overruns
