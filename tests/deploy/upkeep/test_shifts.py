from datetime import UTC, datetime, timedelta

import pytest

from core.units import now
from sandbox.slack import ON_CALL, OPERATOR
from tests.deploy.stories import (
    all_free,
    approved,
    calls,
    posted,
    says,
    shows,
    status,
    status_once,
    take_turn,
)
from tests.world import eventually

pytestmark = pytest.mark.config(timing={"sweep": "400ms"})
HOURS = "mon-fri 08:00-19:00 Europe/Oslo"


def oslo(day, hour, minute=0):
    """In a winter week to come, whose Monday is day 0."""
    monday = datetime.fromisocalendar(2090, 6, 1).replace(tzinfo=UTC)
    return monday + timedelta(days=day, hours=hour - 1, minutes=minute)


async def becomes(world, state, name="l4"):
    return await status_once(world, name, state=state, operation=None)


async def scheduled_on_monday(world, words="l4"):
    world.clock.move_to(oslo(0, 10))
    await says(world, f"deploy {words}", "l4 is ready")
    await all_free(world)
    return await world.json(f"schedule l4 {HOURS} --yes")


async def no_zone_has_room_on_tuesday(world):
    """Moves the clock to the end of the first search, which would wait for capacity."""
    inserts = len(calls(world, "instances.insert"))
    world.cloud.faults.stockouts = {"*"}
    world.clock.move_to(oslo(1, 8))
    await eventually(lambda: len(calls(world, "instances.insert")) > inserts)
    world.clock.advance(minutes=1)


@pytest.mark.slow
async def test_a_protected_backend_keeps_its_hours_through_a_week_and_nobody_is_paged(world):
    plan = await scheduled_on_monday(world, "l4 --production")
    assert (plan["schedule"], plan["saves_share"]) == (HOURS, pytest.approx(0.65, abs=0.02))
    assert "schedule l4 off" in (await world.json("extend l4 --keep"))["error"]["message"]

    world.clock.move_to(oslo(0, 19))
    await world.slack.wait_for_message("Stopped l4: it is outside its hours")
    assert not posted(world, "no requests for") + posted(world, "will be stopped in")
    early = datetime.fromisoformat((await becomes(world, "stopped"))["next_start"])
    assert oslo(1, 7, 30) < early < oslo(1, 8)

    world.clock.move_to(early)
    assert datetime.fromisoformat((await becomes(world, "ready"))["lease_ends_at"]) == oslo(1, 19)
    backstop = (await world.services.fleet.find("l4")).run_ends_at
    assert abs(backstop - oslo(2, 3)) < timedelta(minutes=5)

    await world.json("stop l4 --yes")
    await take_turn(world, "shifts")
    stopped = await status(world, "l4")
    assert (stopped["state"], stopped["operation"]) == ("stopped", None)

    world.clock.move_to(oslo(1, 21))
    late = datetime.fromisoformat((await world.json("start l4"))["lease_ends_at"])
    assert abs(late - oslo(2, 1)) < timedelta(minutes=5)

    await world.stop_bot()
    world.clock.move_to(oslo(3, 9))
    await world.start_bot()

    async def runs_until_tonight():
        end = (await becomes(world, "ready"))["lease_ends_at"]
        return end and datetime.fromisoformat(end) == oslo(3, 19)

    await eventually(runs_until_tonight)
    await all_free(world)
    assert (await world.json("incidents"))["incidents"] == []
    assert not any(ON_CALL in message.pings for message in world.slack.messages())

    assert (await world.json("schedule l4 off --yes"))["schedule"] is None
    assert (await status(world, "l4"))["lease_ends_at"] is None


@pytest.mark.slow
async def test_a_start_searches_the_zones_and_tells_the_owner_once_when_none_has_room(world):
    await scheduled_on_monday(world)
    home = (await status(world, "l4"))["location"]
    await world.json("stop l4")
    await no_zone_has_room_on_tuesday(world)
    told = await world.slack.wait_for_message(
        "l4 did not start on its schedule", button="Stop trying"
    )
    assert told.pings == {OPERATOR}

    world.cloud.faults.stockouts = {home}
    ready = await becomes(world, "ready")
    assert ready["location"] != home
    assert datetime.fromisoformat(ready["lease_ends_at"]) == oslo(1, 19)
    left = await world.slack.wait_for_message("Orphan VM: gemma-l4", button="Tear down")
    assert home in left.text and "$0.02/h" in left.text
    assert len(world.cloud.resources()) == 2
    card = await world.answer(await world.operator.clicks(left, "Tear down"), button="Approve")
    await world.on_call.clicks(card, "Approve")
    await shows(card, "Deleted gemma-l4")
    assert [vm.zone for vm in world.cloud.resources()] == [ready["location"]]
    await shows(told, "is ready now")
    assert posted(world, "did not start on its schedule") == [told]

    starts = len(calls(world, "instances.start"))
    world.cloud.power_off("l4")
    await world.slack.wait_for_message("l4 was stopped outside gemma-ops")
    await take_turn(world, "shifts")
    await all_free(world)
    assert len(calls(world, "instances.start")) == starts


@pytest.mark.slow
async def test_a_protected_backend_that_misses_its_hours_is_one_incident_until_it_serves(world):
    await scheduled_on_monday(world, "l4 --production")
    await world.json("stop l4 --yes")
    await no_zone_has_room_on_tuesday(world)
    card = await world.slack.wait_for_message("Its hours have begun")
    assert ON_CALL in card.pings
    tries = len(calls(world, "instances.start"))
    await eventually(lambda: len(calls(world, "instances.start")) > tries)

    world.cloud.faults.stockouts = set()
    await shows(card, "Resolved")
    assert (await becomes(world, "ready")) and posted(world, "Its hours have begun") == [card]


async def test_a_scheduled_start_that_someone_cancels_waits_for_the_next_hours(world):
    await scheduled_on_monday(world)
    await world.json("stop l4")
    world.cloud.faults.fail_boots("stall")
    world.clock.move_to(oslo(1, 8))
    await status_once(world, "l4", state="loading")
    assert "error" not in await world.json("cancel l4")
    await all_free(world)
    await take_turn(world, "shifts")
    stopped = await becomes(world, "stopped")
    assert oslo(2, 7) < datetime.fromisoformat(stopped["next_start"]) < oslo(2, 8)
    assert len(calls(world, "instances.start")) == 1


@pytest.mark.slow
@pytest.mark.config(money={"monthly_budget": 200})
async def test_the_budget_counts_the_hours_and_what_cannot_stop_refuses_them(world):
    plan = await scheduled_on_monday(world)
    await world.json("stop l4")
    today = now().date()
    days = [today + timedelta(days=n) for n in range(1, 28)]
    working = sum(day.month == today.month and day.weekday() < 5 for day in days)
    price, disk = 0.444, 0.0205
    rest = (28 - today.day + 0.6) * 24 * disk + working * 11 * (price - disk)
    assert (await world.json("cost"))["forecast_usd"] == pytest.approx(rest, rel=0.03)
    assert plan["usd_per_month"] == pytest.approx(116, rel=0.03)

    dearer = await says(world, "resize l4 --size g2-standard-24", button="Approve")
    assert HOURS in dearer.text
    await approved(world, "schedule l4 daily 02:00-23:00", "l4 runs daily 02:00-23:00 UTC")
    await becomes(world, "ready")
    assert "no time to stop" in (await world.json("schedule l4 daily 0-24"))["error"]["message"]
    await says(
        world, "schedule l4 mon-fri 8-7", "For example: schedule staging mon-fri 08:00-19:00"
    )

    await approved(world, "deploy v5e --lease 1h", "v5e is ready")
    await says(world, f"schedule v5e {HOURS}", "v5e is a TPU, which cannot be stopped")
