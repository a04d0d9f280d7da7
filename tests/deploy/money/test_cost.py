import csv
import io
from datetime import UTC, date, datetime, timedelta

import aiohttp
import pytest
from sqlalchemy import select

from core.units import now
from deploy.backend import Backend
from deploy.money.period import parse_period
from deploy.money.spend import midnight
from deploy.tokens import add_tokens
from deploy.traffic import Tokens, Traffic
from sandbox.server import PROJECT
from sandbox.slack import OPERATOR
from serving.metrics import Load
from tests.deploy.money.history import once_ran
from tests.deploy.stories import calls, says, take_turn
from tests.world import eventually


def at(month, day, hour=0):
    return datetime(2025, month, day, hour, tzinfo=UTC)


async def test_a_past_month_by_backend_and_owner_with_disks_unknowns_plot_and_csv(world):
    # Running into February, then stopped for a day with only its disk.
    await once_ran(world, "chat", OPERATOR, {at(1, 31, 20): 2, at(2, 1, 3): 0.5, at(2, 2, 3): 0})
    await once_ran(world, "batch", OPERATOR, {at(2, 28, 22): 1, at(3, 1, 5): 0})
    await once_ran(world, "odd", "=cli", {at(2, 10): None, at(2, 10, 5): 3, at(2, 10, 6): 0})

    assert (await world.json("cost 2025-01"))["usd"] == 8
    assert (await world.json("cost 2025-03"))["usd"] == 5
    month = await world.json("cost 2025-02")
    assert (month["usd"], month["known_usd"], month["is_estimate"]) == (None, 23, True)
    assert {b["name"]: b["usd"] for b in month["backends"]} == {"chat": 18, "batch": 2, "odd": None}
    assert {o["name"]: o["usd"] for o in month["owners"]} == {OPERATOR: 20, "=cli": None}

    asked = await world.member.types("/gemma cost 2025-02")
    answer = await world.answer(asked, "February 2025: $23.00 + unknown, estimated")
    assert answer.ephemeral
    await world.member.clicks(answer, "Post plot and CSV")
    files = await eventually(
        lambda: next((m.files for m in world.slack.messages() if len(m.files) == 2), None)
    )
    assert files[0].is_png
    rows = list(csv.DictReader(io.StringIO(files[1].content.decode())))
    assert [(r["day_utc"][5:], r["owner"], r["estimated_usd"]) for r in rows] == [
        ("02-01", OPERATOR, "16.5"),
        ("02-02", OPERATOR, "1.5"),
        ("02-10", "'=cli", "unknown"),
        ("02-28", OPERATOR, "2.0"),
    ]
    assert not any(message.pings for message in world.slack.messages() if not message.ephemeral)

    for wrong in ("2025-13", "yesterday", f"{now().year + 1}-01"):
        assert (await world.json(f"cost {wrong}"))["error"]["code"] == "usage"
    assert (await world.json("cost feb"))["period"].endswith("-02")


async def test_a_stopped_vm_still_burns_its_disk(world):
    running = (await world.deploy())["usd_per_hour"]
    assert (await world.json("cost today"))["usd_per_hour"] == running
    await world.json("stop l4")
    assert (await world.json("cost"))["usd_per_hour"] == pytest.approx(150 * 0.1 / 730, abs=1e-4)
    await world.answer(await world.member.types("/gemma cost"), "disks that cost $0.49 a day: l4")


async def test_cloud_run_costs_its_billable_time_and_unread_time_is_unknown(world):
    world.cloud.faults.denied = {"monitoring.*"}
    price = (await world.deploy("cloudrun-l4"))["usd_per_hour"]
    unread = await world.json("cost")
    assert (unread["usd"], unread["unread"]) == (None, ["cloudrun-l4"])

    world.cloud.scale_to_zero("cloudrun-l4")
    wakes = world.cloud.wakes("cloudrun-l4")
    [usage] = world.cloud._run.usage
    moment = now().timestamp()
    usage.instances[:] = [[moment - 0.1, moment]] * 18_000
    world.cloud.faults.denied = set()
    for _ in range(2):
        assert (await world.json("cost"))["usd"] == pytest.approx(price / 2, abs=0.001)
    assert world.cloud.wakes("cloudrun-l4") == wakes


async def test_cloud_run_time_that_monitoring_has_forgotten_is_unknown(world):
    began = now() - timedelta(days=100)
    await once_ran(world, "run", OPERATOR, {began: 1, began + timedelta(hours=1): 0}, "cloudrun")
    assert (await world.json(f"cost {began:%Y-%m}"))["usd"] is None


@pytest.mark.parametrize(
    ("typed", "first", "last"),
    [
        ("week", "2026-12-28", "2027-01-03"),
        ("last week", "2026-12-21", "2026-12-27"),
        ("2026-w01", "2025-12-29", "2026-01-04"),
        ("last-month", "2026-12-01", "2026-12-31"),
        ("feb", "2026-02-01", "2026-02-28"),
        ("2026-11-03", "2026-11-03", "2026-11-03"),
        ("2026-11-28..2026-12-02", "2026-11-28", "2026-12-02"),
        ("2026-11-28 2026-12-02", "2026-11-28", "2026-12-02"),
    ],
)
def test_a_period_includes_its_last_day_and_its_name_means_the_same_later(typed, first, last):
    period = parse_period(typed, date(2027, 1, 1))
    assert (str(period.first), str(period.last)) == (first, last)
    assert parse_period(period.name.lower(), date(2027, 6, 1)) == period


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("2026-12-02..2026-11-28", "earlier date first"),
        ("2026-02-30", "calendar has no"),
        ("2027-01-02", "has not begun"),
        ("2020-01-01..2026-01-01", "366 days"),
        ("03/04/2026", "dates such as 2026-12-26..2027-01-01"),
    ],
)
def test_a_period_that_is_wrong_or_unclear_is_refused(typed, why):
    with pytest.raises(ValueError, match=why):
        parse_period(typed, date(2027, 1, 1))


def test_tokens_are_callers_only_through_probes_restarts_and_an_engine_from_before_our_time():
    ours_since, traffic, counted = datetime.fromtimestamp(100, UTC), Traffic(), []
    for started_at, probes, requests, prompt, output in [
        (50, 0, 9, 9000, 900),
        (50, 1, 10, 9012, 901),
        (50, 1, 12, 9524, 952),
        (200, 0, 1, 70, 7),
    ]:
        traffic = traffic.with_own_request() if probes else traffic
        counts = {"requests": requests, "prompt_tokens": prompt, "output_tokens": output}
        traffic = traffic.advanced(Load(started_at=started_at, **counts), ours_since)
        counted.append(traffic.new_tokens)
    assert counted == [Tokens(), Tokens(), Tokens(500, 50), Tokens(70, 7)]

    from_the_first_release = Traffic(requests=9, sampled_at=now())
    load = Load(started_at=200, requests=9, prompt_tokens=9000, output_tokens=900)
    assert from_the_first_release.advanced(load, ours_since).new_tokens == Tokens()


# A probe that is under way as the stop reads the counters would pass for a caller's token.
@pytest.mark.config(alerts={"probe_every": "3h"})
async def test_a_teams_tokens_and_their_real_cost_outlast_the_samples(world):
    world.clock.move_to_next(3, 10, hour=8)
    first = now().date()
    await says(world, "deploy l4 --team search", "l4 is ready")
    assert calls(world, "instances.insert")[0].body["labels"]["gemma-ops-team"] == "search"
    await world.deploy("cloudrun-l4")
    url = (await world.services.fleet.connect(await world.services.fleet.find("l4"))).url
    question = {"model": "l4", "messages": [{"role": "user", "content": "Why? " * 200}]}
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        answer = await http.post(f"{url}/chat/completions", json=question | {"max_tokens": 40})
        used = (await answer.json())["usage"]
    world.clock.advance(hours=2)
    await world.json("stop l4")
    world.clock.advance(days=9)
    await take_turn(world, "accounts")

    period = f"{first}..{first + timedelta(days=1)}"
    ours = await world.json(f"cost {period} --team search")
    # The first probe may share a sample with the question, before its length is known.
    assert ours["prompt_tokens"] == pytest.approx(used["prompt_tokens"], abs=30)
    assert ours["output_tokens"] == used["completion_tokens"]
    assert ours["usd"] == pytest.approx(2 * 0.444 + 38 * 0.0205, rel=0.03)
    assert ours["usd_per_million_output_tokens"] == pytest.approx(
        ours["usd"] / used["completion_tokens"] * 1e6, rel=0.001
    )
    [owner] = ours["owners"]
    assert (owner["name"], owner["full_name"]) == (OPERATOR, "operator")

    everyone = await world.json(f"cost {period}")
    tokens = {b["name"]: b["output_tokens"] for b in everyone["backends"]}
    assert tokens == {"l4": used["completion_tokens"], "cloudrun-l4": None}
    assert [team["name"] for team in everyone["teams"]] == ["search"]
    assert "Did you mean search" in (await world.json("cost --team serch"))["error"]["message"]


async def test_a_change_of_team_restarts_nothing_and_leaves_earlier_days_where_they_were(world):
    world.clock.move_to_next(3, 10, hour=22)
    await world.deploy("l4 --keep --team search")
    engine = world.cloud.server("l4").engine
    world.clock.advance(hours=5)
    await says(world, "update l4 --team ads --max-num-seqs 8", "update l4 --team ads")
    for team in ("typo", "ads"):
        await world.json(f"update l4 --team {team}")

    server = world.cloud.server("l4")
    assert (server.labels["gemma-ops-team"], server.engine) == ("ads", engine)
    teams = {team["name"]: team["usd"] for team in (await world.json("cost"))["teams"]}
    assert teams == pytest.approx({"search": 2 * 0.444, "ads": 3 * 0.444}, rel=0.03)
    assert (await world.json("cost --team search"))["usd"] == teams["search"]


async def test_the_price_of_a_token_leaves_out_the_hours_before_counting_began(world):
    def serve_from_noon(session):
        backend = session.scalars(select(Backend)).unique().one()
        add_tokens(session, backend.id, Tokens(0, 1_000_000), since=day + timedelta(hours=12))

    world.clock.move_to_next(3, 10, hour=20)
    day = midnight(now().date())
    await once_ran(world, "old", OPERATOR, {day: 2.0, day + timedelta(hours=15): 0.0})
    await world.services.core.database.write(serve_from_noon)

    cost = await world.json("cost today")
    assert (cost["usd"], cost["usd_per_million_output_tokens"]) == (30, 6)


@pytest.mark.slow
@pytest.mark.config(timing={"sweep": "1h"})
async def test_a_benchmarks_tokens_are_not_served_and_its_engines_death_hides_no_others(world):
    world.clock.move_to_next(3, 10)
    await world.deploy()

    async def served():
        return (await world.json("cost"))["output_tokens"]

    async def is_counted():
        return await served() is not None

    await eventually(is_counted)
    run = await world.json("bench --concurrency 8 --context 64 --output-tokens 16 --requests 16")
    world.cloud.crash("l4", stays_down=True)
    # Of 256 tokens and its warm-up, which is left.
    assert run["cells"][0]["completed"] == 16 and 0 < await served() < 128


async def test_machines_that_nobody_here_manages_are_priced_apart_and_only_read(world):
    ours = (await world.deploy())["usd_per_hour"]
    world.cloud.create_vm(PROJECT, "forgotten", machine="a2-highgpu-1g")
    before = len(world.cloud.calls)

    cost = await world.json("cost")
    [other] = cost["unmanaged"]
    assert (other["resource"]["name"], cost["usd_per_hour"]) == ("forgotten", ours)
    assert other["usd_per_hour"] == pytest.approx(3.7, abs=0.1)
    answer = await says(world, "cost", f"Not managed here: ${other['usd_per_hour']:.2f}/h")
    assert "forgotten" in answer.text
    assert not [call for call in world.cloud.calls[before:] if "forgotten" in call.path]

    world.cloud.faults.disabled_apis = {"tpu.googleapis.com"}
    assert (await world.json("cost"))["unmanaged_unread"] == {}
    world.cloud.faults.denied = {"compute.instances.list"}
    await says(world, "cost", "Could not look for other VMs")
