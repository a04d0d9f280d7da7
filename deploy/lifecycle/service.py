"""Begins each operation on a backend. Every `begin_` is part of the caller's transaction."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from sqlalchemy.orm import Session

from core.columns import new_id
from core.database import lock
from core.errors import Problem, UsageError
from core.messages import Button, Buttons, Paragraph, mention, when
from core.operations.run import AnyWorkflow, Run, Workflow
from core.operations.started import Started
from core.origin import Address, Origin, scheduled
from core.results import Result
from core.runtime import Core
from core.schedules import Schedule
from core.units import now
from deploy.fleet import Fleet
from deploy.lifecycle import approvals, cards, change, launch, power, recovery, removal, traffic
from deploy.lifecycle.installation import UPKEEP, require_project_for
from deploy.lifecycle.job import Job, Lease, Task, progress
from deploy.lifecycle.tasks import on_a_new_server, require_enforcer, task_for
from deploy.lifecycle.watch import Watch
from deploy.lifecycle.zone_records import best_first
from deploy.money.budget import allow_spending
from deploy.planning.alternatives import require_fit
from deploy.planning.hardware import hardware_in_words
from deploy.planning.options import changed
from deploy.planning.presets import preset
from deploy.planning.prices import running_price
from deploy.planning.request import (
    DeployRequest,
    MoveRequest,
    ResizeRequest,
    UpdateRequest,
    candidates,
)
from deploy.planning.terms import Terms, lease_for
from deploy.spec import State
from deploy.tables import Backend, live_backend

# Each kind of operation: the word that leads its message, and its workflow.
OPERATIONS: dict[str, tuple[str, Callable[[Job], Awaitable[Result]]]] = {
    "deploy": ("Deploying", launch.deploy),
    "move": ("Moving", launch.move),
    "start": ("Starting", power.start),
    "stop": ("Stopping", power.stop),
    "recovery": ("Restarting", recovery.recover),
    "restart": ("Restarting", change.restart),
    "update": ("Updating", change.change),
    "resize": ("Resizing", change.change),
    "teardown": ("Deleting", removal.teardown),
}
DOWN_WHILE_LOADING = "It will not answer until the model has loaded again."


class NameTaken(Problem):
    code = "exists"


class Lifecycle:
    def __init__(self, core: Core, fleet: Fleet) -> None:
        self._core, self._fleet, self._settings = core, fleet, core.settings
        self.workflows: list[AnyWorkflow] = [
            Workflow(kind, Task, partial(self._work, kind)) for kind in OPERATIONS
        ]
        watch = Watch(fleet, self._begin_recovery)
        self.schedules = [Schedule("watch", core.settings.timing.sweep, watch.look)]

    def begin_deploy(
        self, session: Session, preset_name: str, request: DeployRequest, origin: Origin
    ) -> Started:
        settings = self._settings
        spec = request.applied_to(preset(preset_name, settings))
        lease = Lease(length=lease_for(spec, request, settings.money.lease))
        places = best_first(session, spec, candidates(spec, request.zone, settings))
        require_fit(spec, settings, request.force)
        self._fleet.google.project  # noqa: B018 - raises, with advice, if none is set
        name = request.name or spec.preset
        self._require_free(session, name)
        asked_in = origin.address
        backend = Backend(
            id=new_id(),
            name=name,
            live_name=name,
            spec=spec,
            state=State.QUEUED,
            generation="",
            owner=origin.actor,
            address=(
                replace(asked_in, thread_ts=None, response_url=None)
                if asked_in.channel
                else self._core.team_channel
            ),
            protected=request.production,
            usd_per_hour=0.0,
            lease=lease.length,
            created_at=now(),
        )
        session.add(backend)
        session.flush()
        task = task_for(backend, settings, lease=lease).model_copy(update={"former": None})
        task = on_a_new_server(task, backend.id, places, request.wait)
        self._allow(session, backend, task, origin)
        return self._begin(session, "deploy", backend, task, origin)

    def begin_start(
        self, session: Session, ref: str | None, origin: Origin, terms: Terms | None = None
    ) -> Started:
        backend, terms = self._idle(session, ref), terms or Terms()
        if not backend.platform.can_stop:
            raise _cannot_start(backend)
        spec = terms.applied_to(backend.spec)
        lease = Lease(length=lease_for(spec, terms, backend.lease))
        task = task_for(backend, self._settings, spec, lease)
        task.protected |= terms.production
        self._allow(session, backend, task, origin)
        return self._begin(session, "start", backend, task, origin)

    def begin_stop(
        self, session: Session, ref: str | None, origin: Origin, reason: str | None = None
    ) -> Started:
        backend = self._idle(session, ref)
        if not backend.platform.can_stop:
            raise Problem(
                f"{backend.name} is a {backend.platform.words.server}, which cannot be stopped. "
                "Only teardown ends its bill.",
                Buttons(cards.ending_buttons(backend)),
            )
        approvals.confirm_if_protected(backend, origin, "Stop", "Its callers will get errors.")
        task = task_for(backend, self._settings).model_copy(update={"reason": reason})
        return self._begin(session, "stop", backend, task, origin)

    def begin_restart(self, session: Session, ref: str | None, origin: Origin) -> Started:
        backend = self._idle(session, ref)
        if backend.state is State.STOPPED:
            return self.begin_start(session, backend.ref, origin)
        approvals.confirm_if_protected(backend, origin, "Restart", DOWN_WHILE_LOADING)
        return self._begin(session, "restart", backend, task_for(backend, self._settings), origin)

    def begin_update(
        self, session: Session, ref: str | None, request: UpdateRequest, origin: Origin
    ) -> Started:
        backend = self._idle(session, ref)
        spec = changed(backend.spec, request)
        if spec == backend.spec:
            raise UsageError(f"That changes nothing on {backend.name}. See help update.")
        if backend.state is State.STOPPED:
            raise Problem(
                f"{backend.name} is stopped, so new settings could not be tested. Start it first.",
                Buttons([cards.button("Start", "start", backend)]),
            )
        require_fit(spec, self._settings, request.force)
        changes = ", ".join(cards.differences(backend.spec, spec))
        approvals.confirm_if_protected(
            backend, origin, "Update", f"{changes}. {DOWN_WHILE_LOADING}"
        )
        task = task_for(backend, self._settings, spec)
        return self._begin(session, "update", backend, task, origin)

    def begin_resize(
        self, session: Session, ref: str | None, request: ResizeRequest, origin: Origin
    ) -> Started:
        backend = self._idle(session, ref)
        spec = changed(backend.spec, request)
        if spec == backend.spec:
            raise UsageError(f"{backend.name} is {hardware_in_words(spec)} already.")
        if not backend.platform.can_stop:
            if request.max_num_seqs:
                raise UsageError("Resizing replaces a TPU. Change --max-num-seqs with update.")
            given = request.model_dump(include=set(MoveRequest.model_fields))
            return self.begin_move(session, backend.ref, MoveRequest(**given), origin)
        require_fit(spec, self._settings, request.force)
        if backend.platform.is_vm and (request.lease or request.keep):
            raise UsageError("A VM keeps its lease through a resize. Change that with extend.")
        lease = None
        if request.lease or request.keep or spec.scales_to_zero != backend.spec.scales_to_zero:
            usual = None if backend.protected else self._settings.money.lease
            lease = Lease(length=lease_for(spec, request, usual))
        changes = ", ".join(cards.differences(backend.spec, spec))
        approvals.confirm_if_protected(
            backend, origin, "Resize", f"{changes}. {DOWN_WHILE_LOADING}"
        )
        task = task_for(backend, self._settings, spec, lease)
        if backend.state is not State.STOPPED:
            self._allow(session, backend, task, origin)
        return self._begin(session, "resize", backend, task, origin)

    def begin_move(
        self, session: Session, ref: str | None, request: MoveRequest, origin: Origin
    ) -> Started:
        backend, settings = self._idle(session, ref), self._settings
        if backend.platform.serverless:
            server = backend.platform.words.server
            raise Problem(f"A {server} cannot move: its URL would change. Deploy another.")
        spec = request.applied_to(backend.spec)
        if spec != backend.spec:
            require_fit(spec, settings, request.force)
        places = best_first(session, spec, candidates(spec, request.zone, settings))
        has_ended = not backend.platform.can_stop and backend.state is State.FAILED
        if backend.resource and spec == backend.spec and not has_ended:
            here = backend.resource.location
            # A TPU also moves to outlast its run limit, and its own zone may be the only one.
            again = [here] if not backend.platform.can_stop and here in places else []
            places = [place for place in places if place != here] + again
        if not places:
            raise UsageError(f"{backend.name} is there already, and no other zone is allowed.")
        lease = Lease(length=lease_for(spec, request, backend.lease))
        task = task_for(backend, settings, spec, lease)
        task = on_a_new_server(task, new_id(), places, request.wait)
        task.protected |= request.production
        task.reason = request.reason
        # Before anyone is asked, although `_allow` checks it too.
        require_enforcer(session, task, origin, settings)
        approvals.approve_move(backend, task, origin, settings)
        self._allow(session, backend, task, origin)
        return self._begin(session, "move", backend, task, origin)

    def begin_teardown(
        self,
        session: Session,
        ref: str,
        origin: Origin,
        reason: str | None = None,
        use: str | None = None,
    ) -> Started:
        """Needs approval, except from a schedule for a TPU whose lease has ended."""
        backend = self._idle(session, ref)
        has_expired = backend.lease_ends_at is not None and backend.lease_ends_at <= now()
        if not (origin.door == "schedule" and not backend.platform.can_stop and has_expired):
            approvals.approve_teardown(backend, origin, reason, use)
        task = task_for(backend, self._settings).model_copy(update={"reason": reason})
        return self._begin(session, "teardown", backend, task, origin)

    async def recent_traffic(self, ref: str, seconds: float) -> str:
        backend = await self._core.database.read(lambda session: self._fleet.managed(session, ref))
        return await traffic.in_words(self._fleet, backend, seconds)

    def _begin_recovery(self, session: Session, backend: Backend) -> None:
        if recovery.is_due(session, self._core, backend):
            # With no address its message is only stored: the preemption's report tells the news.
            origin, task = scheduled(Address()), task_for(backend, self._settings)
            self._allow(session, backend, task, origin)
            self._begin(session, "recovery", backend, task, origin)

    def _idle(self, session: Session, ref: str | None) -> Backend:
        backend = self._fleet.managed(session, ref)
        self._core.operations.require_idle(session, backend.id)
        # An operation may have ended while we waited for the lock.
        session.refresh(backend)
        return self._fleet.managed(session, backend.ref)

    def _require_free(self, session: Session, name: str) -> None:
        lock(session, f"name:{name}")
        if name in self._settings.backends:
            raise NameTaken(f"{name} is an external backend. Give the new one another --name.")
        if first := live_backend(session, name):
            place = f" in {first.resource.location}" if first.resource else ""
            start = [cards.button("Start", "start", first)] if first.state is State.STOPPED else []
            raise NameTaken(
                f"{name} exists already, and is {first.state}{place}. For a second, give --name.",
                Paragraph(["Deployed by ", mention(first.owner), ", ", when(first.created_at)]),
                Buttons([*start, Button("Status", "status", {"backend": first.ref})]),
            )

    def _allow(self, session: Session, backend: Backend, task: Task, origin: Origin) -> None:
        require_enforcer(session, task, origin, self._settings)
        spec, lease = task.order.spec, task.lease
        is_down = backend.outage is not None or backend.state is State.FAILED
        same_size = (spec.hardware, spec.max_instances) == (
            backend.spec.hardware,
            backend.spec.max_instances,
        )
        allow_spending(
            session,
            self._core,
            backend,
            running_price(spec, self._settings),
            origin,
            lease=lease.ends_at - now() if lease.ends_at else lease.length,
            spec=spec,
            restoring=is_down and same_size,
        )

    def _begin(
        self, session: Session, kind: str, backend: Backend, task: Task, origin: Origin
    ) -> Started:
        message = progress(OPERATIONS[kind][0], "requested", task, self._settings)
        return self._core.operations.begin(
            session,
            kind,
            task,
            origin,
            backend_id=backend.id,
            backend_name=backend.name,
            message=message,
        )

    async def _work(self, kind: str, run: Run, task: Task) -> Result:
        if kind in UPKEEP:
            await run.step(require_project_for, kind, self._fleet)
        doing, workflow = OPERATIONS[kind]
        return await workflow(Job(self._fleet, run, task, doing))


def _cannot_start(backend: Backend) -> Problem:
    if backend.state is State.STOPPED:
        *_, buttons = cards.stopped(backend)
        return Problem(f"{backend.name} is stopped. {cards.how_to_start(backend)}", buttons)
    return Problem(
        f"{backend.name} is a {backend.platform.words.server}, which cannot be stopped or started.",
        Buttons([cards.button("Restart its engine", "restart", backend)]),
    )
