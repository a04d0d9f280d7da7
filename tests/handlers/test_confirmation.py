import pytest
from sqlalchemy import select

from core.origin import Confirmation, ConfirmationNeeded, Grant, Origin
from core.outbox.tables import StoredButton
from tests.world import eventually


async def rewrite_yes_buttons(world, change):
    def rewrite(session):
        for button in session.scalars(select(StoredButton)):
            if isinstance(ticket := button.arguments.get("yes"), dict):
                button.arguments = {**button.arguments, "yes": change(ticket)}

    await world.services.core.database.write(rewrite)


async def kinds(world):
    listed = (await world.json("operations"))["operations"]
    return sorted(o["kind"] for o in listed if o["state"] != "running")


def test_a_yes_holds_only_for_the_state_that_it_showed():
    origin = Origin("U1", "slack", confirmation=Confirmation("server 1"))
    origin.require_confirmation("Restart it?", shown="server 1")
    with pytest.raises(ConfirmationNeeded) as asked:
        origin.require_confirmation("Restart it?", shown="server 2")
    assert "have changed" in asked.value.parts[0].text
    assert asked.value.shown == "server 2"


def test_an_approval_of_something_else_confirms_nothing():
    origin = Origin("U1", "slack", grant=Grant(("spend:l4",), "U2", "approval:1"))
    with pytest.raises(ConfirmationNeeded):
        origin.require_confirmation("Restart it?", shown="server 1")


@pytest.mark.config(money={"max_usd_per_hour": 1})
async def test_a_yes_lasts_through_the_approval_that_follows_it(world):
    await world.deploy("l4 --production")
    typed = await world.operator.types("/gemma resize l4 --size g2-standard-48")
    question = await world.answer(typed, button="Yes, resize")
    card = await world.answer(
        await world.operator.clicks(question, "Yes, resize"), button="Approve"
    )
    await world.on_call.clicks(card, "Approve")
    await eventually(lambda: world.on_call.modal or "approved by" in card.text)
    if world.on_call.modal:
        await world.on_call.submits("l4")
    await eventually(lambda: "approved by" in card.text and "operation" in card.text)
    assert (await world.json("operations"))["total"] == 2


@pytest.mark.slow
async def test_a_yes_that_is_late_old_or_used_runs_nothing_and_asks_afresh(world):
    await world.deploy("l4 --production")
    operator = world.operator
    question = await world.answer(await operator.types("/gemma restart l4"), button="Yes, restart")
    world.clock.advance(minutes=11)
    question = await world.answer(await operator.clicks(question, "Yes, restart"), "only 10 min")
    assert "is protected" in question.text
    await rewrite_yes_buttons(world, lambda ticket: True)
    question = await world.answer(await operator.clicks(question, "Yes, restart"), "an upgrade")
    assert "is protected" in question.text
    assert await kinds(world) == ["deploy"]

    await world.answer(await operator.clicks(question, "Yes, restart"), "has restarted")
    fresh = await world.answer(await operator.clicks(question, "Yes, restart"), "used already")

    await world.answer(await operator.types("/gemma stop l4 --yes"), "Stopped l4")
    anyway = await world.answer(await operator.clicks(fresh, "Yes, restart"), "have changed")
    assert await kinds(world) == ["deploy", "restart", "stop"]
    await operator.clicks(anyway, "Yes, restart")
    await eventually(lambda: world.cloud.running() == ["l4"])
