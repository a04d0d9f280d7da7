import pytest

from deploy.google import labels
from tests.deploy.cloud import client_of, order_of, running
from tests.deploy.stories import addresses, approved, calls, posted, says, shows, status
from tests.world import eventually

pytestmark = pytest.mark.config(money={"review": "400ms"})


def make_vm(world, name, installation=None, **options):
    marks = {labels.INSTALLATION: installation, labels.DEPLOYMENT: "lost"} if installation else {}
    world.cloud.create_vm(world.services.google.project, name, labels=marks, **options)


async def sweep(world):
    """Two of the observer's searches: one that is under way may have begun too early."""
    listings = len(calls(world, "instances.aggregatedList")) + 2
    await eventually(lambda: len(calls(world, "instances.aggregatedList")) >= listings)


def names(world):
    return sorted(resource.name for resource in world.cloud.resources())


async def test_an_orphan_is_reported_once_and_deleted_only_with_approval(world):
    make_vm(world, "stray", world.services.core.installation)
    make_vm(world, "theirs", "another-team")
    make_vm(world, "unlabelled")
    report = await world.slack.wait_for_message("Orphan VM: stray")
    assert report.buttons == ["Adopt", "Tear down"]
    assert "$0.73/h" in report.text
    await world.restart_bot()
    await sweep(world)
    assert posted(world, "Orphan") == [report]

    card = await world.answer(await world.operator.clicks(report, "Tear down"), button="Approve")
    assert "stray" in card.text
    assert "us-central1-a" in card.text
    assert names(world) == ["stray", "theirs", "unlabelled"]
    await world.on_call.clicks(card, "Approve")
    await shows(card, "Deleted stray")
    await shows(report, "is gone")
    assert names(world) == ["theirs", "unlabelled"]
    assert "another gemma-ops" in (await world.json("adopt theirs"))["error"]["message"]
    assert calls(world, "setLabels") == []


async def test_an_approval_deletes_neither_a_namesake_nor_an_orphan_adopted_since(world):
    reports, cards = {}, {}
    for name in ("replaced", "adopted"):
        make_vm(world, name, world.services.core.installation)
        reports[name] = await world.slack.wait_for_message(f"Orphan VM: {name}")
        click = await world.operator.clicks(reports[name], "Tear down")
        cards[name] = await world.answer(click, button="Approve")

    await world.answer(await world.operator.clicks(reports["adopted"], "Adopt"), "Adopted adopted")
    await world.on_call.clicks(cards["adopted"], "Approve")
    await shows(cards["adopted"], "Out of date")

    world.cloud.delete("replaced")
    await eventually(lambda: "replaced" not in names(world))
    make_vm(world, "replaced")
    await world.on_call.clicks(cards["replaced"], "Approve")
    await eventually(
        lambda: any(t in cards["replaced"].text for t in ("left alone", "Out of date"))
    )
    assert names(world) == ["adopted", "replaced"]
    await shows(reports["adopted"], "has been adopted")


@pytest.mark.slow
async def test_servers_that_operations_create_and_delete_are_never_orphans(world):
    await world.deploy()
    await approved(world, "move l4", "has moved")
    await approved(world, "teardown l4", "Deleted l4")
    await sweep(world)
    assert not posted(world, "Orphan")


@pytest.mark.parametrize("preset", ["v5e", "cloudrun-l4"])
async def test_a_server_from_a_lost_database_is_adopted_under_its_old_name(world, preset):
    await running(client_of(world.sandbox, world.services.core.installation), order_of(preset))
    report = await world.slack.wait_for_message("chat-d1", button="Adopt")
    await world.answer(await world.operator.clicks(report, "Adopt"), "Adopted chat")
    assert (await status(world, "chat"))["lease_ends_at"] is None
    await approved(world, "teardown chat", "Deleted chat")
    assert names(world) == []


@pytest.mark.slow
async def test_a_hand_made_vm_is_adopted_and_can_then_be_operated(world):
    make_vm(world, "my-vm", zone="us-central1-b")
    await eventually(lambda: world.cloud.resources()[0].engine == "serving")
    adopted = await says(world, "adopt my-vm --name chat", "Adopted chat")
    assert "update is refused" in adopted.text
    seen = await status(world, "chat")
    assert (seen["state"], seen["lease_ends_at"]) == ("ready", None)
    assert seen["usd_per_hour"] == pytest.approx(0.73, abs=0.01)
    assert list(addresses(world)) == ["chat.gemma.internal."]
    assert "already" in (await world.json("adopt my-vm"))["error"]["message"]

    assert "error" not in await world.json("check chat")
    assert (await world.json("ask hello"))["answer"]
    bench = await world.json("bench chat --concurrency 1 --context 128 --requests 2")
    assert bench["cells"][0]["completed"] == 2
    for line in ("update chat --max-model-len 8k", "resize chat --size g2-standard-24"):
        assert "made by hand" in (await world.json(line))["error"]["message"]
    assert (await world.json("restart chat"))["state"] == "ready"
    assert len(calls(world, "instances.start")) == 1
    assert (await world.json("stop chat"))["state"] == "stopped"
    started = await world.json("start chat")
    assert (started["state"], started["lease_ends_at"]) == ("ready", None)
    await approved(world, "teardown chat", "Deleted chat")
    assert names(world) == []


async def test_an_adoption_that_cannot_work_says_why_and_leaves_no_backend(world):
    async def refusal(words):
        return (await world.json(f"adopt {words}"))["error"]["message"]

    make_vm(world, "twin")
    make_vm(world, "twin", zone="us-central1-b")
    make_vm(world, "database", arguments="")
    assert "Found no VM" in await refusal("nothing")
    assert "Give --zone" in await refusal("twin")
    assert "no vLLM command" in await refusal("database --zone us-central1-a")
    assert "outside [cloud] regions" in await refusal("twin --zone asia-east1-a")
    world.cloud.faults.denied = {"compute.instances.setLabels"}
    assert "was not adopted" in await refusal("twin --zone us-central1-a")
    assert (await world.json("status"))["backends"] == []
