import asyncio
from datetime import timedelta

import pytest

from core.units import now
from sandbox.google.compute.handmade import ARGUMENTS
from sandbox.server import PROJECT
from tests.deploy.lifecycle.stories import shows, status
from tests.deploy.money.ledgers import change, posted, take_turn
from tests.world import eventually


async def quiet_for(world, name, hours):
    backend, since = await world.services.fleet.find(name), now() - timedelta(hours=hours)
    used = since if backend.traffic.last_used_at else None
    traffic = backend.traffic.model_copy(update={"last_used_at": used})
    await change(world, name, ready_at=since, traffic=traffic)


async def test_each_idle_spell_gets_one_note_and_our_probes_do_not_end_it(world):
    await world.deploy()
    await quiet_for(world, "l4", hours=2)
    note = await world.slack.wait_for_message("l4 has had no requests for 2 h", button="Stop")
    assert "about $0.89, at $0.44/h" in note.text

    await world.json("check l4")
    checked = now()

    async def sampled_since():
        return (await world.services.fleet.find("l4")).traffic.sampled_at > checked

    await eventually(sampled_since)
    await take_turn(world, "idleness")
    assert posted(world, "no requests") == [note]
    assert note.buttons == ["Stop"]

    await world.json("ask hello")
    await shows(note, "in use again")
    await quiet_for(world, "l4", hours=3)
    second = await world.slack.wait_for_message("no requests for 3 h")
    assert world.cloud.running() == ["l4"]
    await world.operator.clicks(second, "Stop")
    await shows(second, "was idle, and is stopped")


@pytest.mark.config(money={"stop_when_idle": True})
async def test_automatic_stopping_spares_what_is_protected_and_tpus(world):
    await asyncio.gather(*map(world.deploy, ("l4", "l4 --name prod --production", "v5e")))
    for name in ("prod", "v5e", "l4"):
        await quiet_for(world, name, hours=2)
    await world.slack.wait_for_message("Stopped l4: no requests for 2 h")
    await world.slack.wait_for_message("prod has had no requests", button="Stop")
    await world.slack.wait_for_message("v5e has had no requests", button="Tear down")
    assert world.cloud.running() == ["prod", "v5e"]


@pytest.mark.config(money={"stop_when_idle": True})
async def test_a_server_that_publishes_no_traffic_does_not_pass_for_idle(world):
    world.cloud.create_vm(PROJECT, "mute", arguments=f"{ARGUMENTS} --disable-log-stats")
    world.cloud.create_vm(PROJECT, "plain")
    await eventually(lambda: all(vm.engine == "serving" for vm in world.cloud.resources()))
    for name in ("mute", "plain"):
        await world.json(f"adopt {name}")
        await quiet_for(world, name, hours=2)

    await world.slack.wait_for_message("Stopped plain: no requests for 2 h")
    for schedule in ("watch", "idleness"):
        await take_turn(world, schedule)

    assert not posted(world, "mute has had")
    assert world.cloud.running() == ["mute"]
    assert (await world.json("metrics mute"))["load"]["requests"] is None


async def test_cloud_run_is_idle_only_if_it_keeps_an_instance_awake(world):
    await asyncio.gather(
        world.deploy("cloudrun-l4 --name warm --min-instances 1 --max-instances 2"),
        world.deploy("cloudrun-l4 --name asleep"),
    )
    for usage in world.cloud._run.usage:
        usage.requests.clear()
    for name in ("asleep", "warm"):
        await quiet_for(world, name, hours=2)
    note = await world.slack.wait_for_message("warm has had no requests for 2 h", button="Stop")
    ceiling = (await status(world, "warm"))["usd_per_hour"]
    assert f"at ${ceiling / 2:.2f}/h" in note.text
    assert not posted(world, "asleep has had")

    await world.json("ask --on warm hello")
    await shows(note, "in use again")
