"""A team's week with every feature on at once, checked against the story's own accounts."""

import asyncio
import re
from collections import Counter
from datetime import timedelta

import pytest

from core.units import now
from deploy.google import labels
from sandbox.server import PROJECT
from sandbox.slack.workspace import BOT
from tests.alerts.entries import EVERYONE_ON_CALL, OUT_OF_MEMORY, entry_of, incidents, pings, push
from tests.deploy.stories import all_free, approved, posted, samples_taken, says, shows
from tests.world import eventually

SPOT, ON_DEMAND, TPU, SERVICE, DISK = 0.5, 1.0, 2.0, 0.9, 0.03
MONEY = {
    "max_usd_per_hour": 5,
    "monthly_budget": 1500,
    "idle": "6h",
    "stop_when_idle": True,
    "prices": {
        "g2-standard-4": {"spot": SPOT, "on-demand": ON_DEMAND},
        "v5litepod-1": {"on-demand": TPU},
        "nvidia-l4": {"on-demand": SERVICE},
        "disk-gb": {"on-demand": DISK / 150},
        "cloudrun-cpu": {"on-demand": 0},
        "cloudrun-gib": {"on-demand": 0},
    },
}
# The story and the product note each change some seconds apart. A minute of the TPU is $0.03.
CENTS = 0.06


class Accounts:
    def __init__(self):
        self.rates, self._spent, self._until = {}, Counter(), now()

    def bill(self, **usd_per_hour):
        self.spent()
        self.rates |= usd_per_hour

    def spent(self):
        moment = now()
        for name, rate in self.rates.items():
            self._spent[name] += rate * ((moment - self._until) / timedelta(hours=1))
        self._until = moment
        return dict(self._spent)


def it_is(world, day, hour, minute=0):
    world.clock.move_to(now().replace(day=day, hour=hour, minute=minute, second=0))


async def use_is_counted(world, name):
    """Requests are dated by the sample that finds them, and the next may have been read already."""

    async def is_sampled_again():
        sampled_at = (await world.services.fleet.find(name)).traffic.sampled_at
        return sampled_at and sampled_at > since

    for _ in range(2):
        since = now()
        await eventually(is_sampled_again)


async def four_backends_fill_the_hourly_limit(world, accounts):
    async def deploy(name, words, usd_per_hour):
        await says(world, f"deploy {words} --name {name}", f"{name} is ready")
        accounts.bill(**{name: usd_per_hour})

    await asyncio.gather(
        deploy("prod", "l4 --production", ON_DEMAND + DISK),
        deploy("dev", "l4 --lease 5h", SPOT + DISK),
        deploy("tpu", "v5e --on-demand --lease 12h", TPU),
        deploy("run", "cloudrun-l4", SERVICE),
    )
    card = await says(world, "deploy l4 --name extra --on-demand", "$5.49/h", button="Approve")
    await world.on_call.clicks(card, "Deny")
    await shows(card, "Denied")
    for name in ("run", "lab"):
        assert (await world.json(f"ask --on {name} hello"))["answer"]

    it_is(world, day=1, hour=9)
    world.cloud.scale_to_zero("run")
    accounts.bill(run=0)


async def a_spot_vm_is_preempted_measured_extended_and_forgotten(world, accounts):
    world.cloud.preempt("dev")
    await world.slack.wait_for_message("dev was preempted, and is back")
    await all_free(world)
    it_is(world, day=1, hour=10)
    bench = await world.json("bench dev --concurrency 1 --context 128 --requests 2")
    assert bench["cells"][0]["completed"] == 2
    await use_is_counted(world, "dev")

    it_is(world, day=1, hour=12, minute=52)
    warning = await world.slack.wait_for_message("dev will be stopped in", button="Extend 4 h")
    await world.operator.clicks(warning, "Extend 4 h")
    await shows(warning, "The lease of dev has changed")

    it_is(world, day=1, hour=16, minute=30)
    await world.slack.wait_for_message("Stopped dev: no requests for 6 h")
    accounts.bill(dev=DISK)
    for name in ("prod", "tpu"):
        await world.slack.wait_for_message(f"{name} has had no requests")
    assert world.cloud.running() == ["lab", "prod", "run", "tpu"]


async def a_tpu_is_kept_past_the_budget_while_its_move_waits(world, accounts):
    old = world.cloud.server("tpu").name
    world.cloud.faults.tpu_held_in = "WAITING_FOR_RESOURCES"
    move = await approved(world, "move tpu --wait 1d", "waiting for capacity")
    card = await says(world, "extend tpu --keep", "the budget is $1,500", button="Approve")
    await world.on_call.clicks(card, "Approve")
    await shows(card, "tpu is kept")

    it_is(world, day=1, hour=22)  # Past the lease that it had.
    await world.slack.wait_for_message("This month's budget will be passed")
    assert world.cloud.server("tpu").name == old
    world.cloud.faults.tpu_held_in = None
    await shows(move, "has moved")
    assert world.cloud.server("tpu").name != old


async def the_protected_backend_crashes_and_its_fix_asks_first(world, accounts):
    it_is(world, day=2, hour=3)
    world.cloud.crash("prod", stays_down=True)
    await push(world, entry_of(world, "prod", OUT_OF_MEMORY))
    card = await world.slack.wait_for_message("prod: ", where=lambda m: "Set" in str(m.buttons))
    await eventually(lambda: pings(card) >= EVERYONE_ON_CALL)
    await shows(card, "in a row failed")  # Until it is seen down, an update would roll.

    click = await world.operator.clicks(card, card.buttons[0])
    question = await world.answer(click, "prod is protected", button="Yes, update")
    await world.operator.clicks(question, "Yes, update")
    await shows(card, "Fixed with update")
    assert (await world.json("ask --on prod hello"))["answer"]


async def a_lease_ends_and_an_orphan_appears_while_the_bot_is_down(world, accounts):
    it_is(world, day=3, hour=9)
    await approved(world, "start dev --lease 2h", "dev is ready")  # The TPU has taken the budget.
    accounts.bill(dev=SPOT + DISK)
    await all_free(world)
    marks = {labels.INSTALLATION: world.services.core.installation, labels.DEPLOYMENT: "lost"}
    await world.stop_bot()
    world.cloud.create_vm(PROJECT, "stray", labels=marks)

    it_is(world, day=3, hour=12)
    await world.start_bot()
    await world.slack.wait_for_message("Stopped dev: its lease ended")
    accounts.bill(dev=DISK)
    await all_free(world)
    it_is(world, day=3, hour=13)
    report = await world.slack.wait_for_message("Orphan VM: stray")
    card = await world.answer(await world.operator.clicks(report, "Tear down"), button="Approve")
    await world.on_call.clicks(card, "Approve")
    await shows(card, "Deleted stray")


async def the_tpu_goes_only_once_someone_approves(world, accounts):
    it_is(world, day=4, hour=18)
    unanswered = await says(world, "teardown tpu", button="Approve")
    it_is(world, day=5, hour=9)
    await shows(unanswered, "Expired")
    assert "tpu" in world.cloud.running()
    await approved(world, "teardown tpu", "Deleted tpu")
    accounts.bill(tpu=0)


@pytest.mark.timeout(400)
@pytest.mark.slow
async def test_a_week(bare_world):
    world = bare_world
    world.clock.move_to_next(month=3, day=1, hour=8)
    world.cloud.create_vm(PROJECT, "lab")
    await eventually(lambda: world.cloud.resources()[0].engine == "serving")
    lab = world.environment["GEMMA_OPS_SERVER_URL"].format(
        ip=world.cloud.server("lab").address, port=8000
    )
    world.config["timing"] = {"scale": 0.05, "ack": "30s", "takeover": "6s"}
    world.configure(money=MONEY, backends={"lab": {"kind": "external", "url": f"{lab}/v1"}})
    await world.start_bot()
    accounts = Accounts()

    for chapter in (
        four_backends_fill_the_hourly_limit,
        a_spot_vm_is_preempted_measured_extended_and_forgotten,
        a_tpu_is_kept_past_the_budget_while_its_move_waits,
        the_protected_backend_crashes_and_its_fix_asks_first,
        a_lease_ends_and_an_orphan_appears_while_the_bot_is_down,
        the_tpu_goes_only_once_someone_approves,
    ):
        await chapter(world, accounts)
        await all_free(world)
    it_is(world, day=7, hour=18)
    await samples_taken(world, 4)

    # Nothing bills unseen.
    shown = {one["name"]: one["state"] for one in (await world.json("status"))["backends"]}
    assert sorted(r.backend or r.name for r in world.cloud.resources()) == sorted(shown)
    assert (sorted(shown), shown["dev"]) == (["dev", "lab", "prod", "run"], "stopped")
    assert world.cloud.running() == ["lab", "prod", "run"]
    assert world.cloud.wakes("run") == 0
    assert world.cloud.server("run").engine is None

    cost = await world.json("cost")
    by_backend = {share["name"]: share["usd"] for share in cost["backends"]}
    assert by_backend == pytest.approx(accounts.spent(), abs=CENTS)
    assert cost["usd"] == pytest.approx(sum(accounts.spent().values()), abs=3 * CENTS)
    assert cost["usd_per_hour"] == pytest.approx(sum(accounts.rates.values()) + SERVICE)

    # Nothing is left open, or said twice.
    assert [one for one in await incidents(world) if one["state"] != "resolved"] == []
    assert {one["state"] for one in (await world.json("operations"))["operations"]} == {"done"}
    assert len(posted(world, "This month's budget")) == 1

    # What still offers a button, or promises an ending, is true today.
    await world.services.core.outbox.flush()
    public = [m for m in world.slack.messages() if m.user == BOT and not m.ephemeral]
    promises = ("will be stopped", "will be deleted", "bills until", "⏳")
    timeless = {"Right", "Wrong", "Add a note", "What fixed it?"}
    live = [m for m in public if {*m.buttons} - timeless or any(w in m.text for w in promises)]
    assert sorted(re.search(r"\*(.*?)(\*| for \d)", m.text)[1] for m in live) == [
        "Resolved · prod: The GPU or TPU ran out of memory",
        "Stopped dev: its lease ended",
        "This month's budget will be passed",
        "prod has had no requests",
        "prod is ready with the new settings",
        "run is ready",
    ]
