"""The function in its own process, as Pub/Sub calls it."""

import asyncio
import random

import pytest
from sqlalchemy import create_engine

from core.database import database_url
from sandbox.pagerduty import ROUTING_KEY
from tests.alerts.entries import (
    DISK_FULL,
    EVERYONE_ON_CALL,
    OUT_OF_MEMORY,
    TRACEBACK,
    analyses_asked,
    answer,
    cards,
    entry,
    incidents,
    pings,
    thread_text,
)
from tests.world import eventually
from tests.world.function import running_function

pytestmark = pytest.mark.config(
    alerts={"quiet": "300ms", "card_pause": "200ms", "follow_every": "300ms"}
)


def is_drained(pipeline):
    return pipeline["acked"] >= 2 * pipeline["published"]


@pytest.mark.slow
async def test_what_vllm_logs_when_it_is_scaled_to_zero_is_no_incident_but_a_crash_is(world):
    await world.deploy("cloudrun-l4 --name run")
    async with running_function(world):
        world.cloud.scale_to_zero("run")
        await eventually(lambda: "EngineDeadError" in str(world.cloud.snapshot()["lines"]))
        await eventually(
            lambda: 0 < (n := world.cloud.snapshot()["pipeline"])["published"] <= n["acked"]
        )
        assert await incidents(world) == []

        await world.json("ask hello")
        world.cloud.crash("run")
        await world.slack.wait_for_message("run: The GPU or TPU ran out of memory")


@pytest.mark.slow
async def test_a_crash_goes_from_the_sink_to_one_thread_and_one_click_fixes_it(world):
    await world.deploy("l4")
    world.cloud.faults.duplicates = world.cloud.faults.reordering = True
    async with running_function(world):
        world.cloud.crash("l4", "kv_cache")
        cause = await world.slack.wait_for_message("analysis follows when one is back")
        await world.operator.clicks(cause, "Set max-model-len 32768 → 19200 and restart")
        analysis = await world.slack.wait_for_message("The model's analysis")
        card = await world.slack.wait_for_message("Resolved · l4: Too little memory")

        assert "Fixed with update (max-model-len 32768 → 19200) by" in card.text
        await eventually(lambda: "l4 is ready with the new settings" in thread_text(card))
        assert {cause.thread_ts, analysis.thread_ts} == {card.ts}
        assert pings(card) >= EVERYONE_ON_CALL
        assert world.cloud.engine("l4").arguments.max_model_len == 19200

        # The next failure has a thread of its own, and is not explained by the last one's lines.
        world.cloud.crash("l4", "cuda_oom")
        second = await world.slack.wait_for_message("Resolved · l4: The GPU or TPU ran out")
        await eventually(lambda: "The model's analysis" in thread_text(second))
        assert "l4 answers again" in second.text
        assert "KV cache" not in thread_text(second)

        # A preemption's entry is INFO, and has none of our labels.
        world.cloud.preempt("l4")
        await world.slack.wait_for_message("Resolved · l4: Google Cloud took the machine back")

        await world.json("stop l4")
        await eventually(lambda: is_drained(world.cloud.snapshot()["pipeline"]))
    assert len(await incidents(world)) == 3


@pytest.mark.slow
async def test_with_no_bot_and_no_project_the_thread_is_complete_when_the_function_returns(world):
    await world.deploy("l4")
    url = (await world.services.fleet.connect(await world.services.fleet.find("l4"))).url
    await world.stop_bot()
    world.configure(backends={"local": {"kind": "external", "url": url}})
    del world.environment["GOOGLE_CLOUD_PROJECT"]
    world.cloud.model.answer = answer()

    async with running_function(world) as function:
        # Not sooner: a call that the observer began in a thread can outlast its bot.
        google_calls = len(world.cloud.calls)
        assert await function.push(entry("\n".join(TRACEBACK), "whole")) == 200
        (whole,) = cards(world)
        assert "Cause: The GPU or TPU ran out of memory" in whole.replies[0].text
        assert "A large batch used up the GPU." in whole.replies[1].text

        for line in TRACEBACK:
            assert await function.push(entry(line, "by-line")) == 200
        by_line = cards(world)[1]
        assert "ran out of memory" in by_line.text
        assert OUT_OF_MEMORY in thread_text(by_line)
        assert pings(by_line) == EVERYONE_ON_CALL

        for junk in (b"\xff\x00 not JSON", [1, 2], {"hello": 1}, {"incident": {"state": "open"}}):
            assert await function.push(junk) == 200
        assert function.log.count("Dropped message") == 4
        assert await function.push(entry(OUT_OF_MEMORY, "gemma-ops-alerts")) == 200
        assert len(cards(world)) == 2
    assert len(world.cloud.calls) == google_calls


@pytest.mark.config(timing={"takeover": "2s"})
@pytest.mark.slow
async def test_two_instances_keep_one_thread_and_exact_counts_even_if_one_dies(world):
    await world.deploy("l4")
    world.environment["THREADS"] = "32"
    entries = [entry(line, f"service-{n}") for n in range(3) for line in TRACEBACK * 8]
    deliveries = random.sample(entries * 2, 2 * len(entries))

    async with running_function(world) as one, running_function(world) as other:
        pushes = (random.choice((one, other)).push(content) for content in deliveries)
        assert set(await asyncio.gather(*pushes)) == {200}
        await eventually(lambda: sum("40 entries" in card.text for card in cards(world)) == 3)
        await eventually(lambda: all("model's analysis" in thread_text(c) for c in cards(world)))
        assert len(cards(world)) == 3
        assert [thread_text(card).count("Cause: ") for card in cards(world)] == [1, 1, 1]
        assert len(analyses_asked(world)) <= 6

        world.slack.faults.add("chat.postMessage", "act_then_stall", times=1)
        cut_off = asyncio.create_task(one.push(entry(DISK_FULL, "orphan")))
        await eventually(lambda: len(cards(world)) == 4)
        await one.kill()
        await asyncio.gather(cut_off, return_exceptions=True)
        await world.slack.wait_for_message("Cause: The disk is full")
    assert len(cards(world)) == 4


@pytest.mark.slow
async def test_the_function_fails_while_the_database_is_down_so_nothing_is_lost(bare_world):
    obstacle = bare_world.folder / "disk"
    obstacle.touch()
    bare_world.environment["DATABASE_URL"] = f"sqlite:///{obstacle}/state.db"
    bare_world.environment["PAGERDUTY_ROUTING_KEY"] = ROUTING_KEY
    crash = entry(OUT_OF_MEMORY)
    async with running_function(bare_world) as function:
        assert await function.push(crash) == 500
        assert await function.push(b"never valid") == 200
        assert not cards(bare_world)

        obstacle.unlink()
        obstacle.mkdir()
        assert await function.push(crash) == 200
    assert len(cards(bare_world)) == 1
    # No bot runs, so the function has paged by itself.
    assert [alert.state for alert in bare_world.sandbox.pagerduty.alerts] == ["triggered"]


@pytest.mark.slow
async def test_an_entry_that_a_running_function_cannot_store_comes_again(bare_world):
    engine = create_engine(database_url(bare_world.settings()))

    def rename(table, to):
        with engine.begin() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {table} RENAME TO {to}")
        engine.dispose()

    crash = entry(OUT_OF_MEMORY)
    async with running_function(bare_world) as function:
        assert await function.push(entry(DISK_FULL, "earlier")) == 200
        rename("incident_entries", "out_of_reach")
        assert await function.push(crash) == 500
        assert len(cards(bare_world)) == 1

        rename("out_of_reach", "incident_entries")
        assert await function.push(crash) == 200
    _, card = cards(bare_world)
    assert "1 entry" in card.text
    assert "Cause: The GPU or TPU ran out of memory" in thread_text(card)
