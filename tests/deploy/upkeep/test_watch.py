from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import func, select

from core.units import now
from deploy.samples import Sample
from handlers.startup import open_services
from sandbox.server import Sandbox
from tests.deploy.stories import (
    addresses,
    all_free,
    approved,
    calls,
    hours_until,
    in_the_console,
    lease_ends_in,
    posted,
    rates,
    samples_taken,
    shows,
    status,
    take_turn,
)
from tests.world import eventually

pytestmark = [pytest.mark.stateful, pytest.mark.config(timing={"sweep": "400ms"})]


async def test_a_preempted_vm_is_reported_and_restarted_within_its_lease(world):
    before = await world.deploy()
    world.cloud.preempt("l4")
    await world.slack.wait_for_message("l4 was preempted, and is back")
    after = await status(world, "l4")
    assert (after["state"], after["lease_ends_at"]) == ("ready", before["lease_ends_at"])
    assert [round(rate, 2) for rate in await rates(world)] == [0.44, 0.02, 0.44]

    # That preemption does not explain a later stop in the console.
    world.cloud.power_off("l4")
    await world.slack.wait_for_message("l4 was stopped outside gemma-ops")
    assert len(calls(world, "instances.start")) == 1


async def offer_from_an_empty_zone(world):
    await world.deploy()
    world.cloud.faults.stockouts = {"us-central1-a"}
    world.cloud.preempt("l4")
    return await world.slack.wait_for_message(button="Move to another zone")


@pytest.mark.slow
async def test_a_zone_that_stays_empty_brings_an_offer_to_move(world):
    offer = await offer_from_an_empty_zone(world)
    assert offer.thread_ts
    assert "On-demand here costs $0.73/h, $0.28/h more" in offer.text

    async def move_is_asked_for():
        if not offer.buttons:  # They are withdrawn while a restart is being tried.
            return False
        click = await world.operator.clicks(offer, offer.buttons[0])
        answer = await world.answer(click, where=lambda m: m.ephemeral or "Move l4?" in m.text)
        return "busy" not in answer.text

    await eventually(move_is_asked_for)
    card = await world.slack.wait_for_message("Move l4?", button="Approve")

    async def approval_is_taken():
        await world.on_call.clicks(card, "Approve") if "Approve" in card.buttons else None
        return "Move l4?" not in card.text

    await eventually(approval_is_taken)
    await shows(card, "has moved")
    assert [resource.zone for resource in world.cloud.resources()] == ["us-central1-b"]
    await world.slack.wait_for_message("l4 was preempted, and is back")


@pytest.mark.slow
async def test_an_offer_to_move_is_withdrawn_when_a_later_restart_works(world):
    offer = await offer_from_an_empty_zone(world)
    tried = len(calls(world, "instances.start"))
    await eventually(lambda: len(calls(world, "instances.start")) > tried)
    await all_free(world)
    await eventually(lambda: offer.buttons)

    world.cloud.faults.stockouts = set()
    await world.slack.wait_for_message("l4 was preempted, and is back")
    await eventually(lambda: "Earlier: " in offer.text and not offer.buttons)


# The second try falls due only as the clock moves. One that is under way then is cancelled instead.
@pytest.mark.config(timing={"sweep": "10m"}, alerts={"probe_every": "500ms"})
async def test_restarts_end_with_the_lease(world):
    await world.deploy("l4 --lease 1h")
    world.cloud.faults.stockouts = {"*"}
    world.cloud.preempt("l4")
    report = await world.slack.wait_for_message("is still down")

    await lease_ends_in(world, "l4", seconds=0)
    await shows(report, "stays stopped")
    assert "Its lease ended" in report.text


@pytest.mark.slow
@pytest.mark.config(timing={"patience": "120s"})
async def test_a_vm_is_not_restarted_past_its_lease_while_its_move_waits(world):
    await world.deploy("l4 --lease 1h")
    world.cloud.faults.fail_calls("compute.instances.insert", 503, times=1000)
    await approved(world, "move l4", "provisioning in")
    await lease_ends_in(world, "l4", seconds=0)

    world.cloud.preempt("l4")
    await world.slack.wait_for_message("l4 was preempted")
    await samples_taken(world, 3)

    assert "recovery" not in [op["kind"] for op in (await world.json("operations"))["operations"]]


async def test_what_is_done_in_the_console_is_noticed_and_not_undone(world):
    await world.deploy()
    world.cloud.power_off("l4")
    await world.slack.wait_for_message("l4 was stopped outside gemma-ops", button="Start")
    assert calls(world, "instances.start") == []

    await in_the_console(world, "l4", "start")
    await world.slack.wait_for_message("l4 was started outside gemma-ops")
    assert hours_until((await status(world, "l4"))["lease_ends_at"]) == pytest.approx(4, abs=0.05)

    world.cloud.delete("l4")
    await world.slack.wait_for_message("l4 was deleted outside gemma-ops")
    assert (await world.json("status"))["backends"] == []
    await eventually(lambda: not addresses(world))
    assert (await rates(world))[-1] == 0


async def test_a_lost_tpu_is_shown_as_holding_quota_and_can_be_requested_again(world):
    await world.deploy("v5e --spot")
    world.cloud.preempt("v5e")
    report = await world.slack.wait_for_message("holds quota", button="Tear down")
    assert (await status(world, "v5e"))["state"] == "failed"

    card = await world.answer(
        await world.operator.clicks(report, "Request another"), button="Approve"
    )
    await world.on_call.clicks(card, "Approve")
    await shows(card, "has moved")
    assert [resource.engine for resource in world.cloud.resources()] == ["serving"]


@pytest.mark.slow
@pytest.mark.config(alerts={"probe_every": "200ms"})
async def test_a_vm_that_is_started_in_the_console_is_loading_and_not_hung(world):
    await world.deploy()
    await world.json("stop l4")
    world.cloud.faults.fail_boots("stall")
    await in_the_console(world, "l4", "start")
    await world.slack.wait_for_message("l4 was started outside gemma-ops")
    await samples_taken(world, 8)
    assert (await status(world, "l4"))["state"] == "loading"
    assert (await world.json("incidents"))["incidents"] == []

    world.clock.advance(minutes=46)
    await world.slack.wait_for_message("l4 was not up after 45 min", button="Diagnose")


@pytest.mark.parametrize("terms", ["--keep", "--lease 4h"])
async def test_spend_ends_at_googles_stop_time_though_no_bot_was_looking(world, terms):
    world.clock.move_to_next(month=3, day=10)
    price = (await world.deploy(f"l4 --on-demand {terms}"))["usd_per_hour"]
    await world.stop_bot()
    world.clock.advance(hours=1)
    world.cloud.power_off("l4")
    await eventually(lambda: world.cloud.resources()[0].state == "TERMINATED")
    world.clock.advance(hours=10)
    await world.start_bot()
    await world.slack.wait_for_message(button="Start")
    assert (await world.json("cost"))["usd"] == pytest.approx(price + 10 * 0.0205, abs=0.02)


@pytest.mark.parametrize("cloud", ["the same", "another"])
async def test_a_start_with_another_project_forgets_nothing(world, cloud):
    before = await world.deploy()
    usual = dict(world.environment)
    async with Sandbox() as another:
        if cloud == "another":
            world.environment["GOOGLE_API_URL"] = another.environment()["GOOGLE_API_URL"]
        world.environment["GOOGLE_CLOUD_PROJECT"] = "another-project"
        await world.restart_bot()
        await samples_taken(world, 3)
        shown = await status(world, "l4")
        assert shown["is_current"] == (cloud == "the same")
        assert shown["lease_ends_at"] == before["lease_ends_at"]
        world.environment = usual
        await world.restart_bot()
    assert (await status(world, "l4"))["state"] == "ready"
    assert not posted(world, "deleted")


@pytest.mark.config(alerts={"probe_every": "200ms", "probe_timeout": "1h"})
async def test_a_server_that_keeps_a_probe_waiting_delays_no_other(world):
    await world.deploy("l4 --name frozen")
    await world.deploy()
    world.cloud.crash("frozen", "freeze")
    await samples_taken(world, 8)
    world.cloud.power_off("l4")
    await world.slack.wait_for_message("l4 was stopped outside gemma-ops")


@pytest.mark.config(alerts={"probe_every": "200ms", "probe_timeout": "500ms"})
async def test_status_is_not_green_for_an_engine_that_passes_health_checks_and_hangs(world):
    await world.deploy()
    world.cloud.crash("l4", "freeze")
    await world.slack.wait_for_message("Not answering")
    assert (await status(world, "l4"))["state"] == "unhealthy"


async def test_samples_are_kept_for_seven_days(world):
    await world.deploy("l4 --keep")
    for days, are_kept in ((6, True), (2, False)):
        await samples_taken(world, 1)  # One from before the last jump may still be on its way.
        world.clock.advance(days=days)
        await take_turn(world, "accounts")
        oldest = await world.services.core.database.read(
            lambda session: session.scalar(select(func.min(Sample.at)))
        )
        assert (now() - (oldest or now()) > timedelta(days=5)) == are_kept


@pytest.mark.slow
async def test_with_no_bot_the_terminal_shows_the_price_of_what_was_started_in_the_console(world):
    price = (await world.deploy())["usd_per_hour"]
    await world.json("stop l4")
    await world.stop_bot()
    async with open_services(world.settings()) as services:
        await in_the_console(SimpleNamespace(services=services), "l4", "start")
    await eventually(lambda: world.cloud.resources()[0].engine == "serving")
    [shown] = (await world.cli("status --json")).json["backends"]
    assert (shown["state"], shown["usd_per_hour"]) == ("ready", price)
    assert hours_until(shown["lease_ends_at"]) == pytest.approx(4, abs=0.05)
