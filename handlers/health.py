"""A backend's health as `status` and Home show it."""

from dataclasses import replace

from alerts.incidents.health import as_callers_see
from alerts.incidents.incident import Incident
from deploy.conditions import Condition
from deploy.observer import Observation
from deploy.spec import State

SIGNS = {
    State.READY: "🟢",
    State.UNHEALTHY: "🔴",
    State.FAILED: "🔴",
    State.DEGRADED: "🟠",
    State.STOPPED: "⚪",
}


def judged(
    replicas: list[Observation], incident: Incident | None, is_changing: bool
) -> Observation:
    """Its best replica, with the whole backend's state: ready only if its callers would say so."""
    usual = replicas[0].backend.server
    best = max(
        replicas,
        key=lambda s: (s.state is State.READY, s.is_late, s.server is usual),
    )
    state, details = best.state.shown, [best.detail]
    if state is State.READY and best.is_current:
        ready = sum(seen.state is State.READY for seen in replicas)
        is_short = any(s.state is not State.READY and not s.server.operation_id for s in replicas)
        if is_short or (len(replicas) < best.backend.replicas and not is_changing):
            state, details = State.DEGRADED, [f"{ready} of {best.backend.replicas} replicas serve."]
        state = as_callers_see(state, incident)
    if is_being_mended(best):
        details.append("It was preempted, and I am starting it again.")
    if incident and incident.condition is Condition.NOISE:
        details.append(f"Incident {incident.id} is open, and pages nobody: {incident.title}.")
    elif incident:
        is_told = incident.trouble and best.is_current and not best.backend.scales_to_zero
        details = [*([] if is_told else details), incident.in_brief()]
    return replace(best, state=state, detail=" ".join(filter(None, details)))


def is_being_mended(seen: Observation) -> bool:
    outage = seen.server.outage
    return bool(outage and outage.retry_at) and seen.state is not State.READY
