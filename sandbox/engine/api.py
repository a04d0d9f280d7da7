"""The HTTP side of an engine that has finished loading."""

import asyncio
import json
import time
import zlib
from argparse import Namespace
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Literal

from aiohttp import web

from sandbox.engine import simulation
from sandbox.engine.answer import Answer
from sandbox.engine.controls import Defect, Json, ModelControls
from sandbox.engine.failures import ENGINE_DEAD
from sandbox.engine.layout import Layout
from sandbox.engine.metrics import Metrics
from sandbox.engine.printer import API, Printer
from sandbox.engine.relay import RealModel
from sandbox.engine.requests import (
    Completion,
    RefusalError,
    malformed,
    no_such_model,
    prompt_tokens,
    read_options,
)
from sandbox.engine.scheduler import Scheduler

Deltas = AsyncGenerator[Json, None]
_VOCABULARY = 262144
_COMPLETIONS = ("/v1/chat/completions", "/v1/completions", "/invocations")
_OTHER_ROUTES = ("/health", "/ping", "/version", "/load", "/v1/models", "/tokenize")
_UNCOUNTED_ROUTES = ("/metrics", "/health", "/load", "/ping", "/version")
_REPORT_SECONDS = 10
_USERS_PER_SLOT = 10
# aiohttp tells a handler nothing when its client leaves, so one that waits has to look.
_POLL_SECONDS = 0.02


class Api:
    def __init__(
        self,
        arguments: Namespace,
        layout: Layout,
        version: str,
        controls: ModelControls,
        real_model: Callable[[], RealModel | None],
        printer: Printer,
    ) -> None:
        self.arguments = arguments
        self.layout = layout
        self._version = version
        self._printer = printer
        self._controls = controls
        self._real_model = real_model
        self._names: list[str] = arguments.served_model_name or [arguments.model]
        self._metrics = Metrics(self._names[0], arguments, layout)
        caching = arguments.enable_prefix_caching is not False
        self._scheduler = Scheduler(layout, self._metrics, controls, caching)
        self._frozen_metrics: bytes | None = None
        self._crowd: list[asyncio.Task[None]] = []
        self._ending: Literal["abort", "error"] | None = None

    @property
    def hung(self) -> bool:
        return self._frozen_metrics is not None

    @hung.setter
    def hung(self, frozen: bool) -> None:
        # vLLM's figures come from the engine's steps. With no step, even the queue's stand still.
        self._frozen_metrics = self._metrics.text() if frozen else None

    @property
    def overloaded(self) -> bool:
        return bool(self._crowd)

    def overload(self) -> None:
        """A crowd fills every slot and the queue, and each of them asks again when answered."""
        self.relieve()
        slots = self.layout.max_num_seqs
        answer_seconds = self._controls.queue_seconds / (_USERS_PER_SLOT - 1)
        mean = answer_seconds / self._scheduler.full_step_seconds()
        self._scheduler.in_real_time = True
        for user in range(_USERS_PER_SLOT * slots):
            # Of several lengths, or they would all end in the same step.
            tokens = min(mean * (0.75 + user % slots / slots / 2), self.layout.max_model_len / 2)
            self._crowd.append(asyncio.create_task(self._keep_asking(max(1, int(tokens)))))

    def relieve(self) -> None:
        self._scheduler.in_real_time = False
        while self._crowd:
            self._crowd.pop().cancel()

    def end_answers_with(self, ending: Literal["abort", "error"]) -> None:
        """What an open request is told when its handler is cancelled from now on."""
        self._ending = ending

    async def handle(self, request: web.Request, path: str) -> web.StreamResponse:
        response = await self._route(request, path)
        if not response.prepared and not _is_gone(request):
            self._log_access(request, path, response.status)
        if path not in _UNCOUNTED_ROUTES:
            handler = path if path in (*_COMPLETIONS, *_OTHER_ROUTES) else "none"
            status = f"{response.status // 100}xx"
            self._metrics.http_requests.labels(handler, request.method, status).inc()
        return response

    async def report_load(self) -> None:
        """Every ten seconds while tokens flow, and once more afterwards."""
        counted, was_busy = (0.0, 0.0), False
        while not self.arguments.disable_log_stats:
            await asyncio.sleep(_REPORT_SECONDS)
            before, counted = counted, self._metrics.tokens()
            prompt, output = (
                (new - old) / _REPORT_SECONDS for new, old in zip(counted, before, strict=True)
            )
            if (prompt or output or was_busy) and not self.hung:
                self._printer.load(prompt, output, self._metrics.value)
            was_busy = bool(prompt or output)

    def _log_access(self, request: web.Request, path: str, status: int) -> None:
        quiet = (self.arguments.disable_access_log_for_endpoints or "").split(",")
        if path not in quiet and not self.arguments.disable_uvicorn_access_log:
            self._printer.access(request.method, path, status)

    async def _route(self, request: web.Request, path: str) -> web.StreamResponse:
        keys = [f"Bearer {key}" for key in self.arguments.api_key or []]
        if keys and path.startswith("/v1") and request.headers.get("Authorization") not in keys:
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            match request.method, path:
                case ("GET", "/health") | ("GET" | "POST", "/ping"):
                    return web.Response()
                case "GET", "/version":
                    return web.json_response({"version": self._version, "simulated": True})
                case "GET", "/load":
                    return web.json_response({"server_load": 0})
                case "GET", "/metrics":
                    text = self._frozen_metrics or self._metrics.text()
                    return web.Response(body=text, content_type="text/plain")
                case "GET", "/v1/models":
                    return web.json_response(self._models())
                case "POST", "/tokenize":
                    return web.json_response(self._tokenize(await _json(request)))
                case "POST", _ if path in _COMPLETIONS:
                    return await self._complete(request, path)
                case _ if path in (*_COMPLETIONS, *_OTHER_ROUTES):
                    return web.json_response({"detail": "Method Not Allowed"}, status=405)
        except RefusalError as refusal:
            if refusal.logged:
                level, line = refusal.logged
                self._printer.log(API, "serving.py:235", line, level=level)
            return web.json_response(refusal.body(), status=refusal.code)
        return web.json_response({"detail": "Not Found"}, status=404)

    def _models(self) -> Json:
        common = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "vllm",
            "root": self.arguments.model,
            "max_model_len": self.layout.max_model_len,
        }
        return {"object": "list", "data": [{"id": name, **common} for name in self._names]}

    def _tokenize(self, body: Json) -> Json:
        options = read_options(body)
        if options.model and options.model not in self._names:
            raise no_such_model(options.model, logged=False)
        if options.prompt is None and options.messages is None:
            raise malformed("body.prompt", "Field required")
        tokens = prompt_tokens(options, body)
        if body.get("add_special_tokens") is False and not options.messages:
            tokens = tokens[1:]
        return {
            "count": len(tokens),
            "max_model_len": self.layout.max_model_len,
            "tokens": [
                zlib.crc32(token.encode(errors="replace")) % _VOCABULARY for token in tokens
            ],
            "token_strs": tokens if body.get("return_token_strs") else None,
        }

    async def _complete(self, request: web.Request, path: str) -> web.StreamResponse:
        body = await _json(request)
        is_chat = "messages" in body if path == "/invocations" else "chat" in path
        if is_chat:
            self._controls.requests.append(body)
        completion = Completion(body, is_chat, self.arguments, self.layout)
        if self._controls.defect(self.arguments, body).fails:
            raise RefusalError(500, "Internal server error")
        reports_cache = bool(self.arguments.enable_prompt_tokens_details)
        answer = Answer(completion, len(completion.prompt), reports_cache)
        async with aclosing(self._measured(answer, lambda: _is_gone(request))) as deltas:
            if completion.options.stream:
                self._log_access(request, path, 200)
                return await _stream(request, answer, deltas)
            return web.json_response(answer.whole([delta async for delta in deltas]))

    async def _keep_asking(self, tokens: int) -> None:
        body = {"prompt": "Hello", "ignore_eos": True, "max_tokens": tokens}
        completion = Completion(body, False, self.arguments, self.layout)
        while not self._ending:
            answer = Answer(completion, len(completion.prompt), reports_cache=False)
            with suppress(RefusalError):
                async for _ in self._measured(answer, lambda: False):
                    pass

    async def _measured(self, answer: Answer, is_gone: Callable[[], bool]) -> Deltas:
        metrics, began = self._metrics, time.monotonic()
        first = last = 0.0
        counted = 0
        defect = self._controls.defect(self.arguments, answer.request.body)
        try:
            delay = self._controls.delay_seconds + defect.delay_seconds
            await self._stall(answer.request.body, is_gone, until=began + delay)
            if is_gone():
                return  # A step for it would look like work to whoever reads the metrics.
            async with aclosing(self._generate(answer, defect)) as deltas:
                async for delta in deltas:
                    while self.hung and not is_gone():
                        await asyncio.sleep(_POLL_SECONDS)
                    if is_gone():
                        return
                    now = time.monotonic()
                    if first:
                        metrics.inter_token.observe(now - last)
                    else:
                        first = now
                        metrics.ttft.observe(now - began)
                        metrics.prompt_tokens.inc(answer.prompt_tokens)
                    metrics.generation_tokens.inc(max(0, answer.tokens - counted))
                    last, counted = now, answer.tokens
                    yield delta
                    if self._controls.fault_for(answer.request.body) == "cut":
                        raise _engine_dead()
        except asyncio.CancelledError:
            if self._ending is None or (task := asyncio.current_task()) is None:
                raise
            task.uncancel()
            if self._ending == "error":
                raise _engine_dead() from None
            answer.finish_reason = "abort"
            return
        metrics.generation_tokens.inc(max(0, answer.tokens - counted))
        metrics.finished["length" if answer.finish_reason == "length" else "stop"].inc()
        if first:
            metrics.prompt_length.observe(answer.prompt_tokens)
            metrics.answer_length.observe(answer.tokens)
            metrics.latency.observe(last - began)
            metrics.inference_time.observe(last - began - answer.queued_seconds)
            metrics.queue_time.observe(answer.queued_seconds)
            metrics.prefill_time.observe(first - began - answer.queued_seconds)
            metrics.decode_time.observe(last - first)
            metrics.tpot.observe((last - first) / max(1, answer.tokens - 1))

    async def _stall(self, body: Json, is_gone: Callable[[], bool], until: float) -> None:
        while not is_gone():
            is_stuck = self.hung or self._controls.fault_for(body) == "hang"
            if not is_stuck and time.monotonic() >= until:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _generate(self, answer: Answer, defect: Defect) -> Deltas:
        request, real = answer.request, self._real_model()
        simulated = request.options.ignore_eos or request.forces_tool or not request.is_chat
        dictated = None if simulated else self._controls.dictated(request.body)
        if request.tool and defect.breaks_tools:
            dictated = f"<|tool_call>call:{request.tool.name}{{}}<tool_call|>"
        elif defect.answer is not None:
            dictated = defect.answer
        if not request.is_chat and self.layout.model.instruction_tuned:
            dictated = ""  # Without its chat template, such a model ends the turn at once.
        # vLLM reads a long prompt in chunks and serves others between them. On a CPU, llama.cpp
        # would hold a probe for a minute, and a healthy server would look hung.
        is_probe = request.limit == 1
        relayed = False
        if real is None or simulated or is_probe or dictated is not None:
            tokens = simulation.compose(request, dictated, bool(self.arguments.reasoning_parser))
            source = simulation.play(tokens, answer, self._scheduler)
        else:
            source, relayed = real.chat(answer), True
        self._scheduler.relayed += relayed
        try:
            async with aclosing(source):
                async for delta in source:
                    yield delta
        finally:
            self._scheduler.relayed -= relayed


async def _stream(request: web.Request, answer: Answer, deltas: Deltas) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

    async def send(*frames: Json) -> None:
        await response.write("".join(f"data: {json.dumps(each)}\n\n" for each in frames).encode())

    opening = [{"role": "assistant", "content": ""}] if answer.request.is_chat else []
    try:
        await response.prepare(request)
        try:
            async for delta in deltas:
                await send(*map(answer.frame, opening), answer.frame(delta, answer.at_limit))
                opening = []
            if not answer.at_limit:
                await send(*map(answer.frame, opening), answer.frame({}, last=True))
            if (answer.request.options.stream_options or {}).get("include_usage"):
                await send(answer.usage_frame())
        except RefusalError as refusal:
            await send(refusal.body())
        await response.write_eof(b"data: [DONE]\n\n")
    except ConnectionError:
        pass  # Closing the connection is how a client aborts a request.
    return response


async def _json(request: web.Request) -> Json:
    try:
        # Read from the stream, since a long prompt passes aiohttp's limit on bodies.
        body = json.loads(await request.content.read())
    except ValueError as error:
        raise malformed(f"body.{getattr(error, 'pos', 0)}", "JSON decode error") from None
    if not isinstance(body, dict):
        raise malformed("body", "Input should be a valid dictionary or object")
    return body


def _engine_dead() -> RefusalError:
    return RefusalError(500, ENGINE_DEAD.partition(": ")[2])


def _is_gone(request: web.Request) -> bool:
    return request.transport is None or request.transport.is_closing()
