"""The rules that judge a server, with no database, clock or network."""

from datetime import UTC, datetime, timedelta

import pytest

from alerts.cards.degraded import what_changed
from alerts.incidents.incident import Act
from core.units import now
from deploy.conditions import (
    Responses,
    Symptom,
    Trouble,
    degradation,
    failed_responses,
    has_progressed,
    of_backend,
    unanswered,
    without_cold_starts,
)
from deploy.figures import Reading, figures_of, series_of
from deploy.samples import Sample, last_seen_well
from serving.metrics import Load, read_load
from tests.alerts.counters import Counters

START = datetime(2026, 3, 3, tzinfo=UTC)
END = START + timedelta(minutes=2)
FINE, SLOW = {"requests": 10, "ttft": 0.3}, {"requests": 10, "ttft": 20}
FAILING, IDLE = {**FINE, "errors": 2}, {"requests": 0}
STANDING = {**IDLE, "waiting": 40, "decoded": 900}
EARLIER = Trouble(Symptom.SLOW, START, "")


def readings(looks):
    """Each is what happened in 15 s."""
    counters, found = Counters(), []
    for number, look in enumerate([IDLE, *looks]):
        counters.add(**look)
        found.append(
            Reading("s", START + timedelta(seconds=15 * number), read_load(counters.text()))
        )
    return found


def judged(looks, probes=(), objective=5000, earlier=None):
    found = readings(looks)
    whole, thirds = figures_of(found, START, END), series_of(found, START, END, 3)
    trouble = degradation(whole, thirds, probes, objective, START, earlier)
    return trouble and trouble.symptom


@pytest.mark.parametrize(
    ("looks", "options", "symptom"),
    [
        ([FINE] * 8, {}, None),
        ([SLOW] * 8, {}, Symptom.SLOW),
        ([{**SLOW, "waiting": 30}] * 8, {}, Symptom.OVERLOADED),
        ([SLOW] * 8, {"objective": None}, None),
        ([FINE] * 8, {"objective": 100}, Symptom.SLOW),
        ([FINE] * 3 + [SLOW] * 2 + [FINE] * 3, {}, None),
        ([FINE] * 6 + [SLOW] * 2, {}, None),
        ([{"requests": 1, "ttft": 20}, IDLE] * 4, {}, None),
        ([FAILING] * 8, {}, Symptom.ERRORS),
        ([{"requests": 100, "errors": 4}] * 8, {}, None),
        (
            [{**FINE, "waiting": 3 * n} for n in range(1, 9)],
            {"objective": None},
            Symptom.OVERLOADED,
        ),
        ([{**FINE, "waiting": n} for n in (9, 30, 2, 25, 9, 30, 5, 40)], {}, None),
        ([{**FINE, "waiting": 10**14}] * 8, {}, None),
        ([IDLE] * 8, {"probes": [19000] * 3}, Symptom.SLOW),
        ([IDLE] * 8, {"probes": [19000, 200, 19000]}, None),
        ([IDLE] * 8, {"probes": [19000] * 2}, None),
        ([SLOW] * 4 + [FINE] * 4, {"earlier": EARLIER}, Symptom.SLOW),
        ([SLOW] * 2 + [FINE] * 6, {"earlier": EARLIER}, None),
        ([IDLE] * 8, {"earlier": EARLIER}, None),
        ([], {"earlier": EARLIER}, Symptom.SLOW),
        ([STANDING] * 8, {}, Symptom.OVERLOADED),
        ([STANDING] * 8, {"objective": None}, None),
        ([IDLE] * 4 + [STANDING] * 4, {}, None),
        ([{**STANDING, "decoded": 0}] * 8, {}, None),
        ([SLOW] * 2 + [STANDING] * 6, {"earlier": EARLIER}, Symptom.SLOW),
    ],
)
def test_a_server_is_degraded_only_by_harm_that_lasts_and_can_be_judged(looks, options, symptom):
    assert judged(looks, **options) is symptom


@pytest.mark.parametrize(
    ("before", "after", "progress"),
    [
        (Load(output_tokens=5), Load(output_tokens=6), True),
        (Load(output_tokens=5, prompt_tokens=1), Load(output_tokens=5, prompt_tokens=9), True),
        (Load(output_tokens=5, kv_used=0.1), Load(output_tokens=5, kv_used=0.3), True),
        (Load(output_tokens=5, running=4), Load(output_tokens=5, running=4), False),
        (Load(output_tokens=5, started_at=1), Load(output_tokens=9, started_at=2), None),
        (Load(output_tokens=5, steps=7), Load(output_tokens=5, steps=9), True),
        (Load(), Load(), None),
        (None, Load(output_tokens=5), None),
    ],
)
def test_tokens_or_a_prefill_that_fills_the_cache_are_progress(before, after, progress):
    assert has_progressed(before, after) is progress


def test_one_failed_look_is_nothing_and_a_server_with_no_counters_says_that_it_cannot_tell():
    assert unanswered(Symptom.DEAD, "", 1, START) is None
    assert unanswered(Symptom.DEAD, "", 2, START).condition == "down"
    assert "cannot tell a hang from overload" in unanswered(Symptom.SILENT, "", 2, START).detail


@pytest.mark.parametrize(
    ("minutes", "symptom"),
    [
        ([], None),
        ([(2, 2)], None),
        ([(100, 4)], None),
        ([(100, 30)], Symptom.ERRORS),
        ([(100, 0), (4, 4), (3, 3)], Symptom.FAILING),
        ([(50, 50), (10, 0)], None),
    ],
)
def test_a_sleeper_is_judged_by_its_latest_responses(minutes, symptom):
    trouble = failed_responses([Responses(START, *counts) for counts in minutes])
    assert (trouble and trouble.symptom) is symptom


TURNED_AWAY, SERVED, CROWDED, BROKEN = (9, 9, 9), (9, 0, 0), (9, 4, 4), (9, 9, 0)


@pytest.mark.parametrize(
    ("by_minute", "symptom"),
    [
        (dict.fromkeys(range(10), TURNED_AWAY), None),
        (dict.fromkeys(range(11), TURNED_AWAY), Symptom.FAILING),
        ({0: TURNED_AWAY, 1: CROWDED}, None),
        ({0: TURNED_AWAY, 1: CROWDED, 2: CROWDED}, Symptom.ERRORS),
        ({0: SERVED, 1: TURNED_AWAY, 2: TURNED_AWAY}, Symptom.FAILING),
        ({0: SERVED, 15: TURNED_AWAY, 16: TURNED_AWAY}, None),
        ({0: BROKEN}, Symptom.FAILING),
    ],
)
def test_turning_callers_away_is_a_fault_only_once_it_has_woken_or_should_have(by_minute, symptom):
    minutes = [Responses(START + timedelta(minutes=n), *counts) for n, counts in by_minute.items()]
    trouble = failed_responses(without_cold_starts(minutes))
    assert (trouble and trouble.symptom) is symptom


@pytest.mark.parametrize(
    ("servers", "symptom"),
    [
        ([None, None], None),
        ([Symptom.DEAD, None], Symptom.REPLICA_MISSING),
        ([Symptom.HUNG, Symptom.SLOW], Symptom.REPLICA_MISSING),
        ([Symptom.HUNG, Symptom.DEAD], Symptom.DEAD),
        ([None, Symptom.SLOW], Symptom.SLOW),
        ([Symptom.HUNG], Symptom.HUNG),
    ],
)
def test_a_backend_is_down_only_if_every_replica_is(servers, symptom):
    trouble = of_backend([("vm", each and Trouble(each, START, "")) for each in servers])
    assert (trouble and trouble.symptom) is symptom


@pytest.mark.parametrize(
    ("during", "change", "said"),
    [
        ({"requests": 40}, None, "More requests: 40 → 160 a minute"),
        ({"waiting": 30}, None, "More requests than it can take: 0 → 30 waiting"),
        ({"prompt": 9000}, None, "Longer prompts: 200 → 9,000 tokens"),
        ({"kv_used": 0.99}, None, "The KV cache is full: 99%"),
        ({"preemptions": 2}, None, "Preemptions: 16"),
        ({}, "update (max-num-seqs 32 → 4)", "The update (max-num-seqs 32 → 4), 5 min ago"),
        ({}, None, "Nothing that I can measure"),
    ],
)
def test_the_card_names_what_changed_and_nothing_else(during, change, said):
    before, after = (figures_of(readings([FINE | more] * 8), START, END) for more in ({}, during))
    [line] = what_changed(before, after, change and Act(change, None, now() - timedelta(minutes=5)))
    assert line.startswith(said)


def test_a_queue_that_is_as_old_as_the_samples_is_named_too():
    swamped = figures_of(readings([FINE | {"waiting": 30}] * 8)[1:], START, END)
    assert what_changed(swamped, swamped, None) == ["More requests than it can take: 30 waiting"]


@pytest.mark.parametrize(
    ("latest", "came_up_at", "well_at"),
    [
        (Sample(failures=0, served_at=END), START, END),
        (Sample(failures=1, served_at=END), START, None),
        (Sample(failures=0), START, START),
        (None, START, START),
        # A public server that is never probed has samples, which show nothing of it.
        (Sample(failures=0), None, None),
    ],
)
def test_a_server_was_last_seen_well_when_it_served_unless_it_failed_since(
    latest, came_up_at, well_at
):
    assert last_seen_well(latest, came_up_at) == well_at
