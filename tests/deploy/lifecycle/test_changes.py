import pytest

from tests.deploy.stories import (
    addresses,
    all_free,
    approved,
    calls,
    hours_until,
    lease_ends_in,
    posted,
    rates,
    says,
    shows,
    status,
    take_turn,
)
from tests.world import eventually

pytestmark = pytest.mark.stateful
# The health check sees a crash.
WITHOUT_PROBES = pytest.mark.config(alerts={"probe_every": "1d", "follow_every": "500ms"})


async def test_a_stopped_vm_pays_for_its_disk_and_starts_with_a_new_lease(world):
    first = await world.deploy("l4 --lease 1h")
    assert hours_until(first["lease_ends_at"]) == pytest.approx(1, abs=0.05)
    assert hours_until(first["run_ends_at"]) == pytest.approx(9, abs=0.05)
    assert "running already" in (await world.json("start"))["error"]["message"]

    stopped = await says(world, "stop", "disk still costs $0.02/h")
    assert world.cloud.running() == []
    assert (await status(world, "l4"))["lease_ends_at"] is None

    world.cloud.faults.stockouts = {"us-central1-a"}
    refusal = await world.answer(await world.operator.clicks(stopped, "Start"), "could not start")
    assert "$0.28/h more" in refusal.text
    assert refusal.buttons == ["Move to another zone", "Start on-demand"]

    world.cloud.faults.stockouts = set()
    second = await world.json("start --on-demand --lease 2h")
    assert hours_until(second["lease_ends_at"]) == pytest.approx(2, abs=0.05)
    assert hours_until(second["run_ends_at"]) == pytest.approx(10, abs=0.05)
    assert [round(rate, 2) for rate in await rates(world)] == [0.44, 0.02, 0.73]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["l4", "v5e", "cloudrun"])
async def test_update_keeps_the_names_and_rolls_back_what_does_not_come_up(world, preset):
    before = await world.deploy(f"{preset} --name chat")
    after = await world.json("update --model e2b --max-model-len 8k")
    assert after["model"] == "google/gemma-4-E2B-it"
    assert after["revision"]
    assert (after["revision"] == before["revision"]) == (after["model"] == before["model"])
    assert (after["url"], after["lease_ends_at"]) == (before["url"], before["lease_ends_at"])
    assert world.cloud.engine("chat").arguments.max_model_len == 8192

    world.cloud.faults.fail_boots("gated_model")
    message = await says(world, "update --max-model-len 4k", "Rolled back")
    assert "gated" in message.text
    assert "max-model-len 8192 → 4096" in message.text
    assert world.cloud.engine("chat").arguments.max_model_len == 8192

    world.cloud.crash("chat", "freeze")
    restarted = await world.json("restart")
    assert (restarted["state"], restarted["revision"]) == ("ready", after["revision"])
    assert (await world.json("ask hello"))["answer"]
    assert len(world.cloud.resources()) == 1
    assert calls(world, "instances.stop") == []


async def test_an_update_that_google_refuses_disturbs_nothing(world):
    await world.deploy()
    engine = world.cloud.engine("l4")
    world.cloud.faults.denied = {"compute.instances.setMetadata"}
    assert "was not changed" in (await world.json("update --model e2b"))["error"]["message"]
    assert world.cloud.engine("l4") is engine
    assert "E4B" in (await world.services.fleet.find("l4")).spec.model


async def test_a_cancelled_update_goes_back(world):
    await world.deploy()
    world.cloud.faults.fail_boots("stall")
    message = await says(world, "update --max-model-len 8k", "loading the weights")
    await world.operator.clicks(message, "Cancel")
    await shows(message, "former settings")
    assert world.cloud.engine("l4").arguments.max_model_len == 32_768


@pytest.mark.slow
async def test_resize_follows_the_gpu_count_and_goes_back_if_the_new_size_fails(world):
    before = await world.deploy()
    after = await world.json("resize --size g2-standard-24")
    assert world.cloud.engine("l4").arguments.tensor_parallel_size == 2
    assert after["usd_per_hour"] == pytest.approx(1.22, abs=0.01)
    assert after["lease_ends_at"] == before["lease_ends_at"]

    world.cloud.faults.fail_boots()
    assert (await world.json("resize --size g2-standard-8"))["error"]["code"] == "rolled_back"
    assert world.cloud.engine("l4").arguments.tensor_parallel_size == 2
    assert (await status(world, "l4"))["usd_per_hour"] == after["usd_per_hour"]

    await world.json("stop")
    assert (await world.json("resize --size g2-standard-4"))["state"] == "stopped"
    assert (await world.json("start"))["usd_per_hour"] == before["usd_per_hour"]


@pytest.mark.slow
async def test_a_cloud_run_service_has_a_lease_only_while_it_is_kept_awake(world):
    await world.deploy("cloudrun-l4")
    message = await says(world, "resize --min-instances 1 --max-num-seqs 16", "is ready")
    assert "no backstop" in message.text
    assert (
        calls(world, "services.patch")[-1].body["template"]["maxInstanceRequestConcurrency"] == 16
    )
    assert (await world.json("resize --min-instances 0"))["lease_ends_at"] is None
    assert (await world.json("stop"))["usd_per_hour"] == 0
    assert (await world.json("start"))["state"] == "ready"


async def test_production_is_on_demand_without_a_lease_and_asks_before_a_change(world):
    deployed = await world.deploy("l4 --production")
    assert (deployed["lease_ends_at"], deployed["run_ends_at"]) == (None, None)
    assert calls(world, "instances.insert")[0].body["scheduling"]["provisioningModel"] == "STANDARD"
    for line in ("restart", "update --max-num-seqs 8", "resize --size g2-standard-8", "stop"):
        assert (await world.json(line))["error"]["code"] == "confirmation_needed"

    question = await says(world, "stop", "l4 is protected")
    assert world.cloud.running() == ["l4"]
    await world.answer(await world.operator.clicks(question, "Yes, stop"), "Stopped l4")


async def test_a_move_deletes_the_old_server_only_once_the_new_one_has_the_name(world):
    await world.deploy()
    old_address = addresses(world)

    world.cloud.faults.fail_boots()
    await approved(world, "move l4", "has not moved")
    assert [resource.zone for resource in world.cloud.resources()] == ["us-central1-a"]
    assert addresses(world) == old_address

    await approved(world, "move l4 --zone us-east4", "has moved to us-east4-a")
    assert [resource.zone for resource in world.cloud.resources()] == ["us-east4-a"]
    assert addresses(world).keys() == old_address.keys()
    assert addresses(world) != old_address
    kinds = ("instances.insert", "changes.create", "instances.delete")
    steps = [kind for call in world.cloud.calls for kind in kinds if call.method.endswith(kind)]
    last_move = "".join(str(kinds.index(step)) for step in steps).rpartition("0")[2]
    assert last_move.startswith("11") and "2" in last_move  # Given traffic, drained, deleted.
    assert [round(rate, 2) for rate in await rates(world)] == [0.44, 0.44, 0, 0.44, 0]


@pytest.mark.slow
async def test_a_tpu_is_resized_by_an_approved_move(world):
    await world.deploy("v6e")
    await approved(world, "resize --size v6e-4", "has moved")
    assert world.cloud.engine("v6e").arguments.tensor_parallel_size == 4
    assert len(world.cloud.resources()) == 1


async def test_a_move_keeps_the_old_server_if_callers_could_not_follow(world):
    await world.deploy()
    old_address = addresses(world)
    world.cloud.faults.denied = {"dns.*"}
    card = await approved(world, "move l4", "has not moved")
    assert "DNS name could not be moved" in card.text
    assert [resource.zone for resource in world.cloud.resources()] == ["us-central1-a"]
    assert addresses(world) == old_address
    assert [round(rate, 2) for rate in await rates(world)] == [0.44, 0.44, 0]


@pytest.mark.slow
async def test_a_tpu_that_was_requested_in_time_outlasts_the_lease_of_the_old_one(world):
    await world.deploy("v5e")
    world.cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES"
    card = await approved(world, "move v5e --lease 1d --wait 1d", "waiting for capacity")
    await lease_ends_in(world, "v5e", seconds=0)
    world.cloud.expire("v5e")

    async def has_stopped_billing():
        await take_turn(world, "leases")
        return await rates(world) == [0.6, 0]

    await eventually(has_stopped_billing)

    world.cloud.faults.tpu_held_in = None
    await shows(card, "has moved")
    assert len(world.cloud.resources()) == 1
    assert hours_until((await status(world, "v5e"))["lease_ends_at"]) == pytest.approx(24, abs=0.1)
    assert await rates(world) == [0.6, 0, 0.6]


@pytest.mark.config(timing={"sweep": "1h"})
async def test_a_failed_move_from_a_lost_tpu_leaves_no_bill_running(world):
    await world.deploy("v5e --spot")
    world.cloud.preempt("v5e")
    world.cloud.faults.no_quota = {"*"}
    await approved(world, "move v5e", "has not moved")
    assert world.cloud.resources() == []
    assert (await rates(world))[-1] == 0


async def test_what_a_tpu_cannot_do_is_refused_before_anyone_is_asked(world):
    assert "--wait" in (await world.json("deploy v5e --wait 0s"))["error"]["message"]
    await world.deploy("v5e")
    for line in ("resize --max-num-seqs 8", "resize --size v5e-4 --max-num-seqs 8"):
        assert "with update" in (await world.json(line))["error"]["message"]


async def test_a_card_from_before_a_backend_was_protected_deletes_nothing(world):
    await world.deploy()
    card = await says(world, "teardown l4", button="Approve")
    await world.json("stop")
    await world.json("start --production")
    await world.answer(await world.on_call.clicks(card, "Approve"), "has changed since")
    assert world.cloud.running() == ["l4"]


async def test_a_kept_vm_goes_on_saying_when_google_stops_it(world):
    await world.deploy()
    await world.json("extend --keep")
    message = await says(world, "restart", "has restarted")
    assert "Google ends this run" in message.text


async def test_a_teardown_deletes_only_the_server_that_its_card_names(world):
    await world.deploy()
    [old] = world.cloud.resources()
    world.cloud.faults.denied = {"compute.instances.delete"}
    await approved(world, "move l4", "is still there")
    world.cloud.faults.denied = set()

    card = await says(world, "teardown l4", button="Approve")
    assert old.name not in card.text
    await world.on_call.clicks(card, "Approve")
    await shows(card, f"{old.name} in {old.zone}, which it left behind")
    assert [resource.name for resource in world.cloud.resources()] == [old.name]
    await world.slack.wait_for_message(f"Orphan VM: {old.name}", button="Tear down")


@pytest.mark.config(timing={"sweep": "1h"}, alerts={"probe_every": "1h"})
async def test_a_tpu_that_was_stopped_by_hand_says_how_to_get_it_back(world):
    await world.deploy("v5e --on-demand")
    database = world.services.core.database
    await database.write(lambda s: world.services.fleet.get(s, "v5e").server.stop(0.0))
    for line in ("start", "restart"):
        refusal = await says(world, line, "Start it in the Google Cloud console")
        assert refusal.buttons == ["Request another", "Tear down"]
    await world.answer(await world.operator.clicks(refusal, "Request another"), button="Approve")


async def test_a_tpu_that_is_kept_while_its_move_waits_stays_kept(world):
    await world.deploy("v5e --on-demand")
    world.cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES"
    card = await approved(world, "move v5e", "waiting for capacity")
    assert (await world.json("extend v5e --keep"))["lease_ends_at"] is None
    world.cloud.faults.tpu_held_in = None
    await shows(card, "has moved")
    assert (await status(world, "v5e"))["lease_ends_at"] is None
    world.clock.advance(hours=5)
    await take_turn(world, "leases")
    assert (await world.json("operations"))["operations"][0]["kind"] == "move"


@pytest.mark.slow
@WITHOUT_PROBES
async def test_the_old_server_is_watched_and_can_be_mended_while_a_move_waits(world):
    await world.deploy("v5e --on-demand")
    world.cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES"
    card = await approved(world, "move v5e", "waiting for capacity")
    world.cloud.crash("v5e", stays_down=True)
    await world.slack.wait_for_message("Not answering")
    shown = await status(world, "v5e")
    assert [server["state"] for server in shown["servers"]] == ["unhealthy", "queued"]

    assert (await world.json("update v5e --max-num-seqs 8"))["error"]["code"] == "busy"
    assert (await world.json("restart v5e"))["state"] == "ready"
    world.cloud.faults.tpu_held_in = None
    await shows(card, "has moved")
    assert len(world.cloud.resources()) == 1


async def test_the_vm_that_a_failed_move_left_bills_until_it_is_discarded(world):
    price = (await world.deploy())["usd_per_hour"]
    world.cloud.faults.fail_boots()
    world.cloud.faults.denied = {"compute.instances.delete"}
    await approved(world, "move l4", "could not be removed")
    report = await world.slack.wait_for_message("left behind by l4", button="Tear down")
    assert (await world.json("cost"))["usd_per_hour"] == pytest.approx(2 * price)

    world.cloud.faults.denied = set()
    card = await world.answer(await world.operator.clicks(report, "Tear down"), button="Approve")
    await world.on_call.clicks(card, "Approve")
    await shows(card, "Deleted")
    assert (await world.json("cost"))["usd_per_hour"] == price
    assert (await status(world, "l4"))["usd_per_hour"] == price


@pytest.mark.slow
@pytest.mark.config(timing={"sweep": "1h"})
async def test_a_question_shows_fresh_traffic_and_its_button_holds_only_for_that_state(world):
    await world.deploy("l4 --production")
    await world.json("ask hello")
    refusal = await world.json("update l4 --max-num-seqs 8")
    assert "1 request so far" in str(refusal["error"]["evidence"])

    question = await says(world, "restart l4", button="Yes, restart")
    await world.json("update l4 --max-num-seqs 8 --yes")
    engine = world.cloud.engine("l4")
    await world.answer(await world.operator.clicks(question, "Yes, restart"), "Nothing was done")
    assert world.cloud.engine("l4") is engine
    assert "max-num-seqs 64 → 8" in str(await world.json("audit l4"))

    await world.json("stop l4 --yes")
    for terms in ("--lease 1m", "--spot"):
        assert (await world.json(f"start l4 {terms}"))["error"]["code"] == "confirmation_needed"


@pytest.mark.parametrize("since", [["start l4"], ["ask hello"]])
async def test_a_teardown_card_deletes_nothing_that_has_been_started_or_used_since(world, since):
    await world.deploy()
    if "start l4" in since:
        await world.json("stop l4")
    card = await says(world, "teardown l4", button="Approve")
    for line in since:
        await world.json(line)
    await world.services.observer.look_at_traffic(await world.services.fleet.find("l4"), 30)
    world.clock.advance(minutes=6)
    await world.answer(await world.on_call.clicks(card, "Approve"), "has changed since")
    assert world.cloud.running() == ["l4"]


async def test_a_card_is_true_or_visibly_past_and_an_extension_is_announced(world):
    first = await says(world, "deploy l4", "l4 is ready", button="Check")
    await all_free(world)
    await world.json("extend l4 2h")
    second = await world.slack.wait_for_message("l4 has 6 h left")
    assert not second.ephemeral
    await shows(first, "Earlier: ")
    assert (first.buttons, "will be stopped" in first.text) == ([], False)
    assert "lease 20" in str(await world.json("audit l4"))

    await approved(world, "teardown l4", "Deleted l4")
    await shows(second, "Earlier: ")
    assert not [card for card in posted(world, "l4") if card.buttons and not card.ephemeral]


@pytest.mark.slow
@WITHOUT_PROBES
async def test_the_new_server_is_watched_while_the_old_one_is_still_being_deleted(world):
    await world.deploy()
    world.cloud.faults.fail_calls("compute.instances.delete", 503, times=1000)
    card = await approved(world, "move l4", "will keep trying to delete")
    world.cloud.crash((await status(world, "l4"))["servers"][1]["name"], stays_down=True)
    await world.slack.wait_for_message("Not answering")
    assert (await world.json("restart l4"))["state"] == "ready"
    world.cloud.faults.failing_calls.clear()
    await shows(card, "has moved")
