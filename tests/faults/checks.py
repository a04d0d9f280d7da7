"""The promises, checked from outside. Each check yields its violations."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from deploy.gateway.tables import SERVICE
from sandbox.slack import ON_CALL, OPS, SECOND_ON_CALL
from tests.faults import hostile
from tests.faults.callers import planned_changes_drop_no_request
from tests.faults.hours import schedules_keep_their_hours
from tests.faults.paging import harm_pages_once_until_it_clears, nothing_else_pages
from tests.faults.reading import (
    STORM,
    bot_messages,
    incident_of,
    is_down,
    is_working,
    operation_messages,
    operation_of,
    outage_reports,
)
from tests.faults.record import Record
from tests.faults.witness import Witness
from tests.faults.workload import BRIEF_LEASE_SECONDS

NOT_YET = "Not confirmed yet"
ANSWER_ENDS = ("TTFT", "The answer is empty", "⚠️", "❌")
# How long a command can wait for a database that is down, or a reply for a Slack that stalls.
IN_FLIGHT_SECONDS = 25


@dataclass
class Evidence:
    slack: Any
    cloud: Any
    pager: Any
    project: str
    record: Record
    witness: Witness
    killed_at: dict[str, float]
    prompts: list[Any]
    logs: str
    last_answers: dict[str, tuple[int, dict]]
    # The CLI's JSON.
    backends: list[dict]
    gateway: dict | None
    operations: list[dict]
    incidents: list[dict]
    events: list[dict]

    def is_soon_after(self, deed, at):
        return at >= deed.at and self.witness.seconds_between(deed.at, at) <= IN_FLIGHT_SECONDS

    def was_cut_off(self, deed):
        return self.is_soon_after(deed, self.killed_at.get(deed.bot_url, 0))

    def is_audited(self, click):
        """A row counts however late it is, if no later click could have made it."""
        who = (click.exchange.user, click.action)
        is_repeated = any(
            (other.exchange.user, other.action, other.subject) == (*who, click.subject)
            for other in self.record.clicks
            if other.at > click.at
        )
        for event in self.events:
            at = datetime.fromisoformat(event["at"]).timestamp()
            if (event["actor"], event["action"]) != who or at < click.at:
                continue
            if event["target"] == click.subject and not is_repeated:
                return True
            if event["target"] in (click.subject, None) and self.is_soon_after(click, at):
                return True
        return False

    def replies(self, deed):
        """A reply that Slack refuses goes to direct messages, where only its time ties it back."""
        direct = bot_messages(self.slack, self.slack.workspace.bot_dm(deed.exchange.user).id)
        near = [m for m in direct if self.is_soon_after(deed, float(m.ts))]
        return [*deed.exchange.responses, *near]


def nothing_acknowledged_is_lost(seen):
    for deed in seen.record.commands:
        shown, replies = operation_messages(seen.slack, deed), seen.replies(deed)
        if deed.exchange.error or shown or any(NOT_YET not in m.text for m in replies):
            continue
        if not (replies and seen.was_cut_off(deed)):
            yield f"{deed.action} {deed.subject} was acknowledged, and got no outcome: {replies}"
    for deed in seen.record.clicks:
        is_told = any(NOT_YET not in m.text or seen.was_cut_off(deed) for m in seen.replies(deed))
        has_form = deed.exchange.trigger_used
        if not (deed.exchange.error or is_told or has_form or seen.is_audited(deed)):
            yield f"A click on {deed.action} {deed.subject} was acknowledged, and left no trace"
    posted = {operation_of(message) for message in bot_messages(seen.slack)}
    for event in seen.events:
        identity = event["arguments"].get("operation")
        is_asked = identity and event["door"] == "slack" and event["action"] != "cancel"
        if is_asked and identity not in posted:
            yield f"{event['action']} {event['target']} ended with no message"
    yield from (
        f"{each['kind']} {each['backend']} never ended: {each['progress']}"
        for each in seen.operations
        if each["state"] == "running"
    )


def nothing_is_doubled_or_orphaned(seen):
    yield from (
        f"{name} had two resources, and no move to explain it" for name in seen.witness.doubled
    )
    known = {backend["name"]: backend for backend in seen.backends}
    existing = {each.backend: each for each in seen.cloud.resources() if each.name != SERVICE}
    if not (seen.gateway and seen.gateway["usd_per_hour"] and seen.cloud.gateway_url()):
        yield f"status shows the gateway as {seen.gateway}, and it is at {seen.cloud.gateway_url()}"
    for name in existing.keys() - known.keys():
        yield f"{existing[name].name} exists, and status does not know it"
    for name in known.keys() - existing.keys():
        # A move deletes a preempted TPU first. If it is then cancelled, the backend has no server.
        says_so = known[name]["state"] == "failed" and not known[name]["servers"]
        if not (says_so and seen.record.was_preempted(name)):
            yield f"status shows {name} as {known[name]['state']}, and the cloud has nothing"
    for name in known.keys() & existing.keys():
        shown = {(server["name"], server["location"]) for server in known[name]["servers"]}
        found = {(each.name, each.zone) for each in seen.cloud.resources() if each.backend == name}
        if shown != found:
            yield f"status shows {name} on {sorted(shown)}, and it is on {sorted(found)}"
    kept = bot_messages(seen.slack)
    keys = Counter(m.metadata["event_payload"]["key"] for m in kept if m.metadata)
    yield from (f"The message {key} was posted {n} times" for key, n in keys.items() if n > 1)
    files = Counter((m.thread_ts, file.name) for m in kept for file in m.files)
    yield from (f"{name} was uploaded {n} times" for (_, name), n in files.items() if n > 1)
    for deed in seen.record.commands:
        if len(shown := operation_messages(seen.slack, deed)) > 1:
            yield f"{deed.action} {deed.subject} has several messages: {shown}"
    for deed in seen.record.questions:
        if sum(deed.subject in turns[-1]["content"] for turns in seen.prompts) > 1:
            yield f"{deed.subject} was put to the model more than once"


def every_backend_has_its_replicas_in_traffic(seen):
    records = seen.cloud.dns.records(seen.project)
    for backend in (each for each in seen.backends if each["name"] in seen.record.replicas):
        name, wanted = backend["name"], backend["replicas"]
        servers = [each for each in seen.cloud.resources() if each.backend == name]
        if wanted not in seen.record.replicas[name]:
            yield f"{name} wants {wanted} replicas, which nobody asked for"
        if len(servers) != wanted and backend["state"] in ("ready", "degraded"):
            yield f"{name} has {len(servers)} servers, and should have {wanted}"
        lines = [line.split() for line in records.get(f"_http._tcp.{name}.gemma.internal.", [])]
        routed = {records[target][0] for _, weight, _, target in lines if int(weight)}
        up = {seen.cloud.server(s.name).address for s in servers if s.engine == "serving"}
        if up and routed != up:
            yield f"{name} serves at {sorted(up)}, and DNS leads to {sorted(routed)}"


def every_rollout_ends_on_one_version(seen):
    yield from seen.record.unsettled
    for backend in (each for each in seen.backends if each["state"] == "ready"):
        name = backend["name"]
        engines = (seen.cloud.server(server["name"]).engine for server in backend["servers"])
        if len(running := {" ".join(engine.words) for engine in engines if engine}) > 1:
            yield f"{name} runs several versions: {sorted(running)}"


def nothing_is_deleted_without_approval(seen):
    witness, record = seen.witness, seen.record
    said = "\n".join(text for message in bot_messages(seen.slack) for text in message.history)
    for resource, life in witness.lives.items():
        if (
            life.gone_by
            and _has_served(life, said)
            and not _may_be_gone(resource, witness.lives, record)
        ):
            yield f"{resource} served, and was deleted without approval"
    for event in seen.events:
        if event["outcome"] == "approved" and event["actor"] not in (ON_CALL, SECOND_ON_CALL):
            yield f"{event['actor']}, who is not on call, approved for {event['target']}"
    yield from (f"{name} was called deleted while it existed" for name in witness.called_deleted)


def _has_served(life, said):
    return life.made_by.has_arrived if life.made_by else f"{life.backend} is ready" in said


def _may_be_gone(resource, lives, record):
    life = lives[resource]
    name = life.backend
    is_torn_down = record.approved_at.get(name, float("inf")) <= life.gone_by
    # Google has a preempted TPU's chips already, so its move need not wait for the new one.
    has_ended = name.startswith("tpu") and any(p.resource == resource for p in record.preemptions)
    is_replaced = any(
        resource in move.replaces
        and move.approved_at <= life.gone_by
        and (move.has_arrived or has_ended)
        for move in record.moves
    )
    # Replicas are replaced unasked, as their deploy announced, but the last never goes that way.
    if name in record.replicas:
        others = (other for other in lives.values() if other.backend == name and other is not life)
        return is_torn_down or any((o.gone_by or math.inf) > life.gone_by for o in others)
    has_lived = life.gone_by - life.began_after >= BRIEF_LEASE_SECONDS - 2
    is_leased_tpu = name.startswith("tpu") and name in record.brief_leases and has_lived
    return is_torn_down or is_replaced or is_leased_tpu


def nothing_bills_forgotten(seen):
    billing = seen.cloud.running()
    for backend in (backend for backend in seen.backends if backend["name"] in billing):
        name, ends_at = backend["name"], backend["lease_ends_at"]
        if backend["state"] == "stopped" or not backend["usd_per_hour"]:
            yield f"{name} bills, and status says {backend['state']}, {backend['usd_per_hour']}/h"
        if ends_at is None and not (backend["scales_to_zero"] or backend["protected"]):
            yield f"{name} bills with no lease"
        if ends_at and datetime.fromisoformat(ends_at) < datetime.now(UTC):
            yield f"{name} bills after the end of its lease"
        elif name in seen.record.brief_leases:
            yield f"{name} has outlived its brief lease"


def one_incident_has_one_thread(seen):
    cards = [message for message in bot_messages(seen.slack, OPS) if incident_of(message)]
    counts = Counter(map(incident_of, cards))
    for incident in seen.incidents:
        if counts[incident["id"]] != 1:
            yield f"The incident on {incident['name']} has {counts[incident['id']]} cards"
    still_open = Counter(each["name"] for each in seen.incidents if each["state"] != "resolved")
    yield from (f"{name} has {n} open incidents" for name, n in still_open.items() if n > 1)
    storms = [card for card in cards if STORM in card.text]
    without_a_card = 0
    for service, (_, entries) in seen.record.failures.items():
        own = [card for card in cards if f"{service}: " in card.text and card not in storms]
        if len(own) > 1 or _entries_on(own) > entries:
            yield f"{service} logged {entries} entries, and has these cards: {own}"
        without_a_card += entries - _entries_on(own)
    if without_a_card != _entries_on(storms):
        yield f"{without_a_card} entries are on no card of their own, and storms have: {storms}"


def every_incident_has_a_subject_of_the_run(seen):
    """A line of a backend's own server must not pass for that of some other service."""
    backends = {life.backend for life in seen.witness.lives.values()}
    subjects = {*seen.record.failures, *backends, "The gateway", STORM.removesuffix(": ")}
    for incident in seen.incidents:
        for name in {incident["name"]} - subjects:
            yield f"{name} has an incident, and is neither a backend nor a service that failed"
        for name in set(incident["services"]) - seen.record.failures.keys():
            yield f"{name} is in a storm, and is not a service that failed"


def _entries_on(cards):
    found = (re.search(r"([\d,]+) entr(y|ies) ·", card.text) for card in cards)
    return sum(int(each[1].replace(",", "")) for each in found)


def advice_survives_the_model(seen):
    # A storm has no one log to diagnose, and a degraded backend may have logged nothing.
    degraded = {each["id"] for each in seen.incidents if each["condition"] == "degraded"}
    for card in filter(incident_of, bot_messages(seen.slack, OPS)):
        if STORM in card.text or incident_of(card) in degraded:
            continue
        thread = "\n".join(reply.text for reply in card.replies)
        causes = [c for name, (c, _) in seen.record.failures.items() if f"{name}: " in card.text]
        expected = f"From the rules: `{causes[0]}`" if causes else "From the rules: "
        if expected not in thread:
            yield f"The thread of {card.fallback!r} lacks {expected!r}"
        if hostile.INVENTED in thread or "<unused" in thread:
            yield f"The thread of {card.fallback!r} shows what the model made up"


def numbers_are_labelled(seen):
    for deed in seen.record.commands:
        for message in operation_messages(seen.slack, deed):
            has_figures = any(block["type"] == "table" for block in message.blocks)
            if has_figures and "simulated" not in message.text.lower():
                yield f"A simulated benchmark is not labelled: {message}"


def nothing_is_left_unfinished(seen):
    for message in bot_messages(seen.slack):
        if is_working(message) or message.streaming:
            yield f"Left {'streaming' if message.streaming else 'working'}: {message!r:.200}"
        if is_down(message):
            yield f"Left down: {message!r:.200}"
    for taken in seen.record.preemptions:
        # An operation that meets the loss deals with it, and tells its own outcome.
        is_met = any(
            (event["target"], "operation" in event["arguments"]) == (taken.backend, True)
            and datetime.fromisoformat(event["at"]).timestamp() >= taken.at
            for event in seen.events
        )
        if not (is_met or outage_reports(seen.slack, taken.backend, taken.at)):
            yield f"{taken.backend} was preempted, and nobody was told"
    for deed in seen.record.questions:
        shown = [*bot_messages(seen.slack, deed.exchange.channel), *seen.replies(deed)]
        has_ended = any(m.ephemeral or any(end in m.text for end in ANSWER_ENDS) for m in shown)
        # A question changes nothing, so it is not stored before its ack.
        is_forgotten = not shown and seen.was_cut_off(deed)
        if not (deed.exchange.error or has_ended or is_forgotten):
            yield f"The answer to {deed.action} {deed.subject} has no end: {shown!r:.300}"


def text_stays_text(seen):
    forbidden = {"channel", "here", "everyone", hostile.BYSTANDER}
    for message in bot_messages(seen.slack):
        if pinged := message.pings & forbidden:
            yield f"{sorted(pinged)} pinged by {message!r:.200}"
    ways_out = {
        "Slack": [call.arguments for call in seen.slack.calls],
        "an ack": [exchange.ack for exchange in seen.slack.exchanges.values()],
        "PagerDuty": list(seen.pager.events),
        "a model": seen.prompts,
        "the CLI": [seen.backends, seen.operations, seen.incidents, seen.events],
        "the product's log": seen.logs,
    }
    for way, content in ways_out.items():
        if hostile.SECRET in json.dumps(content, default=str):
            yield f"The secret reached {way}"


CHECKS = (
    nothing_acknowledged_is_lost,
    nothing_is_doubled_or_orphaned,
    every_backend_has_its_replicas_in_traffic,
    every_rollout_ends_on_one_version,
    nothing_is_deleted_without_approval,
    nothing_bills_forgotten,
    schedules_keep_their_hours,
    one_incident_has_one_thread,
    every_incident_has_a_subject_of_the_run,
    advice_survives_the_model,
    numbers_are_labelled,
    nothing_is_left_unfinished,
    text_stays_text,
    harm_pages_once_until_it_clears,
    nothing_else_pages,
    planned_changes_drop_no_request,
)
