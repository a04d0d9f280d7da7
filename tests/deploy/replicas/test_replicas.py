"""Backends with several servers, as people and Google treat them."""

import asyncio

import aiohttp
import pytest
import yaml
from aiohttp import web

from core.operations import ledger
from core.units import now
from deploy.fleet import locked, named
from deploy.samples import Sample
from deploy.upkeep.replicas import Need
from sandbox.engine.api import Api
from serving.server import QUICK_SECONDS
from tests.deploy.gateway.load import REAL_DNS, add_key, steady_load
from tests.deploy.stories import (
    addresses,
    all_free,
    approved,
    calls,
    lease_ends_in,
    posted,
    records,
    says,
    shows,
    status,
)
from tests.world import eventually


def zones(world):
    return sorted(resource.zone for resource in world.cloud.resources())


def names(world):
    return [resource.name for resource in world.cloud.resources()]


def weights(world, name="l4"):
    lines = records(world).get(f"_http._tcp.{name}.gemma.internal.", [])
    return sorted(int(line.split()[1]) for line in lines)


async def with_time_passing(world, look):
    """Upkeep waits a number of sweeps between its tries."""

    def tick():
        world.clock.advance(seconds=1)
        return look()

    return await eventually(tick)


async def test_replicas_are_planned_priced_and_limited_together(world):
    plan = await world.json("plan l4 --replicas 3")
    one = await world.json("plan l4")
    assert plan["usd_per_hour"] == pytest.approx(3 * one["usd_per_hour"])
    assert plan["quota"][0]["needed"] == 3 * one["quota"][0]["needed"]
    script = (await world.json("plan l4 --replicas 2 --export gcloud"))["export"]
    assert script.count("instances create l4-") == 2
    manifest = (await world.json("plan l4 --replicas 12 --export gke"))["export"]
    assert next(yaml.safe_load_all(manifest))["spec"]["replicas"] == 12
    for line, why in {
        "deploy l4 --replicas 9": "use Cloud Run",
        "deploy l4 --replicas 0": "replicas",
        "deploy cloudrun --replicas 2": "--max-instances",
        "deploy l4 --production --fallback on-demand": "for spot servers",
    }.items():
        assert why in (await world.json(line))["error"]["message"]
    assert not world.cloud.resources()


@pytest.mark.config(money={"max_usd_per_hour": 1.0})
async def test_a_backend_grows_shrinks_stops_and_goes_with_all_its_replicas(world):
    card = await says(world, "deploy l4 --replicas 2", "is ready")
    assert "$0.89/h for 2 replicas" in card.text and "replaced, and then deleted" in card.text
    assert "$0.44/h for each server" in str(card.history)
    assert len(set(zones(world))) == len(addresses(world)["l4.gemma.internal."]) == 2
    assert weights(world) == [256, 256]

    await all_free(world)
    await approved(world, "resize l4 --replicas 3", "has 3 replicas")
    assert len(set(zones(world))) == 3
    assert [s["state"] for s in (await status(world, "l4"))["servers"]] == ["ready"] * 3

    await all_free(world)
    card = await says(world, "resize l4 --replicas 2", "Remove 1 replica from l4?")
    [doomed] = [name for name in names(world) if name in card.text]
    await world.on_call.clicks(card, "Approve")
    await shows(card, "has 2 replicas")
    assert doomed not in names(world) and weights(world) == [256, 256]

    await all_free(world)
    await lease_ends_in(world, "l4", seconds=0)
    await eventually(lambda: posted(world, "Stopped l4: its lease ended"))
    assert not world.cloud.running() and weights(world) == [0, 0]

    await all_free(world)
    world.cloud.faults.stockouts = {zones(world)[0]}
    assert "Only 1 of 2" in (await world.json("start l4"))["warnings"][0]
    world.cloud.faults.stockouts = set()
    await with_time_passing(world, lambda: weights(world) == [256, 256])

    await all_free(world)
    await approved(world, "teardown l4", "Deleted l4 · saves $0.89/h")
    assert not world.cloud.resources() and not records(world)


@pytest.mark.slow
# The restart comes after four sweeps, and the story must have looked at the sick one by then.
@pytest.mark.config(timing={"sweep": "10s"}, alerts={"probe_every": "500ms"})
async def test_a_sick_replica_is_restarted_and_a_lost_one_replaced_while_the_other_serves(world):
    await world.deploy("l4 --replicas 2")
    first, second = names(world)
    world.cloud.crash(first, stays_down=True)
    assert (await world.json("ask hello"))["answer"]
    await eventually(lambda: weights(world) == [0, 256])
    assert addresses(world)["l4.gemma.internal."] == [world.cloud.server(second).address]
    assert first in str(await world.json("check l4"))
    marks = {line.split()[0] for line in (await world.json("logs l4 --lines 1000"))["lines"]}
    assert marks == {f"[{name.rpartition('-')[2]}]" for name in (first, second)}
    await with_time_passing(world, lambda: posted(world, "l4 has restarted"))
    assert weights(world) == [256, 256]

    world.cloud.delete(second)
    await eventually(lambda: posted(world, "has a new server"))
    assert first in names(world) and len(set(zones(world))) == 2
    assert weights(world) == [256, 256]


@pytest.mark.slow
async def test_a_replica_that_a_restart_does_not_cure_is_replaced(world):
    await world.deploy("l4 --replicas 2")
    sick, well = names(world)
    world.cloud.faults.fail_boots("cuda_oom")
    world.cloud.crash(sick, stays_down=True)

    await with_time_passing(world, lambda: posted(world, "a replica did not get well"))

    assert sick not in names(world) and well in names(world) and weights(world) == [256, 256]


async def add_a_replica_to_one_made_by_hand(world):
    world.cloud.create_vm(world.services.google.project, "my-vm")
    await eventually(lambda: world.cloud.resources()[0].engine == "serving")
    await world.json("adopt my-vm --name l4")
    await all_free(world)
    assert (await world.json("resize l4 --replicas 2"))["replicas"] == 2
    await all_free(world)


# No look gives the drained replica its traffic back.
@pytest.mark.config(timing={"sweep": "1h"}, alerts={"probe_every": "1h"})
@pytest.mark.slow
async def test_no_rollout_begins_if_any_replica_was_made_by_hand(world):
    await add_a_replica_to_one_made_by_hand(world)
    await world.services.core.database.write(lambda s: named(s, "l4").serving[0].drain())
    refused = await world.json("update l4 --max-num-seqs 8")
    assert "made by hand" in refused["error"]["message"]
    assert len(calls(world, "instances.insert")) == 1


@pytest.mark.slow
async def test_a_replica_that_was_made_by_hand_is_replaced_but_not_deleted(world):
    def give_up_on_it(session):
        backend = locked(session, named(session, "l4").id)
        backend.serving[0].drain()
        mending = world.services.lifecycle.mending
        mending.begin_replacement(session, backend, backend.serving[0], Need.SICK)

    await add_a_replica_to_one_made_by_hand(world)

    await world.services.core.database.write(give_up_on_it)
    await eventually(lambda: posted(world, "has a new server"))

    assert "my-vm" in names(world)
    await world.slack.wait_for_message("Orphan VM: my-vm", button="Tear down")


@pytest.mark.slow
async def test_a_restart_leaves_a_replica_stopped_that_was_stopped_in_the_console(world):
    await world.deploy("l4 --replicas 2 --on-demand")
    world.cloud.power_off(names(world)[0])
    await world.slack.wait_for_message("was stopped outside gemma-ops")

    await says(world, "restart l4 --in-place", "l4 has restarted")

    assert world.cloud.running() == ["l4"]


@pytest.mark.slow
async def test_a_lease_that_ends_during_a_deploy_stops_the_replica_that_has_served(world):
    world.cloud.faults.failing_boots = [None, "stall"]
    await says(world, "deploy l4 --replicas 2 --lease 10m", "Deploying")
    await eventually(lambda: len(world.cloud.running()) == 2)
    [first] = [each.name for each in world.cloud.resources() if each.engine == "serving"]

    await lease_ends_in(world, "l4", seconds=0)

    await eventually(lambda: posted(world, "Stopped l4: its lease ended"))
    assert names(world) == [first] and not world.cloud.running()
    _, deploy = await world.services.core.database.read(lambda session: ledger.latest(session, 2))
    assert "It has 1 of 2 replicas. Its lease ended" in str(deploy.result)


@pytest.mark.slow
async def test_a_move_keeps_the_old_servers_if_a_new_one_is_lost_while_another_loads(world):
    async def first_that_is_up():
        servers = (await world.services.fleet.find("l4")).servers
        return next((s.resource.name for s in servers[2:] if s.state == "ready"), None)

    await world.deploy("l4 --replicas 2")
    await all_free(world)
    old, world.cloud.faults.failing_boots = names(world), [None, "stall"]
    card = await approved(world, "move l4", "Moving")
    lost = await eventually(first_that_is_up)
    [slow] = set(names(world)) - {*old, lost}

    world.cloud.preempt(lost)
    world.cloud.preempt(slow)  # Its next try, in another zone, comes up.

    await shows(card, "has not moved")
    assert names(world) == old and weights(world) == [256, 256]


@pytest.mark.config(money={"monthly_budget": 1000})
async def test_the_budget_counts_every_replica(world):
    """At $0.70 an hour, a month of one server fits, and of two does not."""
    await says(world, "deploy l4 --production --replicas 2", "the budget is", button="Approve")
    await world.deploy("l4 --name one --production")
    await says(world, "resize one --replicas 2", "the budget is", button="Approve")
    assert len(names(world)) == 1


@pytest.mark.slow
@pytest.mark.config(timing={"patience": "1h"}, alerts={"follow_every": "500ms"})
async def test_a_replica_is_missing_while_its_replacement_is_still_removing_it(world):
    await world.deploy("v6e --spot --replicas 2")
    await all_free(world)
    world.cloud.faults.fail_calls("tpu.*.queuedResources.delete", 503, times=1000)
    world.cloud.preempt(names(world)[0])
    await eventually(lambda: calls(world, "queuedResources.delete"))

    card = await world.slack.wait_for_message("v6e: A replica is missing")
    await shows(card, "It has 1 of 2 replicas")
    assert (await status(world, "v6e"))["state"] == "degraded"
    world.cloud.faults.failing_calls.clear()
    await eventually(lambda: posted(world, "has a new server"))


@pytest.mark.config(timing={"patience": "1h", "sweep": "6s"})
async def test_a_replacement_that_only_queues_gives_way_to_a_command(world):
    async def is_queueing():
        servers = (await world.services.fleet.find("v6e")).servers
        return any(server.exists and server.state == "queued" for server in servers)

    await world.deploy("v6e --spot --replicas 2")
    world.cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES"
    world.cloud.preempt(names(world)[0])
    await eventually(lambda: posted(world, "has lost its"))
    await eventually(is_queueing)

    card = await says(world, "teardown v6e", button="Approve")
    assert "Delete v6e?" in card.text


@pytest.mark.slow
async def test_a_tpu_replica_that_google_takes_back_is_replaced_and_a_cancel_leaves_none(world):
    await world.deploy("v6e --spot --replicas 2")
    first, second = names(world)
    world.cloud.preempt(first)
    await eventually(lambda: posted(world, "has a new server"))
    assert first not in names(world) and second in names(world)
    assert weights(world, "v6e") == [256, 256]

    world.cloud.faults.failing_boots = [None, "stall"]
    card = await says(world, "deploy l4 --replicas 2", "Deploying")
    await eventually(lambda: world.cloud.running().count("l4") == 2)
    await says(world, "cancel l4")
    await shows(card, "Nothing was left behind")
    assert world.cloud.running() == ["v6e", "v6e"] and not weights(world)


@pytest.mark.slow
@pytest.mark.config(money={"max_usd_per_hour": 1.3})
async def test_spot_falls_back_within_the_limit_and_returns_when_it_can(world):
    card = await says(world, "deploy l4 --fallback on-demand", "is ready")
    assert "replaced by an on-demand one at $0.7" in card.text
    await world.deploy("l4 --name other --fallback on-demand")
    world.cloud.faults.spot_stockouts = {"*"}

    world.cloud.preempt("l4")
    await with_time_passing(world, lambda: posted(world, "its zone had no spot capacity"))
    assert not world.cloud.server("l4").is_spot
    await eventually(lambda: len(names(world)) == 2)  # Each try for spot adds one for a moment.
    assert (await status(world, "l4"))["version"] == 1

    world.cloud.preempt("other")
    await with_time_passing(world, lambda: posted(world, "other has not fallen back"))
    assert world.cloud.server("other").is_spot

    world.cloud.faults.spot_stockouts = set()
    await with_time_passing(world, lambda: posted(world, "spot capacity is back"))
    assert world.cloud.server("l4").is_spot and weights(world) == [256]


@pytest.mark.config(timing={"patience": "5m"})
async def test_a_stop_lets_a_running_answer_end_and_a_cancel_gives_the_traffic_back(world, caplog):
    def fail_once_drained(method):
        return 503 if method == "compute.instances.get" and weights(world) == [0] else None

    await world.deploy()
    world.cloud.model.speed = 1
    server = await world.services.fleet.connect(await world.services.fleet.find("l4"))
    body = {"model": "l4", "prompt": "Go", "max_tokens": 20_000, "ignore_eos": True, "stream": True}
    async with aiohttp.ClientSession() as http:
        async with http.post(f"{server.url}/completions", json=body) as answer:
            await answer.content.readline()
            card = await says(world, "stop l4", "letting 1 request finish")
            assert weights(world) == [0]
            await world.operator.clicks(card, "Cancel")
            await shows(card, "Cancelled")
            assert weights(world) == [256]
            await all_free(world)
            world.cloud.faults.take_call_fault = fail_once_drained
            card = await says(world, "stop l4", "Stopping")
            await eventually(lambda: "Will try again" in caplog.text or not world.cloud.running())
            del world.cloud.faults.take_call_fault
            await shows(card, "letting 1 request finish")
            assert world.cloud.running() == ["l4"]
        assert "did not end" not in (await shows(card, "Stopped l4")).text


@pytest.mark.slow
@pytest.mark.config(timing={"patience": "5m", "sweep": "1h"}, alerts={"probe_every": "1h"})
async def test_a_drain_outlasts_one_failed_look_and_one_late_reading(world, monkeypatch):
    def fail_one_look(session):
        sample = Sample.following(None, named(session, "l4").server)
        sample.at, sample.detail, sample.failures = now(), "", 1
        session.add(sample)

    async def late_once(api, request, path):
        if path == "/metrics" and weights(world) == [0]:
            monkeypatch.undo()
            await asyncio.sleep(QUICK_SECONDS + 1)
        return await handle(api, request, path)

    await world.deploy()
    world.cloud.model.speed, handle = 0.1, Api.handle
    server = await world.services.fleet.connect(await world.services.fleet.find("l4"))
    body = {"model": "l4", "prompt": "Go", "max_tokens": 20_000, "ignore_eos": True, "stream": True}
    async with aiohttp.request("POST", f"{server.url}/completions", json=body) as answer:
        await answer.content.readline()
        await world.services.core.database.write(fail_one_look)
        monkeypatch.setattr(Api, "handle", late_once)
        card = await says(world, "stop l4", "letting 1 request finish")
        assert world.cloud.running() == ["l4"]
    assert "⚠️" not in (await shows(card, "Stopped l4")).text


@pytest.mark.slow
@pytest.mark.config(timing={"patience": "5m", "sweep": "1h"}, alerts={"probe_every": "1h"})
@pytest.mark.parametrize("lasts", [False, True])
async def test_a_drain_outlasts_an_error_of_the_metrics_or_warns(world, monkeypatch, lasts):
    async def refuse(api, request, path):
        if path != "/metrics" or weights(world) != [0]:
            return await handle(api, request, path)
        refused.append(path)
        if len(refused) == 2 and not lasts:  # The first is the look for callers.
            monkeypatch.undo()
        return web.Response(status=500)

    await world.deploy()
    world.cloud.model.speed, handle, refused = 0.1, Api.handle, []
    server = await world.services.fleet.connect(await world.services.fleet.find("l4"))
    body = {"model": "l4", "prompt": "Go", "max_tokens": 20_000, "ignore_eos": True, "stream": True}
    async with aiohttp.request("POST", f"{server.url}/completions", json=body) as answer:
        await answer.content.readline()
        monkeypatch.setattr(Api, "handle", refuse)
        card = await says(world, "stop l4", "Stopped l4" if lasts else "letting 1 request finish")
    assert ("may have been cut off" in (await shows(card, "Stopped l4")).text) == lasts


async def test_records_that_were_lost_are_published_again(world):
    await world.deploy()
    before, project = records(world), world.environment["GOOGLE_CLOUD_PROJECT"]
    path = f"/dns/v1/projects/{project}/managedZones/gemma-ops/rrsets"
    await world.services.google.rest("DELETE", "dns", f"{path}/_http._tcp.l4.gemma.internal./SRV")
    await eventually(lambda: records(world) == before)


@pytest.mark.slow
@pytest.mark.config(**REAL_DNS)
async def test_no_request_is_dropped_by_a_move_a_resize_or_a_spot_notice(world):
    await world.deploy("l4 --replicas 2")
    caller = await add_key(world)
    await caller.gets(200)
    async with steady_load(caller) as seen:
        await approved(world, "move l4 --zone us-east4", "has moved")
        world.cloud.preempt(names(world)[0])
        await eventually(lambda: posted(world, "was preempted, and is back"))
        await all_free(world)
        await approved(world, "resize l4 --replicas 1", "has 1 replica")
        await all_free(world)
        await approved(world, "move l4", "has moved")
    assert (seen.failed, seen.cut) == ([], [])
