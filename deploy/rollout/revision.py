"""A canary that is a revision of the backend's own service."""

from deploy.backend import Backend
from deploy.contract import Order, Revisions, ServerStatus
from deploy.lifecycle.boot import Booted, boot
from deploy.lifecycle.job import Job
from deploy.rollout.report import RolloutReport
from deploy.server import Server
from serving.server import WAKING_SECONDS, ModelServer


class RevisionCanary:
    """The service's record stays as it is, unclaimed and watched, until all traffic has moved."""

    def __init__(self, job: Job, report: RolloutReport, revisions: Revisions) -> None:
        self._job, self._report, self._revisions = job, report, revisions
        self._order: Order | None = None

    async def start(self) -> Booted:
        job = self._job.on(self._job.task.server)
        job.provider = self._revisions
        await job.edit(lambda backend, _: backend.number(job.spec))
        since, self._order = await job.clock(), await job.order("change")
        await job.run.step(self._revisions.configure, self._order, self._order.generation)
        booted = await boot(job, self._order, since, in_place=True)
        self._report.note(f"Started a new revision, with {job.platform.words.spare}")
        return booted

    async def new(self) -> ModelServer:
        assert self._order
        return await self._reach(await self._revisions.find(self._order.resource))

    async def old(self) -> dict[str, ModelServer]:
        assert self._order
        server = await self._reach(await self._revisions.find_old(self._order.resource))
        await server.require_healthy(WAKING_SECONDS)
        return {"old": server}

    async def open(self) -> None:
        assert self._order
        await self._job.run.step(self._revisions.share, self._order, f"{self._job.run.id}-share")

    async def spread(self) -> None:
        job, order = self._job, self._order
        assert order

        def come_up(backend: Backend, server: Server) -> None:
            job.begin_loading(order, backend, server)
            server.come_up()

        await job.run.stop_if_cancelled()
        await job.run.step(self._revisions.settle, order, f"{job.run.id}-new", on_new=True)
        await job.edit(come_up)

    async def take_back(self) -> None:
        if self._order:
            attempt = f"{self._job.run.id}-old"
            await self._job.run.step(self._revisions.settle, self._order, attempt, on_new=False)

    async def close(self) -> None:
        """A revision with no traffic and no tag has no instance, and costs nothing."""

    async def _reach(self, status: ServerStatus | None) -> ModelServer:
        backend, _ = await self._job.read()
        return self._job.fleet.connect_at(backend, status)
