"""Begins the operations that nobody asks for, each as part of the upkeep's transaction."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy.orm import Session

from core.operations import ledger
from core.operations.tables import Operation
from core.origin import BOT, Address, scheduled
from core.runtime import Core
from deploy.backend import Backend
from deploy.fleet import locked
from deploy.lease import Reservation
from deploy.lifecycle.search import best_first
from deploy.lifecycle.starter import Starter, task_for
from deploy.money import budget
from deploy.money.commitment import commitment_of
from deploy.planning.prices import price_of_all
from deploy.planning.request import candidates
from deploy.server import Duty, Server
from deploy.spec import Spec, State

# Google takes a while to drop a queued request.
SECONDS_TO_GIVE_WAY = 90


class Mending:
    def __init__(self, core: Core, starter: Starter) -> None:
        self._core, self._settings, self._starter = core, core.settings, starter

    async def give_way(self, backend: Backend) -> None:
        """Calls off a replacement that only waits in a queue. The upkeep tries again later."""

        def call_off(session: Session) -> str | None:
            is_queueing = _is_queueing(locked(session, backend.id))
            operation = ledger.running_on(session, backend.id)
            if not (operation and operation.kind == "replacement" and is_queueing):
                return None
            operation.cancelled_by = operation.cancelled_by or BOT
            return operation.id

        database, timing = self._core.database, self._settings.timing
        if not (_is_queueing(backend) and (identity := await database.write(call_off))):
            return
        with suppress(TimeoutError):  # The command then says that the backend is busy.
            async with asyncio.timeout(SECONDS_TO_GIVE_WAY):
                while await database.read(lambda s: s.get_one(Operation, identity).holds):
                    await asyncio.sleep(timing.poll.total_seconds())

    def begin_recovery(self, session: Session, backend: Backend, server: Server) -> None:
        # With no address its message is only stored: the preemption's report tells the news.
        self._starter.begin(
            session, "recovery", backend, task_for(backend, [server]), scheduled(Address())
        )
        server.count_recovery()
        restored = commitment_of(backend, self._settings)
        budget.announce_overrun(session, self._core, backend, restored)

    def begin_repair(self, session: Session, backend: Backend, server: Server, why: str) -> None:
        task = task_for(backend, [server], reason=str(why))
        self._starter.begin(session, "restart", backend, task, scheduled(backend.address))
        server.count_recovery()

    def begin_shift(self, session: Session, backend: Backend) -> None:
        """The budget was asked when the schedule was set, and has counted these hours since."""
        reserved = self._for_a_shift(backend, [backend.spec_on(s) for s in backend.serving])
        origin = scheduled(Address())
        self._starter.begin(session, "start", backend, task_for(backend), origin, reserved)

    def begin_shift_elsewhere(
        self, session: Session, backend: Backend, why: str, is_fallback: bool = False
    ) -> None:
        """On new servers. Raises ApprovalNeeded for a fallback that passes a limit.

        The stopped ones have served and are not lost, so they stay.
        """
        wanted = backend.spec.on_demand if is_fallback else backend.spec
        reserved = self._for_a_shift(backend, [wanted] * backend.replicas)
        old, count = backend.serving, backend.replicas
        self._replace(session, backend, old, count, reserved, why, is_fallback, keeps_old=True)

    def _for_a_shift(self, backend: Backend, specs: Sequence[Spec]) -> Reservation:
        return Reservation(
            spec=backend.spec,
            usd_per_hour=price_of_all(specs, self._settings, backend.zone),
            servers=len(specs),
            lease=backend.next_lease(backend.lease),
        )

    def begin_replacement(
        self,
        session: Session,
        backend: Backend,
        old: Server | None,
        why: str,
        is_fallback: bool = False,
    ) -> None:
        """Raises ApprovalNeeded, having changed nothing, for a fallback that passes a limit."""
        self._core.operations.require_idle(session, backend.id)
        spec = backend.spec
        wanted = spec.on_demand if is_fallback else spec
        specs = [wanted, *(backend.spec_on(s) for s in backend.serving if s is not old)]
        specs += [spec] * (backend.replicas - len(specs))
        price = price_of_all(specs, self._settings, backend.zone)
        reserved = Reservation(spec=spec, usd_per_hour=price, servers=len(specs))
        # No deploy announced the deletion of one made by hand, whose disk may hold anything.
        keeps_old = old is not None and not old.generation
        leaving = [old] if old else []
        self._replace(session, backend, leaving, 1, reserved, why, is_fallback, keeps_old)

    def _replace(
        self,
        session: Session,
        backend: Backend,
        old: Sequence[Server],
        count: int,
        reserved: Reservation,
        why: str,
        is_fallback: bool,
        keeps_old: bool,
    ) -> None:
        spec, settings, origin = backend.spec, self._settings, scheduled(Address())
        wanted = spec.on_demand if is_fallback else spec
        if is_fallback:
            budget.require_room_for(session, self._core, backend, reserved, origin)
        places = best_first(session, wanted, candidates(wanted, backend.zone, settings))
        task = task_for(
            backend,
            self._starter.join(backend, spec, count, is_fallback),
            reason=str(why),
            leaving=[server.id for server in old],
            keeps_leaving=keeps_old,
            locations=places,
            # No other replica is replaced meanwhile, so it tries often, not long.
            wait=settings.timing.patience,
        )
        started = self._starter.begin(session, "replacement", backend, task, origin, reserved)
        for server in old:
            if not server.in_traffic:
                server.claim(started.operation)


def _is_queueing(backend: Backend) -> bool:
    new = [server for server in backend.servers if server.duty is Duty.JOINING]
    return bool(new) and all(server.exists and server.state is State.QUEUED for server in new)
