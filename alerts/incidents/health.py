"""A backend's trouble now: from its samples, or from how it came to be out of service."""

from collections.abc import Mapping
from datetime import datetime

from sqlalchemy.orm import Session

from alerts.incidents import store
from alerts.incidents.backends import OperationHistory
from alerts.incidents.incident import Incident
from core.operations import ledger
from core.operations.tables import Operation
from core.settings import Settings
from core.units import now
from deploy import conditions, notices
from deploy.backend import Backend
from deploy.conditions import Condition, Symptom, Trouble
from deploy.lease import ENDINGS
from deploy.samples import Sample, fresh_since, latest_sample, suspects
from deploy.server import Server
from deploy.spec import State

FAILED_RECOVERIES = 2
REPAIRS = ("restart", "replacement")


def trouble_of(
    session: Session,
    settings: Settings,
    backend: Backend,
    samples: Mapping[str, Sample] | None = None,
) -> Trouble | None:
    """`samples` are the suspects, for a caller that asks about many backends."""
    if backend.deleted_at:
        return _deleted_unasked(session, backend, backend.deleted_at)
    samples = suspects(session, settings) if samples is None else samples
    judged = []
    # An operation answers for its server, but our own restart hides no preemption.
    watched = [server for server in backend.serving if server.outage or not server.operation_id]
    for server in [*watched, *backend.stand_ins]:
        if server.state is State.READY:
            sample = samples.get(server.id)
            trouble = sample.trouble if sample and sample.is_about(server) else None
        elif server.state_since < now() - settings.timing.keep_history:
            continue  # The operation that stopped it is forgotten.
        else:
            changes = OperationHistory(session, backend.id).changes
            if (trouble := out_of_service(backend, server, changes)) is None:
                continue
        judged.append((server.resource.name, trouble))
    trouble = conditions.of_backend(judged) or _shortfall(session, backend)
    trouble = trouble or _missed_its_hours(session, backend)
    return None if _is_ours_to_mend(backend) else trouble


def out_of_service(backend: Backend, server: Server, changes: list[Operation]) -> Trouble | None:
    """None if nobody expects it to serve just now. `changes` are the newest first."""
    if server.ready_at is None:
        return None
    since = [change for change in changes if change.started_at > server.ready_at]
    failed = [change for change in since if change.state == "failed"]
    if outage := server.outage:
        if outage.retry_at is None:
            return None  # Whether it was preempted or stopped is about to be known.
        is_lost = outage.failed_tries >= FAILED_RECOVERIES
        news = "It has not come back" if is_lost else "I am starting it again"
        return Trouble(Symptom.PREEMPTED, outage.noticed_at, f"Google took the VM back. {news}.")
    if server.state is State.FAILED:
        after = f" after the {since[0].kind}" if since else ""
        return Trouble(Symptom.FAILED, server.state_since, f"It did not come up{after}.")
    if server.state is State.ENDED and not backend.is_past_its_lease:
        return Trouble(Symptom.PREEMPTED, server.state_since, "Google took its hardware for good.")
    if server.state is not State.STOPPED or any(change.kind in ENDINGS for change in since):
        return None
    if cause := next((c for c in failed if c.arguments.get("former_state") == State.READY), None):
        return Trouble(Symptom.STOPPED, server.state_since, f"The {cause.kind} left it stopped.")
    if backend.timetable and backend.server.is_down and not backend.is_resting:
        return None  # Its schedule starts it, and tells if that fails.
    if backend.protected or not backend.server.is_down:
        detail = "It should be serving, and was not stopped through gemma-ops."
        return Trouble(Symptom.STOPPED, server.state_since, detail)
    return None


def as_callers_see(state: State, incident: Incident | None) -> State:
    """A server that passes its checks is not ready while harm to its callers is open."""
    if state is not State.READY or incident is None or incident.condition is Condition.NOISE:
        return state
    return State.UNHEALTHY if incident.condition.is_outage else State.DEGRADED


def _deleted_unasked(session: Session, backend: Backend, at: datetime) -> Trouble | None:
    """Nothing can bring it back, so this lasts until someone resolves it."""
    if not (backend.protected and backend.server.ready_at):
        return None
    last = ledger.latest(session, 1, backend.id)
    is_closed = store.count(session, Incident.backend_id == backend.id, Incident.resolved_at >= at)
    if is_closed or (last and last[0].kind in ENDINGS):
        return None
    return Trouble(Symptom.DELETED, at, "It is protected, and was deleted outside gemma-ops.")


def _missed_its_hours(session: Session, backend: Backend) -> Trouble | None:
    """Until they open, nobody is calling, and the tries that fail are only the owner's news."""
    shift = backend.due_shift if backend.protected and backend.server.is_down else None
    if shift is None or now() < shift.opens:
        return None
    if all(
        told.topic != notices.Topic.NO_START for told in notices.still_open(session, backend.id)
    ):
        return None
    return Trouble(Symptom.STOPPED, shift.opens, "Its hours have begun, and it did not start.")


def _is_ours_to_mend(backend: Backend) -> bool:
    """Spot servers that we are starting again, with good hope."""
    outages = [server.outage for server in backend.serving]
    are_fresh = all(outage and outage.failed_tries < FAILED_RECOVERIES for outage in outages)
    return are_fresh and not backend.protected


def _shortfall(session: Session, backend: Backend) -> Trouble | None:
    """No sample judges a replica that is gone, or one that the upkeep has taken in hand."""
    in_hand = [s for s in backend.serving if s.operation_id and not s.in_traffic]
    count = len(backend.serving) - len(in_hand) + len(backend.stand_ins)
    if count >= backend.replicas or backend.state is not State.READY:
        return None
    running = ledger.running_on(session, backend.id)
    if running and not (running.kind in REPAIRS and running.origin.door == "schedule"):
        return None
    left_at = [server.routed_at or server.state_since for server in in_hand]
    left_at += [server.state_since for server in backend.made if server.state is State.GONE]
    detail = f"It has {count} of {backend.replicas} replicas."
    return Trouble(Symptom.REPLICA_MISSING, max(left_at, default=backend.created_at), detail)


def served_since(
    session: Session, settings: Settings, backend: Backend, moment: datetime
) -> list[bool]:
    """For each replica, whether it is seen to serve now, by a test from after that moment."""

    def serves(sample: Sample | None) -> bool:
        if sample is None or sample.state is not State.READY or sample.at < fresh_since(settings):
            return False
        return sample.served_at is not None and sample.served_at > moment

    return [serves(latest_sample(session, server)) for server in backend.serving]
