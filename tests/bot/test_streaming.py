import asyncio
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from sqlalchemy import select

from alerts.conversation import earlier_turns
from bot.slack.progress import ProgressNote
from bot.slack.streaming import StreamedAnswer, Streams
from bot.slack.unfinished import OpenAnswer, OpenAnswers
from core.messages import Message, Note
from core.origin import Address
from core.outbox.tables import Posting
from core.slack.client import Slack
from core.slack.markdown import open_fence
from sandbox.slack import MEMBER, OPERATOR, OPS, TEAM
from tests.world import eventually

FOOTER = "TTFT 12 ms"


@pytest.fixture
async def answer(world):
    core = world.services.core
    sink = StreamedAnswer(Streams(core, core.slack, TEAM), Address(OPS, user=MEMBER), None, None)
    await sink.begin(Message("Question"))
    return sink


async def whole_thread(world, answer):
    await answer.end([Note(FOOTER)])
    await world.slack.wait_for_message(FOOTER)
    # An edit of an earlier page may still be on its way.
    unsent = select(Posting.key).where(Posting.due_at.is_not(None))
    await eventually(lambda: world.services.core.database.read(lambda s: not s.scalar(unsent)))
    replies = world.slack.messages()[0].replies
    assert not any(reply.streaming or reply.pings for reply in replies)
    return [reply.text.replace(FOOTER, "") for reply in replies]


def numbers(texts):
    return [int(number) for text in texts for number in re.findall(r"line (\d+)", text)]


async def test_words_are_shown_before_the_answer_ends(world, answer):
    await answer.write("First words")
    shown = await world.slack.wait_for_message("First words")
    assert shown.streaming
    [start] = world.slack.calls_to("chat.startStream")
    assert start.arguments["recipient_user_id"] == MEMBER
    assert start.arguments["recipient_team_id"] == TEAM

    await answer.write(" and the rest")
    assert [text.strip() for text in await whole_thread(world, answer)] == [
        "First words and the rest"
    ]


async def test_an_answer_that_its_reader_stops_does_not_go_on_by_edits(world):
    core, direct = world.services.core, Address(MEMBER, user=MEMBER)
    answer = StreamedAnswer(Streams(core, core.slack, TEAM), direct, None, None)
    await answer.begin(Message("Question"))
    await answer.write("First words")
    world.member.stops_stream(await world.slack.wait_for_message("First words"))
    await answer.write(" and the rest")
    await answer.end([Note(FOOTER)])

    keys = select(Posting.key).where(Posting.key.startswith("answer:"))
    assert len(await core.database.read(lambda s: s.scalars(keys).all())) == 1, "Only its heading"
    assert not await core.database.read(lambda s: s.scalar(select(OpenAnswer.key)))


@pytest.mark.parametrize("can_stream", [True, False])
async def test_a_long_answer_continues_with_its_code_block_reopened(world, answer, can_stream):
    if not can_stream:
        world.slack.faults.add("chat.startStream", "error", error="feature_not_enabled")
    await answer.write("```python\n")
    for number in range(800):
        await answer.write(f"print('line {number} é')\n")
    await answer.write("```\n")

    texts = await whole_thread(world, answer)
    assert len(texts) > 1
    assert all(text.startswith("```python") and open_fence(text) is None for text in texts)
    assert numbers(texts) == list(range(800))


@pytest.mark.parametrize("can_stream", [True, False])
async def test_an_answer_full_of_emoji_loses_none(world, answer, can_stream):
    if not can_stream:
        world.slack.faults.add("chat.startStream", "error", error="feature_not_enabled")
    await answer.write("🤣 " * 700)
    assert "".join(await whole_thread(world, answer)).count("🤣") == 700


@pytest.mark.parametrize("mark", ["`", "~"])
async def test_a_model_that_repeats_a_fence_mark_is_shown_once(world, answer, mark):
    await answer.write(f"{mark * 9000}\nline 1")
    texts = await asyncio.wait_for(whole_thread(world, answer), 30)
    assert "".join(texts).count(mark) == 9000
    assert numbers(texts) == [1]


async def test_an_answer_that_outlives_slacks_streams_appears_once(world, answer):
    for number in range(3):
        await answer.write(f"line {number}\n")
        await world.slack.wait_for_message(f"line {number}")
        world.slack.advance(200)
    assert numbers(await whole_thread(world, answer)) == [0, 1, 2]


@pytest.mark.parametrize("method", ["chat.appendStream", "chat.stopStream"])
@pytest.mark.parametrize("fault", ["act_then_drop", "html_500", "rate_limit"])
async def test_nothing_is_lost_or_doubled_when_slack_fails_in_mid_stream(
    world, answer, method, fault
):
    await answer.write("line 0\n")
    await world.slack.wait_for_message("line 0")
    world.slack.faults.add(method, fault, times=1, seconds=0)
    await answer.write("line 1\n")
    assert numbers(await whole_thread(world, answer)) == [0, 1]


@pytest.mark.parametrize("method", ["chat.postMessage", "chat.delete"])
async def test_a_note_of_progress_is_taken_back_though_slack_fails(world, method):
    core = world.services.core
    question = await core.slack.call("chat_postMessage", channel=OPS, text="Question")
    [thread] = world.slack.messages()
    world.slack.faults.add(method, "html_500" if "delete" in method else "act_then_drop", times=1)
    note = ProgressNote(core.slack, OpenAnswers(core, core.slack), Address(OPS, question["ts"]))

    async with note.shown(after_seconds=0):
        await world.slack.wait_for_message("Working on it")

    await eventually(lambda: not thread.replies)


async def test_others_in_the_channel_see_a_slow_answer_grow(world, answer):
    await answer.write("line 0\n")
    shown = await world.slack.wait_for_message("line 0")
    await answer.write("line 1\n")
    await eventually(lambda: "line 1" in shown.text_for(OPERATOR))
    await answer.write("line 2\n")
    assert numbers(await whole_thread(world, answer)) == [0, 1, 2]
    assert shown.fallback.startswith("line 0")


async def test_code_in_an_answer_can_be_pasted(world, answer):
    await answer.write("```toml\n")
    await world.slack.wait_for_message("```toml")
    await answer.write("[backends.l4]\n```")
    [text] = await whole_thread(world, answer)
    assert text.strip() == "```toml\n[backends.l4]\n```"


async def test_an_answer_of_more_than_fifty_blocks_goes_on_in_another_message(world, answer):
    await answer.write("".join(f"# line {number}\n\nText.\n\n" for number in range(60)))
    assert numbers(await whole_thread(world, answer)) == list(range(60))


@pytest.mark.parametrize(("first", "rest"), [("<", "!channel>"), ("<!chan", "nel>")])
async def test_a_ping_split_over_chunks_reaches_nobody(world, answer, first, rest):
    await answer.write(f"Hey {first}")
    await world.slack.wait_for_message("Hey")
    await answer.write(f"{rest} &lt;!here> <@U012AB3CD> @here")
    [text] = await whole_thread(world, answer)
    assert "<!channel>" in text.replace("\u200b", "")


@pytest.mark.parametrize(
    ("method", "fault"), [("chat.startStream", "act_then_drop"), ("chat.stopStream", "html_500")]
)
async def test_a_stream_that_slack_would_not_confirm_or_stop_is_stopped_later(
    world, answer, method, fault
):
    world.slack.faults.add(method, fault, times=3)
    await answer.write("line 0\n")
    stream = await world.slack.wait_for_message("line 0")
    await answer.end([Note(FOOTER)])

    await eventually(lambda: not stream.streaming)
    assert not any("cut off" in message.text for message in world.slack.messages())


@pytest.mark.slow
async def test_an_answer_whose_bot_is_killed_is_ended_by_the_next(world):
    await world.deploy("l4")
    await world.stop_bot()
    world.cloud.model.answer = "word " * 2000
    world.slack.faults.add("chat.appendStream", "stall")
    world.configure(timing={"takeover": "2s"})
    bot = await world.spawn_bot()
    await world.member.types("/gemma ask hello")
    stream = await world.slack.wait_for_message("word", timeout=60)
    await bot.kill()
    assert stream.streaming

    await world.start_bot()
    notice = await world.slack.wait_for_message("this answer was cut off")
    assert notice.thread_ts == stream.thread_ts
    assert not stream.streaming


@pytest.mark.parametrize(("status", "body"), [(200, '{"ok": true}'), (404, "No"), (501, "No")])
async def test_an_answer_arrives_through_a_gateway_that_lacks_streams(world, status, body):
    async def handle(request):
        return web.Response(status=status, text=body, content_type="application/json")

    app = web.Application()
    app.router.add_route("*", "/{method}", handle)
    core = world.services.core
    async with TestServer(app) as server:
        gateway = Slack("xoxb-test", str(server.make_url("")).rstrip("/"))
        assert await earlier_turns(gateway, Address(OPS, "1.0")) == []
        answer = StreamedAnswer(Streams(core, gateway, TEAM), Address(OPS, user=MEMBER), None, None)
        await answer.begin(Message("Question"))
        await answer.write("All the words")
        assert [text.strip() for text in await whole_thread(world, answer)] == ["All the words"]
        await gateway.close()
    assert await core.database.read(lambda session: session.query(OpenAnswer).count()) == 0
