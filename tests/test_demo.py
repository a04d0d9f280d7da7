"""The demo's steps, in Chromium, with the real bot, function and model as processes."""

import os
import re

import pytest
from playwright.async_api import async_playwright, expect

from tests.demo_process import DEMO, started
from tests.programs import require_program
from tests.real_model import ANALYSIS_SECONDS

# To renew the README's picture: SCREENSHOT=docs/demo.png pytest tests/test_demo.py
SCREENSHOT = os.environ.get("SCREENSHOT")
# A deploy's stage is shown for two seconds or less, so the page keeps each text that it draws.
KEEP_TEXTS = """() => {
    const texts = new Set();
    const keep = () => {
        for (const message of document.querySelectorAll("article")) {
            if (message.checkVisibility()) texts.add(message.innerText);
        }
    };
    new MutationObserver(keep).observe(document.body, { childList: true, subtree: true });
    return texts;
}"""


@pytest.fixture
def demo_url(real_model):
    with started(*DEMO, "--model-url", real_model) as demo:
        yield demo.url


@pytest.fixture
async def page(demo_url):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=require_program("chromium"))
        expect.set_options(timeout=120_000)
        page = await browser.new_page(viewport={"width": 1480, "height": 960})
        await page.goto(demo_url)
        yield page
        await browser.close()


@pytest.mark.timeout(1200)
@pytest.mark.slow
async def test_deploy_ask_benchmark_crash_and_tear_down(page):
    def message(text):
        return page.get_by_role("article").filter(has_text=re.compile(text, re.DOTALL))

    async def send(line):
        await page.fill("#composer textarea", line)
        await page.press("#composer textarea", "Enter")

    await send("/gemma deploy l9")
    await expect(message("no preset l9")).to_be_visible()
    await expect(page.locator("#steps .done")).to_have_count(0)
    kept = await page.evaluate_handle(KEEP_TEXTS)
    await send("/gemma deploy l4")
    await expect(message(r"l4 is ready.*us-central1-.*\$\d")).to_be_visible()
    shown = await kept.evaluate("(texts) => [...texts].join()")
    stages = "Deploying l4: (requested|provisioning).*Deploying l4: loading"
    assert re.search(stages, shown, re.DOTALL), shown
    await expect(message("Deploying l4|l4 is ready")).to_have_count(1)

    await send("/gemma status")
    await expect(message("1 of 1 backend ready")).to_be_visible()
    await send("/gemma check l4")
    await expect(message("l4 is healthy")).to_be_visible()
    await send("/gemma ask --max-tokens 40 why is my GPU out of memory?")
    await expect(message(r"(\w+ ){3}.*TTFT [\d,]+ ms · [\d.,]+ tokens/s").last).to_be_visible()

    await send("/gemma bench l4 --concurrency 1,4 --context 128,1k --output-tokens 16")
    await expect(page.locator("article table").first).to_be_visible()
    await expect(page.locator(".thread img").first).to_be_visible()

    await page.get_by_role("button", name="Crash the server").click()
    analysis = page.locator(".thread article").filter(has_text="SmolLM2")
    await expect(analysis).to_be_visible(timeout=ANALYSIS_SECONDS * 1000)
    await expect(message("out of memory.*entr(y|ies) · first").first).to_be_visible()

    await expect(message("Resolved · l4").first).to_be_visible()
    await page.get_by_role("button", name="Starve its KV cache").click()
    fix = page.get_by_role("button", name="Set max-model-len 32768 → 19200").first
    await expect(fix).to_be_visible()
    if SCREENSHOT:
        await page.screenshot(path=SCREENSHOT)
    await fix.click()
    await expect(message("Resolved · l4.*Fixed with update").first).to_be_visible()

    await send("/gemma teardown l4")
    await page.get_by_role("button", name="Approve").click()
    await expect(message("you are not on call")).to_be_visible()
    await expect(page.locator("#resources")).to_contain_text("l4")
    await page.get_by_role("button", name="Backup on-call").click()
    await page.get_by_role("button", name="Approve").click()
    await expect(message("Deleted l4")).to_be_visible()
    await expect(page.locator("#resources")).not_to_contain_text("l4")
    await expect(page.locator("#steps .done")).to_have_count(5)
