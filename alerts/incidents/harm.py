"""Who is paged for what. No I/O."""

from dataclasses import dataclass

from deploy.backend import Backend
from deploy.conditions import Condition
from diagnosis import Finding


@dataclass(frozen=True)
class Harm:
    condition: Condition
    pages: bool

    def exceeds(self, other: "Harm") -> bool:
        return self.condition.is_worse_than(other.condition) or (self.pages and not other.pages)


NO_HARM = Harm(Condition.NOISE, pages=False)
OUTAGE = Harm(Condition.DOWN, pages=True)
# Cloud Monitoring's policy says how bad it is, and not whether anything is down.
GRAVE_ALERT = Harm(Condition.DEGRADED, pages=True)
# A call to something else failed. That stops a server that is starting, and seldom one that runs.
FAILED_CALLS = ("network_config", "permission_denied", "quota_exceeded")


def harm_of(condition: Condition, backend: Backend) -> Harm:
    is_felt = condition is Condition.DEGRADED and backend.protected
    return Harm(condition, pages=condition.is_outage or is_felt)


def harm_in_log(finding: Finding, backend: Backend | None, is_grave: bool = False) -> Harm:
    """A fatal line pages at once. Whether lesser ones matter, the samples say."""
    if finding.callers_mistake or not (finding.severe or is_grave):
        return NO_HARM
    if backend is None:
        return OUTAGE
    is_lived_through = finding.cause in FAILED_CALLS and not (finding.fate or is_grave)
    if is_lived_through and not backend.scales_to_zero:
        return NO_HARM  # It is probed, so its samples page if callers feel it.
    if backend.scales_to_zero and finding.cause == "startup_timeout" and not finding.fate:
        return NO_HARM  # Callers are turned away while it wakes. Monitoring shows if that lasts.
    is_preempted = finding.cause == "preempted" or backend.is_in_outage
    if is_preempted and not backend.protected and not backend.platform.refusal("start"):
        return NO_HARM  # We start it again, and page if that fails.
    # One replica's death is no outage. If the others are dead too, their samples show it.
    return harm_of(Condition.DEGRADED if len(backend.serving) > 1 else Condition.DOWN, backend)
