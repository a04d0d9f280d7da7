"""What the beginning and the end of every operation on a backend have in common."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from sqlalchemy.orm import Session

from core.columns import new_id
from core.errors import Problem, UsageError
from core.messages import Message
from core.operations import ledger
from core.operations.heartbeats import bot_is_live
from core.operations.started import Started
from core.operations.tables import Operation
from core.origin import BOT, Origin
from core.results import Result
from core.workflows.run import AnyWorkflow, Run, Workflow
from deploy import cards, notices
from deploy.backend import Backend
from deploy.fleet import Fleet, locked
from deploy.lease import Lease, Reservation
from deploy.lifecycle import change, launch, recovery, relabelling, removal, routing
from deploy.lifecycle.installation import UPKEEP, require_project_for
from deploy.lifecycle.job import Job, Task, progress
from deploy.lifecycle.placement import unplaced
from deploy.money import budget
from deploy.observer import Observer
from deploy.planning.prices import price_of_all
from deploy.planning.request import PlaceOptions, run_limit
from deploy.rates import price_in_place
from deploy.server import Server
from deploy.spec import Spec, State

Work = Callable[[Job], Awaitable[Result]]
# Each kind of operation: the word that leads its message, and its workflow.
OPERATIONS: dict[str, tuple[str, Work]] = {
    "deploy": ("Deploying", launch.deploy),
    "move": ("Moving", launch.move),
    "scale": ("Resizing", launch.scale),
    "replacement": ("Replacing a server of", launch.replace),
    "start": ("Starting", change.start),
    "stop": ("Stopping", change.stop),
    "recovery": ("Restarting", change.recover),
    "restart": ("Restarting", change.restart),
    "update": ("Updating", change.change),
    "rollback": ("Rolling back", change.change),
    "resize": ("Resizing", change.change),
    "relabel": ("Relabelling", relabelling.relabel),
    "teardown": ("Deleting", removal.teardown),
}
# These mend a server and change nothing that people want, so a search cannot undo them.
MENDING = ("restart", "recovery")
SEARCHING = ("move", "scale", "replacement")
STARTING_UP = ("start", "recovery", "replacement")
# These claim each replica when its turn comes, so that the others are watched meanwhile.
IN_TURN = ("restart", "update", "rollback", "resize")


class Starter:
    def __init__(self, fleet: Fleet, observer: Observer, roll: Work) -> None:
        """`roll` takes the place of an operation's workflow when its task is a rollout."""
        self._fleet, self._observer, self._roll = fleet, observer, roll
        self._core, self._settings = fleet.core, fleet.core.settings
        self.workflows: list[AnyWorkflow] = [
            Workflow(kind, Task, partial(self._work, kind), self._on_end) for kind in OPERATIONS
        ]

    def join(
        self, backend: Backend, spec: Spec, count: int, is_fallback: bool = False
    ) -> list[Server]:
        project = backend.server.resource.project or self._fleet.google.project
        places = [unplaced(spec, backend.name, new_id(), project) for _ in range(count)]
        return [backend.add_server(place, spec, is_fallback) for place in places]

    def idle(self, session: Session, ref: str | None, beside_a_search: bool = False) -> Backend:
        backend = locked(session, self._fleet.managed(session, ref).id)
        may_join = beside_a_search and [s.operation_id for s in backend.serving] == [None]
        self._core.operations.require_idle(session, backend.id, SEARCHING if may_join else [])
        # It may have been deleted while we waited for the lock.
        return self._fleet.managed(session, backend.ref)

    def require_enforcer(
        self, session: Session, spec: Spec, lease: Lease | None, origin: Origin
    ) -> None:
        length = lease and lease.length
        needs_bot = length and run_limit(spec, length, self._settings) is None
        at_terminal = origin.door in ("cli", "mcp")
        if needs_bot and at_terminal and not bot_is_live(session, self._settings.timing.takeover):
            raise UsageError(
                "No bot is running to end the lease, and Google sets no limit on this server. "
                "Add --keep and end it yourself, or run gemma-ops serve."
            )

    def allow(
        self,
        session: Session,
        backend: Backend,
        spec: Spec,
        lease: Lease | None,
        origin: Origin,
        protected: bool = False,
        servers: int | None = None,
        move: PlaceOptions | None = None,
    ) -> Reservation:
        """`servers` is how many there are to be, if not as many as the backend has replicas."""
        self.require_enforcer(session, spec, lease, origin)
        servers = servers or backend.replicas
        if move:
            price = price_of_all([spec] * servers, self._settings, move.zone)
        else:
            price = price_in_place(backend, spec, self._settings, servers)
        wanted = Reservation(
            spec=spec, usd_per_hour=price, servers=servers, lease=lease, protected=protected
        )
        budget.allow(session, self._core, backend, wanted, origin)
        return wanted

    def begin(
        self,
        session: Session,
        kind: str,
        backend: Backend,
        task: Task,
        origin: Origin,
        reserved: Reservation | None = None,
    ) -> Started:
        server = backend.server_called(task.server)
        title = f"{OPERATIONS[kind][0]} {backend.name}: requested"
        started = self._core.operations.begin(
            session,
            kind,
            task,
            origin,
            backend_id=backend.id,
            backend_name=backend.name,
            message=progress(title, task, backend, self._settings),
            change=task.facts.get("Change", ""),
            beside=_may_run_beside(session, kind, backend, server),
        )
        claimed = [task.server, *([] if kind in IN_TURN else task.servers)]
        for each in [] if task.rollout else claimed:
            backend.server_called(each).claim(started.operation)
        if reserved:
            backend.reserve(started.operation, reserved)
        return started

    async def _work(self, kind: str, run: Run, task: Task) -> Result:
        if kind in UPKEEP:
            await run.step(require_project_for, kind, self._fleet)
        doing, workflow = OPERATIONS[kind]
        job = Job(self._fleet, self._observer, run, task, doing)
        try:
            return await (self._roll if task.rollout else workflow)(job)
        except Problem:
            await routing.restore_traffic(job)
            raise

    def _on_end(self, session: Session, operation: Operation, outcome: Message) -> None:
        backend = locked(session, operation.backend_id)
        backend.release(operation.id)
        is_failed_try = operation.kind == "recovery" and operation.state != "done"
        if is_failed_try:
            recovery.after_a_try(session, self._core, backend, operation, outcome)
        evidence = outcome.parts if is_failed_try else ()
        was_called_off = operation.state == "cancelled" and operation.cancelled_by != BOT
        if was_called_off and operation.kind in STARTING_UP and backend.server.is_down:
            backend.rest()  # Or its schedule would try again at once.
        notices.settle(session, self._core, backend, *evidence)
        if operation.kind in ("replacement", "start") and operation.origin.door == "schedule":
            recovery.tell_if_it_worked(session, self._core, backend, operation, outcome)
        elif any(outcome.buttons()):
            notices.show_card(session, self._core, backend, operation.message_key)


def _may_run_beside(session: Session, kind: str, backend: Backend, server: Server) -> list[str]:
    """The kinds of operation that need not end before this one begins."""
    # A rollout updates this replica later, unless it has given it the new version already.
    if kind == "recovery" and server.version == backend.version:
        other = ledger.running_on(session, backend.id)
        if other and other.arguments.get("rollout"):
            return [other.kind]
    return list(SEARCHING) if kind in MENDING else []


def task_for(
    backend: Backend, servers: Sequence[Server] = (), spec: Spec | None = None, **more: Any
) -> Task:
    """With no `servers`, on each replica that Google has not taken, those out of traffic first."""
    left = [server for server in backend.serving if server.state is not State.ENDED]
    servers = servers or sorted(left, key=lambda server: server.in_traffic) or [backend.server]
    spec = spec or backend.spec
    task = Task(
        server=servers[0].id,
        spec=spec,
        former_spec=backend.spec,
        former_state=servers[0].state,
        servers={server.id: server.state for server in servers},
        **more,
    )
    shown = {"Change": cards.differences(backend.spec, spec), "Why": task.reason}
    task.facts |= {name: text for name, text in shown.items() if text}
    return task
