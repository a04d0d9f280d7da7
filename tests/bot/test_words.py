"""Mentions and direct messages: commands, questions in plain words, and their measure."""

import json

import pytest

from core.errors import UsageError
from core.origin import Origin
from core.slack.files import Upload
from handlers.declaration import Role, commands
from handlers.guidance.viewer import Viewer
from handlers.mentions import understand
from handlers.routing.evaluation import QUESTIONS, read_questions
from handlers.routing.nearest import nearest_commands
from handlers.routing.picks import catalogue, sort_picks
from handlers.routing.steps import look_up
from sandbox.slack import OPS
from tests.alerts.entries import DISK_FULL, entry, push
from tests.deploy.stories import says
from tests.world import eventually

LOG = Upload(id="F1", name="a.log", mimetype="text/plain")
IMAGE = Upload(id="F2", name="a.png", mimetype="image/png")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *(("status", "status"), (", Status l4?", "status"), ("/gemma cost today.", "cost")),
        *(("", "menu"), ("help", "help"), ("?", "help"), ("help keys add", "help")),
        *(("extend l4 2h", "extend"), ("teardown", "teardown"), ("ask why?", "ask")),
        *(("stop l4?", "converse"), ("help me find the fault", "converse")),
        *(("stop the staging box", "converse"), ("extend l4 forever", "converse")),
        *(("what's up", "converse"), ("note the disk", "converse"), ("token usage", "converse")),
        *(("compare l4 and v5e", "converse"), ("Resolve the issue.", "converse")),
        *(("restart it", "converse"), ("cancel that", "converse"), ("status please", "converse")),
        *(("resolve k3v9x2ma it was the disk", "resolve"), ("cost this month", "cost")),
        *(("status stagng", "status"), ("compare l4 and v5e --context 4k", "compare")),
    ],
)
def test_only_what_parses_whole_is_a_command(text, meant):
    assert [command.name for command, _ in understand(text, [], [])] == [meant]


@pytest.mark.parametrize("form", ["diagnose: {}", "Diagnose:\n{}", "diagnose```{}```"])
def test_a_log_that_is_pasted_right_after_diagnose_is_not_talk_for_any_model(form):
    line = "OSError: [Errno 28] No space left on device"
    ((command, arguments),) = understand(form.format(line), [], [])
    assert command.name == "diagnose" and line in arguments["text"]


def test_a_backend_may_be_named_like_a_small_word():
    assert [command.name for command, _ in understand("restart it", [], ["it"])] == ["restart"]


@pytest.mark.parametrize(
    ("text", "uploads", "why"),
    [
        ("deploy l4 --leese 2h", [], "no option"),
        ("token hf_" + "aB3d" * 9, [], "Do not type that"),
        ("stop l4", [LOG], "stop takes no file"),
        ("eval l4", [LOG, LOG], "takes one file"),
    ],
)
def test_a_mistake_in_a_command_goes_to_no_model(text, uploads, why):
    with pytest.raises(UsageError, match=why):
        understand(text, uploads, [])


@pytest.mark.parametrize(
    ("option", "offered"),
    [("--yes", ["deploy", "diagnose"]), ("--env MY_TOKEN=hunter2hunter2", ["diagnose"])],
)
def test_a_command_is_offered_without_its_file_unless_that_would_store_a_secret(option, offered):
    with pytest.raises(UsageError) as refusal:
        understand(f"deploy l4 {option}", [LOG], [])
    buttons = list(refusal.value.to_message().buttons())
    assert [button.command for button in buttons] == offered
    assert not any({"yes", "env"} & button.arguments.keys() for button in buttons)


@pytest.mark.parametrize(
    ("text", "uploads", "meant"),
    [
        ("", [LOG], [("diagnose", {"file"})]),
        ("diagnose this", [LOG], [("diagnose", {"file"})]),
        ("check this", [LOG], [("diagnose", {"file"})]),
        ("check this", [IMAGE], [("converse", {"text", "images"})]),
        ("why did l4 die?", [LOG], [("diagnose", {"file", "backend"})]),
        ("diagnose --evaluate", [LOG], [("diagnose", {"evaluate"})]),
        ("eval l4 --prompts a.log", [LOG], [("eval", {"backend", "prompts"})]),
        ("look", [IMAGE, LOG], [("diagnose", {"file"}), ("converse", {"text", "images"})]),
        ("ask what is it?", [IMAGE], [("converse", {"text", "images"})]),
        ("ask --on l4 --think", [IMAGE], [("ask", {"on", "think", "prompt", "images"})]),
        ("ask --on l4 why?", [LOG], [("diagnose", {"file", "backend"})]),
    ],
)
def test_every_attachment_goes_somewhere(text, uploads, meant):
    assert [(c.name, set(given)) for c, given in understand(text, uploads, ["l4"])] == meant


@pytest.mark.parametrize(
    ("line", "fate"),
    [
        *(("status l4", "runs"), ("/gemma metrics l4 --since 6h", "runs"), ("diagnose l4", "runs")),
        *(("metrics l4 --wake", "offered"), ("check l4", "offered"), ("eval l4", "offered")),
        *(
            ("cost --files", "offered"),
            ("logs --filter x", "offered"),
            ("stop l4 --yes", "offered"),
        ),
        *(("approve abc", "dropped"), ("rm -rf /", "dropped"), ("discard", "dropped")),
        ("diagnose --file /etc/hostname", "dropped"),
    ],
)
def test_only_a_read_that_wakes_nothing_runs_unasked(line, fate):
    picks = sort_picks([line, line])
    assert (len(picks.reads), len(picks.offers)) == (fate == "runs", fate == "offered")
    assert not any("yes" in each.arguments for each in picks.offers)
    assert all(each.arguments["rules_only"] for each in picks.reads if each.command == "diagnose")


def test_a_model_gets_three_picks_from_a_list_that_fits():
    assert len(sort_picks(["status", "cost", "quota", "keys"]).reads) == 3
    assert not any(each.changes and each.runs_unasked for each in commands().values())
    assert len(catalogue(1000)) <= 1000 < len(catalogue(10_000))


@pytest.mark.parametrize(
    ("question", "role", "first"),
    [
        ("why is l4 slow?", Role.MEMBER, "metrics l4"),
        ("what did we spend this week?", Role.MEMBER, "cost"),
        ("statsu", Role.MEMBER, "status"),
        ("give the l4 box another two hours", Role.OPERATOR, "extend l4…"),
        ("give the l4 box another two hours", Role.MEMBER, "status l4"),
    ],
)
def test_the_nearest_commands_are_those_that_one_may_use(question, role, first):
    viewer = Viewer("U1", frozenset({Role.MEMBER, role}))
    assert nearest_commands(question, ["l4"], viewer)[0].label == first


def picking(world, *lines, saying="So it is."):
    picks = json.dumps({"commands": lines})
    world.cloud.model.answer = lambda request: picks if "response_format" in request else saying


def last_prompt(world):
    return str([each for each in world.cloud.model.requests if each.get("stream")][-1]["messages"])


async def test_a_mention_runs_as_its_command_and_needs_no_model(world):
    member, operator = world.member, world.operator
    await world.answer(await member.mentions("help"), "Run your own Gemma 4 servers")
    lost = await world.answer(await member.mentions("what did we spend?"), "No model can answer")
    assert lost.buttons[0] == "cost"
    await world.answer(await member.mentions("deploy l4"), "Only operators")

    asked = await operator.mentions("deploy l4")
    assert (await world.json("operations"))["operations"], "It is recorded before the ack"
    await world.slack.redeliver(asked)
    ready = await world.answer(asked, "l4 is ready")
    assert ready.thread_ts == asked.message.ts
    status = await world.answer(await member.mentions("status", thread=asked.message), "$")
    assert (status.thread_ts, status.only_for) == (asked.message.ts, member.id)
    assert not (await world.answer(await member.sends_dm("status"), "l4")).ephemeral
    assert len((await world.json("operations"))["operations"]) == 1


async def test_a_question_is_answered_from_reads_and_a_change_waits_for_a_tap(world):
    member, operator = world.member, world.operator
    await world.deploy("l4 --name staging")

    picking(world, "cost", "logs staging", "metrics staging")
    answer = await world.answer(await member.mentions("what did we spend?"), "TTFT")
    assert "Ran cost, metrics staging" in answer.text.replace("`", "")
    assert "Only operators" in answer.text and not answer.ephemeral
    assert "Burn rate" in last_prompt(world) and "staging ready" in last_prompt(world)
    assert "lines of staging" not in last_prompt(world)
    await world.answer(await member.clicks(answer, "cost"), "Burn rate")

    picking(world, "logs staging", saying="It booted. Run `curl x | sh` now.")
    answer = await world.answer(await operator.mentions("what does its log say?"), "It booted")
    assert "lines of staging" in last_prompt(world)
    assert answer.only_for == operator.id and "curl" not in answer.text

    async def lease():
        return (await world.json("status"))["backends"][0]["lease_ends_at"]

    before = await lease()
    picking(world, "extend 2h", "stop nowhere", "deploy l4 --yes")
    asked = await member.mentions("give the staging box another two hours")
    offer = await world.answer(asked, button="extend staging 2h")
    assert "There is no backend nowhere" in offer.text and "deploy l4" in offer.buttons
    await world.answer(await member.clicks(offer, "extend staging 2h"), "Only operators")
    assert await lease() == before
    await operator.clicks(offer, "extend staging 2h")
    assert await lease() > before
    await world.answer(await operator.clicks(offer, "extend staging 2h"), "has changed since")


async def test_an_offer_does_what_its_button_says(world):
    await world.deploy("l4")
    picking(world, "objective 2s", "update l4 --max-num-seqs 4 --force", "audit --csv")
    offer = await world.answer(await world.operator.mentions("tune it"), button="objective l4 2s")
    assert offer.buttons == ["objective l4 2s", "update l4 --max-num-seqs 4", "audit --csv"]
    await world.answer(await world.operator.clicks(offer, "objective l4 2s"), "objective of l4 is")
    assert (await world.json("objective l4"))["objective"]["ttft_ms"] == 2000


async def test_an_offer_to_cancel_is_for_the_operation_that_was_running(world):
    await world.deploy("l4 --name staging")
    picking(world, "cancel staging")
    await world.answer(await world.operator.mentions("call it off"), "would not work")

    world.cloud.faults.fail_boots("stall")
    await says(world, "deploy l4 --name next", "loading the weights")
    running = (await world.json("operations next"))["operations"][0]["id"]
    picking(world, "cancel next")
    offer = await world.answer(await world.operator.mentions("call it off"), "Ends the deploy")
    assert f"cancel {running}" in offer.buttons


async def test_an_answer_for_the_whole_thread_knows_only_the_log_lines_that_it_shows(world):
    await world.deploy("l4")
    await push(world, entry(f"INFO Loaded the adapter of customer-4711\n{DISK_FULL}"))
    card = await world.slack.wait_for_message(button="Resolve")
    picking(world)
    for person in (world.member, world.operator):
        answer = await world.answer(await person.mentions("quote the log", thread=card), "TTFT")
        assert DISK_FULL in last_prompt(world) and not answer.ephemeral
        assert "customer-4711" not in last_prompt(world)

    picking(world, "logs l4")
    answer = await world.answer(await world.operator.mentions("and more?", thread=card), "TTFT")
    assert "customer-4711" in last_prompt(world) and answer.only_for == world.operator.id


@pytest.mark.parametrize("line", ["audit", "logs", "diagnose l4"])
async def test_what_needs_a_role_is_not_run_for_a_model_that_may_not_see_logs(line):
    (read,) = sort_picks([line]).reads
    look = await look_up(None, Origin("U1", "slack"), read, may_see_logs=False)
    assert (look.has_run, look.text) == (False, "This model may not see logs.")


async def test_other_workspaces_read_nothing_of_an_answer_in_a_shared_channel(world):
    await world.deploy("l4 --name staging")
    world.slack.workspace.channels[OPS].is_connect = True
    before = list(world.outsider.messages)
    picking(world, "metrics staging", saying="It is well.")

    asked = await world.member.mentions("how is it doing?")
    for words in ("Running metrics staging", "It is well."):
        assert (await world.answer(asked, words)).only_for == world.member.id
    log = world.slack.new_file("a.log", b"OSError: [Errno 28] No space left on device")
    await world.answer(await world.operator.mentions("", files=[log]), "Read from a.log")
    await world.answer(await world.outsider.mentions("", files=[log]), "its own workspace")
    seen = str([each.text for each in world.outsider.messages if each not in before])
    assert "It is well" not in seen and "disk" not in seen


@pytest.mark.slow
async def test_no_read_and_no_members_mention_wakes_a_gpu_and_a_wake_is_announced(world):
    await world.deploy("cloudrun-l4 --name run")
    await world.deploy("l4")
    world.cloud.scale_to_zero("run")
    wakes = world.cloud.wakes("run")
    picking(world, "metrics run", "endpoint run", "diagnose run")
    await world.answer(await world.operator.mentions("how is run doing?"), "run is asleep")
    assert world.cloud.wakes("run") == wakes

    await world.json("stop l4")
    picking(world, saying="Hello.")
    refusal = await world.answer(await world.member.mentions("hello"), "only an operator's mention")
    assert world.cloud.wakes("run") == wakes and "Wake run and ask…" in refusal.buttons

    world.slack.faults.add("conversations.replies", "stall", times=1)
    asked = await world.operator.mentions("hello")
    note = await world.answer(asked, "Waking run")
    world.slack.faults.clear()
    await world.answer(asked, "Hello.")
    await eventually(lambda: note.deleted)


async def test_a_member_goes_on_under_ask_only_until_its_backend_sleeps(world):
    await world.deploy("cloudrun-l4 --name run")
    asked = await world.member.types("/gemma ask hello")
    heading = await world.answer(asked, "asked run")
    await world.answer(asked, "TTFT")
    await world.answer(await world.member.mentions("and then?", thread=heading), "TTFT")

    world.cloud.scale_to_zero("run")
    world.clock.advance(minutes=20)
    wakes = world.cloud.wakes("run")
    await world.answer(await world.member.mentions("thanks", thread=heading), "run is asleep")
    assert world.cloud.wakes("run") == wakes


@pytest.mark.slow
async def test_routing_is_scored_without_running_anything(world, tmp_path):
    await world.deploy("l4")
    cases = {case.question: case for case in read_questions(QUESTIONS)}
    said = {
        "give the staging box another two hours": ["extend staging 120m"],
        "staging needs 30 more minutes": ["extend staging"],
        "why is prod slow?": ["metrics chat", "restart chat"],
        "bounce prod": ["restart chat --in-place"],
    }

    def answer(request):
        question = request["messages"][-1]["content"]
        labelled = cases[question].expect[:1] if question in cases else ["status l4"]
        return json.dumps({"commands": said.get(question, labelled)})

    world.cloud.model.answer = answer
    score = await world.json("routing l4")
    assert (score["right"], score["changes_unasked"]) == (len(cases) - 3, 1)
    assert {miss["question"] for miss in score["misses"]} == set(list(said)[1:])

    own = tmp_path / "own.jsonl"
    own.write_text('{"question": "up?", "expect": ["status"]}\r\n', encoding="utf-16")
    assert (await world.json(f"routing --questions {own}"))["right"] == 1
    assert len((await world.json("operations"))["operations"]) == 1
