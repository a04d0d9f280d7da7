import asyncio
import json
from pathlib import Path

import aiohttp
import pytest
from aiohttp.test_utils import TestServer
from slack_bolt.adapter.socket_mode.aiohttp import AsyncSocketModeHandler
from slack_bolt.async_app import AsyncApp
from slack_sdk.webhook.async_client import AsyncWebhookClient

from sandbox.slack import (
    APP_TOKEN,
    BOT,
    MEMBER,
    ON_CALL,
    OPERATOR,
    OPS,
    OTHER_BOT,
    OUTSIDER,
    SIGNING_SECRET,
    TEAM,
    UNJOINED_PRIVATE,
    NotPossible,
)
from sandbox.slack.messages import Content
from tests.world.waiting import eventually


def plain(text):
    return {"type": "plain_text", "text": text}


APPROVE = {"type": "button", "text": plain("Approve"), "action_id": "approve", "value": "7"}
NAME = {"type": "plain_text_input", "action_id": "name"}
MODAL = {
    "type": "modal",
    "callback_id": "confirm",
    "title": plain("Delete l4?"),
    "submit": plain("Delete"),
    "blocks": [{"type": "input", "block_id": "name", "label": plain("Name"), "element": NAME}],
}


async def echo(ack, command):
    await ack(command["text"] or "empty")


async def just_ack(ack):
    await ack()


@pytest.fixture
async def card(slack, client):
    blocks = [{"type": "actions", "elements": [APPROVE]}]
    await client.chat_postMessage(channel=OPS, text="Delete?", blocks=blocks)
    return slack.messages()[0]


async def test_a_command_arrives_escaped_and_linked_and_its_ack_is_private(slack, bolt):
    bolt.command("/gemma")(echo)
    line = "/gemma a<b & @on-call #ops http://x.io/?a=1&b=2, a.io me@a.io"
    exchange = await slack.person(MEMBER).types(line, UNJOINED_PRIVATE)
    [reply] = exchange.responses
    assert reply.fallback == (
        f"a&lt;b &amp; <@{ON_CALL}|on-call> <#{OPS}|ops> <http://x.io/?a=1&amp;b=2>, "
        "<http://a.io|a.io> <mailto:me@a.io|me@a.io>"
    )
    assert (reply.only_for, reply.channel) == (MEMBER, UNJOINED_PRIVATE)


async def test_an_in_channel_ack_shows_everyone_the_command(slack, bolt):
    @bolt.command("/gemma")
    async def public(ack):
        await ack(text="done", response_type="in_channel")

    await slack.person(MEMBER).types("/gemma status")
    assert [each.text for each in slack.person(ON_CALL).messages] == ["/gemma status", "done"]


async def test_a_late_ack_shows_a_timeout(slack, bolt):
    released = asyncio.Event()

    @bolt.command("/gemma")
    async def slow(ack):
        await released.wait()
        await ack("too late")

    slack.ack_limit = 0.05
    exchange = await slack.person(MEMBER).types("/gemma status")
    released.set()
    assert exchange.error == "operation_timeout"
    assert "operation_timeout" in slack.person(MEMBER).messages[0].text


async def test_a_bot_with_another_secret_refuses_the_request(slack, bolt):
    bolt.command("/gemma")(echo)
    slack.signing_secret = "another"
    assert (await slack.person(MEMBER).types("/gemma status")).error == "http_error"
    assert "dispatch_failed" in slack.person(MEMBER).messages[0].text


async def test_a_broken_ack_body_is_an_error(slack, bolt):
    @bolt.command("/gemma")
    async def broken(ack):
        await ack(blocks=[{"type": "section"}])

    assert (await slack.person(MEMBER).types("/gemma")).error == "invalid_blocks"


async def test_commands_cannot_come_from_a_thread_or_an_outsider(slack, card):
    with pytest.raises(NotPossible):
        await slack.person(MEMBER).says("/gemma status", thread=card)
    with pytest.raises(NotPossible):
        await slack.person(OUTSIDER).types("/gemma status")


async def test_a_response_url_works_five_times_and_for_half_an_hour(slack, bolt):
    bolt.command("/gemma")(just_ack)
    first, second = [await slack.person(MEMBER).types("/gemma") for _ in range(2)]
    webhook = AsyncWebhookClient(first.payload["response_url"])
    bodies = [(await webhook.send(text="hi", replace_original=True)).body for _ in range(6)]
    assert bodies == ["ok"] * 5 + ["used_url"]
    assert len(slack.person(MEMBER).messages) == 5
    slack.advance(1801)
    late = await AsyncWebhookClient(second.payload["response_url"]).send(text="hi")
    assert (late.status_code, late.body) == (404, "expired_url")


async def test_a_reply_to_a_click_overwrites_the_card_unless_told_not_to(slack, bolt, card):
    bolt.action("approve")(just_ack)
    click = await slack.person(MEMBER).clicks(card, "Approve")
    webhook = AsyncWebhookClient(click.payload["response_url"])
    await webhook.send(text="Not you", replace_original=False)
    assert (card.buttons, click.responses[0].only_for) == (["Approve"], MEMBER)
    await webhook.send(text="Gone")
    assert (card.buttons, card.text) == ([], "Gone")


async def test_an_outsiders_click_differs_only_in_the_users_team(slack, bolt, card):
    seen = asyncio.Queue()

    @bolt.action("approve")
    async def approve(ack, body):
        seen.put_nowait(body)
        await ack()

    await slack.person(OUTSIDER).clicks(card, "Approve", value="forged")
    body = seen.get_nowait()
    assert body["team"]["id"] == TEAM != body["user"]["team_id"]
    assert body["actions"][0]["value"] == "forged"


async def test_a_modal_stays_open_until_the_bot_accepts_it(slack, bolt, card):
    @bolt.action("approve")
    async def approve(ack, body, client):
        await client.views_open(trigger_id=body["trigger_id"], view=MODAL)
        await ack()

    @bolt.view("confirm")
    async def confirm(ack, view):
        if view["state"]["values"]["name"]["name"]["value"] == "l4":
            await ack()
        else:
            await ack(response_action="errors", errors={"name": "Type l4"})

    on_call = slack.person(ON_CALL)
    await on_call.clicks(card, "Approve")
    assert (on_call.modal.title, slack.person(MEMBER).modal) == ("Delete l4?", None)
    assert (await on_call.submits()).attempts == 0
    await on_call.submits("l5")
    assert on_call.modal.errors == {"name": "Type l4"}
    await on_call.submits({"name": "l4"})
    assert on_call.modal is None


async def test_a_trigger_opens_one_valid_modal_and_only_at_once(slack, bolt, client, refusal):
    bolt.command("/gemma")(just_ack)
    first, second = [await slack.person(MEMBER).types("/gemma") for _ in range(2)]

    def open_with(trigger_id, **changes):
        return client.views_open(trigger_id=trigger_id, view=MODAL | changes)

    assert await refusal(open_with("1.2.3")) == "invalid_trigger_id"
    assert await refusal(open_with(first.trigger_id, title=plain("x" * 25))) == "invalid_arguments"
    huge = [{"type": "section", "text": plain("x" * 3000)}] * 100
    assert await refusal(open_with(first.trigger_id, blocks=huge)) == "view_too_large"
    view = (await open_with(first.trigger_id))["view"]
    assert await refusal(open_with(first.trigger_id)) == "exchanged_trigger_id"
    slack.advance(slack.ack_limit + 1)
    assert await refusal(open_with(second.trigger_id)) == "expired_trigger_id"

    update = {"view_id": view["id"], "hash": view["hash"], "view": MODAL}
    await client.views_update(**update)
    assert await refusal(client.views_update(**update)) == "hash_conflict"
    assert await refusal(client.views_update(view_id="V1", view=MODAL)) == "not_found"
    slack.workspace.install_first_release()
    home = client.views_publish(user_id=MEMBER, view={"type": "home", "blocks": []})
    assert await refusal(home) == "not_enabled"


async def test_the_bot_hears_mentions_and_direct_messages(slack, bolt, card):
    heard = []

    @bolt.event("app_mention")
    @bolt.event("message")
    async def listen(body):
        heard.append(body)

    member = slack.person(MEMBER)
    await member.says("not for the bot")
    await member.mentions("why?", thread=card)
    await member.sends_dm("hello")
    await eventually(lambda: len(heard) == 2)

    mention, dm = (body["event"] for body in heard)
    assert (mention["text"], mention["thread_ts"]) == (f"<@{BOT}> why?", card.ts)
    assert (dm["type"], dm["channel_type"]) == ("message", "im")
    assert len({body["event_id"] for body in heard}) == 2


async def test_the_bot_hears_its_own_direct_messages(slack, client):
    app = AsyncApp(client=client, signing_secret=SIGNING_SECRET, ignoring_self_events_enabled=False)
    heard = asyncio.Queue()

    @app.event("message")
    async def listen(event):
        heard.put_nowait(event)

    async with TestServer(app.web_app()) as server:
        slack.request_urls = [f"http://127.0.0.1:{server.port}/slack/events"]
        opened = await client.conversations_open(users=MEMBER)
        await client.chat_postMessage(channel=opened["channel"]["id"], text="Lease ends soon")
        assert (await heard.get())["user"] == BOT
    assert [message.text for message in slack.person(MEMBER).messages] == ["Lease ends soon"]


async def test_an_event_that_is_not_acked_is_retried_three_times(slack, bolt):
    tries = []

    @bolt.middleware
    async def note(request, next_):
        headers = request.headers
        tries.append(headers.get("x-slack-retry-num", []) + headers.get("x-slack-retry-reason", []))
        await next_()

    slack.retry_delays = [0, 0, 0]
    await slack.person(MEMBER).mentions("nobody listens")
    await eventually(lambda: len(tries) == 4)
    assert tries == [[], ["1", "http_error"], ["2", "http_error"], ["3", "http_error"]]


async def test_several_request_urls_take_turns(slack, bolt):
    bolt.command("/gemma")(echo)
    slack.request_urls.append(f"{slack.url}/nobody")
    errors = [(await slack.person(MEMBER).types("/gemma")).error for _ in range(4)]
    assert errors == [None, "http_error"] * 2


async def test_socket_mode_carries_commands_clicks_and_events(slack, client, card):
    app = AsyncApp(client=client, request_verification_enabled=False)
    app.command("/gemma")(echo)
    app.action("approve")(just_ack)

    @app.event("app_mention")
    async def answer(say):
        await say("heard")

    handler = AsyncSocketModeHandler(app, APP_TOKEN)
    await handler.connect_async()
    try:
        await eventually(lambda: slack.socket_connections)
        operator = slack.person(OPERATOR)
        assert (await operator.types("/gemma status")).responses[0].text == "status"
        assert (await operator.clicks(card, "Approve")).error is None
        await operator.mentions("hello")
        await slack.wait_for_message("heard")
    finally:
        await handler.close_async()


def test_the_two_manifests_differ_only_in_how_slack_reaches_the_bot():
    folder = Path(__file__).parents[3] / "infra" / "slack"
    http, socket = (
        json.loads((folder / f"manifest-{name}.json").read_text()) for name in ("http", "socket")
    )
    urls = {
        http["features"]["slash_commands"][0].pop("url"),
        http["settings"]["interactivity"].pop("request_url"),
        http["settings"]["event_subscriptions"].pop("request_url"),
    }
    assert [url.endswith("/slack/events") for url in urls] == [True]
    http["settings"]["socket_mode_enabled"] = not http["settings"]["socket_mode_enabled"]
    assert http == socket


async def test_a_field_keeps_its_state_until_its_ids_change(slack, bolt, client, refusal):
    def view(action_id, initial):
        options = [{"text": {"type": "plain_text", "text": word}, "value": word} for word in "ab"]
        picker = {"type": "static_select", "action_id": action_id, "options": options}
        picker["initial_option"] = options[0] | {"value": initial}
        field = {
            "type": "input",
            "block_id": "pick",
            "label": options[0]["text"],
            "element": picker,
        }
        labels = {"title": options[0]["text"], "submit": options[0]["text"]}
        return {"type": "modal", **labels, "blocks": [field]}

    async def chosen_after(action_id):
        updated = await client.views_update(view_id=person.modal.id, view=view(action_id, "a"))
        return updated["view"]["state"]["values"]["pick"][action_id]["selected_option"]["value"]

    bolt.command("/gemma")(just_ack)
    person = slack.person(MEMBER)
    trigger = (await person.types("/gemma")).trigger_id
    not_offered = client.views_open(trigger_id=trigger, view=view("one", "z"))
    assert await refusal(not_offered) == "invalid_arguments"
    await client.views_open(trigger_id=trigger, view=view("one", "a"))

    assert await person.chooses("pick", "b") is None, "It did not ask to be told"
    assert (await chosen_after("one"), await chosen_after("two")) == ("b", "a")


async def test_an_attached_file_needs_the_bots_token_and_its_scope(slack, bolt, client, refusal):
    async def fetched(**headers):
        async with aiohttp.request("GET", attached["url_private"], headers=headers) as response:
            return response.status, response.content_type, await response.text()

    @bolt.event("app_mention")
    async def hear():
        pass

    file = slack.new_file("vllm log.txt", b"CUDA out of memory")
    said = await slack.person(MEMBER).mentions("why?", files=[file])
    (attached,) = said.payload["event"]["files"]
    bearer = f"Bearer {client.token}"

    assert await fetched(Authorization=bearer) == (200, "text/plain", "CUDA out of memory")
    assert (await fetched())[:2] == (200, "text/html")
    assert (await client.files_info(file=file.id))["file"] == attached
    slack.workspace.install_first_release()
    assert "Sign in" in (await fetched(Authorization=bearer))[2]
    assert await refusal(client.files_info(file=file.id)) == "missing_scope"


async def test_a_shortcut_carries_another_bots_message(slack, bolt):
    @bolt.shortcut("diagnose_message")
    async def quote(ack, shortcut, respond):
        await respond(shortcut["message"]["attachments"][0]["text"])
        await ack()

    alert = slack.post(OPS, Content(), user=OTHER_BOT)
    alert.attachments = [{"text": "Pod restarted"}]

    used = await slack.person(MEMBER).uses_shortcut(alert, "Diagnose this")

    assert [(each.text, each.only_for) for each in used.responses] == [("Pod restarted", MEMBER)]
    assert "user" not in used.payload["message"]
