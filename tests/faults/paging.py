"""A server that stays down until someone acts, and who is woken: in Slack, and by PagerDuty."""

import re
from collections import Counter

from sandbox.slack import ON_CALL_GROUP
from tests.alerts.entries import TOO_LONG, entry
from tests.faults.reading import cards_about
from tests.faults.record import Outage

# How the names begin of the backends whose pages are checked. The model's faults spare them,
# since even a question that is cut off is a server error, and rightly pages.
SCHEDULED, PROTECTED, DOOMED = WATCHED = ("hours", "prod", "down")
# A busy machine makes a server late in earnest, so a page for that proves nothing.
LATENESS = re.compile(
    r"did not answer within|said nothing for|\(hung\)|Slower than its objective|Overloaded"
)


def is_spared(request):
    return request.get("model", "").startswith(WATCHED)


def log_a_callers_mistake(world, name):
    server = next(each for each in world.cloud.resources() if each.backend == name)
    line = f"ERROR 05-04 03:10:20 [serving.py:235] {TOO_LONG}"
    labels = {**server.labels, "gemma-ops-watch": "yes"}
    world.cloud.write_log(entry(line, server.name, labels=labels))


async def life_with_an_outage(world, team, dice):
    name, pager = team.new_name(DOOMED), world.sandbox.pagerduty
    if await team.deploy("l4 --on-demand", name, dice):
        engine = world.cloud.server(name).engine
        if dice.random() < 0.5:
            world.cloud.crash(name, stays_down=True)
        else:
            world.cloud.crash(name, "freeze")
        team.record.outages.append(outage := Outage(name))
        await team.sees(lambda: _alerts_on(pager, name) and _has_woken_on_call(world.slack, name))
        for card in cards_about(world.slack, name)[: dice.randrange(2)]:
            await team.click(world.on_call, card, "Acknowledge", name, dice)
        while not (outage.is_mended or team.is_ending):
            await team.command(f"restart {name}", name, dice)
            outage.is_mended = world.cloud.server(name).engine not in (engine, None)
        await team.sees(lambda: not _ringing(pager, name))
    await team.tear_down(name, dice)


def harm_pages_once_until_it_clears(seen):
    pager, slack = seen.pager, seen.slack
    for outage in seen.record.outages:
        name = outage.backend
        if not _alerts_on(pager, name):
            yield f"{name} stayed down, and PagerDuty was not told"
        if not _has_woken_on_call(slack, name):
            yield f"{name} stayed down, and no message notified on-call"
        if outage.is_mended and _ringing(pager, name):
            yield f"{name} serves again, and PagerDuty still has {_ringing(pager, name)}"
    # Others may flap, and each time that they get worse is worth a page.
    for name in (*seen.record.failures, *(outage.backend for outage in seen.record.outages)):
        cards = cards_about(slack, name)
        openings = len(cards) + sum("Reopened" in r.text for card in cards for r in card.replies)
        for summary, times in Counter(each.summary for each in _alerts_on(pager, name)).items():
            if times > openings:
                yield f"{summary!r} rang {times} times, for {openings} incidents"
    unresolved = {each["name"]: each for each in seen.incidents if each["state"] != "resolved"}
    for name in {each["name"] for each in seen.incidents}:
        incident, ringing = unresolved.get(name), _ringing(pager, name)
        if len(ringing) > bool(incident):
            yield f"{name} has {'one' if incident else 'no'} open incident, and {ringing}"
        if incident and incident["severe"] and incident["state"] == "open" and not ringing:
            yield f"{name} has a severe incident, and PagerDuty has no open alert"


def nothing_else_pages(seen):
    """These backends get planned work and callers' mistakes, and no harm but a preemption."""
    names = {life.backend or "" for life in seen.witness.lives.values()}
    for name in sorted(each for each in names if each.startswith((SCHEDULED, PROTECTED))):
        cards = cards_about(seen.slack, name)
        is_late = any(LATENESS.search(text) for card in cards for text in card.history)
        has_paged = _alerts_on(seen.pager, name) or _has_woken_on_call(seen.slack, name)
        if has_paged and not (is_late or seen.record.was_preempted(name)):
            yield f"{name} came to no harm, and paged: {[card.history[0] for card in cards]}"


def _alerts_on(pager, name):
    return [alert for alert in pager.alerts if alert.summary.startswith(f"{name}: ")]


def _ringing(pager, name):
    return [alert for alert in _alerts_on(pager, name) if alert.state != "resolved"]


def _has_woken_on_call(slack, name):
    messages = (m for card in cards_about(slack, name) for m in (card, *card.replies))
    return any(ON_CALL_GROUP in message.notified for message in messages)
