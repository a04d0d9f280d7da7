"""What was being done to a backend at the time of an incident."""

from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from alerts.incidents.incident import Act
from core.operations import ledger
from core.operations.tables import Operation
from core.redaction import redact
from core.settings import Settings
from deploy.backend import Backend
from deploy.spec import State

BENCH = "bench"
TAKEN_AWAY = ("preempted", "hardware_fault")
RECENT_OPERATIONS = 10


class OperationHistory:
    """The recent operations on the servers that a backend's callers reach, the newest first."""

    def __init__(self, session: Session, backend_id: str | None) -> None:
        recent = ledger.latest(session, RECENT_OPERATIONS, backend_id) if backend_id else []
        backend = session.get(Backend, backend_id) if recent else None
        # A move works on another server, until that has taken over.
        self._serving = backend.serving if backend else []
        others = {s.id for s in backend.made if s not in self._serving} if backend else ()
        self._all = [one for one in recent if one.arguments.get("server") not in others]
        self.changes = [operation for operation in self._all if operation.kind != BENCH]

    def running_at(self, moment: datetime, grace: timedelta = timedelta(0)) -> list[Operation]:
        """The one test of whether an operation was working on the server."""
        begun = (operation for operation in self._all if operation.started_at <= moment)
        return [o for o in begun if (end := self._end_of(o)) is None or moment <= end + grace]

    def _end_of(self, operation: Operation) -> datetime | None:
        """A move lets go of the new server once that serves, and a rollout holds one at a time."""
        is_holding = any(server.operation_id == operation.id for server in self._serving)
        has_let_go = operation.kind == "move" or operation.finished_at is None
        if is_holding or operation.kind == BENCH or not has_let_go:
            return operation.finished_at
        came_up = max((s.ready_at for s in self._serving if s.ready_at), default=None)
        return min(filter(None, (came_up, operation.finished_at)), default=None)

    def is_on_trial(self, generation: str) -> bool:
        """Whether a rollout started this engine, and has not put it in force."""
        rollouts = tuple(f"{one.id}-" for one in self.changes if one.arguments.get("rollout"))
        is_in_force = any(server.generation == generation for server in self._serving)
        return generation.startswith(rollouts) and not is_in_force

    def benchmark_at(self, moment: datetime, grace: timedelta) -> Operation | None:
        return next((o for o in self.running_at(moment, grace) if o.kind == BENCH), None)

    def changes_at(self, moment: datetime) -> list[Operation]:
        return [operation for operation in self.running_at(moment) if operation.kind != BENCH]

    def changes_since(self, moment: datetime) -> list[Operation]:
        return [c for c in self.changes if c.finished_at is None or c.finished_at > moment]


def subject_key(backend_id: str) -> str:
    return f"backend/{backend_id}"


def as_act(operation: Operation) -> Act:
    """Such as "update (max-model-len 32768 → 19200)", with who asked for it."""
    what = f"{operation.kind} ({operation.change})" if operation.change else operation.kind
    ending = "" if operation.state in ("running", "done") else f", {operation.state}"
    return Act(redact(what)[:200] + ending, operation.origin.actor, operation.started_at)


def log_filter_of(backend: Backend, settings: Settings) -> str | None:
    return backend.platform.logs_of(settings, backend.name, backend.id, backend.server.resource)


def was_switched_off(backend: Backend | None) -> bool:
    """By a person or a lease, here or in the console. A preempted VM has an outage."""
    return backend is not None and backend.state is State.STOPPED and not backend.server.outage
