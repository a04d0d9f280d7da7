"""Getting one new server: from zone to zone, until it has hardware and its engine answers."""

from collections import Counter
from datetime import datetime
from functools import partial

from core.errors import Problem, Transient
from core.units import now, rough_duration
from deploy.backend import Backend
from deploy.contract import NextZone, Order, Phase, Resource, ServerStatus
from deploy.lifecycle.boot import Booted, BootFailed, Interrupted, boot
from deploy.lifecycle.job import Job
from deploy.lifecycle.removal import delete
from deploy.lifecycle.search import WORTH_ANOTHER_ZONE, Search, remember
from deploy.server import Duty, Server
from deploy.spec import Spec


class LeftBehind(Problem):
    code = "left_behind"


def unplaced(spec: Spec, name: str, suffix: str, project: str) -> Resource:
    """The suffix keeps a late or repeated step from touching a later server of the same name."""
    return Resource(kind=spec.kind, name=f"gemma-{name}-{suffix}", location="", project=project)


async def add_servers(*jobs: Job) -> list[Booted]:
    """Brings up servers that are joining, with no traffic yet. If one fails, none is left."""
    placements, booted = [Placement(job) for job in jobs], []
    try:
        # They load side by side, since all get their hardware before any is waited for.
        for placement in placements:
            await placement.get_hardware()
        for placement in placements:
            booted.append(await placement.boot())
            await placement.job.edit(Backend.come_up)
    except Problem:
        await abandon(*jobs)
        raise
    return booted


async def abandon(*jobs: Job) -> None:
    """Deletes servers that this operation made. Raises LeftBehind only after trying them all."""
    left = []
    for job in jobs:
        try:
            await _leave_place(job, may_exist=True)
        except LeftBehind as problem:
            left.append(problem.message)
    if left:
        raise LeftBehind(" ".join(left))


class Placement:
    """Leaves nothing in the zones that it gives up on. A server that failed to boot stays."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._search: Search | None = None
        self._attempts = 0
        # Of the place where it has hardware: the order, when that was given, and when granted.
        self._held: tuple[Order, datetime, datetime] | None = None

    async def get_hardware(self) -> None:
        job = self.job
        if self._search is None:
            self._search = Search(await job.run.step(_emptiest_first, job), job.task.wait)
        while self._held is None:
            if not self._search.remaining:
                spec = (await job.read())[1].adapted(job.spec)
                raise self._search.exhausted(job.platform.hardware_in_words(spec))
            await job.run.stop_if_cancelled()
            await self._try(self._search)

    async def boot(self) -> Booted:
        while True:
            await self.get_hardware()
            assert self._held
            order, began, granted_at = self._held
            try:
                return await boot(self.job, order, granted_at)
            except BootFailed:
                raise
            except Problem as problem:
                await self._give_up(order, began, problem, may_exist=True)

    async def _try(self, search: Search) -> None:
        job, location, is_accepted = self.job, search.remaining[0], False
        self._attempts += 1
        began = await job.clock()
        await job.edit(lambda _, server: server.try_in(location))
        await job.show(f"provisioning in {location}")
        order = await job.order(str(self._attempts), search.turn)
        try:
            await job.run.step(job.provider.create, order, order.generation)
            is_accepted = True
            status = await job.status()
            job.shared.has_queued |= status is not None and status.phase is Phase.QUEUED
            status = await job.run.step(_wait_for_hardware, job, order, began, search)
        except Problem as problem:
            may_exist = is_accepted or isinstance(problem, Transient)
            await self._give_up(order, began, problem, may_exist)
            return
        await job.run.write(partial(remember, order.spec, location, None))
        await job.grant(order, status)
        await job.edit(_begin_lease)
        self._held = order, began, await job.clock()

    async def _give_up(
        self, order: Order, began: datetime, problem: Problem, may_exist: bool
    ) -> None:
        """Raises unless another zone is worth a try."""
        assert self._search
        job, location, self._held = self.job, order.resource.location, None
        await _leave_place(job, may_exist)
        if not isinstance(problem, WORTH_ANOTHER_ZONE):
            raise problem
        await job.run.write(partial(remember, order.spec, location, problem))
        self._search.refused(location, problem, await job.clock() - began)
        job.history = self._search.attempts()


async def _emptiest_first(job: Job) -> list[str]:
    """So that one zone's trouble takes as few of the backend's servers as possible."""
    backend, _ = await job.read()
    staying = Counter(s.resource.location for s in backend.servers if s.id not in job.task.leaving)
    leaving = {s.resource.location for s in backend.servers if s.id in job.task.leaving}
    return sorted(job.task.locations, key=lambda place: (staying[place], place in leaving))


def _begin_lease(backend: Backend, server: Server) -> None:
    """That of a server which is joining begins with its hand-over."""
    if server.duty is Duty.SERVING:
        backend.accept(server, server.granted_at)


async def _wait_for_hardware(
    job: Job, order: Order, began: datetime, search: Search
) -> ServerStatus:
    resource, shown = order.resource, Phase.PROVISIONING
    while True:
        status = await job.provider.find(resource)
        if status is None or status.phase in (Phase.STOPPED, Phase.DELETING):
            if shown is Phase.QUEUED:
                raise NextZone(f"The request in {resource.location} ended with nothing free.")
            raise Interrupted(f"{resource.location} took the server back before it ran.")
        if job.platform.has_hardware(status):
            return status
        if status.phase is Phase.FAILED:
            await job.provider.raise_if_failed(resource)
        if status.phase is Phase.QUEUED and now() > began + order.wait_limit:
            raise NextZone(f"Nothing came free in {resource.location} within the wait limit.")
        if status.phase is Phase.QUEUED and shown is not Phase.QUEUED:
            await job.edit(lambda _, server: server.queue())
            await job.show(f"waiting for capacity, up to {rough_duration(search.wait)}")
        elif status.phase is not shown:
            await job.edit(lambda _, server: server.provision())
            await job.show("provisioning")
        shown = status.phase
        await job.pause()


async def _leave_place(job: Job, may_exist: bool) -> None:
    try:
        await delete(job)
    except Problem as problem:
        # Whatever refused the order may refuse a look as well.
        if may_exist:
            resource = (await job.read())[1].resource
            raise LeftBehind(
                f"{resource.name} in {resource.location} could not be removed. {problem.message}"
            ) from None
    await job.edit(Backend.give_up_place)
