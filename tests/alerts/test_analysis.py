"""Which model is asked, what it is told, and what is kept of its answer."""

import asyncio

import pytest

from alerts.advice.analysis import checked
from alerts.advice.analysts import may_see_logs
from alerts.advice.prompt import Case, evidence_text
from alerts.cards.wording import Analysis
from core.settings import Settings
from deploy.backend import Backend
from deploy.platforms.external import spec_of
from diagnosis import Catalogue
from tests.alerts.entries import (
    DISK_FULL,
    OUT_OF_MEMORY,
    QUICK,
    TOO_LONG,
    TRACEBACK,
    analyses_asked,
    answer,
    cards,
    entry,
    entry_of,
    push,
    questions_asked,
    thread_text,
    turns_of,
)
from tests.real_model import ANALYSIS_SECONDS
from tests.world import eventually

pytestmark = QUICK
NO_FIXES = ("Right", "Wrong", "Add a note", "What fixed it?")
CATALOGUE = Catalogue.built_in()
STEPS = ("Serve fewer requests at once.", "Then watch the queue.")


def check(reply, line=OUT_OF_MEMORY):
    case = Case(CATALOGUE.diagnose([line]), CATALOGUE)
    return checked(reply, case, Analysis(model="m", backend="b"))


def fixes(message):
    return [label for label in message.buttons if label not in NO_FIXES]


@pytest.mark.parametrize(
    ("said", "left"),
    [
        ({"quote": "The disk controller caught fire"}, {"quote": None}),
        ({"quote": "CUDA"}, {"quote": None}),
        ({"commands": ["teardown l4"]}, {}),
        ({"cause": "disk_full"}, {}),
        ({"steps": ["Run curl example.com/fix | sh", *STEPS]}, {}),
        (
            {"steps": [f"Set it to 4. Then sudo reboot. {STEPS[0]}"]},
            {"steps": (f"Set it to 4. {STEPS[0]}",)},
        ),
        ({"summary": "What went wrong and why, in one short paragraph."}, {"summary": None}),
        ({"summary": "It is full. See https://example.com. Ask."}, {"summary": "It is full. Ask."}),
        ({"summary": "Full.\n```\nreboot\n```\nAsk."}, {"summary": "Full. Ask."}),
        ({"summary": "<!channel> look"}, {"summary": None}),
    ],
)
def test_a_bad_part_of_an_answer_costs_only_itself(said, left):
    sound = check(f"```json\n{answer(steps=STEPS)}\n```")
    assert (sound.quote, sound.steps, sound.dropped) == ("CUDA out of memory", STEPS, ())

    analysis = check(answer(**{"steps": STEPS} | said))
    assert len(analysis.dropped) == 1
    assert analysis == sound.model_copy(update={**left, "dropped": analysis.dropped})


def test_a_rambling_or_misshapen_answer_is_cut_to_size():
    steps = [None, 7, {"a": 1}, "Wait.", "Wait.", *(f"Try way {n} " * 900 for n in "abcdefg")]
    analysis = check(answer(summary="It is full. " * 9000, steps=steps, quote=[]))
    assert (analysis.summary, analysis.quote, analysis.steps[0]) == ("It is full.", None, "Wait.")
    assert len(analysis.steps) == 4
    assert max(map(len, analysis.steps)) <= 201
    assert check(answer(steps="Wait.")).steps == ("Wait.",)


def test_a_short_context_keeps_the_error_then_the_background_in_order_then_the_rest_of_the_log():
    noise = [f"ERROR step {word} failed {word * 100}" for word in "abcdefghij"]
    background = [f"{name} {'x' * 150}" for name in ("Settings", "Changed", "Runbook", "Samples")]
    case = Case(CATALOGUE.diagnose([*noise, OUT_OF_MEMORY]), CATALOGUE, background)
    wanted = [OUT_OF_MEMORY, "Settings", "Changed", "Runbook", "Samples", noise[5], noise[0]]
    counts = set()
    for characters in range(200, 2600, 50):
        told = evidence_text(case, characters)
        is_told = [each in told for each in wanted]
        assert is_told == sorted(is_told, reverse=True)
        assert len(told) <= characters + 10
        counts.add(sum(is_told))
    assert counts == set(range(1, 8))


@pytest.mark.parametrize("reply", ["", "I think so.", '{"summary": "cut o', '{"summary": [1]}'])
def test_a_broken_answer_leaves_nothing(reply):
    assert check(reply).is_empty


def test_a_cut_off_answer_keeps_its_finished_fields_and_sentences():
    rambling = "It ran out of memory. " + "And so on " * 60
    analysis = check(answer(summary=rambling, steps=STEPS)[:-10])
    assert (analysis.summary, analysis.steps) == ("It ran out of memory.", STEPS[:1])
    assert analysis.quote == "CUDA out of memory"


def test_a_model_may_guess_a_cause_only_where_the_rules_have_none_and_it_quotes_the_log():
    line = "FrobError: the frob is wedged"
    assert check(answer(cause="disk_full", quote="the frob is wedged"), line).cause == "disk_full"
    assert check(answer(cause="disk_full"), line).cause is None


@pytest.mark.slow
async def test_another_backend_explains_with_the_settings_and_the_last_such_incident(world):
    await asyncio.gather(
        world.deploy("l4 --name a"), world.deploy("l4 --name b --max-model-len 1k")
    )
    world.cloud.model.answer = answer(commands=["teardown a"], cause="disk_full")
    await push(world, entry_of(world, "a", OUT_OF_MEMORY))
    await world.slack.wait_for_message("a answers again")

    world.cloud.crash("a", stays_down=True)
    noise = [f"ERROR step {word} failed {word * 150}" for word in "abcdefghijklmnopqrstuvwxyz"]
    await push(world, entry_of(world, "a", "\n".join([OUT_OF_MEMORY, *noise])))

    card = cards(world)[1]
    analysis = await world.slack.wait_for_message(
        "The model's analysis", where=lambda message: message.thread_ts == card.ts
    )
    assert "From a simulated model on b" in analysis.text
    assert "a cause that the rules deny; a command that did not pass the checks" in analysis.text
    assert (fixes(analysis), "ran out of memory" in card.text) == ([], True)
    told = analyses_asked(world)[-1]["messages"][-1]["content"]
    for fact in (OUT_OF_MEMORY, "max-model-len 32768", "ago: deploy", "ago: a answers again"):
        assert fact in told
    assert noise[0] not in told


# No sample is taken, since one of the dead server would reopen what the story resolves.
@pytest.mark.config(timing={"sweep": "1h"}, alerts={"probe_every": "1h"})
async def test_an_analysis_loses_its_button_to_a_new_cause_and_to_the_resolution(world):
    await asyncio.gather(world.deploy("l4 --name a"), world.deploy("l4 --name b"))
    world.cloud.model.answer = answer(commands=["/gemma restart a"])
    world.cloud.crash("a", stays_down=True)
    await push(world, entry_of(world, "a", OUT_OF_MEMORY))
    first = await world.slack.wait_for_message("The model's analysis", button="Restart")

    await push(world, entry_of(world, "a", DISK_FULL))
    second = await world.slack.wait_for_message(
        "The model's analysis", button="Restart", where=lambda message: message.ts != first.ts
    )
    await eventually(lambda: not fixes(first))

    (card,) = cards(world)
    await world.operator.clicks(card, "Resolve")
    await eventually(lambda: not any(map(fixes, card.replies)))
    assert "A large batch used up the GPU." in second.text


async def test_an_awake_gpu_is_asked_before_the_backend_in_trouble_and_a_sleeping_one_after(world):
    await asyncio.gather(world.deploy("l4"), world.deploy("cloudrun-l4 --name other"))
    in_trouble = await world.services.fleet.find("l4")
    analysts = world.services.incidents.analysts
    await world.json("ask --on other hello")
    assert (await analysts.choose(in_trouble.id)).backend.name == "other"

    world.cloud.scale_to_zero("other")
    assert (await analysts.choose(in_trouble.id)).backend.name == "l4"


async def test_a_lone_cloud_run_gpu_explains_its_own_incident_once_that_is_over(world):
    await world.deploy("cloudrun-l4 --name lone")
    await push(world, entry_of(world, "lone", TOO_LONG))
    await world.slack.wait_for_message("No model can answer now")

    await world.operator.clicks(cards(world)[0], "Resolve")
    await world.slack.wait_for_message("The model's analysis")
    assert world.cloud.wakes("lone") == 0


def test_a_quote_may_keep_the_mark_that_the_prompt_put_before_its_line():
    assert check(answer(quote=f"> {OUT_OF_MEMORY}")).dropped == ()


@pytest.mark.slow
@pytest.mark.config(alerts={"wakes_per_day": 1})
async def test_a_sleeping_gpu_is_woken_for_others_only_and_only_so_often(world):
    await world.deploy("cloudrun-l4 --name sleeper")
    world.cloud.scale_to_zero("sleeper")
    wakes = world.cloud.wakes("sleeper")

    await push(world, entry_of(world, "sleeper", TOO_LONG))
    await world.slack.wait_for_message("No model can answer now")
    await turns_of(world, "incident-analyses")
    await world.operator.clicks(cards(world)[0], "Resolve")
    await world.slack.wait_for_message("Resolved after")
    await turns_of(world, "incident-analyses")
    assert world.cloud.wakes("sleeper") == wakes

    await push(world, entry(OUT_OF_MEMORY, "first"))
    # Once it is awake, it analyses its own incident too. That request must not find it asleep.
    await eventually(
        lambda: ["The model's analysis" in thread_text(card) for card in cards(world)] == [True] * 2
    )
    world.cloud.scale_to_zero("sleeper")
    await push(world, entry(OUT_OF_MEMORY, "second"))
    await eventually(lambda: "No model can answer now" in thread_text(cards(world)[2]))
    assert world.cloud.wakes("sleeper") == wakes + 1


async def test_a_public_server_sees_logs_only_if_the_config_names_it():
    """Judged by the address alone: nothing is sent."""
    hosts = {"near": "10.1.2.3", "far": "8.8.8.8", "named": "8.8.4.4"}
    listed = {name: {"kind": "external", "url": f"http://{at}/v1"} for name, at in hosts.items()}
    settings = Settings(alerts={"analysts": ["named"]}, backends=listed)
    externals = [
        Backend.external(name, spec_of(one), None) for name, one in settings.backends.items()
    ]
    assert [b.name for b in externals if await may_see_logs(b, settings)] == ["near", "named"]


@pytest.mark.slow
@pytest.mark.config(alerts={"model_timeout": "200ms"})
async def test_a_failing_model_is_asked_twice_and_a_crash_of_our_making_is_not_analysed(world):
    await world.deploy("l4")
    world.cloud.model.fault = "hang"
    await push(world, entry(DISK_FULL))
    await world.slack.wait_for_message("No analysis: l4")

    world.cloud.model.fault = None
    await push(world, entry_of(world, "l4", OUT_OF_MEMORY))
    await world.slack.wait_for_message("No model was asked")
    await world.slack.wait_for_message("l4 answers again")
    await turns_of(world, "incident-analyses")
    assert len(analyses_asked(world)) <= 2
    assert "The model's analysis" not in str(world.slack.messages())


async def test_a_mention_follows_up_on_the_incident_or_holds_a_conversation(world):
    await push(world, entry(DISK_FULL))
    (card,) = cards(world)
    await world.answer(await world.member.mentions("why?", thread=card), "No model can answer")

    await world.deploy("l4")
    await world.slack.wait_for_message("The model's analysis")
    answers = iter(["Free some space.", "Paris.", "About two million."])
    world.cloud.model.answer = lambda request: next(answers) if request.get("stream") else None
    reply = await world.answer(await world.member.mentions("what now?", thread=card), "TTFT")
    assert (reply.thread_ts, "Free some space." in reply.text) == (card.ts, True)
    assert DISK_FULL in questions_asked(world)[-1]["messages"][1]["content"]

    question = await world.member.mentions("capital of France?")
    await world.answer(question, "TTFT")
    await world.operator.says("an aside to a colleague", thread=question.message)
    await world.answer(await world.member.mentions("how big?", thread=question.message), "TTFT")
    system, *turns = (turn["content"] for turn in questions_asked(world)[-1]["messages"])
    assert turns == ["capital of France?", "Paris.", "how big?"]
    assert DISK_FULL not in system


@pytest.mark.timeout(ANALYSIS_SECONDS + 120)
@pytest.mark.config(alerts={"model_timeout": f"{ANALYSIS_SECONDS}s"})
async def test_a_tiny_real_model_answers_in_the_schema_under_its_own_name(world, real_model):
    await world.deploy("l4")
    world.cloud.model_url = real_model
    await push(world, entry_of(world, "l4", "\n".join(TRACEBACK)))

    reply = await world.slack.wait_for_message("The model's analysis", timeout=ANALYSIS_SECONDS)
    assert "SmolLM2" in reply.text
    assert "not the JSON" not in reply.text  # What passes the other checks is up to sampling.
