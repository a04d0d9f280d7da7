"""Running a new version beside the old one, and the usual way: on another server."""

from contextlib import suppress
from typing import Protocol

from core.errors import Problem
from core.messages import Paragraph
from core.units import now
from deploy.backend import Backend
from deploy.contract import NextRegion, NextZone, Unsupported
from deploy.lifecycle.boot import Booted, left_failed
from deploy.lifecycle.change import apply
from deploy.lifecycle.job import Job
from deploy.lifecycle.placement import LeftBehind, Placement, abandon, unplaced
from deploy.lifecycle.recovery import TRIES_IN_ITS_ZONE
from deploy.lifecycle.removal import remove
from deploy.lifecycle.routing import drain, give_traffic, try_to_publish
from deploy.lifecycle.search import NoCapacity
from deploy.platforms.base import GlobalQuota
from deploy.rollout.report import RolloutReport
from deploy.server import Duty, Server
from deploy.spec import State
from serving.server import ModelServer, ServerError, Unreachable

NO_ROOM = (NoCapacity, NextZone, NextRegion, GlobalQuota, Unsupported)
KEPT = "The added server has taken its place, with the new settings."


class NoSpareServer(Problem):
    """Nothing has been touched, and only an outage would make room."""


class Canary(Protocol):
    async def start(self) -> Booted:
        """Brings the new version up, with no traffic."""

    async def new(self) -> ModelServer:
        """For use inside a step, as `old` is."""

    async def old(self) -> dict[str, ModelServer]:
        """Those that serve callers with the old version, by a name that stays the same."""

    async def open(self) -> None:
        """Gives the new version a share of the traffic."""

    async def spread(self) -> None:
        """Gives it all. This can still be cancelled and taken back."""

    async def take_back(self) -> None:
        """From wherever it has got to. Raises if the old version cannot serve as it did."""

    async def close(self) -> None:
        """Removes what was added for the canary, which has ended either way."""


class ServerCanary:
    """On a server that is added for the time, or failing that on one of the replicas."""

    def __init__(self, job: Job, report: RolloutReport) -> None:
        self._job, self._report = job, report
        # Ids: of the server that tries the new version, and of the replicas that were changed.
        self._first = ""
        self._changed: list[str] = []
        self._is_added = False

    async def start(self) -> Booted:
        job, report = self._job, self._report
        self._first = await job.run.step(self._add_row)
        try:
            booted = await self._bring_up(job.on(self._first))
        except NO_ROOM as problem:
            await job.on(self._first).edit(Backend.lose)
            if not (spare := await job.run.step(self._spare_replica)):
                raise NoSpareServer(problem.message, *problem.parts) from None
            report.note(f"No spare server, so one replica goes first. {problem.message}")
            self._first = spare
            return await self._change(job.on(spare))
        self._is_added = True
        report.note(f"Added a server in {booted.status.resource.location}")
        return booted

    async def new(self) -> ModelServer:
        try:
            return await self._job.fleet.connect_to(*await self._job.read(self._first))
        except Unreachable:
            raise Unreachable("The new version's server is no longer running.") from None

    async def old(self) -> dict[str, ModelServer]:
        backend, _ = await self._job.read()
        reached = {}
        for server in backend.in_traffic:
            if server.id != self._first:
                with suppress(Unreachable):  # The observer reports one that is lost.
                    reached[server.id] = await self._job.fleet.connect_to(backend, server)
        return reached

    async def open(self) -> None:
        await give_traffic(self._job.on(self._first))

    async def spread(self) -> None:
        job, count = self._job, len(self._changed)
        for replica in map(job.on, await job.run.step(self._other_replicas)):
            await job.run.stop_if_cancelled()
            await replica.claim()
            # One that Google has taken back keeps this mark, and is mended after the rollout.
            await replica.edit(lambda backend, server: backend.assign(server, job.spec))
            with suppress(NextZone):
                if await replica.is_up():
                    await job.run.step(self._require_cover)
                    await self._change(replica)
                    await give_traffic(replica)
                    count += 1
                    self._report.note_replicas_done(count)
            await replica.unclaim()
        if self._is_added and not await job.run.step(self._has_other_traffic):
            await self._replace_lost()
            self._report.warnings.append(
                "Its server was lost meanwhile, so the added server has taken its place."
            )

    async def take_back(self) -> None:
        job, failures = self._job, []

        def unmark(backend: Backend, _: Server) -> None:
            for server in backend.serving:
                if server.id not in self._changed:
                    backend.assign(server, job.task.former_spec)

        await job.edit(unmark)
        for identity in reversed(self._changed):
            replica = job.on(identity, job.task.former_spec)
            await replica.claim()
            try:
                with suppress(Problem):  # DNS must not keep a worse version in service.
                    await drain(replica)
                await _run_settings(replica, "back")
                with suppress(Problem):  # The observer mends it.
                    await give_traffic(replica)
                await replica.unclaim()
            except Problem as problem:
                await replica.edit(lambda b, server: b.assign(server, job.task.former_spec))
                failures.append(await left_failed(replica, problem))
        if failures and self._is_added and not await job.run.step(self._has_other_traffic):
            await self._stay_on_added(self._changed)
            evidence = [part for part in failures[0].parts if part.kind == "preformatted"]
            raise Problem(failures[0].message, Paragraph(KEPT), *evidence)
        if failures:
            raise failures[0]
        if self._is_added and await job.run.step(self._is_needed_for_good):
            await self._replace_lost()
            raise Problem(f"Its server was lost meanwhile. {KEPT}")

    async def close(self) -> None:
        if not self._is_added:
            return
        added = self._job.on(self._first)
        try:
            self._report.warnings += await drain(added)
            await remove(added)
        except Problem as problem:
            name = (await added.read())[1].resource.name
            raise LeftBehind(f"The added {name} is still there. {problem.message}") from None
        await try_to_publish(added)

    async def _bring_up(self, added: Job) -> Booted:
        try:
            booted = await Placement(added).boot()
        except Problem:
            await abandon(added)
            raise
        await added.edit(lambda _, server: server.come_up())
        return booted

    async def _change(self, replica: Job) -> Booted:
        await replica.claim()
        try:
            self._report.warnings += await drain(replica)
            await replica.run.stop_if_cancelled()
        except Problem:
            with suppress(Problem):  # Now, since the added server is drained next.
                await give_traffic(replica)
            raise
        self._changed.append(replica.task.server)
        return await _run_settings(replica, "change")

    async def _is_needed_for_good(self) -> bool:
        """Waits while the added server alone serves and a replica may yet come back."""
        job = self._job
        end = now() + job.settings.timing.boot
        while await self._serves_alone(backend := (await job.read())[0]):
            # The observer does not mend one that this operation has claimed.
            free = [server for server in backend.serving if server.operation_id != job.run.id]
            if now() > end or not any(map(_may_come_back, free)):
                return True
            await job.show("the added server serves until a replica is back")
            await job.pause()
        return False

    async def _serves_alone(self, backend: Backend) -> bool:
        if backend.is_past_its_lease or not backend.server_called(self._first).in_traffic:
            return False
        ready = [self._job.on(s.id) for s in backend.serving if s.state is State.READY]
        try:
            if any([await replica.is_up() for replica in ready]):
                return False
            await self._require_cover()
        except Problem:
            return False
        return True

    async def _replace_lost(self) -> None:
        lost = self._job.on(await self._job.run.step(self._least_missed))
        await lost.claim()
        await self._stay_on_added([lost.task.server])

    async def _stay_on_added(self, replaced: list[str]) -> None:
        """It is all that serves. Those replicas become orphans, for on-call to delete."""

        def hand_over(backend: Backend, added: Server) -> None:
            backend.hand_over([*map(backend.server_called, replaced)], [added])
            backend.put_in_force(self._job.spec)

        await self._job.on(self._first).edit(hand_over)
        self._is_added = False

    async def _add_row(self) -> str:
        job = self._job

        def add(backend: Backend, replica: Server) -> None:
            if not any(server.duty is Duty.JOINING for server in backend.servers):
                resource = unplaced(job.spec, job.name, job.run.id, replica.resource.project)
                backend.add_server(resource, job.spec, replica.is_fallback).claim(job.run.id)

        await job.edit(add)
        return next(s.id for s in (await job.read())[0].servers if s.duty is Duty.JOINING)

    async def _spare_replica(self) -> str | None:
        in_traffic = (await self._job.read())[0].in_traffic
        return in_traffic[-1].id if len(in_traffic) > 1 else None

    async def _other_replicas(self) -> list[str]:
        """The sick first, since taking them out costs nothing."""
        others = [s for s in (await self._job.read())[0].serving if s.id != self._first]
        return [server.id for server in sorted(others, key=lambda server: server.in_traffic)]

    async def _least_missed(self) -> str:
        return (await self._job.read())[0].spare(1)[0].id

    async def _has_other_traffic(self) -> bool:
        others = [s.id for s in (await self._job.read())[0].in_traffic if s.id != self._first]
        return any([await self._job.on(identity).is_up() for identity in others])

    async def _require_cover(self) -> None:
        """Nobody else watches the first server, which is about to carry a replica's callers."""
        try:
            await (await self.new()).require_healthy()
        except ServerError as problem:
            raise Problem(f"The new server has stopped answering. {problem.message}") from None


def _may_come_back(lost: Server) -> bool:
    """One that is still called ready has not been missed yet."""
    if lost.outage:
        return lost.outage.failed_tries < TRIES_IN_ITS_ZONE
    return lost.state in (State.READY, State.LOADING)


async def _run_settings(replica: Job, attempt: str) -> Booted:
    """Leaves the replica up and out of traffic. The version in force stays what it was."""

    def come_up(_: Backend, server: Server) -> None:
        server.come_up()
        server.drain()

    if (status := await replica.status()) is None:
        raise NextZone(f"A server of {replica.name} is gone from the cloud.")
    booted = await apply(replica, status, attempt)
    await replica.edit(come_up)
    return booted
