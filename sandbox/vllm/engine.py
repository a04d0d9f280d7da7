"""One run of real `vllm serve`, which the stand-in drives as it does the simulated engine."""

import asyncio
import os
import signal
import socket
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import web
from yarl import URL

from sandbox.engine.controls import ModelControls
from sandbox.engine.process import Engine, Launch, drop
from sandbox.vllm.container import processes_in
from sandbox.vllm.program import Process, Vllm, read_arguments
from sandbox.vllm.weights import copy_cut_short

_STOP_SECONDS = 30  # What the startup script gives `docker stop`.
_PROBE_SECONDS = 60
_HOP_BY_HOP = {"connection", "content-length", "expect", "host", "keep-alive", "transfer-encoding"}
# A build with one GPU has no worker process, and runs the model in its engine core.
_WORKER_TITLES = ("VLLM::Worker", "VLLM::EngineCore")


class RealEngine(Engine):
    """`run` must be running. Its `api` is always None, since that is the simulation's."""

    def __init__(self, launch: Launch, vllm: Vllm) -> None:
        super().__init__(launch, ModelControls(), lambda: None)
        # Bound but not listening, this keeps the port from all but vLLM while it starts.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self._port = self._reserved.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self.process: Process | None = None
        self.max_model_len = 0
        self._vllm = vllm
        self._asked = read_arguments(launch.words)
        self._key = {"Authorization": f"Bearer {self._asked.api_key}"}
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
        )
        self._model = ""
        self._frozen = False
        self._crowd: list[asyncio.Task[None]] = []

    @property
    def state(self) -> str:
        if self.exited or not self.has_served:
            return "down" if self.exited else "loading"
        return "hung" if self._frozen else "overloaded" if self._crowd else "serving"

    def listens_on(self, port: int) -> bool:
        is_open = self._asked.host not in ("127.0.0.1", "localhost")
        return self.has_served and not self.exited and is_open and self._asked.port == str(port)

    async def run(self) -> None:
        """From the start of the process until its last line has been logged."""
        launch, folder, code = self._launch, None, 1
        try:
            with ExitStack() as stack:
                if launch.fault == "cut_weights":
                    folder = Path(stack.enter_context(TemporaryDirectory(prefix="vllm-")))
                    copy_cut_short(self._vllm.weights, folder)
                words = self._vllm.arguments(launch.words, self._port, folder, launch.kv_limit)
                async with self._vllm.running("serve", *words) as self.process:
                    if self.exited:
                        return
                    async for line in self.process.output:
                        launch.write(line.decode(errors="replace").removesuffix("\n"))
                    code = await self.process.container.wait()
        finally:
            self._end(code)
            self._reserved.close()
            await self._http.close()

    async def boot(self, seconds: float) -> None:
        while not self.has_served:
            await asyncio.sleep(0.25)
            with suppress(aiohttp.ClientError):
                async with self._http.get(f"{self.url}/v1/models", headers=self._key) as response:
                    if response.ok:
                        served = (await response.json())["data"][0]
                        self._model, self.max_model_len = served["id"], served["max_model_len"]
                    self.has_served = True

    async def booted(self, timeout: float) -> None:
        """A probe's patience is scaled to a simulated boot, and this one takes real time."""
        await super().booted(_PROBE_SECONDS)

    async def handle(self, request: web.Request, path: str) -> web.StreamResponse:
        if self.exited:
            return drop(request)
        relay = asyncio.create_task(self._relay(request, path))
        try:
            # vLLM abandons a request whose caller has left, so it must learn of that.
            while not relay.done() and request.transport:
                await asyncio.wait([relay], timeout=0.2)
            return relay.result() if relay.done() else drop(request)
        finally:
            relay.cancel()

    def run_out_of_memory(self) -> None:
        """As the kernel does it."""
        self._signal_worker(signal.SIGKILL)

    def freeze(self) -> None:
        self._signal_worker(signal.SIGSTOP)
        self._frozen = True

    def overload(self) -> None:
        self._require_serving()
        if not self._crowd:
            seats = int(self._asked.max_num_seqs)
            self._crowd = [asyncio.create_task(self._keep_asking()) for _ in range(2 * seats + 32)]

    def recover(self) -> None:
        self._signal_worker(signal.SIGCONT)
        self._frozen = False
        self._send_crowd_away()

    def terminate(self) -> None:
        if self.process and not self.exited:
            with suppress(ProcessLookupError):
                self.process.container.terminate()
            asyncio.get_running_loop().call_later(_STOP_SECONDS, self.process.kill)
        self._end(0)

    def kill(self, exit_code: int = 0) -> None:
        if self.process:
            self.process.kill()
        self._end(exit_code)

    def _end(self, exit_code: int) -> None:
        self._send_crowd_away()
        super().kill(exit_code)

    def _require_serving(self) -> Process:
        if self.process is None or not self.has_served:
            raise LookupError("The engine is not serving yet")
        return self.process

    def _signal_worker(self, number: signal.Signals) -> None:
        group = processes_in(self._require_serving().container.pid)
        for title in _WORKER_TITLES:
            for pid, command in group.items():
                if command.startswith(title):
                    return os.kill(pid, number)
        raise LookupError("The engine has no worker")

    async def _relay(self, request: web.Request, path: str) -> web.StreamResponse:
        url = URL(self.url).with_path(path).with_query(request.query)
        headers = _end_to_end(request.headers)
        try:
            body = await request.read() or None
            async with self._http.request(
                request.method, url, headers=headers, data=body, allow_redirects=False
            ) as theirs:
                ours = web.StreamResponse(status=theirs.status, headers=_end_to_end(theirs.headers))
                ours.content_length = theirs.content_length
                await ours.prepare(request)
                async for chunk in theirs.content.iter_any():
                    await ours.write(chunk)
                return ours
        except (aiohttp.ClientError, ConnectionError):
            return drop(request)

    async def _keep_asking(self) -> None:
        tokens = min(1024, self.max_model_len // 2)
        body = {"model": self._model, "prompt": "Hello", "max_tokens": tokens, "ignore_eos": True}
        while True:
            with suppress(aiohttp.ClientError):
                url = f"{self.url}/v1/completions"
                async with self._http.post(url, json=body, headers=self._key) as response:
                    await response.read()
            await asyncio.sleep(1)

    def _send_crowd_away(self) -> None:
        while self._crowd:
            self._crowd.pop().cancel()


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP]
