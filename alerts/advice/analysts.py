"""Which model may see logs, and which of those to ask now."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from alerts.advice.analysis import Analyst
from alerts.incidents import store
from alerts.incidents.store import ModelCall
from core.database import lock
from core.errors import Problem
from core.operations import ledger
from core.runtime import Core
from core.settings import Settings
from core.units import now
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.observer import Observer
from deploy.spec import State

# Within the 600 s that Pub/Sub allows the function.
LONGEST_WAKE_SECONDS = 420.0


async def may_see_logs(backend: Backend, settings: Settings) -> bool:
    is_named = backend.name in settings.alerts.analysts
    return is_named or await backend.platform.is_private(settings, backend.name)


class Analysts:
    def __init__(self, core: Core, fleet: Fleet, observer: Observer) -> None:
        self._database = core.database
        self._settings = core.settings.alerts
        self._fleet = fleet
        self.observer = observer

    async def choose(self, in_trouble: str | None = None, may_wake: bool = True) -> Analyst | None:
        """For logs. A sleeping GPU is woken only while the day's allowance lasts."""
        backends = await self._database.read(self._fleet.all)
        allowed = [one for one in backends if await may_see_logs(one, self._fleet.core.settings)]
        can_wake = may_wake and await self._database.read(self._has_wakes_left)
        return await self._best(allowed, in_trouble, can_wake)

    async def choose_for_chat(self, only_own: bool) -> Analyst | None:
        """A person's own question may go wherever `ask` may, but first to the team's own."""
        backends, settings = await self._database.read(self._fleet.all), self._fleet.core.settings
        is_own = {one.id: await may_see_logs(one, settings) for one in backends}
        own = [one for one in backends if is_own[one.id]]
        others = [] if only_own else [one for one in backends if not is_own[one.id]]
        return await self._best(own + others, None, can_wake=True)

    async def _best(
        self, backends: list[Backend], in_trouble: str | None, can_wake: bool
    ) -> Analyst | None:
        """A healthy other backend; else one in trouble that answers; else a sleeping GPU."""
        failing = {incident.backend_id for incident in await self._database.read(store.all_open)}
        busy = {operation.backend_id for operation in await self._database.read(ledger.running)}
        seen = await self.observer.look([one for one in backends if one.id not in busy])
        ready = [(s.backend, s.endpoint) for s in seen if s.endpoint and s.state is State.READY]
        healthy = [one for one in ready if one[0].id not in (in_trouble, *failing)]
        timeout = self._settings.model_timeout.total_seconds()
        for backend, server in healthy:
            if not backend.scales_to_zero:
                return Analyst(backend, server, timeout)
        for backend, server in healthy:
            if await self._is_awake(backend):
                return Analyst(backend, server, LONGEST_WAKE_SECONDS)  # It may just have dozed off.
        for backend, server in sorted(ready, key=lambda one: one[0].id == in_trouble):
            if not backend.scales_to_zero and await self.observer.answers(backend):
                return Analyst(backend, server, timeout)
            # A probe would wake it, so the end of its incident must show that it works.
            is_mended = backend.scales_to_zero and backend.id not in failing
            if is_mended and backend.id == in_trouble and await self._is_awake(backend):
                return Analyst(backend, server, LONGEST_WAKE_SECONDS)
        sleepers = (
            Analyst(*one, LONGEST_WAKE_SECONDS, is_asleep=True) for one in healthy if can_wake
        )
        return next(sleepers, None)

    def book(self, session: Session, analyst: Analyst) -> int | None:
        """Records a call before it is made. None if another took the day's last wake."""
        if analyst.is_asleep:
            lock(session, "wakes")
            if not self._has_wakes_left(session):
                return None
        call = ModelCall(
            backend_id=analyst.backend.id, at=now(), woke=analyst.is_asleep, answered=False
        )
        session.add(call)
        session.flush()
        return call.id

    @asynccontextmanager
    async def calling(self, analyst: Analyst, booking: int | None = None) -> AsyncIterator[None]:
        booking = booking or await self._database.write(lambda s: self.book(s, analyst))
        if booking is None:
            raise Problem(f"{analyst.backend.name} is asleep, and was woken often enough today.")
        yield
        answered = update(ModelCall).where(ModelCall.id == booking).values(answered=True)
        await self._database.write(lambda session: session.execute(answered))

    async def _is_awake(self, backend: Backend) -> bool:
        with suppress(Problem):
            return await self.observer.is_awake(backend)
        return False

    def _has_wakes_left(self, session: Session) -> bool:
        today = ModelCall.woke, ModelCall.at > now() - timedelta(days=1)
        wakes = session.scalars(select(func.count(ModelCall.id)).where(*today)).one()
        return wakes < self._settings.wakes_per_day
