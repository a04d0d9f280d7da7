"""Which backend an alert is about, and whether something that we did explains it."""

from datetime import datetime, timedelta
from functools import cached_property

from sqlalchemy import select
from sqlalchemy.orm import Session

from alerts.incidents import backends
from alerts.incidents.alert import Alert, Subject
from alerts.incidents.backends import OperationHistory
from core.operations.tables import Operation
from core.units import now
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.google import labels
from deploy.lease import ENDINGS
from deploy.server import Duty, Server
from deploy.spec import MANAGED, State

# The server may still be draining a benchmark's queue.
BENCH_AFTERMATH = timedelta(seconds=30)
# How long after a server's end an entry that names it is still taken to be about it.
LATE_NEWS = timedelta(hours=1)


class Owners:
    """Finds the backends of one transaction's alerts."""

    def __init__(self, session: Session, fleet: Fleet) -> None:
        self._session, self._fleet = session, fleet
        self._live = fleet.all(session)

    def backend_of(self, subject: Subject) -> Backend | None:
        live, deployment = self._live, subject.labels.get(labels.DEPLOYMENT)
        # An adopted server has no deployment label, or still has that of its former life.
        labelled = [backend for backend in live if backend.id == deployment]
        if found := labelled or [b for b in live if any(_is_from(subject, s) for s in b.serving)]:
            return found[0]
        if deployment:
            return self._fleet.by_id(self._session, deployment)
        if name := subject.labels.get(labels.BACKEND):
            return next((backend for backend in live if labels.value(backend.name) == name), None)
        # Google's own entries have no labels, and may be about a server on trial or just deleted.
        backend_id = self._backends_of_other_servers.get(subject.name.removesuffix("-node"))
        return self._fleet.by_id(self._session, backend_id)

    @cached_property
    def _backends_of_other_servers(self) -> dict[str, str | None]:
        """By name alone, since a server that is not a replica may have left its zone already."""
        is_gone = Server.state == State.GONE
        is_aside = (Server.duty != Duty.SERVING) & ~is_gone
        is_just_gone = is_gone & (Server.state_since > now() - LATE_NEWS)
        servers = self._session.scalars(select(Server).where(is_aside | is_just_gone))
        return {server.resource.name: server.backend_id for server in servers}


def is_expected(alert: Alert, backend: Backend | None, history: OperationHistory) -> bool:
    """An operation reports its own failures, and a server that is being shut down complains."""
    if backend is None:
        return False
    if backend.deleted_at or backend.state is State.DELETING:
        return True
    if any(_is_from(alert.subject, s) for s in backend.made if s not in backend.serving):
        return True
    if history.is_on_trial(alert.subject.labels.get(labels.GENERATION, "")):
        return True
    if any(change.kind in ENDINGS for change in history.changes_at(now())):
        return True
    if backends.was_switched_off(backend) and alert.hint.cause not in backends.TAKEN_AWAY:
        return True
    changes = history.changes_at(_moment(alert))
    if alert.hint.cause == "preempted":
        lease = backend.lease_ends_at
        if backend.platform.ending == "teardown" and lease and alert.at >= lease:
            return True
        # Our own restart may have begun before Google stamped the preemption that it answers.
        return any(change.origin.door != "schedule" for change in changes)
    return bool(changes)


def benchmark_behind(alert: Alert, history: OperationHistory) -> Operation | None:
    is_overload = alert.hint.cause == "overloaded"
    return history.benchmark_at(_moment(alert), BENCH_AFTERMATH) if is_overload else None


def _moment(alert: Alert) -> datetime:
    """A log line is about the time of its writing. A Monitoring alert is true until it closes."""
    return now() if alert.source == "monitoring" else alert.at


def _is_from(subject: Subject, server: Server) -> bool:
    resource = server.resource
    if server.generation and subject.labels.get(labels.GENERATION) == server.generation:
        return True
    is_here = subject.location in ("", resource.location) and resource.kind in MANAGED
    return is_here and subject.name in (resource.name, f"{resource.name}-node")
