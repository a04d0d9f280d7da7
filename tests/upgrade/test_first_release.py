"""Today's bot starts on what the first release left behind, two hours into a busy morning."""

import json
import re
from datetime import datetime, timedelta

import pytest
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from alerts.incidents.incident import Incident
from alerts.incidents.store import IncidentEntry
from core.columns import Base
from core.operations.tables import Operation
from core.units import now
from deploy.fleet import managed_backends
from deploy.server import Server
from handlers.startup import open_services
from tests.alerts.entries import DISK_FULL, cards, entry, incidents, notification, push
from tests.deploy.stories import addresses, all_free, hours_until, posted, shows, take_turn
from tests.upgrade.release import ANSWERS, MOMENT, restore, rows, tables_of
from tests.world import eventually
from tests.world.databases import empty_database

pytestmark = [
    pytest.mark.stateful,
    pytest.mark.timeout(240),
    # With thirty servers, schedules take a turn only when the story says so.
    pytest.mark.config(
        timing={"sweep": "1h"},
        money={"max_usd_per_hour": 25},
        alerts={"quiet": "50ms", "card_pause": "100ms", "probe_every": "1h"},
    ),
]
UNFINISHED = [row for row in rows("operations") if row["state"] == "running"]
STATES = {
    **dict.fromkeys(("stopped", "preempted", "run-stopped"), "stopped"),
    **dict.fromkeys(("failed", "tpu-failed"), "unhealthy"),
    **dict.fromkeys(("run-failed", "tpu-ended"), "failed"),
}
DEAREST_PER_MINUTE = 1.5 / 60
CHANGES = ("insert", "create", "delete", "start", "stop", "reset", "setMetadata", "services.patch")


@pytest.fixture
async def old(bare_world, tmp_path_factory):
    with empty_database(tmp_path_factory.mktemp("old")) as url:
        try:
            yield bare_world, url
        finally:
            await bare_world.stop_bot()


def read(world, work):
    return world.services.core.database.read(work)


def message(world, text, button):
    return next(m for m in world.slack.messages() if text in m.text and button in m.buttons)


async def backends(world):
    return {each["name"]: each for each in (await world.json("status"))["backends"]}


async def observed_until(world, **wanted):
    def states(session):
        return {backend.name: backend.state for backend in managed_backends(session)}

    async def look():
        await take_turn(world, "observer")
        return wanted.items() <= (await read(world, states)).items()

    await eventually(look)


@pytest.mark.slow
async def test_everything_opens_stays_managed_and_is_picked_up(old):
    world, url = old
    await restore(world, url)
    calls_before, messages_before = len(world.cloud.calls), len(world.slack.messages())
    await _opens_whole(world)
    await world.start_bot()
    await _unfinished_operations_have_ended(world)
    await _spend_is_unchanged(world)
    await _servers_are_picked_up(world)

    changes = [c for c in world.cloud.calls[calls_before:] if c.method.endswith(CHANGES)]
    assert [call.path for call in changes if not call.method.startswith("dns")] == []
    news = "\n".join(each.text for each in world.slack.messages()[messages_before:])
    assert not re.search(r"ending will be|stray|no requests|outside|lost its|preempted", news), news

    await _buttons_work(world)
    await _approvals_are_decided(world)
    await _incidents_go_on(world)
    await _nothing_is_pickled(world)


async def _opens_whole(world):
    def load_every_row(session):
        kinds = [mapper.class_ for mapper in Base.registry.mappers]
        return {k.__tablename__: len(session.scalars(select(k)).unique().all()) for k in kinds}

    async with open_services(world.settings()) as services:
        counts = await services.core.database.read(load_every_row)
    kept = ("backends", "operations", "approvals", "audit_events", "runs", "buttons", "postings")
    for table in (*kept, "incidents", "incident_entries", "meter_readings", "zone_records"):
        assert counts[table] == len(rows(table)) > 0, table


async def _unfinished_operations_have_ended(world):
    assert {row["kind"] for row in UNFINISHED} == {"deploy", "move", "teardown", "bench"}
    for row in UNFINISHED:
        words = f"The {row['kind']} of {row['backend_name']} was cut short by an upgrade"
        (edited,) = await eventually(lambda words=words: posted(world, words))
        assert len(edited.history) > 1 and "Cancel" not in edited.buttons
    await all_free(world)
    cut_short, finished = (await world.json("runs"))["runs"]
    assert (cut_short["state"], finished["state"]) == ("failed", "finished")
    assert ANSWERS["runs"]["runs"][1]["cells"][0].items() <= finished["cells"][0].items()
    objective = (await world.json("objective vm"))["objective"]
    assert objective == {"ttft_ms": 2000, "source": "benchmark", "run": finished["run"]}
    (update,) = await read(world, lambda s: s.query(Operation).filter_by(kind="update").all())
    assert update.change == "max-model-len 32768 → 8192"


async def _spend_is_unchanged(world):
    def by_backend(cost):
        return {each["name"]: each["usd"] for each in cost["backends"]}

    before, after = by_backend(ANSWERS["cost"]), by_backend(await world.json("cost"))
    minutes = (now() - datetime.fromisoformat(MOMENT)) / timedelta(minutes=1) + 0.5
    for name, usd in before.items():
        since = 0 if "deleted" in name or name == "tpu-ended" else minutes * DEAREST_PER_MINUTE
        assert usd <= after[name] <= usd + since, name


async def _servers_are_picked_up(world):
    world.clock.advance(minutes=3)
    await observed_until(world, booting="ready", unheard="ready", queued="queued")
    world.cloud.faults.tpu_held_in = None
    await observed_until(world, queued="ready")

    async def in_their_states():
        """`status` gives each server only a moment to answer, which a busy machine can miss."""
        seen = await backends(world)
        names = [was["name"] for was in ANSWERS["status"]["backends"]]
        return all(seen[name]["state"] == STATES.get(name, "ready") for name in names) and seen

    after = await eventually(in_their_states)
    for was in ANSWERS["status"]["backends"]:
        name, found = was["name"], after[was["name"]]
        same = ["model", "hardware", "provisioning", "location", "protected", "owner"]
        if name in ("unheard", "queued"):
            assert hours_until(found["lease_ends_at"]) == pytest.approx(3, abs=0.15), name
            assert found["usd_per_hour"] > 0.4
        else:
            same += ["lease_ends_at", *([] if name == "moving" else ["usd_per_hour"])]
        assert [found[field] for field in same] == [was[field] for field in same], name
    assert after["moving"]["usd_per_hour"] == after["vm"]["usd_per_hour"]
    assert {"booting", "unheard", "queued"} <= {name.split(".")[0] for name in addresses(world)}

    def on_the_bill(session):
        servers = session.scalars(select(Server).where(Server.usd_per_hour > 0))
        return {server.resource.name for server in servers}

    costs_nothing = ("tpu-ended", "run-stopped")
    billing = {each.name for each in world.cloud.resources() if each.backend not in costs_nothing}
    assert await read(world, on_the_bill) == billing
    for name in ("moving", "moved"):
        await eventually(lambda name=name: posted(world, f"It was left behind by {name}."))


async def _buttons_work(world):
    async def click(text, button):
        return await world.operator.clicks(message(world, text, button), button)

    warning = message(world, "ending will be stopped", "Extend 4 h")
    await click("ending will be stopped", "Extend 4 h")
    await shows(warning, "The lease of ending has changed")

    idle = message(world, "kept has had no requests", "Stop")
    await click("kept has had no requests", "Stop")
    await shows(idle, "kept was idle, and has stopped")

    preemption = message(world, "preempted was preempted", "Stop trying")
    await click("preempted was preempted", "Stop trying")
    await shows(preemption, "stays stopped")

    await world.answer(await click("Stopped run-stopped", "Start"), "run-stopped is ready")
    await world.answer(await click("prod is protected", "Yes, stop"), "from before an upgrade")
    assert "prod" in world.cloud.running()

    card = await world.answer(await click("Orphan VM: stray", "Tear down"), button="Approve")
    await world.on_call.clicks(card, "Approve")
    await shows(card, "Deleted stray")


async def _approvals_are_decided(world):
    async def approve(question):
        card = message(world, question, "Approve")
        return card, await world.on_call.clicks(card, "Approve")

    card, _ = await approve("Move stopped?")
    await shows(card, "stopped has moved")
    card, _ = await approve("Let dear pass the spending limit?")
    await shows(card, "dear is ready")
    card, _ = await approve("Delete doomed?")
    await shows(card, "Deleted doomed")

    card, _ = await approve("Delete tpu-prod?")
    await eventually(lambda: world.slack.modals)
    await world.on_call.submits("tpu-prod")
    await shows(card, "Deleted tpu-prod")

    _, clicked = await approve("Delete changed?")
    refusal = await world.answer(clicked, "changed has changed since this was asked")
    assert "To ask again: `/gemma teardown changed`" in refusal.text
    assert "changed" in world.cloud.running()


async def _incidents_go_on(world):
    async def states():
        return {each["name"]: (each["state"], each["count"]) for each in await incidents(world)}

    before = {
        one["name"]: (one["state"], one["count"]) for one in ANSWERS["incidents"]["incidents"]
    }
    assert before.items() <= (await states()).items()

    paged, ended = (next(c for c in cards(world) if f"{n}: " in c.text) for n in ("paged", "ended"))
    logs = await world.answer(await world.operator.clicks(ended, "Logs"), DISK_FULL)
    assert "biopsy" in json.dumps(rows("incident_entries") + rows("incidents"))
    assert "biopsy" not in logs.text
    await world.operator.clicks(paged, "Acknowledge")
    await shows(paged, "*Acknowledged* by")

    known = len(cards(world))
    await push(world, entry(DISK_FULL, "taken"), entry(DISK_FULL, "ended"), notification("closed"))
    assert (await states())["taken"] == ("acknowledged", 2)
    assert (await states())["checkout"] == ("resolved", 1)
    assert len(cards(world)) == known + 1

    # SQLite rebuilt these tables, and must have kept their constraints.
    write = world.services.core.database.write
    reopen = Incident.__table__.update().where(Incident.name == "ended").values(state="open")
    with pytest.raises(IntegrityError):
        await write(lambda session: session.execute(reopen))
    await write(lambda session: session.execute(Incident.__table__.delete()))
    assert await read(world, lambda session: session.scalar(select(IncidentEntry.key))) is None


async def _nothing_is_pickled(world):
    def workflow_data(session):
        tables = tables_of(session.connection())
        names = ("workflow_status", "workflow_input", "workflow_output", "operation_outputs")
        return [dict(r) for name in names for r in session.execute(select(tables[name])).mappings()]

    await all_free(world)
    assert {row["serialization"] for row in rows("operation_outputs")} == {"py_pickle"}
    stored = await read(world, workflow_data)
    assert {row.get("serialization") for row in stored} - {None} == {"portable_json"}
    data = [row[name] for row in stored for name in ("inputs", "output", "error") if row.get(name)]
    assert len([json.loads(each) for each in data]) > 20


async def test_servers_that_went_away_during_the_upgrade_leave_the_bill(old):
    world, url = old
    await restore(world, url, only=("vm",))
    await world.start_bot()
    await all_free(world)

    async def only_one_is_left():
        await take_turn(world, "observer")
        return list(await backends(world)) == ["vm"]

    await eventually(only_one_is_left)
    assert (await world.json("cost"))["usd_per_hour"] == pytest.approx(0.44, abs=0.01)
    await eventually(lambda: posted(world, "deleting has no server, and is gone"))
    await eventually(lambda: posted(world, "kept was deleted outside gemma-ops"))
