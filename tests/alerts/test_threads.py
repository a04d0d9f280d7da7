"""An incident's card and thread, from the first alert until it is pruned."""

import asyncio
import re
from dataclasses import replace
from datetime import datetime, timedelta

import pytest
from sqlalchemy import select

from alerts.incidents.incident import Incident
from alerts.incidents.store import IncidentEntry
from alerts.intake.parsing import parse
from alerts.intake.synthetic import synthetic_entry, synthetic_progress
from core.columns import Base
from sandbox.slack import OPERATOR
from sandbox.slack.workspace import BOT
from tests.alerts.entries import (
    DISK_FULL,
    EVERYONE_ON_CALL,
    OUT_OF_MEMORY,
    OVERLOADED,
    QUICK,
    TOO_LONG,
    TRACEBACK,
    analyses_asked,
    answer,
    cards,
    entry,
    entry_of,
    incidents,
    notification,
    pings,
    push,
    thread_text,
    turns_of,
)
from tests.deploy.stories import all_free
from tests.world import eventually
from tests.world.function import push_body

pytestmark = QUICK


def reminders(card):
    return [reply for reply in card.replies if "Nobody has acknowledged" in reply.text]


async def reminders_counted(world, name):
    query = select(Incident.reminders).where(Incident.name == name)
    return await world.services.core.database.read(lambda session: session.scalars(query).one())


async def test_a_new_cause_in_one_outage_is_a_reply_but_a_consequence_is_not(world):
    await asyncio.gather(*(push(world, entry(line)) for line in TRACEBACK))
    await push(world, entry(OVERLOADED), entry(DISK_FULL), entry(DISK_FULL))

    await world.slack.wait_for_message("New cause: The disk is full")
    card = await world.slack.wait_for_message("8 entries")
    assert cards(world) == [card]
    assert "checkout: The disk is full" in card.text
    assert "Cause: The GPU or TPU ran out of memory" in thread_text(card)
    assert "overloaded" not in thread_text(card)
    assert "console.cloud.google.com/logs/query" in card.text


@pytest.mark.config(alerts={"remind_after": "300ms"})
async def test_on_call_is_mentioned_again_until_someone_acknowledges(world):
    await push(world, entry(TOO_LONG, "mild"), entry(OUT_OF_MEMORY, "taken"))
    mild, taken = cards(world)
    assert taken.pings == EVERYONE_ON_CALL

    await world.answer(await world.member.clicks(taken, "Acknowledge"), "Only operators")
    await world.operator.clicks(taken, "Acknowledge")
    await world.slack.wait_for_message(f"*Acknowledged* by <@{OPERATOR}>")
    reminders_so_far = await reminders_counted(world, "taken")

    await push(world, entry(OUT_OF_MEMORY, "ignored"))
    ignored = cards(world)[2]
    await eventually(lambda: len(reminders(ignored)) == 3)
    assert [each.pings for each in reminders(ignored)] == [EVERYONE_ON_CALL] * 3
    assert await reminders_counted(world, "taken") == reminders_so_far
    assert not pings(mild)

    await world.operator.clicks(reminders(ignored)[-1], "Acknowledge")
    await eventually(lambda: all("Acknowledge" not in r.buttons for r in ignored.replies))


@pytest.mark.config(alerts={"remind_after": "100ms"})
async def test_the_end_of_a_silence_mentions_on_call_in_a_new_reply(world):
    await push(world, entry(OUT_OF_MEMORY))
    (card,) = cards(world)
    await eventually(lambda: len(reminders(card)) == 3)
    (incident,) = await incidents(world)
    await world.json(f"silence {incident['id']} --duration 1s")
    await eventually(lambda: len(reminders(card)) == 4)
    assert reminders(card)[-1].pings == EVERYONE_ON_CALL


async def test_first_and_last_seen_follow_the_log_whatever_the_order_of_delivery(world):
    first, middle, last = (entry(OUT_OF_MEMORY, seconds_ago=ago) for ago in (900, 600, 300))
    await push(world, middle, last, first)

    card = await world.slack.wait_for_message("3 entries")
    stamps = (int(datetime.fromisoformat(e["timestamp"]).timestamp()) for e in (first, last))
    assert re.search(r"first <!date\^{}\^.* last <!date\^{}\^".format(*stamps), card.text)


async def test_a_silence_outlasts_its_incident_and_a_straggler_opens_no_new_one(world):
    straggler, later_straggler = entry(TRACEBACK[0]), entry(TRACEBACK[1])
    await push(world, entry(OUT_OF_MEMORY))
    (card,) = cards(world)
    await world.operator.clicks(card, "Silence")
    await world.slack.wait_for_message("*Silenced* by")
    await world.operator.clicks(card, "Resolve")
    await world.slack.wait_for_message("Resolved · checkout")

    await push(world, straggler)
    assert [(i["state"], i["count"]) for i in await incidents(world)] == [("resolved", 2)]

    await push(world, entry(OUT_OF_MEMORY), later_straggler)
    listed = [(i["state"], i["count"]) for i in await incidents(world)]
    assert listed == [("silenced", 1), ("resolved", 3)]
    assert not pings(cards(world)[1])
    actions = {event["action"] for event in (await world.json("audit"))["events"]}
    assert actions == {"silence", "resolve"}


async def test_a_card_is_posted_once_when_slack_is_back(world):
    world.slack.faults.add("*", "html_500")
    await push(world, entry(OUT_OF_MEMORY))
    assert not cards(world)

    world.slack.faults.clear()
    cause = await world.slack.wait_for_message("Cause: ")
    assert [card.ts for card in cards(world)] == [cause.thread_ts]


async def test_monitoring_opens_and_closes_an_incident_in_either_order(world):
    await push(world, notification("open", severity="Critical"), notification("open"))
    (card,) = cards(world)
    assert "checkout: Checkout is slow" in card.text
    assert "above the threshold" in card.text
    assert card.pings == EVERYONE_ON_CALL

    await push(world, notification("closed"))
    await world.slack.wait_for_message("Cloud Monitoring closed its alert")
    await push(world, notification("closed", "0.late"), notification("open", "0.late"))
    assert [(i["state"], i["count"]) for i in await incidents(world)] == [("resolved", 1)]


async def test_the_cause_is_found_in_lines_that_the_sink_did_not_send(world):
    project = world.settings().env.google_cloud_project
    for service in ("readable", "unreadable"):
        world.cloud.write_log(entry(DISK_FULL, service, 1, logName=f"projects/{project}/logs/x"))
    await push(world, entry(TRACEBACK[-1], "readable"))
    world.cloud.faults.denied.add("logging.*")
    await push(world, entry(OUT_OF_MEMORY, "unreadable"))

    causes = {incident["name"]: incident["cause"] for incident in await incidents(world)}
    assert causes == {"readable": "disk_full", "unreadable": "gpu_out_of_memory"}
    click = await world.operator.clicks(cards(world)[1], "Logs")
    assert OUT_OF_MEMORY in (await world.answer(click, "Only the entries that raised")).text


async def test_a_cause_that_takes_two_lines_is_found_though_they_come_far_apart(world):
    await push(world, entry("INFO Loading safetensors checkpoint shards: 50% Completed"))
    await world.slack.wait_for_message("No known cause")
    await push(world, entry("Startup probe failed: connection refused"))
    await world.slack.wait_for_message("Cause: The server was still starting")


async def test_secrets_and_pings_in_a_log_reach_no_table_model_or_message(world):
    await world.deploy("l4")
    token = "hf_" + "aB3d" * 9
    world.cloud.model.answer = answer(summary=f"The token is {token}.")
    line = f"{TOO_LONG} token={token} for pat@example.com <!channel> <@U00000MEMB>"
    await push(world, entry(f"{line} &lt;!here> @here", "<!here>"))
    await world.slack.wait_for_message("The model's analysis")
    (card,) = cards(world)
    await world.answer(await world.operator.clicks(card, "Logs"), "The last 1 line")
    await world.answer(await world.operator.types(f"/gemma diagnose {line}"), "model's analysis")
    world.cloud.model.answer = f"It was {token}."
    await world.answer(await world.member.mentions("which token?", thread=card), "TTFT")

    def everything(session):
        tables = Base.metadata.sorted_tables
        # A Row's own repr cuts long values short.
        return [tuple(row) for table in tables for row in session.execute(select(table))]

    stored = await world.services.core.database.read(everything)
    ways_out = repr(
        [stored, world.cloud.model.requests, [m.history for m in world.slack.messages()]]
    )
    assert "maximum context length" in repr(world.cloud.model.requests)
    assert token not in ways_out
    assert "pat@example.com" not in ways_out
    assert pings(card) == {BOT}  # By the question.


async def test_callers_words_reach_no_table_model_or_message_by_any_route(world):
    await world.deploy("l4")
    project, words = world.settings().env.google_cloud_project, "prompt=my biopsy result"
    world.cloud.model.answer = answer()
    unsent = entry(f"ERROR bad request {words}", "api", 1, logName=f"projects/{project}/logs/x")
    world.cloud.write_log(unsent)
    monitoring = notification("open", summary=f"Matched {words}", policy_name=f"Seen {words}")
    await push(world, entry(f"{DISK_FULL} {words}", "api"), monitoring)
    await eventually(lambda: len(analyses_asked(world)) == 2)
    await world.answer(await world.operator.clicks(cards(world)[0], "Logs"), "bad request")
    outputs = [
        await world.json(line)
        for line in (f"diagnose '{DISK_FULL} {words}'", "logs --filter textPayload:request")
    ]

    def everything(session):
        tables = Incident.__table__, IncidentEntry.__table__
        # A Row's own repr cuts long values short.
        return [tuple(row) for table in tables for row in session.execute(select(table))]

    stored = await world.services.core.database.read(everything)
    messages = [message.history for message in world.slack.messages()]
    for way_out in (stored, outputs, world.cloud.model.requests, messages):
        assert "bad request" in repr(way_out)
        assert "biopsy" not in repr(way_out)


@pytest.mark.slow
async def test_the_list_counts_what_it_leaves_out_and_knows_ids_and_mistyped_names(world):
    await push(world, *(entry(TOO_LONG, name) for name in ("thumbs", "Mailer", "b", "c", "over")))
    over = (await incidents(world))[0]["id"]
    await world.json(f"resolve {over}")

    cut = await world.answer(await world.member.types("/gemma incidents --limit 2"), "Showing 2")
    assert "4 open incidents" in cut.text
    (mailer,) = (await world.json("incidents mailer"))["incidents"]
    one = await world.answer(await world.member.types(f"/gemma incidents {mailer['id']}"), "Mailer")
    assert f"Incident {mailer['id']} is open" in one.text
    await world.answer(
        await world.member.types("/gemma incidents over"), "No open incidents on over"
    )
    for typed, nearest in {"thumb": "thumbs", mailer["id"][:-1]: mailer["id"]}.items():
        error = (await world.json(f"incidents {typed}"))["error"]["message"]
        assert error == f"There is no backend, service or incident {typed}. Did you mean {nearest}?"


async def test_a_service_that_never_calms_keeps_its_first_and_newest_entries_only(world):
    pipeline = world.services.incidents
    first = parse(push_body(entry(TOO_LONG, seconds_ago=3600)), pipeline.catalogue())
    storm = [replace(first, key=str(n), at=first.at + timedelta(seconds=n)) for n in range(3000)]
    await asyncio.gather(*map(pipeline.handle, [*storm, storm[0]]))
    await pipeline.handle(storm[-1])

    assert [incident["count"] for incident in await incidents(world)] == [3000]
    kept = await world.services.core.database.read(
        lambda s: set(s.scalars(select(IncidentEntry.key)))
    )
    assert set(map(int, kept)) == {*range(300), *range(1000, 3000)}


async def test_a_test_alert_mentions_nobody_and_resolves_itself(world):
    async def progress():
        return await world.services.core.database.read(lambda s: synthetic_progress(s, "first"))

    async def is_all_posted():
        found = await progress()
        return found.card_posted and found.diagnosis_posted

    assert await progress() is None
    await push(world, synthetic_entry("demo", "first"))

    card = await world.slack.wait_for_message("Resolved · Test alert")
    await world.slack.wait_for_message("Resolved after")
    await eventually(is_all_posted)
    assert not pings(card)


@pytest.mark.config(timing={"keep_history": "300ms"}, alerts={"calm": "500ms"})
async def test_a_mild_incident_ends_by_itself_and_only_resolved_ones_are_pruned(world):
    await push(world, entry(TOO_LONG, "mild"), entry(OUT_OF_MEMORY, "severe"))

    async def only_the_severe_one_is_left():
        return [incident["name"] for incident in await incidents(world)] == ["severe"]

    await eventually(only_the_severe_one_is_left)
    await world.slack.wait_for_message("No alerts for")
    texts = await world.services.core.database.read(
        lambda s: list(s.scalars(select(IncidentEntry.text)))
    )
    assert texts == [OUT_OF_MEMORY]


@pytest.mark.slow
async def test_the_card_says_what_changed_last_and_has_buttons_for_commands(world):
    await world.deploy("l4")
    await world.answer(await world.operator.types("/gemma update l4 --max-num-seqs 4"), "is ready")
    await all_free(world)
    world.cloud.crash("l4", stays_down=True)
    await push(world, entry_of(world, "l4", OUT_OF_MEMORY))

    card = await world.slack.wait_for_message("Last change: update (max-num-seqs")
    assert f"→ 4) by <@{OPERATOR}>" in card.text
    await turns_of(world, "incident-recovery")
    assert (await incidents(world))[0]["state"] == "open"
    await world.answer(await world.operator.clicks(card, "Check"), "l4 fails")
    await world.answer(await world.operator.clicks(card, "Logs"), "CUDA out of memory")

    await world.operator.clicks(card, "Restart")
    await world.slack.wait_for_message(f"Fixed with restart by <@{OPERATOR}>")
