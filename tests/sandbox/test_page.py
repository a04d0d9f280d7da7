"""The page in Chromium, with a small Bolt app in place of the product."""

import io
from pathlib import Path

import pytest
from aiohttp.test_utils import TestServer
from matplotlib.image import imsave
from playwright.async_api import async_playwright, expect
from slack_bolt.async_app import AsyncApp
from slack_sdk.web.async_client import AsyncWebClient

from sandbox.server import PROJECT, ModelStatus, Sandbox
from sandbox.slack import BOT_TOKEN, MEMBER, ON_CALL, OPS, SIGNING_SECRET, TEAM
from sandbox.vllm.program import Vllm
from tests.programs import require_program

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"
SCROLLS_SIDEWAYS = """[...document.querySelectorAll("html, body > *, #scroller")]
    .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id)"""


def plain(text):
    return {"type": "plain_text", "text": text}


def section(text):
    return {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}


@pytest.fixture
async def box(request):
    async with Sandbox(boot_seconds=0.05, vllm=getattr(request, "param", None)) as sandbox:
        sandbox.slack.ack_limit = 30
        yield sandbox


@pytest.fixture
def client(box):
    return AsyncWebClient(BOT_TOKEN, base_url=box.slack.api_url)


@pytest.fixture
async def page(box):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=require_program("chromium"))
        page = await browser.new_page(viewport={"width": 1400, "height": 900}, timezone_id="UTC")
        expect.set_options(timeout=30_000)
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: sent.url.startswith(box.url) or problems.append(sent.url))
        await page.goto(box.url)
        yield page
        await browser.close()
    assert problems == []


@pytest.fixture
async def approving_bot(box, client):
    app = AsyncApp(client=client, signing_secret=SIGNING_SECRET)

    @app.command("/gemma")
    async def request(ack, say):
        button = {"type": "button", "text": plain("Approve"), "action_id": "approve"}
        await say("Delete?", blocks=[{"type": "actions", "elements": [button]}])
        await ack()

    @app.action("approve")
    async def approve(ack, body, respond):
        await ack()
        if body["user"]["id"] != ON_CALL:
            await respond("You are not on call", replace_original=False)
            return
        field = {"type": "plain_text_input", "action_id": "name"}
        blocks = [{"type": "input", "block_id": "name", "label": plain("Name"), "element": field}]
        view = {"type": "modal", "title": plain("Sure?"), "submit": plain("Delete")}
        view |= {"callback_id": "sure", "blocks": blocks}
        await client.views_open(trigger_id=body["trigger_id"], view=view)

    @app.view("sure")
    async def sure(ack, view):
        right = view["state"]["values"]["name"]["name"]["value"] == "l4"
        await (ack() if right else ack(response_action="errors", errors={"name": "Not that one"}))

    async with TestServer(app.web_app()) as server:
        box.slack.request_urls = [f"http://127.0.0.1:{server.port}/slack/events"]
        yield


async def test_on_a_phone_a_person_follows_the_guide_and_approves_as_on_call(page, approving_bot):
    await page.set_viewport_size({"width": 320, "height": 700})
    await page.get_by_role("button", name="Guide").click()
    await page.get_by_role("button", name="/gemma teardown l4").click()
    await page.keyboard.press("Enter")
    await page.get_by_role("button", name="Approve").click()
    refusal = page.get_by_role("article").filter(has_text="You are not on call")
    await expect(refusal).to_contain_text("Only visible to you")
    assert await page.evaluate(SCROLLS_SIDEWAYS) == []

    await page.get_by_role("button", name="On-call", exact=True).click()
    await expect(refusal).to_have_count(0)
    await page.reload()
    await page.get_by_role("button", name="Approve").click()
    await page.get_by_label("Name").fill("l5")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog")).to_contain_text("Not that one")
    await page.get_by_label("Name").fill("l4")
    await page.get_by_role("button", name="Delete").click()
    await expect(page.get_by_role("dialog")).to_have_count(0)
    await expect(page.locator("#steps .done")).to_have_count(0)  # Typed, but nothing came of it.


async def test_messages_are_drawn_as_in_slack_and_text_stays_text(box, page, client):
    span = {"type": "text", "text": MARKUP}
    blocks = [
        {"type": "header", "text": plain(f":fire: {MARKUP}")},
        section(f"*bold* max_num_seqs `a &lt; b` <@{ON_CALL}> &lt;!here&gt; {MARKUP}"),
        section("<!date^86400^{date_num}|x> <https://a.example|docs> <javascript:alert(1)|trap>"),
        {"type": "markdown", "text": f"- {MARKUP}\n- [trap](javascript:alert)"},
        {"type": "table", "rows": [[{"type": "raw_text", "text": MARKUP}]]},
        {"type": "rich_text", "elements": [{"type": "rich_text_quote", "elements": [span]}]},
    ]
    parent = await client.chat_postMessage(channel=OPS, text="x", blocks=blocks)
    card = page.get_by_role("article").first
    await expect(card.locator("h3")).to_have_text(f"🔥 {MARKUP}")
    await expect(card.locator(".section b")).to_have_text("bold")
    await expect(card.locator(".mention")).to_have_text(["@On-call"])
    await expect(card.get_by_role("link")).to_have_text(["docs"])
    await expect(card).to_contain_text("max_num_seqs a < b @On-call <!here>")
    await expect(card).to_contain_text("1970-01-02")
    assert (await card.inner_text()).count(MARKUP) == 5

    thread = {"channel": OPS, "thread_ts": parent["ts"]}
    recipient = {"recipient_user_id": MEMBER, "recipient_team_id": TEAM}
    stream = await client.chat_startStream(**thread, **recipient, markdown_text="```sh\nvllm")
    await expect(page.locator(".thread pre")).to_have_text("vllm")
    await page.get_by_label("Reply in thread").fill("half a thought")
    await client.chat_stopStream(channel=OPS, ts=stream["ts"], markdown_text=" serve\n```")
    await expect(page.locator(".thread pre")).to_have_text("vllm serve")
    await page.keyboard.press("Enter")
    await expect(page.locator(".thread article").last).to_contain_text("half a thought")

    picture = io.BytesIO()
    imsave(picture, [[0, 1, 2]], format="png")
    uploads = [
        {"file": picture.getvalue(), "filename": "a.png"},
        {"content": "1", "filename": "a.csv"},
    ]
    await client.files_upload_v2(**thread, file_uploads=uploads)
    await expect(page.locator("figure img")).to_have_js_property("naturalWidth", 3)
    await expect(page.locator("a[download]")).to_contain_text("a.csv")


async def test_the_panel_shows_the_model_and_breaks_the_cloud(box, page):
    box.model_status = ModelStatus("Gemma", "Downloading", 0.25)
    await expect(page.get_by_role("progressbar")).to_have_js_property("value", 0.25)
    await expect(page.get_by_role("button", name="Crash the server")).to_be_disabled()

    await page.set_viewport_size({"width": 320, "height": 600})
    await page.get_by_role("button", name="Cloud").click()
    box.google.create_vm(PROJECT, "chat", labels={"gemma-ops-backend": "chat"})
    await expect(page.locator("#resources")).to_contain_text("vLLM serving")
    await expect(page.locator("#steps .done h3")).to_have_text(["Deploy"])
    await expect(page.get_by_role("button", name="Preempt it")).to_be_disabled()  # It is not spot.
    await expect(page.locator("#vllm")).to_have_text("vLLM is simulated.")
    assert await page.evaluate(SCROLLS_SIDEWAYS) == []
    for button, state in [
        ("Overload", "overloaded"),
        ("End the load", "serving"),
        ("Freeze", "frozen"),
        ("Unfreeze", "serving"),
        ("Cut its weights short", "down"),
    ]:
        await page.get_by_role("button", name=button).click()
        await expect(page.locator("#resources")).to_contain_text(f"vLLM {state}")
    await page.evaluate(
        'import("/sandbox/static/js/session.js").then(({send}) => send("crash", {name: "l9"}))'
    )
    await expect(page.get_by_role("status")).to_be_in_viewport()
    await expect(page.get_by_role("status")).to_contain_text("no server called l9")

    box.google.write_log({"textPayload": "Killed", "labels": {"gemma-ops-backend": "chat"}})
    await expect(page.locator("#log .matched").last).to_have_text("Killed")

    async with page.expect_response("**/faults/google"):
        await page.get_by_role("switch", name="Stock-out").click()
    assert box.google.faults.is_out_of_stock("us-central1-a")


@pytest.mark.parametrize("box", [Vllm(Path("never-started"))], indirect=True)
async def test_the_panel_says_when_vllm_is_real_and_what_is_changed(box, page):
    await page.get_by_text("Servers run real vLLM").click()
    await expect(page.locator("#vllm li:visible")).to_have_text(Vllm(Path()).changes)


async def test_files_reach_the_app_from_the_composer_and_from_a_shortcuts_form(box, client, page):
    app = AsyncApp(client=client, signing_secret=SIGNING_SECRET)

    def contents(files):
        return " ".join(box.slack.files[file["id"]].content.decode() for file in files)

    @app.event("app_mention")
    async def read(event, say):
        await say(f"It says {contents(event['files'])}")

    @app.shortcut("diagnose_message")
    async def ask(ack, body):
        await ack()
        field = {"type": "file_input", "action_id": "log", "filetypes": ["log"]}
        blocks = [{"type": "input", "block_id": "log", "label": plain("Log"), "element": field}]
        view = {"type": "modal", "title": plain("Which?"), "submit": plain("Read")}
        view |= {"callback_id": "which", "blocks": blocks}
        await client.views_open(trigger_id=body["trigger_id"], view=view)

    @app.view("which")
    async def echo(ack, view):
        files = view["state"]["values"]["log"]["log"]["files"]
        await ack(response_action="errors", errors={"log": f"Got {contents(files)}"})

    def file(name, text):
        return {"name": name, "mimeType": "text/plain", "buffer": text.encode()}

    async with TestServer(app.web_app()) as server:
        box.slack.request_urls = [f"http://127.0.0.1:{server.port}/slack/events"]
        await page.get_by_label("Attach").set_input_files(file("a.log", "né first"))
        await page.get_by_label("Message", exact=True).fill("@gemma why?")
        await page.keyboard.press("Enter")
        answer = page.get_by_role("article").filter(has_text="It says né first")
        await answer.get_by_label("More actions").click()
        await answer.get_by_role("button", name="Diagnose this").click()

        modal = page.locator("#modal")
        for name, outcome in (("b.exe", "Upload only log."), ("b.log", "Got second")):
            await modal.get_by_label("Log").set_input_files(file(name, "second"))
            await modal.get_by_role("button", name="Read").click()
            await expect(modal).to_contain_text(outcome)
