"""Harm pages, and nothing else does."""

import asyncio
import socket
from dataclasses import replace
from datetime import datetime

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from sqlalchemy import event, select
from sqlalchemy.exc import OperationalError

from core.operations import ledger
from core.outbox.tables import Posting
from deploy.google import labels
from deploy.samples import latest_sample
from sandbox.engine.controls import Defect
from sandbox.server import PROJECT
from sandbox.slack import OPERATOR
from serving import chat
from tests.alerts.counters import Counters
from tests.alerts.entries import (
    EVERYONE_ON_CALL,
    OUT_OF_MEMORY,
    TOO_LONG,
    cards,
    entry,
    entry_of,
    incidents,
    pings,
    push,
    thread_text,
    turns_of,
)
from tests.deploy.stories import all_free, approved, samples_taken, says, shows, status, take_turn
from tests.world import eventually

pytestmark = pytest.mark.config(
    timing={"sweep": "600ms"},
    alerts={"quiet": "50ms", "card_pause": "100ms", "follow_every": "500ms", "window": "3s"},
)
TYPO = (
    "(APIServer pid=1) ERROR 05-04 03:10:20 [serving.py:235] Error with model error=ErrorInfo("
    "message='The model `gpt-4o` does not exist.', type='NotFoundError', param='model', code=404)"
)
ENGINE_DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."


def pages(world):
    return [message for message in world.slack.messages() if message.pings >= EVERYONE_ON_CALL]


def die_silently(world, name):
    server = world.cloud.server(name)
    server.restarts_left = 0
    server.engine.kill()


class OwnServer:
    """An external backend. Between any two readings its callers get what `load` says."""

    def __init__(self):
        self.load, self.metrics, self.is_hung = {}, None, False
        self.is_frozen = False
        self._counters = Counters()
        self.app = web.Application()
        self.app.router.add_route("*", "/{path:.*}", self._answer)

    async def _answer(self, request):
        while self.is_frozen and request.transport:
            await asyncio.sleep(0.05)
        if request.path == "/metrics":
            self._counters.add(**self.load)
            return web.Response(text=self.metrics or self._counters.text())
        while request.method == "POST" and self.is_hung and request.transport:
            await asyncio.sleep(0.05)
        said = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
        return web.json_response({"data": [{"id": "m"}], "choices": [said]})


@pytest.fixture
async def own(bare_world):
    stub = OwnServer()
    async with TestServer(stub.app) as server:
        url = f"http://127.0.0.1:{server.port}/v1"
        bare_world.configure(backends={"own": {"kind": "external", "url": url, "production": True}})
        await bare_world.start_bot()
        yield stub
        stub.is_hung = stub.is_frozen = False
        await bare_world.stop_bot()


@pytest.mark.parametrize("button", ["Acknowledge", "Silence"])
async def test_a_callers_typo_pages_nobody_and_answering_its_card_hides_no_death(world, button):
    await world.deploy("l4")
    await push(world, *(entry_of(world, "l4", TYPO) for _ in range(4)))
    [card] = cards(world)
    await world.operator.clicks(card, button)
    await shows(card, f"by <@{OPERATOR}>")
    assert (pages(world), (await status(world, "l4"))["state"]) == ([], "ready")

    die_silently(world, "l4")
    await shows(card, "probes in a row failed")
    # The typo does not explain it. Which words do depends on whether Docker's exit is logged yet.
    await eventually(lambda: "restart it" in thread_text(card).lower() and pages(world))
    assert "caller" not in card.text
    assert [page.thread_ts for page in pages(world)] == [card.ts]
    assert "Acknowledge" in card.buttons


@pytest.mark.slow
async def test_a_dead_server_keeps_its_incident_and_its_cause_whoever_resolves_it(world):
    await world.deploy("l4")
    world.cloud.crash("l4", stays_down=True)
    await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
    [card] = cards(world)
    await shows(card, "probes in a row failed")
    await eventually(lambda: "gpu-memory-utilization" in card.buttons[0])
    fix = card.buttons[0]

    async def resolve_too_soon(times):
        await world.answer(await world.operator.clicks(card, "Resolve"), "has not recovered")
        await eventually(lambda: len(pages(world)) > times and fix in card.buttons)
        assert "ran out of memory" in card.text
        assert [incident["state"] for incident in await incidents(world)] == ["open"]

    async def restart():
        await eventually(lambda: "Restart" in card.buttons)  # Its edits may lag behind the page.
        await world.operator.clicks(card, "Restart")

    await resolve_too_soon(1)
    world.cloud.faults.fail_boots("cuda_oom")
    await restart()
    await shows(card, "It did not come up after the restart")
    await resolve_too_soon(2)

    await restart()
    await shows(card, "Fixed with restart")
    await eventually(lambda: "Resolved after" in thread_text(card))


async def test_an_update_whose_way_back_fails_too_is_paged(world):
    await world.deploy("l4")
    world.cloud.faults.fail_boots("cuda_oom", times=100)
    await says(world, "update l4 --max-num-seqs 4", "Rolling back failed too")
    card = await world.slack.wait_for_message("It did not come up after the update")
    assert card.pings == EVERYONE_ON_CALL


@pytest.mark.slow
async def test_what_is_done_in_the_console_pages_only_for_a_protected_vm(world):
    await world.deploy("l4 --name scratch")
    await world.deploy("l4 --name prod --production")
    world.cloud.power_off("scratch")
    await world.slack.wait_for_message("scratch was stopped outside gemma-ops")
    world.cloud.power_off("prod")
    card = await world.slack.wait_for_message("prod: Stopped, and is down", button="Start")
    assert pages(world) == cards(world) == [card]

    await world.json("stop prod --yes")
    await shows(card, "Resolved")
    await turns_of(world, "troubles", 1)
    assert [incident["state"] for incident in await incidents(world)] == ["resolved"]

    await world.json("start prod")
    world.cloud.delete("prod")
    lost = await world.slack.wait_for_message("prod: Deleted, and is down")
    assert lost.pings == EVERYONE_ON_CALL
    await world.operator.clicks(lost, "Resolve")
    await shows(lost, "Marked as resolved")
    await turns_of(world, "troubles", 1)
    assert {incident["state"] for incident in await incidents(world)} == {"resolved"}


@pytest.mark.slow
async def test_a_preemption_pages_only_if_it_is_protected_or_does_not_come_back(world):
    await world.deploy("l4")
    await world.deploy("l4 --name prod --production")
    for line in ("stop prod --yes", "start prod --spot --yes"):
        assert "error" not in await world.json(line)
    world.cloud.faults.fail_boots("stall", times=2)
    world.cloud.preempt("l4")
    await world.slack.wait_for_message("l4 was preempted")
    await push(world, entry_of(world, "l4", "compute.instances.preempted: Instance was preempted."))
    [card] = cards(world)
    await eventually(lambda: "I am starting it again" in thread_text(card))
    assert "I am starting it again" in (await status(world, "l4"))["detail"]
    assert not pages(world)
    assert not any("Move" in label for label in card.buttons)

    world.cloud.preempt("prod")
    protected = await world.slack.wait_for_message("prod: Preempted, and is down")
    assert protected.pings == EVERYONE_ON_CALL

    await eventually(lambda: not world.cloud.faults.failing_boots)  # Or this deploy would stall.
    await world.deploy("l4 --name unlucky")
    world.cloud.faults.stockouts = {"*"}
    world.cloud.preempt("unlucky")
    lost = await world.slack.wait_for_message("It has not come back")
    assert (lost.pings, "unlucky" in lost.text) == (EVERYONE_ON_CALL, True)


async def test_googles_news_of_a_server_on_trial_or_just_deleted_is_no_other_services_fault(world):
    def preemption_of(resource):
        path = f"projects/{PROJECT}/zones/{resource.zone}/instances/{resource.name}"
        place = {"instance_id": resource.name, "zone": resource.zone}
        return entry("") | {
            "resource": {"type": "gce_instance", "labels": place},
            "protoPayload": {"methodName": "compute.instances.preempted", "resourceName": path},
        }

    await world.deploy("l4")
    [first] = world.cloud.resources()
    world.cloud.faults.fail_boots("stall")
    await world.on_call.clicks(await says(world, "move l4", button="Approve"), "Approve")
    trial = await eventually(
        lambda: next((r for r in world.cloud.resources() if r.name != first.name), None)
    )
    await push(world, preemption_of(trial))
    await says(world, "cancel l4")
    await all_free(world)
    await approved(world, "teardown l4", "Deleted l4")
    await push(world, preemption_of(trial), preemption_of(first))
    assert await incidents(world) == []

    await push(world, preemption_of(replace(first, name="gemma-by-hand")))
    assert [incident["name"] for incident in await incidents(world)] == ["gemma-by-hand"]


@pytest.mark.slow
async def test_a_swamped_server_is_overloaded_for_its_owner_and_nobody_says_restart(world):
    await says(world, "deploy l4 --max-num-seqs 4 --objective 500ms", "is ready")
    world.cloud.model.queue_seconds = 2
    await samples_taken(world, 2)
    world.cloud.crash("l4", "overload")

    card = await world.slack.wait_for_message("l4: Overloaded")
    assert "More requests" in card.text
    assert card.buttons[0].startswith("Add a replica")
    assert card.pings == {OPERATOR}
    await eventually(lambda: any(reply.files for reply in card.replies))
    assert (await status(world, "l4"))["state"] == "degraded"
    checked = await world.json("check l4")
    assert (checked["ok"], checked["condition"]) == (False, "degraded")
    [incident] = await incidents(world)
    assert checked["incident"] == incident["id"]
    assert "restart" not in f"{card.text} {card.buttons} {thread_text(card)}".lower()

    world.cloud.crash("l4", "recover")
    await shows(card, "l4 is well again")
    assert ((await status(world, "l4"))["state"], pages(world)) == ("ready", [])


@pytest.mark.slow
@pytest.mark.config(alerts={"probe_every": "200ms", "probe_timeout": "3s"})
async def test_an_external_backend_is_paged_for_slowness_and_never_for_its_metrics(bare_world, own):
    world = bare_world
    enormous = Counters()
    enormous.add(requests=1e300, errors=1e300, ttft=99, waiting=1e300)
    for own.metrics in ("<html>", "vllm:generation_tokens_total NaN\n", enormous.text()):
        await samples_taken(world, 3)
    assert await incidents(world) == []

    own.metrics, own.load = None, {"requests": 10, "ttft": 19}
    card = await world.slack.wait_for_message("own: Slower than its objective")
    assert card.pings == EVERYONE_ON_CALL
    assert "against an objective of 5 s" in card.text
    await world.answer(await world.member.types("/gemma status"), "0 of 1 backend ready")
    await world.answer(await world.member.types("/gemma check"), "own is degraded")

    await world.operator.clicks(card, "Acknowledge")
    await shows(card, "Acknowledged")
    own.metrics, own.is_hung = "# none\n", True
    page = await world.slack.wait_for_message("cannot tell a hang", where=lambda m: m.thread_ts)
    assert (page.thread_ts, page.pings) == (card.ts, EVERYONE_ON_CALL)


@pytest.mark.config(timing={"sweep": "1h", "glance": "200ms"}, alerts={"probe_every": "1h"})
async def test_a_stall_is_neither_green_nor_red_while_the_server_has_just_served(bare_world, own):
    world = bare_world

    async def has_served():
        await take_turn(world, "observer")
        server = (await world.services.fleet.find("own")).server
        sample = await world.services.core.database.read(lambda s: latest_sample(s, server))
        return sample and sample.served_at

    own.load = {"requests": 1, "ttft": 0.1}
    await eventually(has_served)
    own.is_frozen = True
    shown = await status(world, "own")
    assert (shown["state"], shown["is_current"]) == ("unhealthy", False)
    assert "did not answer within 0.2 s. It was serving" in shown["detail"]
    assert "❔" in (await says(world, "status", "cannot be seen")).text

    world.clock.advance(hours=3)
    shown = await status(world, "own")
    assert (shown["state"], shown["is_current"]) == ("unhealthy", True)


async def test_a_private_server_whose_name_dies_with_it_is_paged(bare_world, monkeypatch):
    def no_such_name(*arguments):
        raise socket.gaierror("Name or service not known")

    async with TestServer(OwnServer().app) as server:
        url = f"http://localhost:{server.port}/v1"
        bare_world.configure(backends={"box": {"kind": "external", "url": url}})
        await bare_world.start_bot()
        await samples_taken(bare_world, 1)
        monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    card = await bare_world.slack.wait_for_message("box: Not answering (down)")
    assert card.pings == EVERYONE_ON_CALL


@pytest.mark.config(alerts={"probe_every": "200ms", "probe_timeout": "500ms"})
async def test_a_compile_is_no_hang_until_its_log_falls_silent(world):
    await world.deploy("l4")
    await all_free(world)
    line = "WARNING [jit_monitor.py:97] Triton kernel JIT compilation during inference: unified."
    # Stamped ahead, so that it stands for a compile that goes on however slow this story is.
    log = f"projects/{PROJECT}/logs/stderr"
    logged = entry_of(world, "l4", line, seconds_ago=-600, logName=log)
    generation = (await world.services.fleet.find("l4")).server.generation
    world.cloud.write_log(logged | {"labels": logged["labels"] | {labels.GENERATION: generation}})
    world.cloud.crash("l4", "freeze")
    card = await world.slack.wait_for_message("l4: Compiling, while requests wait")
    assert (pages(world), "Restart" in card.buttons) == ([], False)

    world.clock.advance(minutes=14)
    await shows(card, "l4: Not answering (hung)")
    await eventually(lambda: pages(world))


@pytest.mark.config(alerts={"probe_every": "100ms", "probe_timeout": "100ms"})
async def test_a_tpu_that_compiles_for_its_first_request_pages_nobody(world):
    model = world.cloud.model
    model.fault = "hang"
    await says(world, "deploy v5e", "Deploying v5e")
    await eventually(lambda: model.requests)
    for _ in range(3):
        await take_turn(world, "observer")
    assert await incidents(world) == []
    assert len(model.requests) == 1


async def test_a_sleeper_is_red_by_its_log_and_a_passing_check_resolves_that(world):
    world.configure(alerts={"wakes_per_day": 0})
    await world.restart_bot()
    await world.deploy("cloudrun-l4 --name run")
    world.cloud.scale_to_zero("run")
    await push(world, entry_of(world, "run", ENGINE_DEAD), entry(ENGINE_DEAD, "watched"))
    assert [card.pings for card in cards(world)] == [EVERYONE_ON_CALL] * 2
    assert "harmless" not in "".join(map(thread_text, cards(world)))
    await turns_of(world, "incident-recovery", 1)
    assert ((await status(world, "run"))["state"], world.cloud.wakes("run")) == ("unhealthy", 0)

    assert (await world.json("check run"))["ok"]
    await shows(cards(world)[0], "run answers again")
    assert (await status(world, "run"))["state"] == "ready"


async def test_a_sleeper_whose_callers_get_errors_is_found_in_monitoring(world):
    await world.deploy("cloudrun-l4 --name run")
    await all_free(world)
    fleet = world.services.fleet
    server = await fleet.connect(await fleet.find("run"))
    await server.served_name()
    world.cloud.model.fault = "cut"
    await asyncio.gather(*(chat.probe(server) for _ in range(6)), return_exceptions=True)
    await world.slack.wait_for_message("failed with a server error. That is Cloud Monitoring's")
    assert (await status(world, "run"))["state"] != "ready"

    world.cloud.scale_to_zero("run")
    wakes = world.cloud.wakes("run")
    assert (await world.json("metrics run --since 1h"))["window"]["errors"] == 6
    history = await says(world, "metrics run --since 1h", "6 failed")
    await eventually(lambda: any(reply.files for reply in history.replies))
    assert world.cloud.wakes("run") == wakes


@pytest.mark.slow
# After a few sweeps a dead replica is restarted, and a running fix pauses paging.
@pytest.mark.config(timing={"sweep": "1h"}, alerts={"probe_every": "300ms"})
async def test_one_dead_replica_of_two_is_degraded_and_both_are_down(world):
    await world.deploy("l4 --replicas 2")
    first, second = (resource.name for resource in world.cloud.resources())
    world.cloud.faults.fail_boots("stall", times=9)
    world.cloud.faults.denied.add("compute.instances.list")  # Each is then looked up alone.
    die_silently(world, first)
    card = await world.slack.wait_for_message("l4: A replica is missing")
    assert ((await status(world, "l4"))["state"], pages(world)) == ("degraded", [])

    die_silently(world, second)
    await eventually(lambda: pings(card) >= EVERYONE_ON_CALL)
    await shows(card, "l4: Not answering (down)")


@pytest.mark.slow
async def test_a_storm_is_one_summary_and_a_backends_card_is_not_among_it(world):
    await world.deploy("l4")
    lines = [entry(OUT_OF_MEMORY if n % 2 else "ERROR boom", f"s{n}") for n in range(200)]
    await asyncio.gather(*(push(world, line) for line in [*lines, *lines[:20]]))
    world.cloud.crash("l4", stays_down=True)
    await push(world, entry_of(world, "l4", OUT_OF_MEMORY), entry(TOO_LONG, "s199"))

    summary = await world.slack.wait_for_message("Other services: 192 more failing at once")
    await shows(summary, "193 entries")
    assert summary.text.count("ran out of memory") == 1
    assert (summary.pings, summary.replies, len(cards(world))) == (EVERYONE_ON_CALL, [], 10)
    [named] = (await world.json("incidents s198"))["incidents"]
    assert len(named["services"]) == 192
    assert "s199: The GPU" in str(await world.json(f"incidents {named['id']}"))
    urgent = select(Posting).where(~Posting.can_wait, Posting.key.startswith("incident:"))
    first = await world.services.core.database.read(lambda s: s.scalars(urgent).all())
    assert [p.message.title.split(":")[0] for p in first if not p.parent_key] == ["l4"]

    world.clock.advance(minutes=2)
    await push(world, entry(OUT_OF_MEMORY, "s198"))
    await world.slack.wait_for_message("s198: The GPU")


@pytest.mark.slow
# Three slow probes must fit in one window, on a busy machine too.
@pytest.mark.config(alerts={"probe_every": "400ms", "window": "24s"})
@pytest.mark.parametrize(
    ("preset", "more_room"),
    [("l4", "Add a replica"), ("cloudrun-l4 --min-instances 1", "Allow 2 instances")],
)
async def test_slowness_after_an_update_offers_more_room_and_the_way_back(world, preset, more_room):
    await world.deploy(f"{preset} --name llm --objective 400ms")
    world.cloud.model.defects["max_num_seqs=4"] = Defect(delay_seconds=0.5)
    assert "error" not in await world.json("update llm --max-num-seqs 4 --in-place --yes")
    card = await world.slack.wait_for_message("llm: Slower than its objective", button="Roll back")
    assert "The update (max-num-seqs 64 → 4)" in card.text
    assert card.buttons[1].startswith(more_room)
    [incident] = await incidents(world)
    [update] = await world.services.core.database.read(lambda s: ledger.latest(s, 1))
    assert datetime.fromisoformat(incident["first_seen"]) > update.started_at

    await world.operator.clicks(card, "Roll back")
    await shows(card, "Fixed with rollback")


async def test_another_services_errors_get_no_gpu_cause_or_advice(world):
    redis = "redis.exceptions.OutOfMemoryError: command not allowed when used memory > 'maxmemory'."
    stripe = "stripe.error.RateLimitError: 429 Too Many Requests"
    await push(world, entry(redis, "cart"), entry(stripe, "billing"))
    for card in cards(world):
        await eventually(lambda card=card: "From the rules" in thread_text(card))
        assert not any(word in card.text + thread_text(card) for word in ("GPU", "max-num-seqs"))
    assert (len(cards(world)), pages(world)) == (2, [])


async def test_while_google_or_our_database_is_down_we_cannot_see_and_nothing_is_down(world):
    await world.deploy("l4 --production")
    world.cloud.faults.denied.add("compute.instances.*")
    await samples_taken(world, 4)
    await world.answer(await world.member.types("/gemma status"), "cannot be seen")
    world.cloud.faults.denied.clear()

    def refuse(connection):
        connection.close()  # Else the logged traceback keeps it, and the pool runs dry.
        raise OperationalError("connect", None, OSError("The database is down"))

    engine = world.services.core.database.engine
    event.listen(engine, "engine_connect", refuse)
    try:
        assert "I cannot see" in (await world.json("status"))["error"]["message"]
        world.clock.advance(minutes=10)
    finally:
        event.remove(engine, "engine_connect", refuse)
    await samples_taken(world, 3)
    assert (await incidents(world), pages(world)) == ([], [])
