"""App Home: for each person, current after a tap, and harmless when it is stale."""

from copy import copy

import pytest

from bot.slack.home import draw
from core.messages import Button, Note
from handlers.guidance.home import Home, Tile
from sandbox.slack import OPS
from sandbox.slack.blocks import accept_view
from tests.bot.screens import home_with, modal_with, opened_home
from tests.deploy.stories import all_free, lease_ends_in, says, status
from tests.world import eventually
from tests.world.function import running_function


@pytest.mark.slow
@pytest.mark.config(money={"monthly_budget": 500})
async def test_home_shows_each_person_what_needs_them_and_acts_on_a_tap(world):
    operator, on_call, member = world.operator, world.on_call, world.member
    await opened_home(operator, "No backends yet")
    await world.deploy("l4 --name staging")
    await world.deploy("l4 --name old --keep")
    await lease_ends_in(world, "staging", minutes=40)
    await says(world, "teardown old", button="Approve")

    for person in (operator, on_call, member):
        await opened_home(person, "🟢 *staging* ready")
    text = on_call.home.text
    order = ["Delete old?", "staging* will be stopped in", "Backends", "/h", "of $500.00"]
    assert [words for words in order if words not in text] == []
    assert text.index(order[0]) < text.index(order[1]) < text.index(order[2]) < text.index(order[4])
    assert "Approve" not in operator.home.buttons and "Delete old?" in operator.home.text
    assert "Nothing right now" in member.home.text
    looking = {"Refresh", "Ask the model…", "All commands…", "Check", "More…", "Cost in detail"}
    assert set(member.home.buttons) == looking
    await member.taps(member.home, "More…")
    actions = await modal_with(member, "*old*")
    assert "Metrics" in actions.buttons and not {"Logs", "Diagnose", "Stop…"} & set(actions.buttons)

    old_home = copy(on_call.home)  # A slow fresh look may yet redraw it.
    await operator.taps(operator.home, "Extend 4 h")
    await modal_with(operator, "staging has 4 h")
    await eventually(lambda: "will be stopped" not in operator.home.text)
    end = (await status(world, "staging"))["lease_ends_at"]
    await on_call.taps(old_home, "Extend 4 h")
    await modal_with(on_call, "staging has changed since you saw this")
    assert (await status(world, "staging"))["lease_ends_at"] == end
    await eventually(lambda: "will be stopped" not in on_call.home.text)

    await on_call.taps(on_call.home, "Approve")
    await modal_with(on_call, "Started teardown of old")
    await home_with(on_call, "Nothing right now")
    await all_free(world)

    operator.closes_modal()
    await operator.opens_home()
    await eventually(lambda: "*old*" not in operator.home.text)
    await operator.taps(operator.home, "More…")
    await operator.taps(await modal_with(operator, "*staging*"), "Stop…")
    await modal_with(operator, field="backend")
    await operator.submits()
    await modal_with(operator, "Started stop of staging")
    card = await world.slack.wait_for_message("Stopped staging")
    assert card.channel == OPS and not card.ephemeral
    await eventually(lambda: "Start" in operator.home.buttons)


@pytest.mark.slow
async def test_a_second_roll_back_from_an_old_home_does_not_undo_the_first(world):
    await world.deploy("l4")
    assert "Roll back" not in (await opened_home(world.operator, "*l4*")).buttons
    await world.json("update l4 --max-model-len 8k --in-place")
    await all_free(world)
    for person in (world.operator, world.on_call):
        await opened_home(person, "version 2")
    world.slack.workspace.has_home_tab = False  # So that both screens stay as they are.

    for person, outcome in ((world.operator, "Started rollback"), (world.on_call, "has changed")):
        await person.taps(person.home, "Roll back")
        await modal_with(person, outcome)
        await all_free(world)
        assert (await status(world, "l4"))["version"] == 1
    assert f"Last rollback by <@{world.operator.id}>" in world.on_call.modal.text


async def test_home_is_green_only_while_every_replica_serves(world):
    await world.deploy("l4 --replicas 2")
    assert "2 replicas" in (await opened_home(world.member, "🟢 *l4* ready")).text
    server = (await status(world, "l4"))["servers"][0]["name"]
    world.cloud.crash(server, "cuda_oom", stays_down=True)
    await opened_home(world.member, "🟠 *l4* degraded")


@pytest.mark.slow
async def test_home_shows_a_crash_and_keeps_its_log_from_members(world):
    await world.deploy("l4")
    async with running_function(world):
        world.cloud.crash("l4", "cuda_oom", stays_down=True)
        await world.slack.wait_for_message(where=lambda message: message.pings)

    await opened_home(world.member, "🔴 *l4*")
    await opened_home(world.member, "Open for")
    assert not {"Logs", "Acknowledge", "Resolve"} & set(world.member.home.buttons)
    assert "Tried to allocate" not in world.member.home.text

    home = await opened_home(world.on_call, "Open for")
    await world.on_call.taps(home, "Acknowledge")
    await home_with(world.on_call, "is on it")
    world.slack.faults.add("views.open", "error", error="expired_trigger_id")
    tap = await world.on_call.taps(world.on_call.home, "Logs")
    assert (await world.answer(tap, "```")).channel.startswith("D")


@pytest.mark.parametrize("backends", [0, 12, 50, 300])
@pytest.mark.parametrize("needs", [0, 15])
def test_home_stays_inside_slacks_limits(backends, needs):
    buttons = [Button("Check", "check"), Button("More…", "menu")]
    details = [Note("a fact")] * 9
    urgent = [Tile(["urgent"], buttons, details if n < 5 else []) for n in range(needs)]
    tiles = [Tile([f"backend {n}."], buttons) for n in range(backends)]

    blocks, _ = draw(Home(urgent, buttons, tiles, [Note("spend")] * 4))

    text = str(accept_view({"type": "home", "blocks": [{"type": "divider"}, *blocks]}, "home"))
    shown = sum(f"backend {n}." in text for n in range(backends))
    assert shown == backends or f"And {backends - shown} more" in text
    assert shown >= min(backends, 35 if needs else 50)
