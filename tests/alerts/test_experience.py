"""Runbooks, notes and verdicts, from one incident to the next."""

import asyncio
import json
from datetime import timedelta

import pytest

from alerts.incidents import store
from core.errors import Problem
from tests.alerts.entries import (
    DISK_FULL,
    OUT_OF_MEMORY,
    QUICK,
    analyses_asked,
    answer,
    cards,
    entry,
    entry_of,
    push,
)
from tests.world import eventually

pytestmark = QUICK
PINGS = "<!channel> @here"


async def diagnosis_of(world, line):
    await push(world, line)
    card = cards(world)[-1]
    replies = await eventually(lambda: [r for r in card.replies if "From the rules" in r.text])
    return card, replies[0]


async def fills_in(person, message, button, text):
    await person.clicks(message, button)
    await eventually(lambda: person.modal)
    return await person.submits(text)


async def test_with_no_model_a_thread_has_the_runbook_and_what_fixed_it_last_time(bare_world):
    world = bare_world
    world.clock.move_to_next(3, 10)
    world.configure(alerts={"runbooks": ["runbook.md"]})
    with pytest.raises(Problem, match=r"runbook\.md"):
        await world.start_bot()
    section = f"Prune the images, {PINGS}. {'Then look again. ' * 80}The end."
    (world.folder / "runbook.md").write_text(f"# Disk full\n{section}\n# Other\nNot this.")
    await world.start_bot()

    card, first = await diagnosis_of(world, entry(DISK_FULL))
    assert "Prune the images" in first.text
    assert not any(words in first.text for words in ("Last time", "The end", "Not this"))
    await world.answer(await world.member.clicks(first, "The whole section"), "The end.")

    await world.answer(await world.member.mentions("note: mine", thread=card), "Only operators")
    await world.answer(await world.operator.mentions("note: logs grew", thread=card), "Noted")
    await world.operator.clicks(card, "Resolve")
    resolved = await world.slack.wait_for_message("Resolved after", button="What fixed it?")
    await fills_in(world.operator, resolved, "What fixed it?", "x" * 1001)
    assert "1,000" in str(world.operator.modal.errors)
    await world.operator.submits(f"Emptied the cache {PINGS} with hf_{'a1B2' * 9}")
    noted = await world.slack.wait_for_message("Emptied the cache")
    assert noted.thread_ts == card.ts

    _, unlike = await diagnosis_of(world, entry("FrobError: no frob", "other"))
    assert "Last time" not in unlike.text
    _, second = await diagnosis_of(world, entry(DISK_FULL))
    assert "Last time, on 10 March:" in second.text
    order = [second.text.index(w) for w in ("Emptied", "logs grew", "1. ", "Prune", DISK_FULL)]
    assert order == sorted(order)
    assert "a1B2" not in second.text + noted.text
    people = {world.operator.id, world.on_call.id, world.second_on_call.id}
    assert first.pings | noted.pings | second.pings <= people

    # What the team wrote down outlasts the history.
    await world.services.core.database.write(lambda s: store.prune(s, timedelta(0)))
    on_demand = await world.json(f"diagnose {DISK_FULL}")
    assert on_demand["last_time"]["what"].startswith("Emptied the cache")
    assert on_demand["runbook"]["heading"] == "Disk full"


async def test_an_unknown_error_is_like_one_that_differs_only_in_its_numbers(world):
    world.clock.move_to_next(3, 10)
    await diagnosis_of(world, entry("FrobError: frob 17 is wedged"))
    (incident,) = (await world.json("incidents"))["incidents"]
    await world.json(f"resolve {incident['id']} Oiled the frob")

    _, other = await diagnosis_of(world, entry("KnobError: the knob fell off", "other"))
    _, same = await diagnosis_of(world, entry("FrobError: frob 4 is wedged", "third"))
    assert "Last time" not in other.text
    assert "Last time, on 10 March: Oiled the frob (on checkout)" in same.text


@pytest.mark.slow
async def test_the_models_command_fixes_it_and_is_the_first_button_next_time(bare_world):
    world = bare_world
    (world.folder / "runbook.md").write_text("## gpu_out_of_memory\nPause the night batch.")
    world.configure(alerts={"runbooks": ["runbook.md"]})
    await world.start_bot()
    await asyncio.gather(world.deploy("l4 --name a"), world.deploy("l4 --name b"))
    commands = ["update a --max-model-len 16k", "teardown a"]
    world.cloud.model.answer = answer(steps=["Shorten the context."], commands=commands)
    label = "Set max-model-len 32768 → 16384 and restart"

    world.cloud.crash("a", stays_down=True)
    await push(world, entry_of(world, "a", OUT_OF_MEMORY))
    analysis = await world.slack.wait_for_message("1. Shorten the context.", button=label)
    assert analysis.buttons == [label, "Right", "Wrong"]
    assert "longer than 16,384 tokens" in analysis.text
    await world.answer(await world.operator.clicks(analysis, "Wrong"), "Marked as wrong")
    (case,) = (await world.json("verdicts"))["cases"]
    assert (case["cause"], case["verdict"], case["fix"]) == ("gpu_out_of_memory", "wrong", None)
    await world.answer(await world.member.clicks(analysis, label), "Only operators can update")
    await world.operator.clicks(analysis, label)
    await world.slack.wait_for_message("Fixed with update", button="What fixed it?")

    world.cloud.crash("b", stays_down=True)
    await push(world, entry_of(world, "b", OUT_OF_MEMORY))
    second = await world.slack.wait_for_message("Last time", button=label)
    assert "update (max-model-len 32768 → 16384) (on a)" in second.text
    await eventually(lambda: "Settings of b" in str(analyses_asked(world)))
    told = analyses_asked(world)[-1]["messages"][-1]["content"]
    for fact in (OUT_OF_MEMORY, "Pause the night batch", "ago: deploy", "Fixed with update"):
        assert fact in told
    assert (second.buttons[0], "longer than 16,384 tokens" in second.text) == (label, True)
    await world.operator.clicks(second, label)
    await eventually(lambda: "Fixed with update" in cards(world)[1].text)


async def test_the_model_is_told_the_samples_before_the_fault(world):
    await world.deploy("l4")

    async def is_told():
        await world.json(f"diagnose --backend l4 {OUT_OF_MEMORY}")
        return "Samples 0 to 3 min before: " in str(analyses_asked(world)[-1])

    await eventually(is_told)


@pytest.mark.config(timing={"sweep": "300ms"})
async def test_the_model_advises_unasked_on_an_incident_that_logs_nothing(world):
    await asyncio.gather(world.deploy("l4 --name a --production"), world.deploy("l4 --name b"))
    world.cloud.model.answer = answer(steps=["Ask who stopped it."], commands=["start a"])
    world.cloud.power_off("a")

    analysis = await world.slack.wait_for_message("1. Ask who stopped it.", button="Start")
    assert "Observed: " in str(analyses_asked(world))
    await world.answer(await world.operator.clicks(analysis, "Right"), "Marked as right")


async def test_verdicts_export_as_cases_that_evaluate_scores(world):
    assert (await world.json("verdicts"))["cases"] == []
    _, right = await diagnosis_of(world, entry(DISK_FULL))
    await world.answer(await world.member.clicks(right, "Right"), "Only operators")
    await world.answer(await world.operator.clicks(right, "Wrong"), "Marked as wrong")
    await world.answer(await world.operator.clicks(right, "Right"), "Marked as right")

    typed = await world.operator.types("/gemma diagnose FrobError: no frob")
    wrong = await world.answer(typed, "From the rules", button="Wrong")
    asked = await world.answer(await world.operator.clicks(wrong, "Wrong"), "Marked as wrong")
    assert (await world.json("verdicts"))["cases"][1]["not_cause"] == "unknown"
    await fills_in(world.operator, asked, "Name the real cause", "disk ful")
    assert "disk_full" in str(world.operator.modal.errors)
    await world.answer(await world.operator.submits("Disk full"), "it was disk_full")

    await world.operator.types("/gemma verdicts")
    (file,) = await eventually(lambda: [f for m in world.slack.messages() for f in m.files])
    cases = [json.loads(line) for line in file.content.splitlines()]
    assert [(c["verdict"], c["cause"]) for c in cases] == [
        (v, "disk_full") for v in ("right", "wrong")
    ]
    (path := world.folder / file.name).write_bytes(file.content)
    scores = (await world.json(f"diagnose --evaluate {path}"))["rules"]
    assert (scores["right"], scores["missed"]) == (1, 1)


@pytest.mark.slow
async def test_doctor_warns_until_a_second_model_can_advise(world):
    async def advice():
        checks = (await world.json("doctor"))["checks"]
        return next(check for check in checks if check["name"] == "Advice")

    await world.deploy("l4")
    alone = await advice()
    assert (alone["outcome"], "Only l4" in alone["detail"]) == ("warning", True)
    assert "cloudrun-l4" in alone["fix"]
    await world.deploy(alone["command"].partition(" deploy ")[2])
    assert (await advice())["outcome"] == "ok"


@pytest.mark.slow
@pytest.mark.config(timing={"sweep": "300ms"})
async def test_an_incident_that_logs_nothing_is_like_one_with_its_symptom(bare_world):
    world = bare_world
    world.clock.move_to_next(3, 10)
    (world.folder / "runbook.md").write_text("## l4\nAsk the search team first.")
    world.configure(alerts={"runbooks": ["runbook.md"]})
    await world.start_bot()
    await world.deploy("l4 --production")

    async def stopped_in_the_console(words):
        world.cloud.power_off("l4")
        return await world.slack.wait_for_message(words, button="Add a note")

    first = await stopped_in_the_console("Ask the search team first.")
    await fills_in(world.operator, first, "Add a note", "start")
    await world.json("start l4 --yes")
    await world.slack.wait_for_message("Resolved after")

    second = await stopped_in_the_console("Last time, on 10 March: start")
    await world.operator.clicks(second, "Start")
    await eventually(lambda: second.buttons == ["Add a note"])
