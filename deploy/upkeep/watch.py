"""The observer's round: a sample of every server, and what follows from each."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from sqlalchemy.orm import Session

from core.errors import Busy, Problem
from core.messages import Buttons, Paragraph, Part
from core.operations import ledger
from core.units import now, rough_duration
from deploy import cards, names, notices
from deploy.backend import Backend
from deploy.contract import Misconfigured, Phase
from deploy.fleet import Fleet, managed_backends, orphans
from deploy.google.refusals import NotFound
from deploy.lifecycle import orphans as strays
from deploy.lifecycle import recovery
from deploy.lifecycle.service import Lifecycle
from deploy.observer import Observation, Observer, Surveys, locked_owner
from deploy.planning.prices import running_price, stopped_price
from deploy.platforms.registry import PLATFORMS
from deploy.server import Server
from deploy.spec import MANAGED, Kind, Provisioning, State
from deploy.upkeep import replicas
from deploy.upkeep.idleness import note_idleness

log = logging.getLogger(__name__)
# A preemption's log entry can arrive after the VM is seen stopped.
SWEEPS_TO_FIND_THE_CAUSE = 3


class Watch:
    def __init__(self, fleet: Fleet, observer: Observer, lifecycle: Lifecycle) -> None:
        self._fleet, self._observer, self._lifecycle = fleet, observer, lifecycle
        self._core, self._settings = fleet.core, fleet.core.settings
        self._under_way: set[str] = set()
        # A bot that has just started has commands to answer before it lists the whole project.
        self._next_search = now() + self._settings.money.review / 2

    async def round(self) -> None:
        """Rounds overlap, and each leaves out the servers that an earlier one still waits for."""
        backends, known_orphans = await self._core.database.read(
            lambda session: (self._fleet.all(session), orphans(session))
        )
        free = _unclaimed(backends) + [(b, server) for b in backends for server in b.stand_ins]
        surveys = Surveys(self._fleet, [server for _, server in free])
        looks: dict[str, Callable[[], Awaitable[None]]] = {
            **{s.id: partial(self._observe, b, s, surveys) for b, s in free},
            **{server.id: partial(self._follow_orphan, server) for server in known_orphans},
            "DNS": partial(names.mend, self._fleet, backends),
        }
        if self._fleet.google.configured and now() >= self._next_search:
            self._next_search = now() + self._settings.money.review
            looks |= {kind: partial(self._search_for_orphans, kind) for kind in MANAGED}
        await asyncio.gather(*(self._alone(name, look) for name, look in looks.items()))

    async def catch_up(self) -> None:
        """Brings the bills in line with what Google says, in case no bot has been looking."""
        backends = await self._core.database.read(managed_backends)
        free = _unclaimed(backends)
        surveys = Surveys(self._fleet, [server for _, server in free])
        for seen in await asyncio.gather(*(self._observer.locate(*each, surveys) for each in free)):
            is_down = seen.state in (State.STOPPED, State.ENDED)
            if seen.state is State.GONE or seen.server.is_down != is_down:
                write = partial(self._catch_up_with, seen)
                with suppress(Problem):
                    await self._publish(seen.backend, await self._core.database.write(write))

    def _catch_up_with(self, seen: Observation, session: Session) -> Backend | None:
        row = locked_owner(session, seen.server)
        return self._if_unchanged(self._reconcile, seen, session, row)

    async def _alone(self, name: str, look: Callable[[], Awaitable[None]]) -> None:
        if name in self._under_way:
            return
        self._under_way.add(name)
        try:
            await look()
        except Problem as problem:
            log.warning("Could not look at %s: %s", name, problem.message)
        except Exception:
            log.exception("Could not look at %s", name)
        finally:
            self._under_way.discard(name)

    async def _observe(self, backend: Backend, server: Server, surveys: Surveys) -> None:
        seen = await self._observer.locate(backend, server, surveys)
        seen, store = await self._observer.sample(seen)
        was_preempted = await self._was_preempted(seen)

        def follow(session: Session, row: Backend, seen: Observation) -> None:
            self._reconcile(session, row, seen)
            server, is_well = row.server_called(seen.server.id), seen.state is State.READY
            if row.deleted_at or server not in row.serving:
                return
            if is_well and server.state is not State.READY:
                row.come_up(server)
            elif server.state is State.LOADING:
                self._give_up_if_late(session, row, server)
            replicas.route(row, server, is_well)
            replicas.tend(session, self._core, self._lifecycle.mending, row, server, is_well)
            if server.state is State.STOPPED and server.outage and not server.operation_id:
                self._mend(session, row, server, was_preempted)
            note_idleness(session, self._core, self._lifecycle, row)

        def write(session: Session) -> Backend | None:
            row = locked_owner(session, server)
            store(session, row)
            # What becomes of a stand-in is for its operation to decide.
            return None if server.operation_id else self._if_unchanged(follow, seen, session, row)

        await self._publish(seen.backend, await self._core.database.write(write))

    async def _publish(self, before: Backend, after: Backend | None) -> None:
        if after and (after.deleted_at or names.targets_of(after) != names.targets_of(before)):
            with suppress(NotFound):  # A project need not have a private zone.
                await names.publish(self._fleet, after.id)

    def _if_unchanged(
        self,
        change: Callable[[Session, Backend, Observation], None],
        seen: Observation,
        session: Session,
        backend: Backend | None,
    ) -> Backend | None:
        """What we saw is stale if anything has touched the server since."""
        if backend is None or not seen.is_current:
            return None
        server = backend.server_called(seen.server.id)
        marks = [(s.duty, s.state, s.state_since, s.operation_id) for s in (server, seen.server)]
        if marks[0] != marks[1]:
            return None
        change(session, backend, seen)
        notices.settle(session, self._core, backend)
        return backend

    def _reconcile(self, session: Session, backend: Backend, seen: Observation) -> None:
        """Notices a server that has started, stopped, ended or vanished unasked."""
        server, status = backend.server_called(seen.server.id), seen.status
        if status is None:
            self._vanished(session, backend, server)
            return
        server.identify(status)
        place = status.resource.location
        price = running_price(backend.spec_on(server), self._settings, place)
        if seen.state is State.ENDED and server.state is not State.ENDED:
            self._ended(session, backend, server, status.detail)
        elif status.phase is Phase.STOPPED and server.state is not State.STOPPED:
            has_hit_limit = server.run_ends_at is not None and server.run_ends_at <= now()
            server.stop(stopped_price(backend.spec, self._settings, place), status.stopped_at)
            if has_hit_limit:
                self._leave_stopped(
                    session, backend, server, "was stopped by Google at its run limit"
                )
            else:
                server.begin_outage()
        elif status.phase is Phase.RUNNING and server.granted_at is None:
            was_stopped = server.state is State.STOPPED
            server.grant(status, price, max(status.started_at or now(), server.state_since))
            if not any(other.granted_at for other in backend.serving if other is not server):
                backend.wake()
                backend.begin_lease(now())
            news = "was started outside gemma-ops" if was_stopped else "has its hardware"
            terms = cards.lease(backend), Buttons(cards.ending_buttons(backend))
            self._report(session, backend, server, news, *terms)
        elif server.usd_per_hour is None:
            # A price that was added to the config counts from now.
            server.reprice(price)

    def _vanished(self, session: Session, backend: Backend, server: Server) -> None:
        if server.state is State.GONE or self._may_be_elsewhere(session, server):
            return
        is_expected = server.state in (State.DELETING, State.QUEUED, State.PROVISIONING)
        news = "has no server, and is gone" if is_expected else "was deleted outside gemma-ops"
        news = _about(backend, server, news)
        if len(backend.servers) > 1:
            backend.lose(server)  # It has another, or is getting one.
        else:
            backend.retire()
        notices.report(session, self._core, backend, news)

    def _may_be_elsewhere(self, session: Session, server: Server) -> bool:
        """The first release recorded no project. It had only one, which another server may show."""
        has_run = server.ready_at or server.granted_at
        if server.resource.project or not has_run or server.state is State.DELETING:
            return False
        projects = {backend.server.resource.project for backend in managed_backends(session)}
        return self._fleet.google.project not in projects

    def _ended(self, session: Session, backend: Backend, server: Server, why: str) -> None:
        server.end()
        if backend.is_past_its_lease:
            return  # As announced. The end of its lease deletes what is left.
        again = cards.button("Request another", "move", backend)
        parts: list[Part] = [
            Paragraph(f"{why}. It bills nothing, but holds quota until it is deleted."),
            Buttons([again, *cards.ending_buttons(backend)]),
        ]
        if replicas.need_of(backend, server, False, self._settings.timing.sweep):
            parts = [Paragraph(f"{why}. Another is being requested.")]
        self._report(
            session, backend, server, f"has lost its {backend.platform.words.server}", *parts
        )

    def _give_up_if_late(self, session: Session, backend: Backend, server: Server) -> None:
        limit = self._settings.timing.boot
        if now() - server.state_since > limit:
            backend.fail(server, self._settings.money.lease)
            news = f"was not up after {rough_duration(limit)}"
            self._report(session, backend, server, news, Buttons(cards.failure_buttons(backend)))

    async def _was_preempted(self, seen: Observation) -> bool | None:
        """None if the log that would say cannot be read."""
        server, status = seen.server, seen.status
        is_unexplained = not server.is_down or (server.outage and not server.outage.retry_at)
        is_spot = seen.backend.spec_on(server).provisioning is Provisioning.SPOT
        if not (status and status.phase is Phase.STOPPED and is_unexplained and is_spot):
            return False
        with suppress(Problem):
            return await recovery.was_preempted(self._fleet.google, server, status)
        return None

    def _mend(
        self, session: Session, backend: Backend, server: Server, was_preempted: bool | None
    ) -> None:
        if server.outage and not server.outage.retry_at and was_preempted:
            recovery.report_preemption(session, self._core, backend, server)
        assert server.outage
        if server.outage.retry_at is None:
            patience = self._settings.timing.sweep * SWEEPS_TO_FIND_THE_CAUSE
            is_spot = backend.spec_on(server).provisioning is Provisioning.SPOT
            if not is_spot or now() - server.outage.noticed_at > patience:
                unread = "has stopped, and the log that says why cannot be read"
                news = unread if was_preempted is None else "was stopped outside gemma-ops"
                if backend.server.is_down and not backend.is_past_its_lease:
                    backend.rest()
                self._leave_stopped(session, backend, server, news)
        elif backend.is_past_its_lease:
            if not ledger.running_on(session, backend.id):  # A move may yet bring a new lease.
                backend.stop_recovering(server)
                notices.settle(session, self._core, backend, Paragraph("Its lease ended."))
        elif server.outage.retry_at <= now():
            with suppress(Busy):
                self._lifecycle.mending.begin_recovery(session, backend, server)

    def _leave_stopped(self, session: Session, backend: Backend, server: Server, news: str) -> None:
        backend.stop_recovering(server)
        offers: list[Part] = [Buttons([cards.button("Start it", "start", backend)])]
        if backend.server.is_down:
            offers = cards.stopped(backend)
        self._report(session, backend, server, news, *offers)

    def _report(
        self, session: Session, backend: Backend, server: Server, news: str, *parts: Part
    ) -> None:
        notices.report(session, self._core, backend, _about(backend, server, news), *parts)

    async def _follow_orphan(self, server: Server) -> None:
        status = await self._fleet.status_of(server)
        await self._core.database.write(partial(strays.follow, self._core, server.id, status))

    async def _search_for_orphans(self, kind: Kind) -> None:
        provider, database = PLATFORMS[kind].provider(self._fleet.google), self._core.database
        # A team need not enable the platforms that it does not use.
        with suppress(Misconfigured):
            listed = await provider.survey()
            for unknown in await database.read(lambda s: strays.unknown(s, self._core, listed)):
                # A listing may show what an operation has deleted since.
                if status := await provider.find(unknown.resource):
                    await database.write(partial(strays.record, self._core, status))


def _unclaimed(backends: list[Backend]) -> list[tuple[Backend, Server]]:
    return [(b, server) for b in backends for server in b.serving if server.operation_id is None]


def _about(backend: Backend, server: Server, news: str) -> str:
    """What follows the backend's name."""
    is_alone = len(backend.serving) == 1
    return news if is_alone else f"has a replica in {server.resource.location} that {news}"
