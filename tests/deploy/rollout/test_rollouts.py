import asyncio
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest

from core.errors import Problem
from core.units import per_hour
from deploy.google.labels import GENERATION
from deploy.planning.prices import running_price
from sandbox.engine.controls import Defect
from sandbox.slack import ON_CALL
from serving import chat
from tests.alerts.entries import OUT_OF_MEMORY, cards, entry_of, incidents, pings, push
from tests.bot.screens import opened_home
from tests.deploy.stories import all_free, calls, posted, says, shows, status, status_once
from tests.world import eventually


@pytest.fixture(autouse=True)
def quick_engines(bare_world):
    bare_world.cloud.model.speed = 20


def engines(world):
    """By the name of their server."""
    return {each.name: world.cloud.engine(each.name) for each in world.cloud.resources()}


def contexts(world):
    return [engine.arguments.max_model_len for engine in engines(world).values()]


async def versions(world, name):
    return {each["number"]: each["standing"] for each in (await status(world, name))["versions"]}


@asynccontextmanager
async def callers(world, name):
    """Asks each server that has traffic, as applications would."""
    fleet, is_over = world.services.fleet, asyncio.Event()

    async def keep_asking():
        while not is_over.is_set():
            backend = await fleet.find(name)
            for server in backend.in_traffic:
                with suppress(Problem):
                    endpoint = fleet.connect_at(backend, await fleet.status_of(server))
                    await chat.answer(endpoint, [{"role": "user", "content": "A caller"}], 4, 30)
            await asyncio.sleep(0.02)

    task = asyncio.create_task(keep_asking())
    try:
        yield
    finally:
        is_over.set()
        await task


async def test_an_update_rolls_in_one_message_and_a_rollback_returns(world):
    await world.deploy("l4 --production")
    names = engines(world).keys()
    assert "no other version" in (await world.json("rollback l4 --yes"))["error"]["message"]

    question = await says(world, "update l4 --max-model-len 8k --watch 5m", "Update it?")
    assert "No request is dropped" in question.text and "watched for 5 min" in question.text
    click = await world.operator.clicks(question, "Yes, update")
    message = await world.answer(click, "watching it under traffic")
    assert sorted(contexts(world)) == [8192, 32768]
    assert await versions(world, "l4") == {1: "in force", 2: "being tried"}
    world.clock.advance(minutes=5)
    await shows(message, "l4 is ready with the new settings")
    assert all(words in message.text for words in ("Old v1", "New v2", "Bench TTFT", "Built-in"))
    assert (engines(world).keys(), contexts(world)) == (names, [8192])
    assert await versions(world, "l4") == {1: "previous", 2: "in force"}

    shown = await says(world, "status l4", "v2")
    assert "max-model-len 8192 → 32768" in shown.text and "Roll back l4" in shown.buttons
    await all_free(world)
    back = await world.json("rollback l4 --yes")
    assert (back["former_version"], back["version"]) == (2, 1)
    assert (engines(world).keys(), contexts(world)) == (names, [32768])
    assert await versions(world, "l4") == {1: "in force", 2: "previous"}


@pytest.mark.slow
async def test_a_version_that_is_worse_never_touches_the_server(world):
    model, file = world.cloud.model, world.folder / "ours.csv"
    await world.deploy("l4 --production")
    before = engines(world)
    model.answer = lambda body: None if "tools" in body else "It is in Paris."
    file.write_text("prompt,expect\nWhere is the Louvre?,paris\n")
    await world.json(f"eval l4 --prompts {file} --store")
    model.defects = {
        "max_num_seqs=2": Defect(answer="It is in Rome.", only_for="Louvre"),
        "max_num_seqs=3": Defect(breaks_tools=True),
    }

    async def refused(seqs):
        error = (await world.json(f"update l4 --max-num-seqs {seqs} --yes"))["error"]
        assert error["code"] == "rolled_back", error
        assert engines(world) == before
        return " ".join([error["message"], *error["evidence"]])

    wrong = await refused(2)
    assert "Prompts (1): 0 passed, against 1" in wrong and "Louvre" not in wrong
    assert "Broken tool call: prompts 5, 6" in await refused(3)
    world.cloud.faults.fail_boots("cuda_oom")
    assert "exited while starting" in await refused(4)
    assert set((await versions(world, "l4")).values()) == {"in force", "not kept"}


@pytest.mark.slow
@pytest.mark.config(rollout={"latency_margin": 0.25})
async def test_a_slower_version_is_refused_unless_it_is_wanted_anyway(world):
    await world.deploy("l4 --replicas 2")
    world.cloud.model.defects["max_num_seqs=2"] = Defect(delay_seconds=0.4)

    refused = await says(world, "update l4 --max-num-seqs 2", "did worse in a benchmark")
    assert "✗ Bench TTFT" in refused.text
    click = await world.operator.clicks(refused, "Roll it out anyway")
    await world.answer(click, "It went ahead, as asked")
    assert [engine.arguments.max_num_seqs for engine in engines(world).values()] == [2, 2]


@pytest.mark.parametrize(
    "words",
    [
        pytest.param("l4 --replicas 2", marks=pytest.mark.slow),
        "cloudrun --production --min-instances 1",
    ],
)
async def test_a_version_that_fails_under_traffic_is_taken_back(world, words):
    await world.deploy(f"{words} --name chat")
    before = engines(world)
    world.cloud.model.defects["max_num_seqs=2"] = Defect(fails=True, only_for="A caller")

    async with callers(world, "chat"):
        error = (await world.json("update chat --max-num-seqs 2 --watch 1h --yes"))["error"]

    assert "did worse under traffic" in error["message"]
    assert "Live errors: 100%, against 0%" in error["evidence"][0]
    world.cloud.faults.fail_boots("cuda_oom")
    failed = await world.json("update chat --max-num-seqs 4 --yes")
    assert failed["error"]["code"] == "rolled_back"
    assert engines(world) == before
    now = await status(world, "chat")
    assert (now["state"], now["version"]) == ("ready", 1)
    # Cloud Run's newest revision is the one that was taken back, and must get no traffic.
    for line in ("restart chat --in-place", "restart chat"):
        assert (await world.json(f"{line} --yes"))["state"] == "ready"
        assert not engines(world).items() & before.items()
        before = engines(world)
        assert all(engine.arguments.max_num_seqs != 2 for engine in before.values())


@pytest.mark.slow
async def test_with_no_spare_server_a_replica_goes_first_and_a_lone_server_asks(world):
    await world.deploy("l4 --name pair --replicas 2")
    world.cloud.faults.switch("stockout", True)

    message = await says(world, "update pair --max-model-len 8k --watch 1h", "watching it")
    assert "one replica goes first" in message.text and sorted(contexts(world)) == [8192, 32768]
    untouched = min(engines(world).items(), key=lambda item: -item[1].arguments.max_model_len)
    await world.operator.clicks(message, "Cancel")
    await shows(message, "It serves with its former settings")
    assert contexts(world) == [32768, 32768] and untouched in engines(world).items()
    await all_free(world)
    assert len((await world.services.fleet.find("pair")).in_traffic) == 2
    message = await says(world, "restart pair", "has restarted")
    assert "one replica goes first" in message.text and "2 replicas done" in message.text
    await all_free(world)

    world.cloud.faults.switch("stockout", False)
    await world.deploy("l4 --name lone --production")
    world.cloud.faults.switch("stockout", True)
    before = engines(world)
    asked = await says(world, "update lone --max-model-len 8k --yes", "would be down for about")
    assert engines(world) == before
    await all_free(world)
    question = await world.answer(
        await world.operator.clicks(asked, "Do it in place"), "Update it?"
    )
    assert "will not answer" in question.text
    await world.answer(await world.operator.clicks(question, "Yes, update"), "lone is ready with")
    assert world.cloud.engine("lone").arguments.max_model_len == 8192


@pytest.mark.slow
async def test_if_a_replica_can_run_neither_version_the_added_server_stays(world):
    await world.deploy("l4 --production")
    [old] = engines(world)

    message = await says(world, "update l4 --max-model-len 8k --watch 1h --yes", "watching it")
    world.cloud.faults.fail_boots("gated_model", 2)
    world.clock.advance(hours=1)

    await shows(message, "The added server has taken its place")
    now = await status(world, "l4")
    assert (now["state"], now["version"]) == ("ready", 2)
    assert [server["name"] != old for server in now["servers"]] == [True]
    await eventually(
        lambda: any(old in m.text and "Orphan" in m.text for m in world.slack.messages())
    )


@pytest.mark.config(alerts={"probe_every": "300ms"})
@pytest.mark.slow
async def test_the_added_server_answers_for_a_lone_one_and_its_death_pages(world):
    await world.deploy("l4 --production")
    [old] = engines(world)
    message = await says(world, "update l4 --max-model-len 8k --watch 1h --yes", "watching it")
    [added] = engines(world).keys() - {old}
    world.cloud.faults.fail_boots("stall")
    world.clock.advance(hours=1)
    await shows(message, "loading the weights")

    assert (await status(world, "l4"))["state"] == "ready"
    assert (await world.json("check l4"))["ok"]
    await opened_home(world.member, "🟢 *l4* ready")
    assert (await world.json("ask hello"))["answer"]
    world.cloud.server(added).stop_container()
    await eventually(lambda: any(ON_CALL in m.pings for m in world.slack.messages()))


@pytest.mark.slow
async def test_a_rollout_of_a_tpu_keeps_it_and_one_that_google_takes_is_succeeded(world):
    await world.deploy("v6e --spot")
    [old] = engines(world)
    await world.json("update v6e --max-model-len 4k --watch 0s")
    assert (list(engines(world)), contexts(world)) == ([old], [4096])

    message = await says(world, "update v6e --max-model-len 8k --watch 1h", "watching it")
    [added] = engines(world).keys() - {old}
    world.cloud.preempt(old)
    await eventually(lambda: posted(world, "has lost its"))
    world.clock.advance(hours=1)

    await shows(message, "the added server has taken its place")
    now = await status(world, "v6e")
    assert (now["version"], [server["name"] for server in now["servers"]]) == (3, [added])
    await status_once(world, "v6e", state="ready")


@pytest.mark.slow
async def test_a_replica_that_is_preempted_under_a_rollout_is_started_and_then_updated(world):
    await world.deploy("l4")
    [old] = engines(world)
    message = await says(world, "update l4 --max-model-len 8k --watch 1h", "watching it")

    world.cloud.preempt(old)
    await world.slack.wait_for_message("l4 was preempted, and is back")
    assert sorted(contexts(world)) == [8192, 32768]

    world.clock.advance(hours=1)
    await shows(message, "l4 is ready with the new settings")
    assert (list(engines(world)), contexts(world)) == ([old], [8192])


@pytest.mark.slow
@pytest.mark.config(timing={"patience": "5m"})
@pytest.mark.parametrize("comes_back", [True, False])
async def test_the_added_server_outlasts_a_rollback_while_it_alone_serves(world, comes_back):
    await world.deploy("l4")
    [old] = world.cloud.resources()
    message = await says(world, "update l4 --max-model-len 8k --watch 1h", "watching it")
    [added] = engines(world).keys() - {old.name}
    world.cloud.faults.take_call_fault = lambda m: 503 if m.endswith("instances.start") else None
    world.cloud.preempt(old.name)
    await world.slack.wait_for_message("l4 was preempted")

    await world.operator.clicks(message, "Cancel")
    await shows(message, "serves until a replica is back")
    assert (await world.json("ask hello"))["answer"]
    world.cloud.faults.stockouts = set() if comes_back else {old.zone}
    del world.cloud.faults.take_call_fault

    await shows(message, "former settings" if comes_back else "added server has taken its place")
    now = await status_once(world, "l4", state="ready")
    assert [server["name"] for server in now["servers"]] == [old.name if comes_back else added]


# No sample is taken, so only the command's own look can know.
@pytest.mark.config(timing={"sweep": "1h"}, alerts={"probe_every": "1h"})
async def test_a_fix_for_a_backend_that_has_just_died_is_made_in_place(world):
    await world.deploy("l4 --production")
    await all_free(world)
    to_roll = await says(world, "update l4 --max-model-len 8k", "No request is dropped")
    world.cloud.crash("l4", stays_down=True)

    click = await world.operator.clicks(to_roll, "Yes, update")
    question = await world.answer(click, "things have changed since you were asked")
    assert "will not answer until" in question.text
    click = await world.operator.clicks(question, "Yes, update")
    await world.answer(click, "l4 is ready with the new settings")
    assert (len(calls(world, "instances.insert")), contexts(world)) == (1, [8192])


@pytest.mark.config(timing={"patience": "5m"})
async def test_a_cancel_gives_a_drained_server_its_callers_before_the_added_one_goes(world):
    await world.deploy("l4 --production")
    backend, world.cloud.model.speed = await world.services.fleet.find("l4"), 1
    server = await world.services.fleet.connect(backend)
    body = {"model": "l4", "prompt": "Go", "max_tokens": 20_000, "ignore_eos": True, "stream": True}
    async with (
        aiohttp.ClientSession() as http,
        http.post(f"{server.url}/completions", json=body) as answer,
    ):
        await answer.content.readline()
        message = await says(world, "restart l4 --yes", "letting 1 request finish")
        await world.operator.clicks(message, "Cancel")
        await shows(message, "It serves with its former settings")

    old, added = (await world.services.fleet.find("l4")).made
    assert old.in_traffic and old.routed_at < added.routed_at


@pytest.mark.config(money={"max_usd_per_hour": 1})
async def test_the_added_server_must_fit_the_limit(world):
    await world.deploy("l4 --production")

    card = await says(world, "restart l4 --yes", "pass the spending limit", button="Approve")

    assert "One more server for a rollout" in card.text
    assert (await world.json("restart l4 --in-place --yes"))["state"] == "ready"


@pytest.mark.config(money={"max_usd_per_hour": 3})
async def test_the_instance_that_cloud_run_adds_is_told_and_must_fit_the_limit(world):
    await world.deploy("cloudrun-l4 --name chat --production --max-instances 2")
    each = per_hour(
        running_price((await world.services.fleet.find("chat")).spec, world.settings()) / 2
    )

    question = await says(world, "restart chat", "one instance over --max-instances")
    card = await says(world, "restart chat --yes", "pass the spending limit", button="Approve")

    assert each in question.text and f"for a rollout, {each}" in card.text


@pytest.mark.slow
async def test_on_cloud_run_the_old_revisions_death_pages_meanwhile_and_the_new_ones_not(world):
    await world.deploy("cloudrun --name chat --production")
    await says(world, "update chat --max-num-seqs 2 --watch 1h --yes", "watching it")
    server = (await world.services.fleet.find("chat")).server
    old = {GENERATION: server.generation}
    new = {GENERATION: (await world.services.fleet.status_of(server)).generation}

    await push(world, entry_of(world, "chat", OUT_OF_MEMORY) | {"labels": new})
    assert await incidents(world) == []
    await push(world, entry_of(world, "chat", OUT_OF_MEMORY) | {"labels": old})
    await eventually(lambda: any(ON_CALL in pings(card) for card in cards(world)))
