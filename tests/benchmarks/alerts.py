"""Alert-to-card time and a storm, through the real function and bot.

Slack, Google and the model are the sandbox's, with Slack's rate limits on. They and the sender
share this machine with the product. TEST_POSTGRES_URL selects PostgreSQL.
"""

import argparse
import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tests.alerts.entries import TRACEBACK, analyses_asked, cards, entry, entry_of, thread_text
from tests.benchmarks.stage import run, stage
from tests.world import World, eventually
from tests.world.function import Function, running_function

MODEL_SECONDS, AT_ONCE = 30, 10
BACKENDS, PUSHES_AT_ONCE = 5, 32
BARE_FUNCTION = """
import sqlite3, threading
import functions_framework
lock, opened = threading.Lock(), []
@functions_framework.cloud_event
def on_log_alert(event):
    with lock:
        if not opened:
            opened.append(sqlite3.connect(__file__ + ".db", check_same_thread=False))
            opened[0].executescript("PRAGMA journal_mode=WAL; CREATE TABLE entries (data)")
        with opened[0] as database:
            database.execute("INSERT INTO entries VALUES (?)", [event.data["message"]["data"]])
"""


@asynccontextmanager
async def product(backends: int) -> AsyncIterator[tuple[World, Function]]:
    """With the default timing but no probes, and warm."""
    async with stage(backends) as world:
        world.environment["THREADS"] = "32"  # As in production.
        world.configure(alerts={"probe_every": "1d"})  # Or a slow run's probes add to the counts.
        await world.spawn_bot()
        async with running_function(world) as function:
            await function.push(entry("\n".join(TRACEBACK), "warm-up"))
            world.slack.rate_limits = True
            yield world, function


async def alert_to_card(rounds: int, is_crowded: bool) -> list[bool]:
    # Ten other services at once would share a summary card. The last backend is left to analyse.
    async with product(backends=rounds * AT_ONCE + 1) as (world, function):
        world.cloud.model.delay_seconds = MODEL_SECONDS
        pushes, seconds = [], []

        async def time_one(name: str) -> None:
            began = time.perf_counter()
            crash = entry_of(world, name, "\n".join(TRACEBACK))
            pushes.append(asyncio.create_task(function.push(crash)))
            await eventually(
                lambda: any(f" {name}: " in m.fallback for m in world.slack.messages())
            )
            seconds.append(time.perf_counter() - began)

        def may_post_a_burst() -> bool:
            posts = world.slack.calls_to("chat.postMessage")
            return time.time() - posts[-1].at >= AT_ONCE

        for turn in range(rounds):
            # Slack sustains one post a second. An incident has a card, a cause and an analysis.
            await asyncio.sleep(3 * AT_ONCE + 5)
            while not (is_crowded or may_post_a_burst()):
                await asyncio.sleep(0.5)
            await asyncio.gather(*(time_one(f"b{turn * AT_ONCE + n}") for n in range(AT_ONCE)))
        for push in pushes:
            push.cancel()
        refused = (c for c in world.slack.calls_to("chat.postMessage") if c.outcome != "ok")
        throttled = sum(not call.arguments.get("thread_ts") for call in refused)
    seconds.sort()
    p99 = seconds[round(0.99 * (len(seconds) - 1))]
    print(
        f"Alert to card, {len(seconds)} incidents, {AT_ONCE} at once, a {MODEL_SECONDS} s model: "
        f"median {seconds[len(seconds) // 2]:.2f} s, p99 {p99:.2f} s (target: under 1 s). "
        f"{sum(each >= 1 for each in seconds)} took 1 s or more; Slack refused {throttled} tries"
    )
    return [p99 < 1]


async def rate_of(function: Function, deliveries: list[dict[str, object]]) -> float:
    waiting, began = iter(deliveries), time.perf_counter()
    finished = began

    async def sender() -> None:
        nonlocal finished
        for content in waiting:
            if (status := await function.push(content)) != 200:
                raise SystemExit(f"The function answered {status}:\n{function.log[-2000:]}")
            finished = time.perf_counter()

    await asyncio.gather(*(sender() for _ in range(PUSHES_AT_ONCE)))
    return len(deliveries) / (finished - began)


async def storm(size: int) -> list[bool]:
    async with product(BACKENDS) as (world, function):
        each = size // BACKENDS
        entries = [
            entry_of(world, f"b{number}", TRACEBACK[line % len(TRACEBACK)])
            for number in range(BACKENDS)
            for line in range(each)
        ]
        for number in range(BACKENDS - 1):  # The last one is left to analyse.
            world.cloud.crash(f"b{number}", stays_down=True)
        world.cloud.push_url = None  # Or the crashes' own lines would add to the counts.
        deliveries = entries + random.sample(entries, size // 20)
        random.shuffle(deliveries)
        slack_before, model_before = len(world.slack.calls), len(analyses_asked(world))

        rate = await rate_of(function, deliveries)

        def exact() -> int:
            done = (c for c in cards(world)[1:] if "model's analysis" in thread_text(c))
            return sum(f"{each:,} entries" in card.text for card in done)

        await eventually(lambda: exact() == BACKENDS)
        threads, slack_calls = len(cards(world)) - 1, len(world.slack.calls) - slack_before
        model_calls = len(analyses_asked(world)) - model_before
        source = world.folder / "bare.py"
        source.write_text(BARE_FUNCTION)
        async with running_function(world, source) as bare:
            world.cloud.push_url = None
            bare_rate = await rate_of(bare, deliveries[:3000])
    print(
        f"Storm of {len(entries):,} entries and {len(deliveries) - len(entries)} repeats: "
        f"{threads} threads with exact counts, {slack_calls} Slack calls, {model_calls} model "
        f"calls, {rate:.0f} entries/s (target: 200). One bare insert each: {bare_rate:.0f}/s, "
        f"so {rate / bare_rate:.0%} of that"
    )
    return [threads == BACKENDS, slack_calls < 100, model_calls <= 2 * threads, rate >= 200]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["cards", "storm"])
    parser.add_argument("--rounds", type=int, default=10, help="of ten incidents, 35 s or more")
    parser.add_argument(
        "--crowded", action="store_true", help="begin a round even just after other posts"
    )
    parser.add_argument("--entries", type=int, default=10_000)
    options = parser.parse_args()
    to_card = [alert_to_card(options.rounds, options.crowded)] if options.only != "storm" else []
    run(*to_card, *([storm(options.entries)] if options.only != "cards" else []))


if __name__ == "__main__":
    main()
