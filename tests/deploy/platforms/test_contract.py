"""What the lifecycle may count on, on every platform."""

import re
from datetime import timedelta

import pytest

from core.errors import Problem, Transient
from core.units import now
from deploy.contract import Misconfigured, NextRegion, NextZone, Phase
from deploy.google.logs import backend_filter
from deploy.platforms.registry import PLATFORMS
from deploy.spec import MANAGED, Kind, Provisioning
from tests.deploy.cloud import (
    client_of,
    gone,
    locations,
    order_of,
    reaches,
    revised,
    running,
    served,
    serves,
)
from tests.world.waiting import eventually

# Each platform's API, the method that makes a server, and the role that allows it.
APIS = {
    Kind.GCE: ("compute", "insert", "compute.instanceAdmin.v1"),
    Kind.TPU: ("tpu", "create", "tpu.admin"),
    Kind.CLOUDRUN: ("run", "create", "run.developer"),
}


# One of each platform, each kind of GPU VM, and flex-start on the one with the most rules.
ORDERS = {
    **{
        kind: order_of(PLATFORMS[kind].catalog.presets[0].preset)
        for kind in MANAGED
        if kind != Kind.GCE
    },
    **{spec.preset: order_of(spec.preset) for spec in PLATFORMS[Kind.GCE].catalog.presets},
    "flex-start": order_of("h100", provisioning=Provisioning.FLEX_START),
}


@pytest.fixture(params=ORDERS)
def order(request):
    return ORDERS[request.param]


@pytest.fixture
def provider(google, order):
    return PLATFORMS[order.spec.kind].provider(google)


async def test_an_order_serves_its_model_and_leaves_nothing_when_deleted(
    google, cloud, provider, order
):
    assert await provider.find(order.resource) is None
    assert order.resource.location in locations(order.spec, google.settings.cloud.regions)

    found = await running(google, order)
    assert (await serves(google, order))["id"] == "chat"
    assert found.labels == {
        "gemma-ops-installation": "team",
        "gemma-ops-backend": "chat",
        "gemma-ops-deployment": "d1",
        "gemma-ops-owner": "u00000oper",
    }
    assert (found.spec, found.generation) == (order.spec, "g1")
    await provider.raise_if_failed(order.resource)

    for attempt in ("delete", "delete", "another"):
        await provider.delete(order.resource, attempt)
    await gone(google, order)
    await provider.delete(order.resource, "late")
    assert cloud.resources() == []


async def test_an_order_that_google_took_and_did_not_answer_in_time_is_placed_once(
    sandbox, cloud, provider, order
):
    hasty = PLATFORMS[order.spec.kind].provider(client_of(sandbox, timeout="500ms"))
    cloud.faults.fail_calls(f"*.{APIS[order.spec.kind][1]}", "stall", times=1000)
    # On a busy machine an earlier call may time out too.
    while not any(call.dropped for call in cloud.calls):
        with pytest.raises(Transient):
            await hasty.create(order, "first")
    assert len(cloud.resources()) == 1

    cloud.faults.failing_calls.clear()
    await provider.create(order, "first")
    assert len(cloud.resources()) == 1


async def test_an_order_whose_answer_was_lost_is_placed_once(google, cloud, provider, order):
    cloud.faults.fail_calls(f"*.{APIS[order.spec.kind][1]}", "drop")
    with pytest.raises(Transient):
        await provider.create(order, "first")

    await provider.create(order, "first")
    await provider.create(order, "after a restart")
    await reaches(google, order, Phase.RUNNING)
    assert len(cloud.resources()) == 1


async def test_a_name_that_is_someone_elses_is_not_taken_over(sandbox, google, provider, order):
    await running(client_of(sandbox, installation="others"), order)

    with pytest.raises(Misconfigured, match="belongs to something else"):
        await provider.create(order, "ours")
    [found] = await provider.survey()
    assert found.resource == order.resource
    assert (found.phase, found.labels["gemma-ops-installation"]) == (Phase.RUNNING, "others")

    await provider.label(order, "adopt")
    found = await reaches(google, order, Phase.RUNNING)
    assert (found.labels["gemma-ops-installation"], found.generation) == ("team", "g1")


async def test_a_survey_tells_all_that_a_direct_look_does_but_the_engine(google, provider, order):
    order = order.model_copy(update={"run_limit": timedelta(hours=2)})
    await running(google, order)

    [listed], found = await provider.survey(), await provider.find(order.resource)

    engine = {"generation", "spec"}
    assert listed.model_dump(exclude=engine) == found.model_dump(exclude=engine)


async def test_an_update_keeps_the_server_and_a_late_repeat_does_not_undo_a_rollback(
    google, cloud, provider, order
):
    before = await running(google, order)
    update = revised(order, "g2", max_model_len=8192, engine_args=("--enforce-eager",))
    await provider.configure(update, "update")
    await serves(google, update)
    after = await reaches(google, order, Phase.RUNNING)
    assert (after.spec, after.ip, after.url) == (update.spec, before.ip, before.url)

    await provider.configure(revised(order, "g3"), "rollback")
    await serves(google, order)
    await provider.configure(update, "update")
    found = await provider.find(order.resource)
    assert (found.generation, found.spec) == ("g3", order.spec)


async def test_each_containers_log_is_found_by_its_generation(google, provider, order):
    async def log_of(*ids):
        since = now() - timedelta(minutes=5)
        entries = await google.logs.read(backend_filter(*ids), since, limit=500)
        return str(entries) if "startup complete" in str(entries) else ""

    await running(google, order)
    await eventually(lambda: log_of("d1", "g1"))
    await provider.configure(revised(order, "g2", max_model_len=7777), "update")

    setting = r"max_model_len\W+7777"  # The number alone may turn up in a time or an id.
    assert re.search(setting, await eventually(lambda: log_of("d1", "g2")))
    assert not re.search(setting, await log_of("d1", "g1"))
    assert "7777" in await log_of("d1")
    assert await log_of("d2") == ""


async def test_a_server_stops_and_starts_again_if_its_platform_can(google, cloud, provider, order):
    await running(google, order)
    if PLATFORMS[order.spec.kind].refusal("stop"):
        with pytest.raises(Problem, match="cannot be stopped"):
            await provider.stop(order.resource, "stop")
        assert cloud.running() == ["chat"]
        return

    for _ in range(2):
        await provider.stop(order.resource, "stop")
        stopped = await provider.find(order.resource)
        assert stopped.phase is Phase.STOPPED
    assert timedelta(0) <= now() - stopped.stopped_at < timedelta(minutes=1)
    assert await served(google, order) is None

    again = revised(order, "g2", max_model_len=8192)
    for _ in range(2):
        await provider.start(again, "start")
    await serves(google, again)
    await provider.stop(order.resource, "stop")
    found = await provider.find(order.resource)
    assert (found.phase, found.stopped_at) == (Phase.RUNNING, None)


async def test_a_server_is_managed_in_its_own_project(google, cloud, provider, order):
    here = order.resource
    there = here.model_copy(update={"project": "earlier-project"})
    order = order.model_copy(update={"resource": there})

    assert (await running(google, order)).resource.project == "earlier-project"
    await provider.configure(revised(order, "g2"), "update")
    assert (await provider.find(here), await provider.survey()) == (None, [])
    [listed] = await provider.survey("earlier-project")
    assert listed.resource.project == "earlier-project"

    await provider.delete(there, "delete")
    await gone(google, order)
    assert cloud.resources() == []


async def test_no_quota_moves_the_search_on_and_nothing_stays(google, cloud, provider, order):
    cloud.faults.no_quota = {"*"}
    with pytest.raises((NextZone, NextRegion), match="Quotas") as refusal:
        await provider.create(order, "create")
    assert refusal.value.code == "quota_exceeded"
    await provider.delete(order.resource, "clean up")
    assert cloud.resources() == []


async def test_a_disabled_api_or_a_missing_role_names_its_fix(cloud, provider, order):
    api, _, role = APIS[order.spec.kind]
    cloud.faults.disabled_apis = {f"{api}.googleapis.com"}
    with pytest.raises(Misconfigured, match=f"gcloud services enable {api}.googleapis.com"):
        await provider.create(order, "first")

    cloud.faults.disabled_apis, cloud.faults.denied = set(), {f"{api}.*"}
    with pytest.raises(Misconfigured, match=f"Grant roles/{role}"):
        await provider.create(order, "second")


@pytest.mark.parametrize("fault", [429, 503])
async def test_an_outage_is_never_taken_for_a_server_that_is_gone(cloud, provider, order, fault):
    cloud.faults.fail_calls("*", fault, times=9)
    with pytest.raises(Transient):
        await provider.find(order.resource)
    with pytest.raises(Transient):
        await provider.delete(order.resource, "delete")
    with pytest.raises(Transient):
        await provider.survey()


async def test_a_missing_network_stops_the_search_and_a_missing_subnet_skips_the_region(
    google, cloud, provider, order
):
    cloud.storage.stage_model("weights", "gemma-4-E2B-it")
    order = revised(order, "g1", model="gs://weights/gemma-4-E2B-it")

    async def place(attempt):
        await provider.create(order, attempt)
        await reaches(google, order, Phase.FAILED)
        await provider.raise_if_failed(order.resource)

    cloud.faults.missing_network = True
    with pytest.raises(Misconfigured, match=r"\[cloud\] network"):
        await place("first")
    await provider.delete(order.resource, "clean up")
    await gone(google, order)

    cloud.faults.missing_network, cloud.faults.missing_subnets = False, {"us-central1", "us-west4"}
    with pytest.raises(NextRegion, match="subnet"):
        await place("second")
