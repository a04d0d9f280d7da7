import asyncio
from datetime import timedelta

import pytest
import time_machine
from sqlalchemy import func, select, update

from core.messages import Attachment, Button, Buttons, Message
from core.origin import Address
from core.outbox import Outbox
from core.outbox.buttons import prune_buttons, store_buttons
from core.outbox.tables import Posting, StoredButton
from core.runtime import Core
from core.units import now
from sandbox.slack import BOT, MEMBER, ON_CALL_GROUP, OPS, UNJOINED_PRIVATE
from tests.world import eventually

CHANNEL = Address(OPS)


@pytest.fixture
async def core(bare_world):
    opened = await Core.open(bare_world.settings())
    flushing = asyncio.create_task(opened.outbox.keep_flushing())
    yield opened
    flushing.cancel()
    await opened.close()


def texts(world):
    return [message.text.strip("*") for message in world.slack.messages()]


@pytest.mark.parametrize(
    "fault", ["act_then_drop", "act_then_500", "act_then_error", "html_500", "rate_limit"]
)
async def test_a_thread_appears_once_and_in_order_whatever_slack_does(bare_world, core, fault):
    bare_world.slack.faults.add("chat.postMessage", fault, times=2, seconds=0)
    await core.outbox.send("card", Message("first"), CHANNEL)
    await core.outbox.send("reply", Message("reply"), under="card")
    await core.outbox.send("card", Message("edited"))

    await eventually(lambda: {"edited", "reply"} <= set(texts(bare_world)))
    await core.outbox.send("last", Message("last"), under="reply")
    await eventually(lambda: "last" in texts(bare_world))
    assert texts(bare_world) == ["edited", "reply", "last"]
    assert len(bare_world.slack.messages()[0].replies) == 2


async def test_a_message_is_posted_after_an_outage_even_where_history_is_refused(bare_world, core):
    bare_world.slack.faults.add("conversations.history", "error", error="unknown_method")
    bare_world.slack.faults.add("chat.postMessage", "html_500", times=1)
    await core.outbox.send("card", Message("late"), CHANNEL)
    await eventually(lambda: texts(bare_world) == ["late"])


async def test_two_processes_send_one_message(bare_world, core):
    other = await Core.open(bare_world.settings())
    sends = (c.outbox.send("card", Message("once"), CHANNEL) for c in [core, other] * 10)
    await asyncio.gather(*sends)
    await other.close()
    await eventually(lambda: texts(bare_world))
    assert len(bare_world.slack.calls_to("chat.postMessage")) == 1


@pytest.mark.config(timing={"takeover": "1h"})  # Or the stalled call is cut off within seconds.
async def test_a_reply_that_one_process_is_sending_holds_back_anothers_but_no_page(bare_world):
    slack = bare_world.slack
    one, other = [await Core.open(bare_world.settings()) for _ in range(2)]
    await one.outbox.send("card", Message("card"), CHANNEL)
    slack.faults.add("chat.postMessage", "stall", times=1)
    slow = asyncio.create_task(one.outbox.send("fix", Message("Restarting"), under="card"))
    await eventually(lambda: not slack.faults.active)

    await other.outbox.send("end", Message("Resolved"), under="card")
    await other.database.write(
        lambda s: other.outbox.put(s, "page", Message("page"), under="card", is_page=True)
    )
    await other.outbox.flush()
    assert texts(bare_world) == ["card", "page"]

    slack.faults.clear()
    await slow
    await other.outbox.flush()
    await asyncio.gather(one.close(), other.close())
    assert texts(bare_world) == ["card", "page", "Restarting", "Resolved"]


@pytest.mark.parametrize(
    ("fault", "failures", "order"),
    [
        pytest.param("html_500", [(0, "first")], "first second", id="a passing fault"),
        pytest.param("error", [(0, "first"), (40, "first")], "second first", id="a stuck reply"),
        pytest.param(
            "html_500",
            [(0, "first"), (40, "first"), (55, "first"), (56, "second")],
            "first second",
            id="an outage",
        ),
    ],
)
@pytest.mark.config(timing={"takeover": "30s", "poll": "5s"})
async def test_only_a_reply_that_alone_keeps_failing_is_passed(bare_world, fault, failures, order):
    core, began = await Core.open(bare_world.settings()), now()
    await core.outbox.send("card", Message("card"), CHANNEL)
    bare_world.slack.faults.add(
        "chat.postMessage", fault, times=len(failures), error="invalid_arguments"
    )
    with time_machine.travel(began, tick=False) as clock:
        for seconds, key in failures:
            clock.move_to(began + timedelta(seconds=seconds))
            await core.outbox.send(key, Message(key), under="card")
        clock.shift(1)
        await core.outbox.send("second", Message("second"), under="card")
        for _ in range(10):
            clock.shift(5)
            await core.outbox.flush()
    await core.close()
    assert texts(bare_world) == ["card", *order.split()]


@pytest.mark.config(timing={"takeover": "30s", "poll": "5s"})
async def test_a_reply_whose_answer_cannot_be_read_does_not_hold_its_thread_for_ever(bare_world):
    core = await Core.open(bare_world.settings())
    await core.outbox.send("card", Message("card"), CHANNEL)
    bare_world.slack.faults.add("chat.postMessage", "error", times=2, error=["not", "a", "code"])
    with time_machine.travel(now(), tick=False) as clock:
        for key in ("odd", "next"):
            await core.outbox.send(key, Message(key), under="card")
            clock.shift(1)
        clock.shift(40)
        await core.outbox.flush()
    await core.close()
    assert texts(bare_world) == ["card", "next"]
    bare_world.slack.calls.clear()  # The fixture could not read that answer either.


async def test_paused_edits_are_merged_until_an_urgent_one(bare_world, core):
    await core.outbox.send("card", Message("0"), CHANNEL)
    await eventually(lambda: core.database.read(lambda s: s.get(Posting, "card").sent_at))
    for count in range(1, 30):
        await core.database.write(
            lambda s, n=count: core.outbox.put(s, "card", Message(str(n)), pause=timedelta(hours=1))
        )
        await core.outbox.flush()
    assert texts(bare_world) == ["0"]

    await core.outbox.send("card", Message("resolved"))
    await eventually(lambda: texts(bare_world) == ["resolved"])
    assert len(bare_world.slack.calls_to("chat.update")) == 1


async def test_a_rolled_back_change_says_nothing(bare_world, core):
    def fail(session):
        core.outbox.put(session, "card", Message("never"), CHANNEL)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        await core.database.write(fail)
    await core.outbox.flush()
    assert texts(bare_world) == []


async def test_files_follow_a_report_into_direct_messages(bare_world, core):
    report = Message("report", files=[Attachment("a.csv", "Table", b"a,b\n")])
    await core.outbox.send("report", report, Address(UNJOINED_PRIVATE, user=MEMBER))
    message = await bare_world.slack.wait_for_message("report")
    [shared] = await eventually(lambda: message.replies)
    assert message.channel.startswith("D")
    assert shared.files[0].content == b"a,b\n"


async def test_a_channel_given_by_name_gets_one_report_with_its_files(bare_world, core):
    bare_world.slack.faults.add("chat.postMessage", "act_then_drop", times=1)
    report = Message("report", files=[Attachment("a.csv", "Table", b"a,b\n")])
    await core.outbox.send("report", report, Address("#ops"))
    message = await bare_world.slack.wait_for_message("report", where=lambda m: m.replies)
    assert message.channel == OPS
    assert texts(bare_world).count("report") == 1


async def test_banned_uploads_are_explained_under_the_report(bare_world, core):
    bare_world.slack.workspace.uploads = "none"
    report = Message("report", files=[Attachment("a.csv", "Table", b"a,b\n")])
    await core.outbox.send("report", report, CHANNEL)
    assert "report" in (await bare_world.slack.wait_for_message("file_uploads_disabled")).text


async def test_files_are_not_uploaded_again_when_slack_loses_its_answer(bare_world, core):
    bare_world.slack.faults.add("files.completeUploadExternal", "act_then_drop", times=1)
    report = Message("report", files=[Attachment("a.csv", "Table", b"a,b\n")])
    await core.outbox.send("report", report, CHANNEL)

    await eventually(lambda: core.database.read(lambda s: s.get(Posting, "report").files_sent))
    assert len(bare_world.slack.messages()[0].replies) == 1


async def test_a_process_that_stops_in_mid_delivery_does_not_hold_the_message_up(bare_world):
    bare_world.configure(timing={"takeover": "1h", "shutdown": "10m"})
    slack, leaving = bare_world.slack, await Core.open(bare_world.settings())
    slack.faults.add("chat.postMessage", "stall", times=1)
    sending = asyncio.create_task(leaving.outbox.send("card", Message("working"), CHANNEL))
    await eventually(lambda: slack.calls_to("chat.postMessage"))
    sending.cancel()
    await asyncio.wait([sending])
    slack.faults.clear()
    await leaving.close()

    successor = await Core.open(bare_world.settings())
    await successor.outbox.send("card", Message("done"))
    await successor.close()
    assert texts(bare_world) == ["done"]


async def test_a_process_can_stop_while_slack_hangs(bare_world):
    bare_world.configure(timing={"takeover": "1h", "shutdown": "100ms"})
    slack, leaving = bare_world.slack, await Core.open(bare_world.settings())
    slack.faults.add("chat.postMessage", "stall")
    sending = asyncio.create_task(leaving.outbox.send("card", Message("working"), CHANNEL))
    await eventually(lambda: slack.calls_to("chat.postMessage"))
    await leaving.close()
    await asyncio.wait([sending])
    assert sending.cancelled()


@pytest.mark.config(timing={"takeover": "1h"})  # Or the stalled call is cut off within seconds.
async def test_an_edit_that_lands_after_its_successor_is_put_right(bare_world, core):
    slack = bare_world.slack
    await core.outbox.send("card", Message("queued"), CHANNEL)
    await eventually(lambda: texts(bare_world))
    slack.faults.add("chat.update", "stall", times=1)
    slow = asyncio.create_task(core.outbox.send("card", Message("working")))
    await eventually(lambda: slack.calls_to("chat.update"))

    # As if its sender had been paused for longer than its claim.
    other = await Core.open(bare_world.settings())
    await other.database.write(lambda s: s.execute(update(Posting).values(claimed_until=None)))
    await other.outbox.send("card", Message("done"))
    await other.database.write(lambda s: s.execute(update(Posting).values(due_at=now())))
    await other.outbox.flush()
    await other.close()
    await eventually(lambda: texts(bare_world) == ["done"])

    slack.faults.clear()
    await slow
    [card] = slack.messages()
    await eventually(lambda: "*working*" in card.history and texts(bare_world) == ["done"])


async def test_when_throttled_a_new_thread_goes_before_replies_and_no_history_is_read(bare_world):
    core = await Core.open(bare_world.settings())
    await core.outbox.send("old", Message("Old card"), CHANNEL)
    bare_world.slack.faults.add("chat.postMessage", "rate_limit", times=2, seconds=0)
    with time_machine.travel(now(), tick=False):
        await core.outbox.send("reply", Message("Reply"), under="old")
        await core.outbox.send("new", Message("New card"), CHANNEL)

    async def all_sent():
        await core.outbox.flush()
        return [call.outcome for call in bare_world.slack.calls].count("ok") == 3

    def due(session):
        return {key: session.get(Posting, key).due_at for key in ("reply", "new")}

    waiting = await core.database.read(due)
    await eventually(all_sent)
    await core.close()
    assert waiting["new"] < waiting["reply"]
    assert {call.method for call in bare_world.slack.calls} == {"chat.postMessage"}


async def test_when_throttled_what_can_wait_goes_after_later_cards_and_their_replies(bare_world):
    core = await Core.open(bare_world.settings())
    await core.outbox.send("card", Message("card"), CHANNEL)
    bare_world.slack.faults.add("chat.postMessage", "rate_limit", times=3, seconds=0)

    def put(session):
        core.outbox.put(session, "other", Message("other"), CHANNEL, can_wait=True)
        core.outbox.put(session, "page", Message("page"), under="card")
        core.outbox.put(session, "approval", Message("approval"), CHANNEL)

    with time_machine.travel(now(), tick=False) as clock:
        await core.database.write(put)
        for _ in range(20):
            await core.outbox.flush()
            clock.shift(0.25)
    await core.close()
    assert texts(bare_world) == ["card", "approval", "page", "other"]


@pytest.mark.config(timing={"takeover": "1h"})  # Or the stalled call is cut off within seconds.
async def test_a_slow_call_holds_up_neither_other_threads_nor_replies_to_its_card(bare_world, core):
    slack = bare_world.slack

    def put(key, words, **place):
        return core.database.write(lambda s: core.outbox.put(s, key, Message(words), **place))

    await core.outbox.send("card", Message("card"), CHANNEL)
    await eventually(lambda: texts(bare_world))
    slack.faults.add("chat.update", "stall")
    await put("card", "edited")
    await eventually(lambda: slack.calls_to("chat.update"))
    await put("other", "other", to=CHANNEL)
    await put("page", "page", under="card")

    await eventually(lambda: {"other", "page"} <= set(texts(bare_world)))
    # The stalled call has not timed out yet.
    assert await core.database.read(lambda s: s.get(Posting, "card").claimed_until)
    assert len(slack.calls_to("chat.update")) == 1


@pytest.mark.config(access={"on_call": [ON_CALL_GROUP]})
async def test_what_the_channel_refuses_goes_to_on_call_and_is_not_tried_again(bare_world):
    slack, core = bare_world.slack, await Core.open(bare_world.settings())
    outbox = Outbox(core.database, core.slack, core.settings.timing, core.settings.access)
    slack.workspace.channels[OPS].members.remove(BOT)
    await outbox.send("card", Message("l4 is down"), CHANNEL)
    await outbox.send("cause", Message("Out of memory"), under="card")
    await outbox.flush()

    for person in (bare_world.on_call, bare_world.second_on_call):
        card, cause = person.messages
        assert "l4 is down" in card.text and "Invite me" in card.text
        assert cause.thread_ts == card.ts
    assert not await core.database.read(lambda s: s.scalar(select(func.max(Posting.due_at))))

    slack.workspace.channels[OPS].members.add(BOT)
    await outbox.send("card", Message("l4 is back"))
    await core.close()
    assert [message.text for message in slack.messages(OPS)] == ["*l4 is back*"]
    assert not slack.calls_to("conversations.history")


async def test_a_message_outlasts_a_bad_token_with_no_look_at_the_history(bare_world, core):
    bare_world.slack.faults.add("chat.postMessage", "error", times=3, error="invalid_auth")
    await core.outbox.send("card", Message("late"), CHANNEL)
    await eventually(lambda: texts(bare_world) == ["late"])
    assert not bare_world.slack.calls_to("conversations.history")


async def test_only_buttons_that_no_message_has_offered_for_long_are_pruned(bare_world, core):
    def offer(session, *commands):
        store_buttons(session, Message("", [Buttons([Button(name, name) for name in commands])]))

    def survivors(session):
        offer(session, "old", "offered again")
        bare_world.clock.advance(days=100)
        offer(session, "offered again", "new")
        prune_buttons(session, now() - timedelta(days=90))
        return set(session.scalars(select(StoredButton.command)))

    assert await core.database.write(survivors) == {"offered again", "new"}
