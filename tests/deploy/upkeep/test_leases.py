import asyncio
from datetime import timedelta

import pytest

from sandbox.slack import ON_CALL, OPERATOR
from tests.deploy.stories import (
    approved,
    calls,
    hours_until,
    lease_ends_in,
    posted,
    samples_taken,
    says,
    shows,
    status,
    take_turn,
)
from tests.world import eventually


async def test_the_owner_is_warned_once_and_two_clicks_extend_once(world):
    await says(world, "deploy l4", "l4 is ready")
    await lease_ends_in(world, "l4", minutes=16)
    await take_turn(world, "leases")
    assert not posted(world, "l4 will be stopped in")

    await lease_ends_in(world, "l4", minutes=14)
    warning = await world.slack.wait_for_message("will be stopped in 14 min", button="Extend 4 h")
    assert warning.pings == {OPERATOR}
    await take_turn(world, "leases")
    await asyncio.gather(
        *(p.clicks(warning, "Extend 4 h") for p in (world.operator, world.on_call))
    )

    await shows(warning, "The lease of l4 has changed")
    assert warning.buttons == []
    assert posted(world, "l4 will be stopped in") == [warning]
    left = hours_until((await status(world, "l4"))["lease_ends_at"])
    assert left == pytest.approx(4 + 14 / 60, abs=0.05)


@pytest.mark.slow
async def test_extend_goes_as_far_as_the_backstop_and_says_how_to_go_further(world):
    await world.deploy("l4 --lease 1h")
    assert hours_until((await world.json("extend 30m"))["lease_ends_at"]) == pytest.approx(
        1.5, 0.05
    )
    assert hours_until((await world.json("extend"))["lease_ends_at"]) == pytest.approx(5.5, 0.05)

    answer = await says(world, "extend l4 2d", "only to Google's limit")
    assert "start l4 with --lease or --keep" in answer.text
    assert hours_until((await status(world, "l4"))["lease_ends_at"]) == pytest.approx(9, 0.05)
    assert "cannot be extended" in (await world.json("extend l4"))["error"]["message"]

    kept = await world.json("extend l4 --keep")
    assert (kept["lease_ends_at"], kept["is_cut_short"]) == (None, True)
    backstop = (await world.services.fleet.find("l4")).run_ends_at
    world.clock.move_to(backstop - timedelta(minutes=10))
    await world.slack.wait_for_message("l4 will be stopped in 10 min", button="Stop")

    await world.json("stop l4")
    assert "only with --lease" in (await world.json("extend l4 1h"))["error"]["message"]
    assert "unless it is kept" in str(await world.json("help start"))
    started = await world.json("start l4")
    assert (started["lease_ends_at"], started["run_ends_at"]) == (None, None)
    assert "has no lease" in (await world.json("extend l4"))["error"]["message"]
    assert hours_until((await world.json("extend l4 2h"))["lease_ends_at"]) == pytest.approx(
        2, 0.05
    )


@pytest.mark.slow
async def test_leases_that_ended_while_the_bot_was_down_are_enforced_when_it_returns(world):
    await asyncio.gather(
        world.deploy("l4"), world.deploy("v5e"), world.deploy("l4 --name other --lease 1d")
    )
    assert "cannot be extended" in (await world.json("extend v5e"))["error"]["message"]
    assert "cannot be extended" in (await world.json("extend v5e --keep"))["error"]["message"]
    await world.stop_bot()
    world.clock.advance(hours=4)
    await world.start_bot()

    await world.slack.wait_for_message("Stopped l4: its lease ended", button="Start")
    assert "Traffic: " in (await world.slack.wait_for_message("Deleted v5e")).text
    assert world.cloud.running() == ["other"]
    assert sorted(resource.backend for resource in world.cloud.resources()) == ["l4", "other"]


async def test_a_benchmark_can_be_given_more_time_but_does_not_outlast_the_lease(world):
    await world.deploy()
    world.cloud.model.fault = "hang"
    line = "bench l4 --concurrency 1 --context 128 --requests 2"
    bench = await says(world, line, "Benchmarking l4")
    assert "error" not in await world.json("extend l4 1h")
    await lease_ends_in(world, "l4", seconds=0)

    await world.slack.wait_for_message("Stopped l4: its lease ended")
    notice = await world.slack.wait_for_message("Cancelling this bench")
    assert notice.thread_ts == bench.ts
    assert world.cloud.running() == []


@pytest.mark.config(timing={"patience": "120s"})
async def test_an_extension_outlasts_a_restart_that_was_under_way(world):
    await world.deploy("l4 --lease 1h")
    world.cloud.faults.fail_calls("compute.instances.setMetadata", 503, times=1000)
    restart = await says(world, "restart l4", "Restarting l4")
    extended = await world.json("extend l4 2h")
    world.cloud.faults.failing_calls.clear()
    await shows(restart, "has restarted")
    assert (await status(world, "l4"))["lease_ends_at"] == extended["lease_ends_at"]


@pytest.mark.slow
async def test_a_stop_that_fails_is_told_once_and_tried_until_it_works(world):
    await world.deploy()
    world.cloud.faults.denied = {"compute.instances.stop"}
    await lease_ends_in(world, "l4", seconds=0)
    notice = await world.slack.wait_for_message("l4 is past its lease, at $0.44/h")
    assert "compute.instances.stop" in notice.text
    assert ON_CALL in notice.pings
    await eventually(lambda: len(calls(world, "instances.stop")) >= 2)

    world.cloud.faults.denied = set()
    await shows(notice, "l4 has stopped")
    assert world.cloud.running() == []
    assert posted(world, "past its lease") == [notice]


async def test_a_short_lease_is_no_way_to_delete_a_kept_tpu_without_approval(world):
    await world.deploy("v5e --on-demand --keep")
    card = await says(world, "extend v5e 1s", "Delete v5e in 1 s?", button="Approve")
    assert (await status(world, "v5e"))["lease_ends_at"] is None
    await world.on_call.clicks(card, "Approve")
    await world.slack.wait_for_message("Deleted v5e")


@pytest.mark.config(timing={"patience": "120s"})  # It retries until the story lets it go on.
@pytest.mark.parametrize("ending", ["has moved", "has not moved"])
async def test_a_move_outlasts_the_old_lease_which_holds_again_if_it_does_not_succeed(
    world, ending
):
    await world.deploy()
    world.cloud.faults.fail_calls("compute.instances.insert", 503, times=1000)
    card = await approved(world, "move l4 --lease 2h", "provisioning in")
    await lease_ends_in(world, "l4", seconds=0)
    await take_turn(world, "leases")
    assert not posted(world, "Cancelling this move")
    if ending == "has not moved":
        world.cloud.faults.fail_boots()
    world.cloud.faults.failing_calls.clear()

    await shows(card, ending)
    if ending == "has not moved":
        await world.slack.wait_for_message("Stopped l4: its lease ended")
    else:
        left = hours_until((await status(world, "l4"))["lease_ends_at"])
        assert left == pytest.approx(2, abs=0.05)
    assert len(world.cloud.resources()) == 1


@pytest.mark.config(alerts={"probe_every": "5h"})  # A probe would be a running request too.
async def test_the_end_of_a_lease_tells_the_traffic_and_lets_running_requests_finish(world):
    await world.deploy()
    await world.json("ask hello")
    await samples_taken(world, 2)
    await lease_ends_in(world, "l4", minutes=10)
    warning = await world.slack.wait_for_message("will be stopped in 10 min")
    assert "1 request so far" in warning.text

    world.cloud.model.speed = 0.02
    answer = asyncio.create_task(world.json("ask take your time"))

    async def is_running():
        return (await world.json("metrics l4"))["load"]["running"]

    await eventually(is_running)
    await lease_ends_in(world, "l4", seconds=0)
    stopping = await world.slack.wait_for_message("letting 1 request finish")
    world.cloud.model.speed = 1
    assert (await answer)["answer"]
    await shows(stopping, "Stopped l4: its lease ended")
    assert "so far" in stopping.text
