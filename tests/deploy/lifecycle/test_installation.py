"""A project has one installation, whichever door a change comes through."""

import re
from pathlib import Path

import aiohttp
import pytest

from deploy.lifecycle.installation import ADDITIONS, BOT_SERVICE, UPKEEP
from handlers.declaration import commands
from sandbox.server import PROJECT
from tests.bot.agents import agent_beside_the_bot, call, ended
from tests.deploy.stories import approved, calls, says

TAKEN = "belongs to another gemma-ops installation"
TOKEN = f"hf_{'a' * 34}"
END_A_BILL = {"stop", "teardown", "discard", "cancel", "keys revoke"}
CHANGE_NO_RESOURCE = {
    *("approve", "deny", "extend", "renew", "bench", "acknowledge", "silence", "resolve"),
    *("note", "verdict", "schedule", "objective"),
}


def another_installation_arrives(world):
    world.cloud.create_vm(PROJECT, "theirs", labels={"gemma-ops-installation": "other"})


def test_every_changing_command_is_placed_under_the_rule_or_outside_it_on_purpose():
    changing = {name for name, command in commands().items() if command.changes}
    assert changing == {*ADDITIONS, *UPKEEP} | END_A_BILL | CHANGE_NO_RESOURCE


@pytest.mark.slow
@pytest.mark.stateful
async def test_in_anothers_project_each_door_refuses_changes_but_can_end_its_own_bill(world):
    await world.deploy()
    world.cloud.create_vm(PROJECT, "by-hand")
    another_installation_arrives(world)
    before = len(world.cloud.calls)
    changes = ("restart", "update --model e2b", "resize --size g2-standard-8", "adopt by-hand")
    for line in (*changes, "deploy v5e"):
        error = (await world.json(line))["error"]
        assert error["code"] == "other_installation" and "DATABASE_URL" in error["message"]
        # The terminal's refusal goes to the channel too, and may get there late.
        await says(world, line, TAKEN, where=lambda card: world.operator.id in str(card.blocks))
    await approved(world, "move l4", TAKEN)
    await world.operator.types("/gemma token")
    await world.operator.submits(TOKEN)
    assert TAKEN in str(world.operator.modal.errors)

    async with agent_beside_the_bot(world) as agent:
        assert TAKEN in str(await ended(agent, await call(agent, "restart")))
    made = {each.method.rpartition(".")[2] for each in world.cloud.calls[before:]}
    assert made <= {"get", "list", "aggregatedList"}

    assert (await world.json("stop"))["state"] == "stopped"
    await says(world, "start", TAKEN)
    await approved(world, "teardown l4", "Deleted l4")
    assert world.cloud.running() == ["by-hand", "theirs"]


async def test_a_teams_bot_holds_its_project_even_with_no_server(bare_world):
    world = bare_world
    world.environment["DATABASE_URL"] = f"sqlite:///{world.folder}/laptop.db"
    await world.start_bot()
    await world.deploy("cloudrun")
    service = calls(world, "services.create")[0].body | {"labels": {}}
    url = f"{world.sandbox.url}/v2/projects/{PROJECT}/locations/us-central1/services"
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await http.post(url, params={"serviceId": BOT_SERVICE}, json=service)

    assert "whose bot runs on Cloud Run" in (await world.json("deploy l4"))["error"]["message"]
    assert calls(world, "instances.insert") == []
    terraform = (Path(__file__).parents[3] / "infra" / "services.tf").read_text()
    assert re.search(rf'bot_host = "{BOT_SERVICE}-', terraform)


@pytest.mark.config(timing={"patience": "1s"})
async def test_when_google_cannot_say_whose_it_is_a_restart_goes_ahead_and_a_deploy_does_not(world):
    await world.deploy()
    world.cloud.faults.fail_calls("tpu.*.list", 503, times=1000)
    assert (await world.json("restart"))["state"] == "ready"
    assert (await world.json("deploy cloudrun"))["error"]["code"] == "unavailable"
    assert world.cloud.running() == ["l4"]
