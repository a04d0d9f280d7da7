import asyncio

import pytest

from alerts.conversation import earlier_turns, quotes_a_log
from core.origin import Address
from diagnosis import Catalogue
from handlers.routing.evaluation import QUESTIONS, read_questions
from sandbox.slack import MEMBER, OPS
from sandbox.slack.messages import Content
from tests.alerts.entries import questions_asked
from tests.bench.servers import ChatServer, Proxy
from tests.diagnosis.test_causes import cases


@pytest.mark.parametrize("can_stream", [True, False])
async def test_a_mention_under_ask_goes_to_its_backend_with_what_was_said(world, can_stream):
    if not can_stream:
        world.slack.faults.add("chat.startStream", "error", error="feature_not_enabled")
    await world.deploy("l4")
    await world.deploy("v5e")
    world.cloud.model.answer = "# Capital\n\nParis & no other.\n\n- `a < b`"
    asked = await world.member.types("/gemma ask --on v5e what is the capital?")
    heading = await world.answer(asked, "asked v5e")
    await world.answer(asked, "TTFT")

    reply = await world.answer(await world.member.mentions("how big?", thread=heading), "TTFT")
    assert reply.text.endswith("v5e")
    assert [turn["content"] for turn in questions_asked(world)[-1]["messages"][1:]] == [
        "what is the capital?",
        "Capital\nParis & no other.\na < b",
        "how big?",
    ]


async def test_ask_with_an_image_goes_to_the_backend_that_it_names(world):
    await world.deploy("l4")
    await world.deploy("v5e")
    files = [world.slack.new_file("a.png", b"\x89PNG")]
    for name in ("l4", "v5e"):
        asked = await world.member.mentions(f"ask --on {name} what is it?", files=files)
        assert (await world.answer(asked, "TTFT")).text.endswith(name)
        image, words = questions_asked(world)[-1]["messages"][-1]["content"]
        assert (image["type"], words["text"]) == ("image_url", "what is it?")
    await world.answer(await world.member.mentions("ask --raw hi", files=files), "chat template")
    missing = await world.json(f"ask --on l4 --images {world.folder}/none.png what?")
    assert "none.png: No such file" in missing["error"]["message"]


async def test_the_end_of_a_long_thread_is_read_but_not_a_log_that_was_pasted_for_diagnose(world):
    slack = world.slack
    parent = slack.post(OPS, Content("<@U0000GEMMA> first"), user=MEMBER)
    for number in range(600):
        slack.post(OPS, Content(f"chatter {number}"), user=MEMBER, thread_ts=parent.ts)
    for lead in ("diagnose", ", /gemma Diagnose --rules-only", "*diagnose*"):
        pasted = Content(f"<@U0000GEMMA> {lead}\nERROR customer-4711 has no adapter")
        slack.post(OPS, pasted, user=MEMBER, thread_ts=parent.ts)
    slack.post(OPS, Content("the last answer"), thread_ts=parent.ts)

    turns = await earlier_turns(world.services.core.slack, Address(OPS, parent.ts))
    assert [turn["content"] for turn in turns] == ["first", "the last answer"]


def test_a_pasted_log_is_told_from_a_typed_question():
    rules = Catalogue.built_in()
    logs = [case["log"] for case in cases("sample.jsonl")]
    assert all(quotes_a_log(log, rules) for log in logs)
    assert not any(quotes_a_log(each.question, rules) for each in read_questions(QUESTIONS))


@pytest.fixture
async def hosted(bare_world, monkeypatch):
    """A public model, at an address for documentation that the proxy takes to mean loopback."""
    proxy, server = Proxy(), ChatServer()
    await asyncio.gather(proxy.start(), server.start())
    monkeypatch.setenv("all_proxy", proxy.address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url = server.url.replace("127.0.0.1", "233.252.0.1")
    bare_world.configure(backends={"hosted": {"kind": "external", "url": url}})
    yield server
    await asyncio.gather(proxy.stop(), server.stop())


async def test_a_pasted_log_reaches_no_public_model_nor_does_the_talk_about_it(hosted, world):
    shot = await world.member.mentions("why?", files=[world.slack.new_file("a.png", b"\x89PNG")])
    await world.answer(shot, "only to the team's own")
    pasted = await world.member.mentions("why this? 03:12:09 customer-4711 has no adapter")
    await world.answer(pasted, "only to the team's own")
    world.slack.post(OPS, Content("Give customer-4711 one."), thread_ts=pasted.message.ts)

    await world.answer(await world.member.mentions("and now?", thread=pasted.message), "TTFT")
    assert [turn["content"] for turn in hosted.bodies[0]["messages"][1:]] == ["and now?"]
