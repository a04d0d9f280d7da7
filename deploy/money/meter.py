"""Copies Cloud Run's billable instance time into the database, where budgets can read it."""

import logging
from datetime import date, datetime, timedelta
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from core.database import lock
from core.errors import Problem
from core.units import now
from deploy.backend import Backend
from deploy.fleet import Fleet, stored
from deploy.money.spend import HOUR, MeterReading, days_between, midnight
from deploy.planning.prices import instance_price

log = logging.getLogger(__name__)
# Monitoring answers an older day with nothing, which must not be taken for no cost.
KEPT_BY_MONITORING = timedelta(days=41)
ARRIVES_WITHIN = timedelta(minutes=10)


async def read_meters(fleet: Fleet) -> list[str]:
    """Returns the names of the services that could not be read."""
    unread: list[str] = []
    # Taken first: after a pause, as when a laptop sleeps, today would pass for a finished day.
    arrived_until = now() - ARRIVES_WITHIN
    for backend, day, start, end in await fleet.core.database.read(_unsettled):
        meter, resource = backend.platform.meter, backend.server.resource
        if meter is None or not resource.location or backend.name in unread:
            continue
        try:
            seconds = await meter(fleet.google, resource, start, end)
        except Problem as problem:
            log.warning("Could not read what %s has billed: %s", backend.name, problem.message)
            unread.append(backend.name)
            continue
        price = instance_price(backend.spec, fleet.core.settings, resource.location)
        is_final = end < arrived_until
        await fleet.core.database.write(partial(_store, backend, day, seconds, price, is_final))
    return unread


def _unsettled(session: Session) -> list[tuple[Backend, date, datetime, datetime]]:
    oldest = midnight((now() - KEPT_BY_MONITORING).date())
    recent = stored(session, Backend.deleted_at.is_(None) | (Backend.deleted_at > oldest))
    final = select(MeterReading).where(MeterReading.is_final, MeterReading.day >= oldest.date())
    settled = {(reading.backend_id, reading.day) for reading in session.scalars(final)}
    return [
        (backend, day, start, end)
        for backend in recent
        if backend.platform.meter
        for day, start, end in days_between(
            max(oldest, backend.created_at), backend.deleted_at or now()
        )
        if (backend.id, day) not in settled
    ]


def _store(
    backend: Backend,
    day: date,
    seconds: float,
    price: float | None,
    is_final: bool,
    session: Session,
) -> None:
    lock(session, f"meter:{backend.id}")
    reading = session.get(MeterReading, (backend.id, day))
    if reading is None:
        reading = MeterReading(backend_id=backend.id, day=day, seconds=0, usd=0, has_unknown=False)
        session.add(reading)
    # Only the new seconds take today's price, so a resize does not reprice the morning.
    new = max(0.0, seconds - reading.seconds)
    reading.seconds += new
    reading.usd += (price or 0) * new / HOUR.total_seconds()
    reading.has_unknown |= price is None and new > 0
    reading.is_final = is_final
