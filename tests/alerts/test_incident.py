"""An incident's transitions, with no database, clock or Slack."""

import ast
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from alerts.incidents.alert import Alert, Subject
from alerts.incidents.harm import NO_HARM, OUTAGE, Harm, harm_in_log
from alerts.incidents.incident import CARD, Act, Incident, IncidentState
from core.errors import Problem
from core.origin import Address
from deploy.backend import Backend
from deploy.conditions import Condition, Symptom, Trouble
from deploy.planning.presets import PRESETS
from diagnosis import UNKNOWN, Finding
from diagnosis.catalogue import Catalogue

ROOT = Path(__file__).parents[2]
REMIND_AFTER = CLAIM = timedelta(minutes=15)
NOISE = Finding(UNKNOWN, "No known cause", False, "", (), (), {}, ())
CRASH = replace(NOISE, cause="disk_full", title="The disk is full", severe=True)


def minute(number):
    return datetime(2026, 3, 3, tzinfo=UTC) + timedelta(minutes=number)


def alert(hint=CRASH, source="log", key="first", at=0):
    return Alert(
        key, source, Subject("backend/1", "l4", backend_id="1"), minute(at), "text", hint, "Errors"
    )


def opened(first=None, earlier=None):
    first = first or alert()
    return Incident.open(first, harm_in_log(first.hint, None), Address(), earlier, minute(0))


def minutes_paged(incident, minutes):
    return [n for n in minutes if incident.page_if_due(REMIND_AFTER, minute(n))]


def test_the_log_of_a_cold_start_pages_only_if_the_start_fails():
    sleeper = Backend.external("run", PRESETS["cloudrun-l4"], None)
    waking = [
        "INFO 03-22 02:20:15 [gpu_model_runner.py:1] Starting to load model google/gemma-4...",
        "POST 429",
        "The request was aborted because there was no available instance.",
    ]
    gave_up = (
        "Default STARTUP HTTP probe failed 180 times consecutively for container vllm on port "
        "8000 path /health. The instance was not started."
    )
    diagnose = Catalogue.built_in().diagnose
    assert harm_in_log(diagnose(waking), sleeper) == NO_HARM
    assert harm_in_log(diagnose([*waking, gave_up]), sleeper) == OUTAGE


@pytest.mark.parametrize(
    "line",
    [
        "ERROR dial tcp: lookup api.example.com on 10.0.0.10:53: no such host",
        "socket.gaierror: [Errno -2] Name or service not known",
        "PermissionDenied: 403 Permission 'pubsub.topics.publish' denied on resource",
        "ResourceExhausted: 429 Quota exceeded for quota metric 'Read requests'",
    ],
)
def test_a_call_that_fails_is_left_to_the_samples_where_there_are_any(line):
    diagnose = Catalogue.built_in().diagnose
    backend = Backend.external("l4", PRESETS["l4"], None)
    assert harm_in_log(diagnose([line]), None) == OUTAGE
    assert harm_in_log(diagnose([line]), backend) == NO_HARM
    assert harm_in_log(diagnose([line]), backend, is_grave=True) == OUTAGE
    assert harm_in_log(diagnose([line, "Container called exit(1)."]), backend) == OUTAGE


def test_it_goes_from_open_through_acknowledged_to_resolved():
    incident = opened()
    assert incident.state is IncidentState.OPEN

    incident.acknowledge("first", minute(1))
    incident.acknowledge("second", minute(2))
    assert (incident.state, incident.acknowledged.by) == (IncidentState.ACKNOWLEDGED, "first")

    incident.resolve("Fixed", "first", minute(3))
    for late in (
        lambda: incident.acknowledge("third", minute(4)),
        lambda: incident.silence("third", minute(60)),
        lambda: incident.resolve("Again", None, minute(4)),
    ):
        with pytest.raises(Problem, match="already resolved"):
            late()
    incident.add_alert(alert(), OUTAGE, minute(5))
    assert (incident.state, incident.resolved_at) == (IncidentState.RESOLVED, minute(3))


def test_a_severe_incident_pages_on_its_card_then_three_times_more_and_once_after_a_silence():
    incident = opened()
    incident.page_in(CARD, minute(0))
    incident.page_in("disk_full", minute(1))
    assert incident.paged_in == CARD
    assert minutes_paged(incident, range(100)) == [15, 30, 45]

    incident.silence("someone", until=minute(160))
    assert minutes_paged(incident, range(100, 300)) == [160]
    assert minutes_paged(opened(earlier=incident), range(161)) == [160]


@pytest.mark.parametrize(
    "respond",
    [
        lambda incident: incident.acknowledge("someone", minute(0)),
        lambda incident: incident.track_fixes((), Act("restart", "someone", minute(0))),
        lambda incident: incident.resolve("Fixed", None, minute(0)),
    ],
)
def test_an_incident_that_is_attended_to_reminds_nobody(respond):
    incident = opened()
    incident.page_in(CARD, minute(0))
    respond(incident)
    assert minutes_paged(incident, range(60)) == []


@pytest.mark.parametrize("pages", [False, True])
@pytest.mark.parametrize(
    "respond",
    [
        lambda incident: incident.acknowledge("someone", minute(0)),
        lambda incident: incident.silence("someone", minute(600)),
        lambda incident: minutes_paged(incident, range(60)),
    ],
)
def test_each_turn_for_the_worse_pages_afresh_and_nothing_else_does(respond, pages):
    incident = opened(alert(NOISE))
    steps = [(Symptom.SLOW, pages), (Symptom.HUNG, True), (Symptom.DEAD, True)]
    for symptom, is_paged in steps:
        respond(incident)
        trouble = Trouble(symptom, minute(60), "")
        assert incident.observe(trouble, Harm(trouble.condition, is_paged), minute(60))
        assert minutes_paged(incident, [60]) == [60] * is_paged
        assert not incident.observe(trouble, Harm(trouble.condition, is_paged), minute(61))
        assert not incident.add_alert(alert(NOISE), NO_HARM, minute(62))
        assert (minutes_paged(incident, [62]), incident.last_arrival) == ([], minute(61))


def test_a_silence_covers_later_incidents_that_are_no_worse():
    mild, grave = opened(alert(NOISE)), opened()
    for earlier in (mild, grave):
        earlier.silence("someone", minute(60))
    assert minutes_paged(opened(earlier=mild), [1]) == [1]

    later = opened(alert(NOISE), earlier=grave)
    later.add_alert(alert(), OUTAGE, minute(1))
    assert (later.condition, minutes_paged(later, [1])) == (Condition.DOWN, [])


def test_noise_pages_only_once_a_severe_cause_is_found_and_an_expected_alert_is_only_counted():
    incident = opened(alert(NOISE))
    incident.count_alert()
    assert (incident.count, incident.last_seen, incident.hints) == (2, minute(0), (UNKNOWN,))
    assert minutes_paged(incident, range(10)) == []

    incident.adopt(CRASH, OUTAGE, None)
    assert (incident.title, minutes_paged(incident, [10])) == (CRASH.title, [10])


def test_monitoring_resolves_only_what_it_alone_raised_and_only_with_its_last_closing():
    alone, joined = (opened(alert(source="monitoring")) for _ in range(2))
    alone.add_alert(alert(source="monitoring", key="second"), OUTAGE, minute(1))
    joined.add_alert(alert(key="a line"), OUTAGE, minute(1))
    assert not any(incident.close_alert("first") for incident in (alone, joined))
    assert alone.close_alert("second")


def test_one_process_diagnoses_at_a_time_and_a_hint_that_comes_meanwhile_is_not_lost():
    incident = opened(alert(NOISE))
    claims = [incident.claim_diagnosis(CLAIM, minute(n)) for n in (0, 1, 15)]
    assert claims == [True, False, True]

    read = incident.hints
    incident.add_alert(alert(), OUTAGE, minute(16))
    incident.end_diagnosis(read, minute(17))
    assert incident.claim_diagnosis(CLAIM, minute(17))
    incident.end_diagnosis(incident.hints, minute(18))
    assert not incident.claim_diagnosis(CLAIM, minute(99))


def test_a_new_cause_ends_a_pause_but_not_a_claim_and_a_model_is_asked_twice_at_most():
    incident = opened()
    incident.adopt(CRASH, OUTAGE, None)
    incident.request_analysis(is_own_doing=False)
    incident.postpone_analysis(minute(20))
    assert not incident.is_analysis_due(minute(20))
    incident.request_analysis(is_own_doing=False)
    assert incident.is_analysis_due(minute(20))

    incident.claim_analysis(until=minute(25))
    incident.request_analysis(is_own_doing=False)
    assert not incident.is_analysis_due(minute(21))

    incident.end_analysis(CRASH.cause, "It hung.", retry_at=minute(23))
    assert incident.is_analysis_due(minute(23))
    incident.claim_analysis(until=minute(28))
    incident.end_analysis(CRASH.cause, "It hung.", retry_at=minute(26))
    assert not incident.is_analysis_due(minute(99))
    assert incident.analysis_note == "No analysis: It hung."


def test_nothing_else_assigns_its_fields():
    fields = set(Incident.__table__.columns.keys())
    paths = [*ROOT.glob("alerts/**/*.py"), ROOT / "handlers/commands/incidents.py"]
    assigning = {
        path.name
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in fields
    }
    assert assigning == {"incident.py", "inquiry.py"}
