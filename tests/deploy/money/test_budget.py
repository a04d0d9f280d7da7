import asyncio
from datetime import timedelta

import pytest

from core.units import now
from deploy.money.spend import month_of
from deploy.planning.presets import PRESETS
from sandbox.slack import ON_CALL
from tests.deploy.money.history import once_ran
from tests.deploy.stories import (
    all_free,
    approved,
    hours_until,
    posted,
    samples_taken,
    says,
    shows,
    status,
    take_turn,
)
from tests.world.waiting import PATIENCE, eventually

ROOM_FOR_ONE = pytest.mark.config(money={"max_usd_per_hour": 0.6})
UNLISTED = PRESETS["l4"].model_copy(update={"hardware": "a3-megagpu-8g"})


@ROOM_FOR_ONE
async def test_of_five_deploys_at_once_one_fits_and_another_goes_on_after_approval(world):
    await asyncio.gather(*(world.operator.types(f"/gemma deploy l4 --name n{n}") for n in range(5)))
    await world.slack.wait_for_message("is ready", timeout=PATIENCE)
    await eventually(lambda: sum("Approve" in m.buttons for m in world.slack.messages()) == 4)
    assert len(world.cloud.running()) == 1

    card = await world.slack.wait_for_message("pass the spending limit?", button="Approve")
    assert "$0.89/h; the limit is $0.60/h" in card.text
    await world.on_call.clicks(card, "Approve")
    await shows(card, "is ready")
    assert len(world.cloud.running()) == 2


@pytest.mark.slow
@ROOM_FOR_ONE
async def test_start_resize_and_extension_ask_but_spending_less_does_not(world):
    await world.deploy("l4 --name old")
    await world.json("stop old")
    await world.deploy()
    assert "error" not in await world.json("extend l4 1h")
    await approved(world, "resize l4 --size g2-standard-16", "is ready with the new settings")
    await all_free(world)
    await says(world, "start old", "Let old pass the spending limit?", button="Approve")
    assert world.cloud.running() == ["l4"]

    await approved(world, "extend l4 1h", "Approved by")
    assert hours_until((await status(world, "l4"))["lease_ends_at"]) == pytest.approx(6, abs=0.1)
    smaller = await world.json("resize l4 --size g2-standard-12")
    assert (smaller["state"], smaller["usd_per_hour"] > 0.6) == ("ready", True)


@pytest.mark.slow
@ROOM_FOR_ONE
async def test_a_move_to_dearer_hardware_needs_both_approvals(world):
    await world.deploy()
    first = await says(
        world, "move l4 --on-demand --zone us-central1-b", "Move l4?", button="Approve"
    )
    await world.on_call.clicks(first, "Approve")
    second = await world.slack.wait_for_message("pass the spending limit?", button="Approve")
    assert [resource.zone for resource in world.cloud.resources()] == ["us-central1-a"]
    await world.on_call.clicks(second, "Approve")
    await shows(second, "has moved")
    assert [resource.zone for resource in world.cloud.resources()] == ["us-central1-b"]


@pytest.mark.slow
@pytest.mark.config(money={"max_usd_per_hour": 0.1})
async def test_an_outage_is_mended_over_the_limit_and_that_is_announced_once(world):
    await approved(world, "deploy l4", "l4 is ready")
    world.cloud.faults.stockouts = {"*"}
    world.cloud.preempt("l4")
    await world.slack.wait_for_message("is still down")
    world.cloud.faults.stockouts = set()
    await world.slack.wait_for_message("l4 was preempted, and is back")
    [news] = posted(world, "Restoring l4 passes the spending limit")
    assert ON_CALL in news.pings

    await all_free(world)
    world.cloud.faults.fail_boots("cuda_oom")
    await world.json("restart l4")
    assert (await status(world, "l4"))["state"] != "ready"
    card = await says(world, "move l4", "Move l4?", button="Approve")
    await world.on_call.clicks(card, "Approve")
    await shows(card, "has moved")
    assert len(posted(world, "Restoring l4")) == 2


@pytest.mark.config(money={"monthly_budget": 100})
async def test_the_budget_counts_what_is_spent_and_what_leases_commit_to(world):
    world.clock.move_to_next(month=3, day=31)
    start, end = month_of(now().date())
    so_far, left = ((b - a) / timedelta(hours=1) for a, b in ((start, now()), (now(), end)))
    # Room for the disk until the month ends, and for a tenth of the lease.
    room = 0.0205 * left + 0.044 * min(4, left)
    await once_ran(world, "earlier", "U1", {start: (100 - room) / so_far, now(): 0})
    asked = await says(world, "deploy l4", "the budget is $100.00")
    assert asked.buttons == ["Approve", "Deny"]
    assert "error" not in await world.json("deploy cloudrun-l4")
    await says(world, "resize cloudrun-l4 --min-instances 1", button="Approve")
    assert not posted(world, "budget is spent")

    await once_ran(world, "runaway", "U1", {start: 100 / so_far, now(): 0})
    for _ in range(2):
        await take_turn(world, "accounts")
    await world.slack.wait_for_message("budget is spent")
    assert len(posted(world, "budget is spent")) == 1


@pytest.mark.config(money={"max_usd_per_hour": 1000})
async def test_an_unknown_price_under_a_limit_needs_approval_until_it_is_set(world):
    await world.deploy()

    def as_if_adopted(session):
        backend = world.services.fleet.get(session, "l4")
        backend.assign(backend.server, UNLISTED)
        backend.accept(backend.server, lease_from=None)
        backend.server.reprice(None)

    await world.services.core.database.write(as_if_adopted)
    card = await says(world, "extend l4", button="Approve")
    assert "price unknown" in card.text
    await says(world, "deploy l4 --name second", "l4. Set it under [money.prices]")
    cost = await world.json("cost")
    assert cost["usd_per_hour"] is None

    world.configure(money={"prices": {"a3-megagpu-8g": {"spot": 2.0}}})
    await world.restart_bot()
    await samples_taken(world, 2)
    assert (await world.json("extend l4"))["usd_per_hour"] == pytest.approx(2.02, abs=0.01)


@pytest.mark.slow
@pytest.mark.config(money={"max_usd_per_hour": 0.6})
async def test_only_a_return_to_the_same_terms_is_exempt_during_an_outage(world):
    await world.deploy()
    world.cloud.faults.stockouts = {"*"}
    world.cloud.preempt("l4")
    await world.slack.wait_for_message("is still down")
    await world.stop_bot()
    # No try of the bot's own is in the way.
    world.configure(timing={"sweep": "1h"}, alerts={"probe_every": "1h"})
    await world.start_bot()
    await all_free(world)

    for line in (
        "resize l4 --size g2-standard-24",
        "start l4 --production",
        "start l4 --on-demand",
        "deploy l4 --name second",  # The room is still l4's.
    ):
        card = await says(world, line, button="Approve")
        assert "pass the spending limit?" in card.text, line
    world.cloud.faults.stockouts = set()
    assert (await world.json("start l4"))["state"] == "ready"


@pytest.mark.slow
@pytest.mark.config(money={"monthly_budget": 50})
async def test_each_month_that_a_commitment_reaches_is_judged_and_a_forecast_is_announced(world):
    world.clock.move_to_next(month=3, day=31, hour=18)
    for terms in ("v5e --keep", "v5e --on-demand --keep", "l4 --lease 60d", "l4 --production"):
        card = await says(world, f"deploy {terms}", button="Approve")
        assert ("April" in card.text, "This month" in card.text) == (True, False), terms
    await world.deploy("l4 --name brief")
    await says(world, "extend brief 1h", "left")
    # Google's limit ends this run, but not the one after a preemption.
    await says(world, "extend brief --keep", "pass the spending limit?", button="Approve")
    await world.json("stop brief")
    assert world.cloud.running() == []

    await world.on_call.clicks(card, "Approve")
    await shows(card, "is ready")
    world.clock.advance(hours=7)
    await take_turn(world, "accounts")
    news = await world.slack.wait_for_message("budget will be passed")
    assert ON_CALL in news.pings


@pytest.mark.config(money={"monthly_budget": 500})
async def test_a_cheaper_change_that_may_yet_be_undone_frees_no_room(world):
    await world.deploy("cloudrun-l4 --min-instances 1")
    world.cloud.faults.fail_boots("stall")
    await says(world, "resize cloudrun-l4 --min-instances 0", "loading")
    await says(world, "extend cloudrun-l4 --keep", "pass the spending limit?", button="Approve")
