import json

from sqlalchemy import select

from core.columns import Base
from tests.world import eventually

SECRET = "hf_" + "a1B2" * 9


async def everything_stored(world):
    def dump(session):
        tables = Base.metadata.sorted_tables
        # A Row's own repr cuts long values short.
        return [tuple(row) for table in tables for row in session.execute(select(table))]

    return str(await world.services.core.database.read(dump))


async def test_audit_has_every_row_about_a_backend_and_no_table_has_a_secret(world):
    await world.deploy("l4")
    [deploy] = (await world.json("operations l4"))["operations"]
    for line in ("stop L4", "stop", f"cancel {deploy['id']}", "cancel l4", "deploy l4"):
        await world.answer(await world.member.types(f"/gemma {line}"), "Only operators can")
    refusal = await world.answer(await world.member.types("/gemma logs"), "Only operators can")
    assert "can use the logs command, and you are not one." in refusal.text
    typed = await world.operator.types(f'/gemma teardown l4 --reason "leaked {SECRET}"')
    card = await world.answer(typed, button="Approve")
    await world.answer(await world.member.clicks(card, "Approve"), "Only on-call")
    await world.on_call.clicks(card, "Deny")
    await eventually(lambda: "Denied" in card.text)

    audit = await world.json("audit l4")
    assert audit == await world.json("audit")
    refused = [event["action"] for event in audit["events"] if event["outcome"] == "refused"]
    assert refused == ["approve", "logs", "deploy", "cancel", "cancel", "stop", "stop"]
    cut = await world.answer(await world.operator.types("/gemma audit l4 --limit 3"), "audit")
    assert f"{audit['total']} audit events about l4: the newest 3" in cut.text
    assert "--reason 'leaked [redacted]': awaiting approval" in cut.text
    assert SECRET not in await everything_stored(world) + json.dumps(audit)

    assert (await world.json("audit --since 0s"))["events"] == []
    for line in ("audit l44", "operations l44"):
        assert "Did you mean l4?" in (await world.json(line))["error"]["message"]
    assert "at most" in (await world.json(f"audit --limit {'9' * 20}"))["error"]["message"]
