import asyncio

import aiohttp
import pytest
from slack_sdk.errors import SlackApiError

from sandbox.slack import (
    APP_TOKEN,
    BOT,
    MEMBER,
    ON_CALL,
    ON_CALL_GROUP,
    OPERATOR,
    OPS,
    PEOPLES_DM,
    SECOND_ON_CALL,
    UNJOINED_PRIVATE,
    UNJOINED_PUBLIC,
)
from tests.world.waiting import eventually

METADATA = {"event_type": "incident", "event_payload": {"id": "7"}}


async def test_only_the_bots_own_token_is_accepted(client, refusal):
    identity = await client.auth_test()
    assert identity["user_id"] == BOT
    assert "chat:write" in identity.headers["x-oauth-scopes"].split(",")
    assert await refusal(client.auth_test(token="xoxb-other")) == "invalid_auth"
    assert await refusal(client.auth_test(token=APP_TOKEN)) == "not_allowed_token_type"
    assert await refusal(client.api_call("chat.shout")) == "unknown_method"
    client.token = None
    assert await refusal(client.auth_test()) == "not_authed"


async def test_standing_alone_it_takes_any_well_formed_bot_token(slack, client, refusal):
    slack.any_token = True
    assert (await client.auth_test(token="xoxb-12-mine"))["ok"]
    assert await refusal(client.auth_test(token="xoxp-12-mine")) == "invalid_auth"


async def test_a_scope_that_the_manifest_lacks_is_named(slack, client, refusal):
    slack.workspace.scopes.remove("users:read")
    with pytest.raises(SlackApiError) as refused:
        await client.users_info(user=MEMBER)
    assert refused.value.response["needed"] == "users:read"

    slack.workspace.channels[UNJOINED_PRIVATE].members.add(BOT)
    slack.workspace.scopes.remove("groups:read")
    assert await refusal(client.conversations_info(channel=UNJOINED_PRIVATE)) == "missing_scope"
    assert (await client.conversations_history(channel=UNJOINED_PRIVATE))["messages"] == []


async def test_the_bot_posts_only_where_it_is_a_member(slack, client, refusal):
    slack.workspace.channels[OPS].archived = True
    expected = {
        "C0000NOPE1": "channel_not_found",
        UNJOINED_PRIVATE: "channel_not_found",
        PEOPLES_DM: "channel_not_found",
        UNJOINED_PUBLIC: "not_in_channel",
        OPS: "is_archived",
    }
    for channel, error in expected.items():
        assert await refusal(client.chat_postMessage(channel=channel, text="hi")) == error
    assert slack.messages() == []
    assert not (await client.conversations_info(channel=UNJOINED_PUBLIC))["channel"]["is_member"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({}, "no_text"),
        ({"text": "a", "channel": ""}, "invalid_arguments"),
        ({"text": "a", "markdown_text": "b"}, "markdown_text_conflict"),
        ({"blocks": "{"}, "invalid_blocks_format"),
        ({"text": "a", "metadata": "{"}, "invalid_metadata_format"),
        ({"text": "a", "metadata": {"event_type": "x"}}, "invalid_metadata_schema"),
        (
            {"text": "a", "metadata": METADATA | {"event_payload": {"a": "x" * 9000}}},
            "metadata_too_large",
        ),
    ],
)
async def test_a_malformed_post_is_refused(client, refusal, arguments, error):
    call = client.api_call("chat.postMessage", json={"channel": OPS, **arguments})
    assert await refusal(call) == error


async def test_long_text_is_split_when_posted_and_refused_when_edited(slack, client, refusal):
    posted = await client.chat_postMessage(channel="#ops", text="x" * 4001)
    assert [len(message.text) for message in slack.messages(OPS)] == [4000, 1]
    edit = client.chat_update(channel=OPS, ts=posted["ts"], text="é" * 2001)
    assert await refusal(edit) == "msg_too_long"


async def test_a_reply_to_a_missing_parent_lands_in_the_channel(slack, client):
    parent = await client.chat_postMessage(channel=OPS, text="parent")
    for thread_ts in ("1.000001", float(parent["ts"])):
        reply = await client.chat_postMessage(channel=OPS, text="lost", thread_ts=thread_ts)
        assert "thread_ts" not in reply["message"]
    await client.chat_postMessage(channel=OPS, text="found", thread_ts=parent["ts"])
    assert [reply.text for reply in slack.messages()[0].replies] == ["found"]


async def test_an_edit_drops_old_blocks_and_keeps_metadata(slack, client):
    blocks = [{"type": "markdown", "text": "first"}]
    posted = await client.chat_postMessage(channel=OPS, text="1", blocks=blocks, metadata=METADATA)
    await client.chat_update(channel=OPS, ts=posted["ts"], text="second")
    [message] = slack.messages()
    assert (message.history, message.metadata) == (["first", "second"], METADATA)
    await client.chat_update(channel=OPS, ts=posted["ts"], text="third", metadata={})
    assert not message.metadata


async def test_only_the_bots_own_lasting_messages_can_be_edited(slack, client, refusal):
    theirs = (await slack.person(MEMBER).says("hello")).message
    private = await client.chat_postEphemeral(channel=OPS, user=MEMBER, text="psst")
    expected = {theirs.ts: "cant_update_message", private["message_ts"]: "message_not_found"}
    for ts, error in expected.items():
        assert await refusal(client.chat_update(channel=OPS, ts=ts, text="x")) == error


async def test_an_ephemeral_message_reaches_one_member(slack, client, refusal):
    await client.chat_postEphemeral(channel=OPS, user=MEMBER, text="psst")
    assert [message.text for message in slack.person(MEMBER).messages] == ["psst"]
    assert slack.person(OPERATOR).messages == []
    assert (await client.conversations_history(channel=OPS))["messages"] == []
    absent = client.chat_postEphemeral(channel=OPS, user="U0000NOONE", text="x")
    assert await refusal(absent) == "user_not_in_channel"


async def test_history_pages_and_hides_metadata_unless_asked(client, refusal):
    posts = [await client.chat_postMessage(channel=OPS, text=t, metadata=METADATA) for t in "abc"]
    await client.chat_postMessage(channel=OPS, text="reply", thread_ts=posts[0]["ts"])

    pages = [
        page["messages"] async for page in await client.conversations_history(channel=OPS, limit=2)
    ]
    assert [[message["text"] for message in page] for page in pages] == [["c", "b"], ["a"]]
    assert pages[0][0]["metadata"] == {"event_type": "incident"}

    newer = await client.conversations_history(
        channel=OPS, oldest=posts[1]["ts"], include_all_metadata=True
    )
    assert [(each["text"], each["metadata"]) for each in newer["messages"]] == [("c", METADATA)]
    thread = await client.conversations_replies(channel=OPS, ts=posts[0]["ts"])
    assert [message["text"] for message in thread["messages"]] == ["a", "reply"]
    assert await refusal(client.conversations_replies(channel=OPS, ts="1.1")) == "thread_not_found"
    assert await refusal(client.conversations_history(channel=OPS, cursor="x")) == "invalid_cursor"
    assert await refusal(client.conversations_history(channel=UNJOINED_PUBLIC)) == "not_in_channel"


async def test_a_permalink_names_the_message_and_its_thread(client, refusal):
    parent = (await client.chat_postMessage(channel=OPS, text="a"))["ts"]
    reply = (await client.chat_postMessage(channel=OPS, text="b", thread_ts=parent))["ts"]
    link = (await client.chat_getPermalink(channel=OPS, message_ts=reply))["permalink"]
    assert f"/archives/{OPS}/p{reply.replace('.', '')}?thread_ts={parent}" in link
    gone = client.chat_getPermalink(channel=OPS, message_ts="1.1")
    assert await refusal(gone) == "message_not_found"


async def test_groups_are_read_as_they_are_now_and_only_on_a_paid_plan(slack, client, refusal):
    slack.workspace.groups[ON_CALL_GROUP].members.remove(SECOND_ON_CALL)
    assert (await client.usergroups_users_list(usergroup=ON_CALL_GROUP))["users"] == [ON_CALL]
    assert await refusal(client.usergroups_users_list(usergroup="S1")) == "no_such_subteam"
    slack.workspace.paid_plan = False
    assert await refusal(client.usergroups_list()) == "plan_upgrade_required"


async def test_a_method_over_its_budget_must_wait_while_others_go_on(slack, client):
    for _ in range(20):
        await client.usergroups_list()
    with pytest.raises(SlackApiError) as refused:
        await client.usergroups_list()
    assert refused.value.response.status_code == 429
    assert (await client.auth_test())["ok"]
    slack.advance(int(refused.value.response.headers["Retry-After"]))
    assert (await client.usergroups_list())["ok"]


async def test_a_flood_of_posts_to_one_channel_is_throttled(slack, client):
    flood = [client.chat_postMessage(channel=OPS, text="x") for _ in range(30)]
    await asyncio.gather(*flood, return_exceptions=True)
    assert {call.outcome for call in slack.calls} == {"ok", "ratelimited"}
    slack.rate_limits = False
    assert (await client.chat_postMessage(channel=OPS, text="x"))["ok"]


@pytest.mark.parametrize(
    ("kind", "raised", "posted"),
    [
        ("rate_limit", SlackApiError, 0),
        ("html_500", SlackApiError, 0),
        ("error", SlackApiError, 0),
        ("act_then_error", SlackApiError, 1),
        ("act_then_500", SlackApiError, 1),
        ("act_then_drop", aiohttp.ClientError, 1),
    ],
)
async def test_a_fault_hits_as_many_calls_as_asked(slack, client, kind, raised, posted):
    slack.faults.add("chat.postMessage", kind, times=1)
    with pytest.raises(raised):
        await client.chat_postMessage(channel=OPS, text="first")
    assert len(slack.messages()) == posted
    assert (await client.chat_postMessage(channel=OPS, text="second"))["ok"]


@pytest.mark.parametrize(("kind", "posted"), [("stall", 0), ("act_then_stall", 1)])
async def test_a_stalled_call_goes_on_when_the_fault_is_cleared(slack, client, kind, posted):
    slack.faults.add("*", kind)
    call = asyncio.create_task(client.chat_postMessage(channel=OPS, text="slow"))
    await eventually(lambda: slack.calls)
    assert (call.done(), len(slack.messages())) == (False, posted)
    slack.faults.clear()
    assert (await call)["ok"]
    assert len(slack.messages()) == 1
