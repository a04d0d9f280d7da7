"""The demo's model, fetched from a stand-in for Hugging Face on loopback."""

import asyncio
import hashlib
import signal
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sandbox.cache import GEMMA, SMALL, cache_folder, find_llama_server, weights_path
from sandbox.demo.model.supply import supply_model
from sandbox.server import Sandbox
from tests.real_model import require_small_model

WEIGHTS = b"GGUF" + bytes(24_000_000)


class Hub:
    def __init__(self):
        self.status = 200
        self.stall = False
        self.stalled = asyncio.Event()

    async def serve(self, request):
        if self.status != 200:
            return web.Response(status=self.status)
        headers = {
            "X-Repo-Commit": "a" * 40,
            "ETag": f'"{hashlib.sha256(WEIGHTS).hexdigest()}"',
            "Content-Length": str(len(WEIGHTS)),
        }
        if request.method == "HEAD" or not self.stall:
            return web.Response(body=WEIGHTS, headers=headers)
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(WEIGHTS[:-1000])
        self.stalled.set()
        return await asyncio.Future()


@pytest.fixture
async def hub(tmp_path, monkeypatch):
    """Also gives the test an empty cache, and a llama-server on PATH that loads nothing."""
    stand_in, app = Hub(), web.Application()
    app.router.add_get("/{file:.*}", stand_in.serve)
    (tmp_path / "llama-server").write_text("#!/bin/sh\necho unknown architecture; exit 1\n")
    (tmp_path / "llama-server").chmod(0o755)
    async with TestServer(app) as server:
        monkeypatch.setenv("HF_ENDPOINT", str(server.make_url("")))
        for name in ("HOME", "XDG_CACHE_HOME", "HF_HOME", "PATH"):
            monkeypatch.setenv(name, str(tmp_path))
        yield stand_in


@pytest.fixture
def real_files():
    require_small_model()
    return find_llama_server(), weights_path(SMALL)


def fetch_gemma():
    command = (sys.executable, "-m", "sandbox", "fetch-model", "gemma")
    return asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)


def cached_bytes():
    return sum(file.stat().st_size for file in cache_folder().rglob("*") if file.is_file())


@asynccontextmanager
async def supplied(folder, until):
    """Gives the sandbox, and all that it was told, once a status satisfies `until`."""
    told = asyncio.Queue()
    async with Sandbox() as box:
        supply = asyncio.create_task(supply_model(box, None, folder, told.put_nowait))
        try:
            statuses = [await told.get()]
            while not until(statuses[-1]):
                statuses.append(await told.get())
            yield box, statuses
        finally:
            supply.cancel()
            with suppress(asyncio.CancelledError):
                await supply


async def test_the_converted_model_knows_the_capital_of_france(real_model):
    async with openai.AsyncOpenAI(base_url=real_model, api_key="none", max_retries=0) as client:
        answer = await client.chat.completions.create(
            model=SMALL.name,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            max_tokens=7,
            temperature=0,
        )
    assert answer.choices[0].message.content == "The capital of France is Paris."


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
async def test_an_interrupted_download_is_never_taken_for_a_model(hub, how):
    hub.stall = True
    first = await fetch_gemma()
    await hub.stalled.wait()
    first.send_signal(how)
    await first.communicate()
    assert not weights_path(GEMMA).exists()

    hub.stall = False
    second = await fetch_gemma()
    await second.communicate()
    assert weights_path(GEMMA).read_bytes() == WEIGHTS
    assert cached_bytes() == len(WEIGHTS)


@pytest.mark.slow
async def test_when_gemma_is_refused_the_page_says_so_and_names_the_small_model(
    real_files, hub, tmp_path
):
    hub.status = 403
    (tmp_path / "llama-server").unlink()
    cache_folder().mkdir(parents=True)
    for link, real in zip(
        [tmp_path / "llama-server", weights_path(SMALL)], real_files, strict=True
    ):
        link.symlink_to(real)

    async with supplied(tmp_path, lambda status: status.name == SMALL.name) as (box, _):
        assert "Gemma 4 E2B could not be fetched" in box.model_status.detail
        assert "HTTP 403" in box.model_status.detail
        assert box.google.model_url.startswith("http://127.0.0.1:")


@pytest.mark.slow
async def test_when_no_model_can_be_had_the_demo_goes_on_with_filler_text(hub, tmp_path):
    """Gemma downloads but does not load, and the small model's files are not its own."""
    async with supplied(tmp_path, lambda status: "filler" in status.detail) as (box, statuses):
        assert any(status.progress is not None for status in statuses)
        assert "llama-server exited with 1" in box.model_status.detail
        assert f"{SMALL.name} could not be" in box.model_status.detail
        assert box.google.model_url is None
        assert not weights_path(SMALL).exists()


async def test_your_own_server_is_named_by_the_model_that_it_lists(real_model):
    async with Sandbox() as box:
        await supply_model(box, real_model, Path(), print)
        assert (box.model_status.name, box.google.model_url) == (SMALL.name, real_model)


async def test_a_model_url_that_lists_no_model_is_reported():
    async with Sandbox() as box:
        await supply_model(box, f"{box.url}/nothing", Path(), print)
        assert f"No model is listed at {box.url}/nothing/models" in box.model_status.detail
        assert box.google.model_url is None
