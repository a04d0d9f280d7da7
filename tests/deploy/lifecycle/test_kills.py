"""One real SIGKILL. `test_restarts.py` interrupts every other step, at less cost."""

import pytest

from tests.deploy.stories import addresses, approved, says, shows
from tests.world import eventually

PRESETS = ("l4", "v5e", "cloudrun")
CREATES = ("compute.instances.insert", "*.queuedResources.create", "*.services.create")
FOREVER = 10_000


@pytest.mark.config(timing={"takeover": "3s", "patience": "5m", "poll": "100ms"})
@pytest.mark.slow
async def test_each_platform_ends_with_one_resource_though_the_bot_is_killed_while_it_creates(
    bare_world,
):
    world, faults = bare_world, bare_world.cloud.faults
    bot = await world.spawn_bot()
    for method in CREATES:
        faults.fail_calls(method, "drop", FOREVER)
    messages = [await says(world, f"deploy {preset}", f"Deploying {preset}") for preset in PRESETS]
    await eventually(lambda: len(world.cloud.resources()) == 3)

    await bot.kill()
    faults.failing_calls.clear()
    await world.start_bot()
    for message in messages:
        await shows(message, "is ready")
    assert sorted(resource.backend for resource in world.cloud.resources()) == sorted(PRESETS)
    assert len([m for m in world.slack.messages() if "Check" in m.buttons]) == 3

    for preset in PRESETS:
        await approved(world, f"teardown {preset}", "Deleted")
    assert world.cloud.resources() == []
    assert not addresses(world)
