"""Starting, staying connected, saying so at /health, and stopping."""

import asyncio
import resource
import threading

import aiohttp
import pytest

from core.database import POOL_SIZE
from core.errors import BadSettings
from sandbox.slack import APP_TOKEN
from tests.world import eventually
from tests.world.waiting import PATIENCE


@pytest.fixture
def linked(bare_world):
    bare_world.environment |= {"SLACK_APP_TOKEN": APP_TOKEN, "SLACK_SIGNING_SECRET": ""}
    return bare_world


async def faults_of(bot):
    async with aiohttp.request("GET", f"{bot.url}/health") as response:
        body = await response.json()
    assert (response.status, body["status"]) in [(200, "ok"), (503, "failing")]
    return body.get("failing", [])


async def until_failing(bot, *expected):
    async def agrees():
        return await faults_of(bot) == list(expected)

    await eventually(agrees)


async def test_a_failed_handshake_is_tried_again_with_a_new_url_and_health_tells(linked):
    slack = linked.slack
    slack.faults.add("apps.connections.open", "rate_limit", times=1, seconds=0)
    slack.faults.add("handshake", "html_500", times=1)
    await linked.start_bot()
    await until_failing(linked.bot)

    slack.faults.add("handshake", "html_500")
    await slack.drop_sockets()
    await until_failing(linked.bot, "socket_mode")
    await eventually(lambda: len(slack.calls_to("apps.connections.open")) > 4)
    slack.faults.clear()
    await until_failing(linked.bot)
    await eventually(lambda: slack.socket_connections)
    await linked.answer(await linked.member.types("/gemma status"), "No backends yet")


async def test_a_wrong_app_token_is_named(linked):
    linked.environment["SLACK_APP_TOKEN"] = "xapp-wrong"
    with pytest.raises(BadSettings, match="SLACK_APP_TOKEN: invalid_auth"):
        await linked.start_bot()


@pytest.mark.config(access={"operators": ["S000000SRE"]}, timing={"shutdown": "10m"})
async def test_a_bot_that_stops_first_sends_the_acks_that_it_owes(linked):
    await linked.start_bot()
    await eventually(lambda: linked.slack.socket_connections)
    linked.slack.faults.add("usergroups.users.list", "stall", seconds=0.3)
    typing = asyncio.create_task(linked.member.types("/gemma deploy l4"))
    await eventually(lambda: linked.slack.calls_to("usergroups.users.list"))
    await linked.stop_bot()
    assert "operators" in (await typing).ack["text"]


async def test_health_fails_while_the_database_is_stuck_or_the_token_is_revoked(world):
    held = threading.Event()
    write = world.services.core.database.write
    stuck = asyncio.gather(*(write(lambda _: held.wait(PATIENCE)) for _ in range(POOL_SIZE)))
    try:
        assert await faults_of(world.bot) == ["database"]
    finally:
        held.set()
    await stuck
    await until_failing(world.bot)

    world.slack.faults.add("*", "error", error="token_revoked")
    await world.member.types("/gemma status")
    await until_failing(world.bot, "slack_token")
    world.slack.faults.clear()
    await until_failing(world.bot)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="Needs Linux")
@pytest.mark.slow
async def test_oauth_variables_change_nothing_and_health_fails_when_the_disk_is_full(bare_world):
    world = bare_world
    world.environment |= {
        "SLACK_CLIENT_ID": "1.2",
        "SLACK_CLIENT_SECRET": "secret",
        "DATABASE_URL": f"sqlite:///{world.folder / 'full.db'}",
    }
    bot = await world.spawn_bot()
    await world.answer(await world.member.types("/gemma status"), "No backends yet")
    async with aiohttp.request("GET", f"{bot.url}/slack/install") as response:
        assert response.status == 404
    await until_failing(bot)

    resource.prlimit(bot.process.pid, resource.RLIMIT_FSIZE, (1, 1))
    await until_failing(bot, "database")


@pytest.mark.slow
@pytest.mark.config(timing={"ack": "100ms"})
async def test_a_bot_that_stops_says_how_a_change_ended_though_it_cannot_store_buttons(world):
    def stuck_until(held):
        write = world.services.core.database.write
        return asyncio.gather(*(write(lambda _: held.wait(PATIENCE)) for _ in range(POOL_SIZE)))

    await world.deploy("l4")
    before_its_work, before_its_reply = threading.Event(), threading.Event()
    stuck = [stuck_until(before_its_work)]
    typed = await world.member.types("/gemma teardown l4")
    stuck.append(stuck_until(before_its_reply))
    await asyncio.sleep(0)
    before_its_work.set()
    stopping = asyncio.create_task(world.stop_bot())
    try:
        assert "Not confirmed yet" in typed.ack["text"]
        await eventually(lambda: len(typed.responses) > 1, timeout=15)
    finally:
        before_its_reply.set()
        await asyncio.gather(stopping, *stuck)
    # PostgreSQL's reads share the queue, so there the command itself is cut off.
    assert any(words in typed.responses[-1].text for words in ("Only operators", "bot restarted"))
