import pytest

from tests.deploy.stories import (
    addresses,
    all_free,
    approved,
    calls,
    hours_until,
    rates,
    says,
    shows,
    status,
    zones_tried,
)
from tests.world import eventually

pytestmark = pytest.mark.stateful


@pytest.mark.parametrize(
    ("preset", "place", "price", "lease", "traffic", "loss"),
    [
        ("l4", "us-central1-a", "$0.44/h", "Google stops it", "1 request so far", "its disk"),
        ("v5e", "us-west4-a", "$0.60/h", "cannot be extended", "1 request so far", "hours"),
        ("cloudrun", "us-central1", "up to $3.19/h", "scales to zero", "the last hour", "URL"),
    ],
)
async def test_from_deploy_through_ask_to_approved_teardown(
    world, preset, place, price, lease, traffic, loss
):
    message = await says(world, f"deploy {preset} --name chat", "chat is ready", button="Check")
    assert all(words in message.text for words in (place, price, lease)), message
    assert (await world.json("ask why is my GPU out of memory?"))["answer"]
    assert (await status(world, "chat"))["state"] == "ready"
    assert bool(addresses(world)) == (preset != "cloudrun")

    again = await says(world, f"deploy {preset} --name CHAT", "exists already")
    assert f"chat exists already, and is ready in {place}" in again.text

    await world.services.observer.look_at_traffic(await world.services.fleet.find("chat"), 30)
    card = await says(world, 'teardown chat --reason "test over"', button="Approve")
    assert all(words in card.text for words in (place, price, "test over", traffic, loss)), card
    await world.answer(await world.operator.clicks(card, "Approve"), "on-call")
    assert world.cloud.running() == ["chat"]

    await world.on_call.clicks(card, "Approve")
    await shows(card, "Deleted chat")
    assert world.cloud.resources() == []
    assert not addresses(world)
    assert [round(rate, 2) for rate in await rates(world)] == [float(price[-6:-2]), 0]


async def test_the_search_follows_the_kind_of_error_and_remembers_what_worked(world):
    world.cloud.faults.no_quota = {"us-central1"}
    world.cloud.faults.stockouts = {"us-east4-a"}
    message = await says(world, "deploy l4", "l4 is ready")
    assert zones_tried(world) == ["us-central1-a", "us-east4-a", "us-east4-c"]
    assert "quota" in message.text
    assert "us-east4-a no capacity" in message.text.replace("`", "")
    assert [resource.zone for resource in world.cloud.resources()] == ["us-east4-c"]

    world.cloud.faults.no_quota = set()
    assert (await world.deploy("l4 --name second"))["location"] == "us-east4-c"


@pytest.mark.slow
async def test_a_deploy_that_cannot_work_names_the_fix_and_leaves_nothing(world):
    faults = world.cloud.faults
    for fault, value, fix in [
        ("missing_network", True, "[cloud] network"),
        ("denied", {"compute.instances.create"}, "roles/compute.instanceAdmin.v1"),
        ("no_quota", {"global"}, "GPUS_ALL_REGIONS"),
        ("disabled_apis", {"compute.googleapis.com"}, "An API is turned off"),
    ]:
        before, usual = len(zones_tried(world)), getattr(faults, fault)
        setattr(faults, fault, value)
        assert fix in (await world.json("deploy l4"))["error"]["message"]
        assert len(zones_tried(world)) == before + 1
        setattr(faults, fault, usual)

    faults.stockouts = {"*"}
    assert (await world.json("deploy l4"))["error"]["code"] == "no_capacity"
    assert {zone[:-2] for zone in zones_tried(world)} == {"us-central1", "us-east4", "us-west4"}
    assert (await world.json("deploy v5e"))["error"]["code"] == "no_capacity"
    assert world.cloud.resources() == []
    assert (await world.json("status"))["backends"] == []


async def test_a_zone_without_flex_start_is_not_asked_twice(world):
    world.cloud.faults.stockouts = {"us-west4-a"}
    await world.json("deploy v5e")
    await world.json("deploy v5e")
    assert zones_tried(world, "queuedResources.create") == [
        "us-west4-a",
        "us-central1-a",
        "us-west4-a",
    ]


async def test_the_wait_for_a_tpu_survives_a_restart_and_ends_with_a_mention(world):
    world.cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES"
    message = await says(world, "deploy v5e --size v5e-4", "waiting for capacity, up to 4 h")
    waiting = await status(world, "v5e")
    assert (waiting["state"], waiting["lease_ends_at"]) == ("queued", None)
    (request,) = calls(world, "queuedResources.create")
    assert request.body["runDuration"] == {"maxRunDuration": "14400s"}
    assert request.body["queueingPolicy"] == {"validUntilDuration": "7200s"}  # One of two zones.
    assert request.body["tpu"]["nodeSpec"][0]["node"]["acceleratorType"] == "v5litepod-4"

    await world.restart_bot()
    world.cloud.faults.tpu_held_in = None
    (reply,) = await eventually(lambda: message.replies)
    assert "v5e is ready" in reply.text
    assert world.operator.id in reply.pings
    assert hours_until((await status(world, "v5e"))["lease_ends_at"]) == pytest.approx(4, abs=0.05)

    await all_free(world)
    refusal = await says(world, "stop v5e", button="Tear down")
    assert "cannot be stopped" in refusal.text


async def test_cancel_removes_the_request_even_through_a_state_that_refuses_deletion(world):
    world.cloud.faults.tpu_held_in = "PROVISIONING"
    message = await says(world, "deploy v6e", button="Cancel")
    await eventually(lambda: [r for r in world.cloud.resources() if r.state == "PROVISIONING"])
    await world.operator.clicks(message, "Cancel")
    await shows(message, "will keep trying to delete")
    world.cloud.faults.tpu_held_in = None
    await shows(message, "Cancelled deploy of v6e")
    assert world.cloud.resources() == []


async def test_a_wait_that_runs_out_has_tried_each_zone_and_gives_the_requests_back(world):
    world.cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES"
    assert (await world.json("deploy v5e --spot --wait 2s"))["error"]["code"] == "no_capacity"
    assert zones_tried(world, "queuedResources.create") == ["us-central1-a", "us-west4-a"]
    assert world.cloud.resources() == []


@pytest.mark.parametrize(
    ("preset", "fault", "line"),
    [
        ("l4", "cuda_oom", "CUDA out of memory"),
        ("v5e", "gated_model", "gated"),
        ("cloudrun", "cuda_oom", "CUDA out of memory"),
    ],
)
async def test_a_failed_boot_is_told_with_the_logs_own_lines(world, preset, fault, line):
    world.cloud.faults.fail_boots(fault)
    message = await says(world, f"deploy {preset} --keep", "did not come up", button="Tear down")
    assert line in message.text
    assert {"cuda_oom": "ran out of memory", "gated_model": "ccess"}[fault] in message.text
    has_lease = (await status(world, preset))["lease_ends_at"] is not None
    assert has_lease == (preset != "cloudrun")


async def test_a_forced_deploy_that_fails_offers_the_length_that_fits(world):
    line = "deploy l4 --model 12b-qat --kv-cache-dtype auto --max-model-len 256k --keep"
    line += " --gpu-memory-utilization 0.7"
    assert (await world.json(line))["error"]["code"] == "does_not_fit"
    assert calls(world, "instances.insert") == []

    message = await says(world, f"{line} --force", "did not come up")
    assert "No recent prompts are on record" in message.text
    await world.answer(await world.operator.clicks(message, message.buttons[0]), "is ready")
    mended = await status(world, "l4")
    assert (mended["state"], mended["lease_ends_at"]) == ("ready", None)


async def test_a_failed_boot_keeps_its_cause_and_evidence_in_json(world):
    world.cloud.faults.fail_boots("cuda_oom")
    error = (await world.json("deploy l4"))["error"]
    assert (error["code"], error["fields"]["cause"]) == ("boot_failed", "gpu_out_of_memory")
    assert any("CUDA out of memory" in part for part in error["evidence"])


async def test_production_that_scales_to_zero_says_so_and_offers_an_instance(world):
    card = await says(world, "deploy cloudrun-l4 --production", "is ready", button="Check")
    assert "scales to zero" in card.text
    question = await world.answer(await world.operator.clicks(card, "Keep one instance awake"))
    await world.answer(await world.operator.clicks(question, "Yes, resize"), "new settings")
    awake = await status(world, "cloudrun-l4")
    assert (awake["state"], awake["detail"], awake["lease_ends_at"]) == ("ready", "", None)


@pytest.mark.config(timing={"boot": "1s"})
async def test_a_boot_that_stalls_ends_at_the_time_limit(world):
    world.cloud.faults.fail_boots("stall")
    assert "not up after 1 s" in (await world.json("deploy l4"))["error"]["message"]


async def test_a_server_that_this_machine_cannot_reach_is_not_called_failed(bare_world):
    world = bare_world
    url = world.environment["GEMMA_OPS_SERVER_URL"]
    world.environment["GEMMA_OPS_SERVER_URL"] = url.replace("{port}", "1")
    await world.start_bot()
    assert "untested from here" in (await world.deploy())["warnings"][0]


async def test_bad_input_is_refused_before_any_cloud_call(world):
    for words, cause in [
        ("cloudrn", "Did you mean cloudrun?"),
        ("l4 --name 'a;reboot'", "a name is"),
        ("l4 --zone europe-west4-a", "outside [cloud] regions"),
        ("l4 --model 31b", "would fit"),
        ("l4 --engine-args '--seed `id`'", "word, a number or JSON"),
        ("l4 --spot --production", "Choose one"),
        ("l4 --lease 2h --keep", "not both"),
        ("v5e --lease 8d", "7 days at most"),
        ("v5e --tensor-parallel 4 --force", "Tensor parallel 4"),
        ("cloudrun --spot", "on-demand"),
        ("cloudrun --lease 1h", "has no lease"),
    ]:
        assert cause in (await world.json(f"deploy {words}"))["error"]["message"], words
    assert world.cloud.calls == []


async def test_deploy_alone_offers_the_presets_as_buttons_and_reads_a_phones_typing(
    world,
):
    menu = await says(world, "deploy —name Chat —max-model-len 16K —engine-args “--seed 7”")
    assert len(menu.buttons) == 8
    await world.answer(await world.operator.clicks(menu, "Deploy l4 · $0.44/h"), "chat is ready")
    (request,) = calls(world, "instances.insert")
    metadata = {item["key"]: item["value"] for item in request.body["metadata"]["items"]}
    assert "--max-model-len\n16384" in metadata["vllm-args"]
    assert "--seed\n7" in metadata["vllm-args"]


@pytest.mark.slow
async def test_a_terminal_with_no_bot_needs_keep_where_nothing_would_end_the_lease(bare_world):
    refused = await bare_world.cli("deploy v5e --on-demand --json")
    assert refused.code == 2
    assert "--keep" in refused.json["error"]["message"]


async def test_a_teardown_that_google_forbids_does_not_say_deleted(world):
    await world.deploy()
    world.cloud.faults.denied = {"compute.instances.delete"}
    await approved(world, "teardown l4", "l4 was not deleted")
    assert (await status(world, "l4"))["state"] == "ready"


async def test_weights_in_a_bucket_are_looked_for_before_any_hardware(world):
    world.cloud.storage.stage_model("weights", "gemma-4-E2B-it")
    missing = await world.json("deploy cloudrun --model gs://weights/gemma-4-E2B")
    assert "holds no model" in missing["error"]["message"]
    assert calls(world, "services.create") == []
    assert (await world.deploy("cloudrun --model gs://weights/gemma-4-E2B-it/"))["state"] == "ready"
