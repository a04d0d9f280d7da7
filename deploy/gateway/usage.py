"""Counts requests from the gateway's log, which goes on being written while the bot is down."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from core.database import lock
from core.errors import Problem
from core.units import now
from deploy.fleet import Fleet
from deploy.gateway.config import BACKEND_PREFIX
from deploy.gateway.tables import NAME, DailyUse, Gateway
from deploy.google.clients import Json
from deploy.platforms.cloudrun.provider import log_filter

log = logging.getLogger(__name__)
# An entry that is older than this is taken to have reached Cloud Logging.
ARRIVES_WITHIN = timedelta(minutes=1)
# The live gateway, and any whose last requests are still only in the log.
_IS_UNCOUNTED = Gateway.url.is_not(None) & (
    Gateway.deleted_at.is_(None) | (Gateway.counted_until < Gateway.deleted_at)
)


@dataclass(frozen=True)
class RequestCount:
    requests: int = 0
    errors: int = 0
    seconds: float = 0

    def __add__(self, other: "RequestCount") -> "RequestCount":
        return RequestCount(
            self.requests + other.requests, self.errors + other.errors, self.seconds + other.seconds
        )


# By day, application and backend.
Tallies = dict[tuple[date, str, str], RequestCount]


@dataclass
class Counted:
    tallies: Tallies = field(default_factory=lambda: defaultdict(RequestCount))
    # Set when later requests are missing.
    as_of: datetime | None = None


def tally(entries: Iterable[Json]) -> Tallies:
    found: Tallies = defaultdict(RequestCount)
    for entry in entries:
        line = entry["jsonPayload"]
        app = "" if line["app"] == "-" else line["app"]
        is_routed = line["backend"].startswith(BACKEND_PREFIX)
        backend = line["backend"].removeprefix(BACKEND_PREFIX) if is_routed else ""
        # A stream that was cut has status 200. The first letter says who ended it, if anyone did.
        has_left = line["end"][0] in "Cc"
        is_error = not has_left and (line["status"] >= 400 or line["end"][0] != "-")
        seconds = 0 if line["server"] == "-" else max(line["ms"], 1) / 1000
        day = datetime.fromisoformat(entry["timestamp"]).astimezone(UTC).date()
        found[day, app, backend] += RequestCount(1, is_error, seconds)
    return found


async def count(fleet: Fleet, gateway: Gateway) -> None:
    """Moves what has surely arrived from the log to the database."""
    since, until = gateway.counted_until, now() - ARRIVES_WITHIN
    if since >= until:
        return
    tallies, reached = await _read(fleet, gateway, until)

    def store(session: Session) -> None:
        lock(session, NAME)
        row = session.get_one(Gateway, gateway.id, populate_existing=True)
        if row.counted_until != since:
            return  # Another process has counted them.
        row.counted_until = reached
        for (day, app, backend), more in tallies.items():
            stored = session.get(DailyUse, (day, app, backend))
            whole = more + _tally_of(stored) if stored else more
            session.merge(DailyUse(day=day, app=app, backend=backend, **vars(whole)))

    await fleet.core.database.write(store)


def uncounted(session: Session) -> list[Gateway]:
    return list(session.scalars(select(Gateway).where(_IS_UNCOUNTED)))


async def between(fleet: Fleet, start: datetime, end: datetime) -> Counted:
    """From one midnight to another, with the latest requests read from the log."""
    is_in_period = (DailyUse.day >= start.date()) & (DailyUse.day < end.date())
    # One statement, or a request that is counted meanwhile could be in both, or in neither.
    both = select(Gateway, _IS_UNCOUNTED, DailyUse).outerjoin(DailyUse, is_in_period)
    found = await fleet.core.database.read(lambda session: session.execute(both).all())
    gateways = {gateway for gateway, is_uncounted, _ in found if is_uncounted}
    rows = [row for *_, row in found if row]
    counted, until = Counted(), min(end, now())
    counted.tallies.update({(row.day, row.app, row.backend): _tally_of(row) for row in rows})
    for gateway in (each for each in gateways if each.counted_until < until):
        try:
            latest, reached = await _read(fleet, gateway, until)
        except Problem as problem:
            log.warning("Could not read the gateway's log: %s", problem.message)
            latest, reached = {}, gateway.counted_until
        if reached < min(until, gateway.deleted_at or until):
            counted.as_of = reached
        for key, more in latest.items():
            if key[0] >= start.date():
                counted.tallies[key] += more
    return counted


async def _read(fleet: Fleet, gateway: Gateway, until: datetime) -> tuple[Tallies, datetime]:
    entries, reached = await fleet.google.logs.read_onward(
        f"{log_filter(gateway.resource)} AND jsonPayload.end:*",
        gateway.counted_until,
        min(until, gateway.deleted_at or until),
        gateway.resource.project,
    )
    return tally(entries), reached


def _tally_of(row: DailyUse) -> RequestCount:
    return RequestCount(row.requests, row.errors, row.seconds)
