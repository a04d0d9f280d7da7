"""An operation, turned to one of its servers: what it was asked, and the steps that all share."""

import asyncio
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import BaseModel
from sqlalchemy.orm import Session

from core.errors import Cancelled
from core.messages import Buttons, Facts, Message, Part, Tone
from core.operations import ledger
from core.operations.tables import Operation
from core.settings import Settings
from core.units import now
from core.workflows.run import Run
from deploy import cards, notices
from deploy.backend import Backend
from deploy.contract import Order, Phase, ServerStatus
from deploy.fleet import Fleet, locked
from deploy.lifecycle.rolling import RolloutPlan
from deploy.observer import Observer
from deploy.planning.prices import running_price, stopped_price
from deploy.planning.request import run_limit
from deploy.platforms.registry import PLATFORMS
from deploy.server import Server
from deploy.spec import Spec, State


class Task(BaseModel):
    """An operation's arguments. All else it reads from the backend when it needs it."""

    server: str
    # What the server is to run; and what it ran, and its state, when this was asked.
    spec: Spec
    former_spec: Spec
    former_state: State
    # Every server that it makes or changes, each with its state then; and those that it deletes.
    servers: dict[str, State] = {}
    leaving: list[str] = []
    # They are left as orphans instead, which only on-call can have deleted.
    keeps_leaving: bool = False
    # How many replicas the backend is to have from now on.
    replicas: int | None = None
    # Shown while it works, such as the lease or the reason.
    facts: dict[str, str] = {}
    reason: str | None = None
    # For a new server: where to look, and for how long in all.
    zone: str | None = None
    locations: list[str] = []
    wait: timedelta = timedelta(hours=4)
    # None for a change in place.
    rollout: RolloutPlan | None = None


@dataclass
class SharedState:
    """What holds for the whole operation, whichever server it has turned to."""

    # Off while it undoes or deletes, which must reach its end.
    is_cancellable: bool = True
    has_queued: bool = False


class Job:
    def __init__(self, fleet: Fleet, observer: Observer, run: Run, task: Task, doing: str) -> None:
        self.fleet, self.observer, self.run, self.task = fleet, observer, run, task
        self.settings = fleet.core.settings
        self.provider = PLATFORMS[task.spec.kind].provider(fleet.google)
        self.platform = PLATFORMS[task.spec.kind]
        self.name = run.backend_name
        self.spec, self.doing = task.spec, doing
        # Shown under the facts, such as the zones tried so far.
        self.history: list[Part] = []
        self.shared = SharedState()

    @property
    def cancellable(self) -> bool:
        return self.shared.is_cancellable

    @cancellable.setter
    def cancellable(self, is_cancellable: bool) -> None:
        self.shared.is_cancellable = is_cancellable

    def on(self, server_id: str, spec: Spec | None = None) -> "Job":
        """The same operation, turned to another server."""
        job, state = copy(self), self.task.servers.get(server_id, self.task.former_state)
        job.task = self.task.model_copy(update={"server": server_id, "former_state": state})
        job.spec = spec or self.spec
        return job

    def each(self) -> list["Job"]:
        return [self.on(server_id) for server_id in self.task.servers]

    async def read(self, server_id: str | None = None) -> tuple[Backend, Server]:
        """As they are now. Outside a step, only messages may depend on it."""
        backend = await self.run.read(lambda s: s.get_one(Backend, self.run.backend_id))
        return backend, backend.server_called(server_id or self.task.server)

    async def edit(self, change: Callable[[Backend, Server], object]) -> None:
        """Changes the backend as it is now, so that no old copy is ever written back."""

        def edit(session: Session) -> None:
            backend = locked(session, self.run.backend_id)
            # A process that was paused may get here after another has finished the operation.
            if session.get_one(Operation, self.run.id).state != "running":
                raise Cancelled("This operation has ended already.")
            change(backend, backend.server_called(self.task.server))
            notices.settle(session, self.fleet.core, backend)

        await self.run.write(edit)

    async def claim(self) -> None:
        """Waits for a restart of the server to end. Nobody else watches or mends it then."""

        def claim_if_free(_: Backend, server: Server) -> None:
            if server.operation_id is None:
                server.claim(self.run.id)

        async def wait_for_it() -> None:
            while (await self.read())[1].operation_id != self.run.id:
                await self.edit(claim_if_free)
                if (await self.read())[1].operation_id != self.run.id:
                    await self.pause()

        await self.run.step(wait_for_it)

    async def unclaim(self) -> None:
        """For a replica. A server that is joining or leaving stays claimed to the end."""
        await self.edit(lambda _, server: server.claim(None))

    async def order(self, attempt: str, wait: timedelta | None = None) -> Order:
        async def write_order() -> Order:
            backend, server = await self.read()
            return Order(
                resource=server.resource,
                spec=server.adapted(self.spec),
                backend=backend.name,
                deployment=backend.id,
                owner=backend.owner,
                team=backend.team,
                generation=f"{self.run.id}-{server.id}-{attempt}",
                run_limit=run_limit(self.spec, backend.lease_for_a_run(self.run.id), self.settings),
                wait_limit=wait or self.task.wait,
            )

        return await self.run.step(write_order)

    async def status(self) -> ServerStatus | None:
        async def ask_google() -> ServerStatus | None:
            return await self.fleet.status_of((await self.read())[1])

        return await self.run.step(ask_google)

    async def is_up(self) -> bool:
        """By Google's word, since the observer may not have seen a loss yet."""
        status = await self.status()
        return status is not None and self.platform.has_hardware(status)

    async def note_if_stopped(self, status: ServerStatus | None) -> None:
        """It may have stopped while no bot looked, and its bill ended then."""
        if status and status.phase is Phase.STOPPED and self.task.former_state is not State.STOPPED:
            price = stopped_price(self.task.former_spec, self.settings, status.resource.location)
            await self.edit(lambda _, server: server.stop(price, status.stopped_at))

    async def grant(self, order: Order, status: ServerStatus) -> None:
        """The server has its hardware, and bills."""

        def granted(backend: Backend, server: Server) -> None:
            # The bot may have been down when the hardware came, but Google's limit tells.
            began = status.run_ends_at and order.run_limit and status.run_ends_at - order.run_limit
            backend.assign(server, self.spec)
            price = running_price(order.spec, self.settings, order.resource.location)
            server.grant(status, price, min(now(), began or now()))

        await self.edit(granted)

    def begin_loading(self, order: Order, backend: Backend, server: Server) -> None:
        """An edit: the server keeps its hardware, and starts the order's engine."""
        backend.assign(server, self.spec)
        price = running_price(order.spec, self.settings, order.resource.location)
        server.load(order.generation, price)

    async def show(self, stage: str) -> None:
        backend, _ = await self.read()
        cancel = [Buttons([ledger.cancel_button(self.run.id)])] if self.cancellable else []
        task = self.task.model_copy(update={"spec": self.spec})
        title = f"{self.doing} {self.name}: {stage}"
        await self.run.show(progress(title, task, backend, self.settings, *self.history, *cancel))

    async def clock(self) -> datetime:
        async def read_clock() -> datetime:
            return now()

        return await self.run.step(read_clock)

    async def pause(self) -> None:
        if self.cancellable:
            await self.run.pause()
        else:
            await asyncio.sleep(self.settings.timing.poll.total_seconds())


def progress(title: str, task: Task, backend: Backend, settings: Settings, *parts: Part) -> Message:
    server = backend.server_called(task.server)
    facts = cards.facts(server.adapted(task.spec), server.resource.location, settings)
    if len(backend.servers) > 1:
        facts["Price"] = f"{facts['Price']} for each server"
    return Message(title, [Facts({**facts, **task.facts}), *parts], Tone.WORKING)
