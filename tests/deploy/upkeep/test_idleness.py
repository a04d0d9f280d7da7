import asyncio

import pytest

from sandbox.google.compute.handmade import ARGUMENTS
from sandbox.server import PROJECT
from serving import chat
from serving.server import Unreachable
from tests.deploy.stories import posted, samples_taken, shows, status
from tests.world import eventually


async def test_each_idle_spell_gets_one_note_and_our_probes_do_not_end_it(world):
    await world.deploy("l4 --keep")
    world.clock.advance(hours=2)
    note = await world.slack.wait_for_message("l4 has had no requests for 2 h", button="Stop")
    assert "about $0.89, at $0.44/h" in note.text

    await world.json("check l4")
    await samples_taken(world, 2)
    assert posted(world, "no requests") == [note]
    assert note.buttons == ["Stop"]

    await world.json("ask hello")
    await shows(note, "in use again")
    world.clock.advance(hours=3)
    second = await world.slack.wait_for_message("no requests for 3 h")
    assert world.cloud.running() == ["l4"]
    await world.operator.clicks(second, "Stop")
    await shows(second, "was idle, and has stopped")


@pytest.mark.config(timing={"sweep": "1h"}, alerts={"probe_every": "1h"})
async def test_a_look_that_overtakes_a_probe_does_not_take_it_for_a_caller(world):
    await world.deploy("l4")
    fleet, observer = world.services.fleet, world.services.observer
    backend = await fleet.find("l4")
    endpoint = await fleet.connect(backend)

    async def requests_seen():
        await observer.look_at_traffic(await fleet.find("l4"), 30)
        return (await fleet.find("l4")).traffic.requests

    async with observer.own_request(backend.server):
        await chat.probe(endpoint)
        assert await requests_seen() == 0
    with pytest.raises(Unreachable):
        async with observer.own_request(backend.server):
            raise Unreachable("It never arrived.")
    await chat.probe(endpoint)
    assert await requests_seen() == 1


@pytest.mark.config(money={"stop_when_idle": True})
async def test_automatic_stopping_spares_what_is_protected_and_tpus(world):
    await asyncio.gather(*map(world.deploy, ("l4", "l4 --name prod --production", "v5e")))
    world.clock.advance(hours=2)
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
    world.clock.advance(hours=2)

    await world.slack.wait_for_message("Stopped plain: no requests for 2 h")
    await samples_taken(world, 4)

    assert not posted(world, "mute has had")
    assert world.cloud.running() == ["mute"]
    assert (await world.json("metrics mute"))["load"]["requests"] is None


@pytest.mark.slow
@pytest.mark.config(alerts={"probe_every": "200ms"})
async def test_cloud_run_is_idle_if_it_keeps_an_instance_awake_for_nothing_but_our_probes(world):
    await asyncio.gather(
        world.deploy("cloudrun-l4 --name warm --min-instances 1 --max-instances 2"),
        world.deploy("cloudrun-l4 --name asleep"),
    )
    assert (await status(world, "warm"))["detail"] != "Not probed: that wakes it."
    assert (await status(world, "asleep"))["detail"] == "Not probed: that wakes it."
    await samples_taken(world, 8)
    world.clock.advance(hours=2)
    note = await world.slack.wait_for_message("warm has had no requests for 2 h", button="Stop")
    ceiling = (await status(world, "warm"))["usd_per_hour"]
    assert f"at ${ceiling / 2:.2f}/h" in note.text
    assert not posted(world, "asleep has had")

    await world.json("ask --on warm hello")
    await shows(note, "in use again")
