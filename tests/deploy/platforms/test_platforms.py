"""What is particular to each platform."""

from datetime import timedelta

import aiohttp
import pytest

from core.errors import Problem, Transient, UsageError
from core.units import now
from deploy.contract import Misconfigured, NextZone, Phase, Unsupported
from deploy.planning.presets import PRESETS
from deploy.platforms.cloudrun.bodies import LATEST, REVISION
from deploy.platforms.engine import flags_of
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Kind, Provisioning
from tests.deploy.cloud import gone, locations, order_of, reaches, revised, running, sent, serves
from tests.world.waiting import eventually


async def test_a_vm_is_private_has_a_backstop_and_holds_no_secret(google, cloud):
    await google.secrets.store("hf-token", "hf_" + "a" * 34)
    found = await running(google, order_of("l4"))

    [insert] = sent(cloud, "instances.insert")
    assert "accessConfigs" not in insert.body["networkInterfaces"][0]
    assert "hf_a" not in str(insert.body)
    assert timedelta(hours=4.9) < found.run_ends_at - now() <= timedelta(hours=5)


async def test_a_sold_out_zone_refuses_a_new_vm_and_the_start_of_an_old_one(google, cloud):
    vms, order = PLATFORMS[Kind.GCE].provider(google), order_of("l4")
    await running(google, order)
    cloud.preempt("chat")
    await reaches(google, order, Phase.STOPPED)
    cloud.faults.stockouts = {"*"}

    for _ in range(2):
        with pytest.raises(NextZone, match="us-central1-b"):
            await vms.create(order_of("l4", "us-central1-b"), "create")
        with pytest.raises(NextZone, match="us-central1-a"):
            await vms.start(order, "start")
    assert len(cloud.resources()) == 1

    cloud.faults.stockouts = set()
    await vms.start(order, "next try")
    await serves(google, order)


async def test_the_global_gpu_quota_and_a_zone_without_l4_are_told_from_a_stock_out(google, cloud):
    vms = PLATFORMS[Kind.GCE].provider(google)
    for zone in ("us-east4-b", "us-east4-z"):
        with pytest.raises(Unsupported, match=zone):
            await vms.create(order_of("l4", zone), "create")
        await vms.delete(order_of("l4", zone).resource, "clean up")
        assert await vms.find(order_of("l4", zone).resource) is None
    cloud.faults.no_quota = {"global"}
    with pytest.raises(Misconfigured, match="GPUS_ALL_REGIONS"):
        await vms.create(order_of("l4"), "create")


async def test_a_stopped_vm_takes_a_new_size_and_terms(google):
    vms, order = PLATFORMS[Kind.GCE].provider(google), order_of("l4")
    await running(google, order)
    larger = revised(
        order,
        "g2",
        hardware="g2-standard-24",
        tensor_parallel=2,
        provisioning=Provisioning.ON_DEMAND,
    ).model_copy(update={"run_limit": None})
    with pytest.raises(Misconfigured, match="must be stopped"):
        await vms.configure(larger, "too early")

    await vms.stop(order.resource, "stop")
    await vms.start(larger, "start")
    await serves(google, larger)
    found = await vms.find(order.resource)
    assert (found.spec, found.run_ends_at) == (larger.spec, None)


async def test_a_vm_made_by_hand_is_read_and_adopted_and_keeps_its_script(google, cloud):
    vms, order = PLATFORMS[Kind.GCE].provider(google), order_of("l4")
    cloud.create_vm(google.project, order.resource.name, labels={"team": "ml"})
    found = await reaches(google, order, Phase.RUNNING)
    assert (found.spec.model, found.spec.max_model_len) == ("google/gemma-4-E2B-it", 16384)
    assert found.generation is None
    assert await vms.survey() == []

    order = order.model_copy(update={"spec": found.spec, "run_limit": None})
    await vms.label(order, "adopt")
    assert [found.labels["team"] for found in await vms.survey()] == ["ml"]
    assert sent(cloud, "setTags")[0].body["items"] == ["gemma-ops-server"]
    with pytest.raises(Misconfigured, match="made by hand"):
        await vms.configure(order, "update")

    await vms.stop(order.resource, "stop")
    await vms.start(order, "start")
    assert (await serves(google, order))["id"] == "google/gemma-4-E2B-it"
    assert not sent(cloud, "setMetadata")
    since = now() - timedelta(minutes=5)
    assert await google.logs.read(PLATFORMS[order.resource.kind].log_filter(order.resource), since)


async def test_an_argument_cannot_become_two_by_a_line_break(google, cloud):
    order = order_of("l4", engine_args=("--seed", "1\n--trust-remote-code"))
    with pytest.raises(UsageError, match="line break"):
        await PLATFORMS[Kind.GCE].provider(google).create(order, "create")
    assert cloud.calls == []


@pytest.mark.parametrize("provisioning", Provisioning)
async def test_only_a_flex_start_tpu_has_an_end(google, cloud, provisioning):
    found = await running(google, order_of("v6e", provisioning=provisioning))
    assert found.spec.provisioning is provisioning
    assert (found.run_ends_at is not None) == (provisioning is Provisioning.FLEX_START)
    node = sent(cloud, "queuedResources.create")[0].body["tpu"]["nodeSpec"][0]["node"]
    assert node["networkConfig"]["enableExternalIps"] is False


async def test_flex_start_in_the_wrong_zone_is_unsupported_and_leaves_nothing(google, cloud):
    tpus = PLATFORMS[Kind.TPU].provider(google)
    for zone, error in (("us-central1-a", Unsupported), ("us-east4-z", NextZone)):
        with pytest.raises(error, match=zone):
            await tpus.create(order_of("v5e", zone), "create")
    assert cloud.resources() == []


@pytest.mark.parametrize(
    ("ending", "reason"),
    [("stock-out", "no such TPU free"), ("wait", "within the wait limit"), ("run", "SUSPEND")],
)
async def test_a_dead_tpu_request_is_shown_with_its_reason_until_deleted(
    google, cloud, ending, reason
):
    tpus, order = PLATFORMS[Kind.TPU].provider(google), order_of("v5e")
    cloud.faults.stockouts = {"*"} if ending == "stock-out" else set()
    cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES" if ending == "wait" else None
    await tpus.create(order, "create")
    if ending != "stock-out":
        state = "WAITING_FOR_RESOURCES" if ending == "wait" else "ACTIVE"
        await eventually(lambda: cloud.resources()[0].state == state)
        cloud.expire("chat")
    await eventually(lambda: cloud.resources()[0].state in ("FAILED", "SUSPENDED"))

    with pytest.raises(NextZone, match=reason):
        await tpus.raise_if_failed(order.resource)
    assert [found.phase for found in await tpus.survey()] == [Phase.FAILED]
    await tpus.delete(order.resource, "delete")
    await gone(google, order)


async def test_a_tpu_being_built_is_deleted_once_google_allows_it(google, cloud):
    tpus, order = PLATFORMS[Kind.TPU].provider(google), order_of("v5e")
    cloud.faults.tpu_held_in = "PROVISIONING"
    await tpus.create(order, "create")
    await reaches(google, order, Phase.PROVISIONING)
    with pytest.raises(Transient, match="provisioning"):
        await tpus.delete(order.resource, "delete")

    cloud.faults.tpu_held_in = None
    await reaches(google, order, Phase.RUNNING)
    await tpus.delete(order.resource, "delete")
    await gone(google, order)


async def test_a_service_is_private_and_looking_at_it_does_not_wake_it(google, cloud):
    began, order = now(), order_of("cloudrun-l4")
    found = await running(google, order)
    async with aiohttp.request("GET", f"{found.url}/health") as response:
        assert response.status in (401, 403)
    await serves(google, order)
    assert await google.monitoring.is_awake(order.resource)

    cloud.scale_to_zero("chat")
    wakes = cloud.wakes("chat")
    assert not await google.monitoring.is_awake(order.resource)
    assert await google.monitoring.request_count(order.resource, began) >= 1
    billed = await google.monitoring.billable_seconds(order.resource, began, now())
    assert 0 < billed <= (now() - began).total_seconds()
    await PLATFORMS[Kind.CLOUDRUN].provider(google).survey()
    assert cloud.wakes("chat") == wakes


async def test_a_service_gets_the_token_or_the_bucket_route_that_its_model_needs(google, cloud):
    services, order = PLATFORMS[Kind.CLOUDRUN].provider(google), order_of("cloudrun")
    cloud.storage.stage_model("weights", "gemma-4-31B-it")
    await running(google, order)
    assert "env" not in sent(cloud, "services.create")[0].body["template"]["containers"][0]

    large = revised(order, "g2", model="gs://weights/gemma-4-31B-it", max_model_len=8192)
    await services.configure(large, "to the bucket")
    await serves(google, large)
    template = sent(cloud, "services.patch")[-1].body["template"]
    assert template["vpcAccess"]["networkInterfaces"][0]["subnetwork"].endswith("/default")
    assert "runai_streamer" in template["containers"][0]["args"]

    await google.secrets.store("hf-token", "hf_" + "a" * 34)
    await services.configure(revised(order, "g3", max_num_seqs=16, max_instances=2), "and back")
    assert (await reaches(google, order, Phase.RUNNING)).spec.max_instances == 2
    template = sent(cloud, "services.patch")[-1].body["template"]
    assert "vpcAccess" not in template
    assert template["maxInstanceRequestConcurrency"] == 16
    assert (
        template["containers"][0]["env"][0]["valueSource"]["secretKeyRef"]["secret"] == "hf-token"
    )


async def test_a_failed_revision_is_reported_and_the_old_settings_mend_it(google, cloud):
    services, order = PLATFORMS[Kind.CLOUDRUN].provider(google), order_of("cloudrun")
    await running(google, order)
    cloud.faults.fail_boots("cuda_oom")
    await services.configure(revised(order, "g2"), "update")
    await reaches(google, order, Phase.FAILED)
    with pytest.raises(Misconfigured, match="did not come up"):
        await services.raise_if_failed(order.resource)

    await services.configure(revised(order, "g3"), "rollback")
    assert (await reaches(google, order, Phase.RUNNING)).generation == "g3"


async def test_a_service_made_by_hand_keeps_its_key_variables_and_model_name(google, cloud):
    services, order = PLATFORMS[Kind.CLOUDRUN].provider(google), order_of("cloudrun-l4")
    engine = {
        "image": order.spec.image,
        "args": ["--model=google/gemma-4-E2B-it", "--max-model-len=4096", "--api-key=sesame"],
        "env": [{"name": "TEAM", "value": "ml"}],
        "ports": [{"containerPort": 8000}],
        "resources": {"limits": {"nvidia.com/gpu": "1", "cpu": "8000m", "memory": "32Gi"}},
    }
    template = {
        "containers": [engine],
        "nodeSelector": {"accelerator": "nvidia-l4"},
        "gpuZonalRedundancyDisabled": True,
        "scaling": {"maxInstanceCount": 1},
    }
    path = f"/v2/projects/{google.project}/locations/us-central1/services"
    named = {"serviceId": order.resource.name}
    await google.rest("POST", "run", path, params=named, body={"template": template})
    found = await reaches(google, order, Phase.RUNNING)
    assert (found.generation, found.spec.cpu, found.spec.port) == (None, 8, 8000)
    assert "sesame" not in found.model_dump_json()

    adopted = order.model_copy(update={"spec": found.spec})
    await services.configure(revised(adopted, "g2", max_model_len=8192), "update")
    [engine] = sent(cloud, "services.patch")[-1].body["template"]["containers"]
    flags = flags_of(engine["args"])
    assert (flags["--api-key"], flags["--max-model-len"]) == (["sesame"], ["8192"])
    assert flags["--served-model-name"] == ["google/gemma-4-E2B-it"]
    assert engine["env"] == [{"name": "TEAM", "value": "ml"}]


async def test_a_region_without_the_gpu_is_unsupported(google):
    with pytest.raises(Unsupported, match="us-east4"):
        await (
            PLATFORMS[Kind.CLOUDRUN]
            .provider(google)
            .create(order_of("cloudrun", "us-east4"), "create")
        )


@pytest.mark.parametrize(
    ("preset", "regions", "places"),
    [
        ("l4", ["us-east5", "us-east4"], ["us-east4-a", "us-east4-c"]),
        ("v5e", ["us-central1", "us-west4"], ["us-west4-a", "us-central1-a"]),
        ("v5e", ["europe-west4"], ["europe-west4-b"]),
        ("v6e", ["southamerica-west1"], ["southamerica-west1-a"]),
        ("v6e", ["us-south1"], ["us-south1-ai1b"]),
        ("cloudrun", ["us-east4", "europe-west4"], ["europe-west4"]),
        ("l4", ["me-west1"], ["me-west1-a", "me-west1-b", "me-west1-c"]),
    ],
)
def test_the_search_stays_in_the_allowed_regions(preset, regions, places):
    assert locations(PRESETS[preset], regions) == places


@pytest.mark.parametrize("provisioning", [Provisioning.SPOT, Provisioning.ON_DEMAND])
async def test_a_vm_that_is_started_to_be_kept_loses_googles_run_limit(google, provisioning):
    vms, order = PLATFORMS[Kind.GCE].provider(google), order_of("l4")
    assert (await running(google, order)).run_ends_at
    await vms.stop(order.resource, "stop")

    kept = revised(order, "g2", provisioning=provisioning).model_copy(update={"run_limit": None})
    await vms.start(kept, "start")
    found = await reaches(google, order, Phase.RUNNING)
    assert (found.run_ends_at, found.spec.provisioning) == (None, provisioning)


async def test_a_server_may_read_its_weights_from_the_bucket(google, cloud):
    cloud.storage.stage_model("weights", "gemma-4-E2B-it")
    assert cloud.storage.holds_model("gs://weights/gemma-4-E2B-it")
    cloud.faults.revoked = {"server roles/storage.bucketViewer"}
    assert not cloud.storage.holds_model("gs://weights/gemma-4-E2B-it")


@pytest.mark.parametrize(
    ("preset", "limit", "value", "quota", "needed"),
    [
        ("cloudrun", "run_gib_per_region", 40, "MemAllocPerProjectRegion", 80),
        ("cloudrun", "run_cpus_per_region", 16, "CpuAllocPerProjectRegion", 20),
        ("l4", "disk_gb_per_region", 100, "SSD_TOTAL_GB", 150),
        ("l4", "vm_cpus", 2, "CPUS_ALL_REGIONS", 4),
    ],
)
async def test_the_quota_that_will_refuse_an_order_is_named_before_and_after(
    google, cloud, preset, limit, value, quota, needed
):
    order = order_of(preset)
    setattr(cloud.faults, limit, value)
    with pytest.raises(Problem, match=quota) as refusal:
        await PLATFORMS[order.spec.kind].provider(google).create(order, "create")
    assert refusal.value.code == "quota_exceeded" and "GPU quota" not in refusal.value.message

    [room] = (
        await PLATFORMS[order.spec.kind]
        .quotas(google.clients)
        .for_spec(order.spec, ["us-central1"])
    )
    # Google's pages disagree on whether a GPU VM's CPUs count.
    assert (room.enough, room.needed) == (None if limit == "vm_cpus" else False, needed)
    assert (room.quota.name, room.quota.free) == (quota, value)


async def test_a_region_with_no_gpu_free_moves_a_services_search_on(google, cloud):
    services, order = PLATFORMS[Kind.CLOUDRUN].provider(google), order_of("cloudrun")
    cloud.faults.switch("stockout", True)
    await services.create(order, "create")
    await reaches(google, order, Phase.FAILED)
    with pytest.raises(NextZone, match="no such GPU free"):
        await services.raise_if_failed(order.resource)


async def test_a_change_in_place_takes_over_a_split_that_was_made_by_hand(google):
    services, order = PLATFORMS[Kind.CLOUDRUN].provider(google), order_of("cloudrun")
    await running(google, order)
    path = f"/v2/projects/{google.project}/locations/{order.resource.location}/services/chat-d1"
    first = (await google.rest("GET", "run", path))["latestReadyRevision"].rpartition("/")[2]

    async def patch(**fields):
        await google.rest("PATCH", "run", path, params={"updateMask": [*fields]}, body=fields)

    half = {"type": REVISION, "revision": first, "percent": 50}
    await patch(traffic=[half, {"type": LATEST, "percent": 50}])
    await services.configure(revised(order, "g2", max_model_len=8192), "update")
    await reaches(google, order, Phase.RUNNING)

    service = await google.rest("GET", "run", path)
    [serving] = service["trafficStatuses"]
    assert serving["revision"] == service["template"]["revision"] != first
    with pytest.raises(Problem, match="with different configuration"):
        await patch(template={**service["template"], "timeout": "60s"})
