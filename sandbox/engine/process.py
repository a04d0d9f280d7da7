"""One run of `vllm serve`, from its arguments to its exit."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from aiohttp import web

from sandbox.engine import arguments as command_line
from sandbox.engine import catalog, failures
from sandbox.engine.api import Api
from sandbox.engine.controls import ModelControls
from sandbox.engine.failures import BootError, BootFault
from sandbox.engine.layout import Layout
from sandbox.engine.printer import Printer
from sandbox.engine.relay import RealModel

_CURRENT_VERSION = "0.30.0"
_SHUTTING_DOWN = {
    "error": {"message": "", "type": "InternalServerError", "param": None, "code": 500}
}


@dataclass
class Launch:
    image: str
    words: list[str]
    hardware: catalog.Hardware
    write: Callable[[str], None]
    on_exit: Callable[[int], None]
    has_weights: Callable[[str], bool]
    kv_limit: int | None = None  # The KV cache holds one request of at most this many tokens.
    fault: BootFault | None = None


class Engine:
    def __init__(
        self, launch: Launch, controls: ModelControls, real_model: Callable[[], RealModel | None]
    ) -> None:
        self.words = launch.words
        self._launch = launch
        self._controls = controls
        self._real_model = real_model
        self._printer = Printer(launch.write)
        self._in_flight: dict[asyncio.Task[Any] | None, web.Request] = {}
        self._reporting: asyncio.Task[None] | None = None
        self.api: Api | None = None
        self.has_served = False
        self._is_winding_down = False
        self.exited = False
        self.booting: asyncio.Task[None] | None = None

    @property
    def state(self) -> str:
        if self.api is None:
            return "down" if self.exited else "loading"
        if self.api.hung:
            return "hung"
        return "overloaded" if self.api.overloaded else "serving"

    def listens_on(self, port: int) -> bool:
        if self.api is None or self.api.arguments.host in ("127.0.0.1", "localhost"):
            return False
        return bool(self.api.arguments.port == port)

    async def boot(self, seconds: float) -> None:
        try:
            self.api = await self._load(seconds)
            self.has_served = True
            self._reporting = asyncio.create_task(self.api.report_load())
        except BootError as error:
            self._printer.boot_failed(error)
            self.booting = None
            self.kill(exit_code=2 if error.stage == "usage" else 1)

    async def booted(self, timeout: float) -> None:
        if self.booting:
            await asyncio.wait([self.booting], timeout=timeout)

    async def handle(self, request: web.Request, path: str) -> web.StreamResponse:
        if self.api is None:
            return drop(request)
        if self._is_winding_down and request.method == "POST":  # /health stays 200.
            return web.json_response(_SHUTTING_DOWN, status=500)
        task = asyncio.current_task()
        self._in_flight[task] = request
        try:
            return await self.api.handle(request, path)
        finally:
            self._in_flight.pop(task, None)

    def run_out_of_memory(self) -> None:
        chip = self._launch.hardware.chip
        self._printer.died(failures.out_of_memory(chip.is_tpu, chip.memory_gib))
        self._end_answers("error")
        self.kill(exit_code=0)  # As vLLM does, having shut its HTTP server down in good order.

    def freeze(self) -> None:
        self._serving().hung = True

    def overload(self) -> None:
        self._serving().overload()

    def recover(self) -> None:
        api = self._serving()
        api.hung = False
        api.relieve()

    @property
    def seconds_to_finish(self) -> int:
        """How long `--shutdown-timeout` lets the requests that are running now go on."""
        if self.api and not self.api.hung and self._in_flight:
            return self.api.arguments.shutdown_timeout or 0
        return 0

    async def wind_down(self) -> None:
        self._is_winding_down = True
        if running := [task for task in self._in_flight if task]:
            await asyncio.wait(running, timeout=self.seconds_to_finish)

    def terminate(self) -> None:
        """SIGTERM. Open answers end as if they were whole, but for their `finish_reason`."""
        if self.api:
            self._printer.terminated()
        self._end_answers("abort")
        self.kill()

    def kill(self, exit_code: int = 0) -> None:
        if self.exited:
            return
        if self.api:
            self.api.relieve()
        self.api, self.exited = None, True
        self._launch.on_exit(exit_code)
        for work in (self.booting, self._reporting):
            if work:
                work.cancel()
        for task, request in self._in_flight.items():
            drop(request)
            if task:
                task.cancel()

    def _serving(self) -> Api:
        if self.api is None:
            raise LookupError("The engine is not serving yet")
        return self.api

    def _end_answers(self, ending: Literal["abort", "error"]) -> None:
        if self.api and not self.api.hung:
            self.api.end_answers_with(ending)
            while self._in_flight:
                if task := self._in_flight.popitem()[0]:
                    task.cancel()

    async def _load(self, seconds: float) -> Api:
        launch, printer, chip = self._launch, self._printer, self._launch.hardware.chip
        tag = re.search(r":v(\d+\.\d+\.\d+)", launch.image)
        version = tag[1] if tag else _CURRENT_VERSION
        await asyncio.sleep(seconds * 0.1)
        if chip.is_tpu != ("tpu" in launch.image):
            raise BootError("config", "RuntimeError: Failed to infer device type")
        arguments = command_line.parse(launch.words)
        printer.started(arguments, version)
        if launch.fault == "gated_model":
            raise failures.gated(arguments.model)
        if launch.fault == "hub_limit" and not catalog.is_stored(arguments.model):
            raise failures.hub_limit(arguments.model)
        if catalog.is_stored(arguments.model) and not launch.has_weights(arguments.model):
            raise catalog.not_found(arguments.model)
        layout = Layout(arguments, launch.hardware, launch.kv_limit)
        layout.check_config()

        printer.loading(arguments.model, layout, version)
        await asyncio.sleep(seconds * 0.45)
        if launch.fault == "stall":
            await asyncio.Event().wait()
        if launch.fault == "cut_weights":
            raise BootError("weights", failures.CUT_WEIGHTS)
        layout.check_weights()
        printer.loaded(layout)
        layout.check_cache()

        printer.compiling(layout)
        await asyncio.sleep(seconds * 0.45)
        if launch.fault == "cuda_oom":
            raise BootError("compile", failures.out_of_memory(chip.is_tpu, chip.memory_gib))
        layout.check_compile()
        printer.serving(arguments)
        return Api(arguments, layout, version, self._controls, self._real_model, printer)


def drop(request: web.Request) -> web.Response:
    """Ends the connection with no answer, which is the nearest thing to a closed port."""
    if request.transport:
        request.transport.abort()
    return web.Response(status=502)
