"""Gathers what a good engineer would look at, for the thread and for the model."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from alerts.advice import precedents
from alerts.advice.circumstances import context_caution
from alerts.advice.prompt import Case
from alerts.advice.proposals import CommandReader, ProposalCheck
from alerts.advice.runbooks import load_runbooks
from alerts.cards.wording import Analysis
from alerts.incidents.backends import OperationHistory, as_act
from alerts.incidents.experience import RULES, Advice, advice_id, notes_on
from alerts.incidents.incident import Incident
from alerts.text import clipped, storable
from core.redaction import redact
from core.units import now, rough_duration
from deploy import windows
from deploy.backend import Backend
from deploy.conditions import Symptom
from deploy.fleet import Fleet
from diagnosis import UNKNOWN, Catalogue, Finding

MOST_CHANGES = MOST_EARLIER = 3
RUNBOOK_CHARACTERS = 2500
WORTH_ANALYSING = (Symptom.OVERLOADED, Symptom.SLOW, Symptom.STOPPED)
# The samples before a fault, in so many parts, so that a trend shows.
RUN_UP, RUN_UP_PARTS = timedelta(minutes=9), 3
# Of the samples' figures, those that a model is told, in its words.
FIGURES = {
    "requests_per_minute": "{:.0f} requests a minute",
    "error_rate": "{:.0%} errors",
    "ttft_p95_ms": "p95 TTFT {:.0f} ms",
    "p95_prompt_tokens": "p95 prompt {:.0f} tokens",
    "running": "{} running",
    "peak_waiting": "up to {} waiting",
    "peak_kv_used": "KV cache up to {:.0%} full",
    "preemptions": "{} preemptions",
}


class Investigator:
    def __init__(self, fleet: Fleet, read_command: CommandReader) -> None:
        self._fleet = fleet
        self._read_command = read_command
        self._runbooks = load_runbooks(fleet.core.settings)

    def file_rules_advice(
        self, session: Session, finding: Finding, backend: Backend | None, incident: Incident
    ) -> None:
        session.merge(self.rules_advice(session, incident.id, finding, backend, incident))
        session.flush()

    def rules_advice(
        self,
        session: Session,
        occasion: str,
        finding: Finding,
        backend: Backend | None,
        incident: Incident | None = None,
    ) -> Advice:
        """With the team's runbook and experience, neither of which needs a model."""
        name = _name(backend, incident)
        earlier = precedents.alike(session, finding, name, incident)
        return Advice(
            id=advice_id(occasion, finding.cause),
            incident_id=incident and incident.id,
            at=now(),
            author=RULES,
            log=_log(finding, incident),
            cause=finding.cause,
            is_own_cause=True,
            steps=finding.steps,
            runbook=self._runbooks.matching(finding, name, incident.title if incident else ""),
            precedent=precedents.precedent(session, self._fleet, earlier, name, backend),
        )

    def file_symptoms_advice(
        self, session: Session, incident: Incident, backend: Backend
    ) -> Advice:
        """For an incident whose log is not read, such as a slow spell. It also asks the model."""
        finding = _symptom_as_finding(incident, self._fleet.catalogue())
        if incident.trouble and incident.trouble.symptom in WORTH_ANALYSING:
            incident.request_analysis(is_own_doing=False)
        occasion = symptoms_occasion(incident)
        return session.merge(self.rules_advice(session, occasion, finding, backend, incident))

    def case_of(self, session: Session, incident: Incident, catalogue: Catalogue) -> Case:
        backend = self._fleet.by_id(session, incident.backend_id)
        finding = incident.finding or _symptom_as_finding(incident, catalogue)
        return self.case(session, finding, catalogue, backend, incident)

    def case(
        self,
        session: Session,
        finding: Finding,
        catalogue: Catalogue,
        backend: Backend | None,
        incident: Incident | None = None,
    ) -> Case:
        name = _name(backend, incident)
        section = self._runbooks.matching(finding, name, incident.title if incident else "")
        runbook = clipped(section.text, RUNBOOK_CHARACTERS) if section else ""
        changes = list(_changes(session, backend)) if backend else []
        earlier = list(map(_ending, precedents.alike(session, finding, name, incident)))
        notes = notes_on(session, incident.id)[-MOST_EARLIER:] if incident else []
        began = incident.first_seen if incident else now()
        by_priority = [
            incident and f"Alert on {incident.name}: {incident.title}",
            incident and incident.trouble and f"Observed: {incident.trouble.detail}",
            backend and _settings(backend),
            *changes[:1],
            *earlier[:1],
            section and f"The team's runbook, “{section.heading}”:\n{runbook}",
            *(_samples(session, backend, began) if backend else ()),
            *(f"An operator's note: {note.text}" for note in notes),
            f"Usual steps: {' '.join(finding.steps)}" if finding.steps else None,
            *changes[1:],
            *earlier[1:MOST_EARLIER],
        ]
        can_act = backend and not backend.deleted_at and (incident is None or incident.is_open)
        settings = self._fleet.core.settings
        is_under_load = finding.cause == "overloaded" and not finding.fate
        return Case(
            finding,
            catalogue,
            background=[redact(fact) for fact in by_priority if fact],
            runbook=runbook,
            proposals=(
                ProposalCheck(self._read_command, backend, settings, is_under_load)
                if backend and can_act
                else None
            ),
            is_over=incident is not None and not incident.is_open,
        )


def symptoms_occasion(incident: Incident) -> str:
    return f"{incident.id}-symptom"


def with_caution(session: Session, analysis: Analysis, case: Case) -> Analysis:
    backend = case.proposals.backend if case.proposals else None
    caution = context_caution(session, analysis.buttons, backend, now())
    return analysis.model_copy(update={"caution": caution})


def models_advice(
    occasion: str, finding: Finding, analysis: Analysis, incident: Incident | None = None
) -> Advice:
    return Advice(
        id=advice_id(occasion, finding.cause, is_models=True),
        incident_id=incident and incident.id,
        at=now(),
        author=analysis.model,
        log=_log(finding, incident),
        cause=analysis.cause or finding.cause,
        is_own_cause=finding.cause == UNKNOWN,
        steps=analysis.steps,
    )


def _symptom_as_finding(incident: Incident, catalogue: Catalogue) -> Finding:
    cause = "overloaded" if incident.trouble and incident.trouble.may_be_load else UNKNOWN
    blank = catalogue.diagnose([])
    return replace(blank, cause=cause, title=incident.title, severe=True, steps=())


def _name(backend: Backend | None, incident: Incident | None) -> str | None:
    return incident.name if incident else backend.name if backend else None


def _log(finding: Finding, incident: Incident | None) -> str:
    return storable("\n".join(finding.excerpt) or (incident.headline if incident else ""))


def _settings(backend: Backend) -> str | None:
    if not (spec := backend.known_spec):
        return None
    return (
        f"Settings of {backend.name}: {spec.model} on {spec.provisioning} {spec.hardware}, "
        f"max-model-len {spec.max_model_len}, max-num-seqs {spec.max_num_seqs}, "
        f"gpu-memory-utilization {spec.gpu_memory_utilization}, "
        f"kv-cache-dtype {spec.kv_cache_dtype}, image {spec.image.rpartition('/')[2]} "
        f"{redact(' '.join(spec.engine_args))[:300]}"
    ).strip()


def _changes(session: Session, backend: Backend) -> Iterator[str]:
    for act in map(as_act, OperationHistory(session, backend.id).changes[:MOST_CHANGES]):
        yield f"Changed {rough_duration(now() - act.at)} ago: {act.what}"


def _ending(earlier: precedents.Earlier) -> str:
    incident, end = earlier.incident, earlier.incident.resolution
    assert end is not None
    notes = f". The team noted: {earlier.notes_in_short}" if earlier.notes else ""
    ago = rough_duration(now() - end.at)
    return f"An incident like it, on {incident.name}, ended {ago} ago: {end.what}{notes}"


def _samples(session: Session, backend: Backend, fault: datetime) -> Iterator[str]:
    """The nearest to the fault first."""
    for part in reversed(windows.series(session, backend.servers, RUN_UP, RUN_UP_PARTS, fault)):
        known = [(words, getattr(part, name)) for name, words in FIGURES.items()]
        if shown := ", ".join(words.format(n) for words, n in known if n is not None):
            early, late = ((fault - at) // timedelta(minutes=1) for at in (part.start, part.end))
            yield f"Samples {late} to {early} min before: {shown}"
