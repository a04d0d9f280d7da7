"""The copy of the product that a run uses, from which safeguards can be removed."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("alerts", "bench", "bot", "core", "deploy", "diagnosis", "handlers", "infra", "serving")
# The file, the text that is the safeguard, and what takes its place.
PAGING_SAFEGUARDS = {
    "paging-afresh": (
        "alerts/incidents/incident.py",
        "self.paged_at, self.reminders = None, 0",
        "pass",
    ),
    "samples": ("alerts/troubles.py", "and (backend.id, trouble) not in told", "and False"),
    "harmless-lines": (
        "alerts/incidents/harm.py",
        "if finding.callers_mistake or not (finding.severe or is_grave):",
        "if False:",
    ),
}
SAFEGUARDS = {
    **PAGING_SAFEGUARDS,
    "attribution": ("alerts/intake/attribution.py", "return found[0]", "return None"),
    "cover": (
        "deploy/rollout/canary.py",
        "await give_traffic(self._job.on(self._first))",
        "pass",
    ),
    "history-search": ("core/outbox/courier.py", "if posting.attempts <= 1:", "if True:"),
    "move-cleanup": (
        "deploy/lifecycle/launch.py",
        "try:\n            await remove(job)",
        "try:\n            pass",
    ),
    "on-call-check": ("handlers/access.py", "if user in allowed:", "if True:"),
    "pager-resolve": ("alerts/incidents/events.py", "pager.resolve(session, incident.key)", "pass"),
    "pager-same-key": (
        "core/outbox/pager.py",
        "event.action, event.dedup_key, event.payload",
        "event.action, event.dedup_key + '!' * event.attempts, event.payload",
    ),
    "rollout-cleanup": ("deploy/rollout/canary.py", "await remove(added)", "pass"),
    "scheduled-start": (
        "deploy/upkeep/shifts.py",
        "self._mending.begin_shift(session, backend)",
        "pass",
    ),
    "scheduled-stop": (
        "deploy/upkeep/leases.py",
        "self._end(session, backend, end)",
        "backend.timetable or self._end(session, backend, end)",
    ),
    "takeover": ("core/workflows/worker.py", "takeover if trust_silence", "takeover if False"),
}


def copy_product(target, without):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, target / package, ignore=shutil.ignore_patterns(".*"))
    shutil.copy(ROOT / "main.py", target)
    for safeguard in without:
        name, present, removed = SAFEGUARDS[safeguard]
        text = (target / name).read_text()
        assert text.count(present) == 1, f"{name} no longer has the safeguard {present!r}"
        (target / name).write_text(text.replace(present, removed))
