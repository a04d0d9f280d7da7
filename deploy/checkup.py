"""Checks a backend layer by layer, from the cloud to a tool call, up to the first that fails."""

import asyncio
import time
from typing import Literal

from pydantic import BaseModel, Field

from core.errors import Problem
from core.messages import Bullets, Button, Buttons, Message, Text, Tone, bold, code
from core.results import Result
from core.units import latency
from deploy import cards
from deploy.backend import Backend
from deploy.conditions import Condition, has_progressed
from deploy.fleet import Fleet
from deploy.objectives import objective_of
from deploy.observer import Observer
from deploy.probing import load_of
from deploy.server import Server
from serving import chat
from serving.server import (
    ModelInfo,
    ModelServer,
    NoAnswerInTime,
    ProxyFailed,
    ServerError,
    Unreachable,
)

SIGNS = {"ok": "✓", "warning": "⚠️", "failed": "✗", "unknown": "❔"}


class Layer(BaseModel):
    name: str
    outcome: Literal["ok", "warning", "failed", "unknown"]
    detail: str


class Replica(BaseModel):
    name: str
    location: str
    fault: str | None


class Checkup(Result):
    backend: str
    ok: bool
    failed_layer: str | None
    layers: list[Layer]
    model: ModelInfo | None
    offers: list[Button] = Field(exclude=True)
    # Of the harm that its callers meet, though every layer may have passed just now.
    condition: Condition | None = None
    incident: str | None = None
    # Empty unless it should have several.
    replicas: list[Replica] = []

    def with_incident(self, incident: str, condition: Condition, detail: str) -> "Checkup":
        layers = [*self.layers, Layer(name="incident", outcome="warning", detail=detail)]
        known = {"incident": incident, "condition": condition, "ok": False, "layers": layers}
        return self.model_copy(update=known)

    def to_message(self) -> Message:
        lines: list[Text] = [
            [f"{SIGNS[layer.outcome]} ", bold(layer.name.capitalize()), f"  {layer.detail}"]
            for layer in self.layers
        ]
        lines += [
            [f"{SIGNS['failed' if each.fault else 'ok']} ", code(each.name), f" {each.location}"]
            for each in self.replicas
        ]
        parts = (Bullets(lines, "none"), Buttons(self.offers))
        if self.ok:
            return Message(f"{self.backend} is healthy", parts, Tone.GOOD)
        if self.failed_layer is None and self.condition:
            return Message(f"{self.backend} {self._harm()}", parts, Tone.WARNING)
        if self.failed_layer is None:
            return Message(f"{self.backend} could not be checked", parts, Tone.WARNING)
        some = "A replica of " if any(not each.fault for each in self.replicas) else ""
        return Message(f"{some}{self.backend} fails the {self.failed_layer} check", parts, Tone.BAD)

    def failure(self) -> str | None:
        if self.ok:
            return None
        if self.failed_layer:
            failed = next(layer for layer in self.layers if layer.outcome == "failed")
            return f"The {failed.name} check failed: {failed.detail}"
        last = next(layer for layer in reversed(self.layers) if layer.outcome != "ok")
        return (
            f"{f'It {self._harm()}' if self.condition else 'Could not be checked'}: {last.detail}"
        )

    def _harm(self) -> str:
        return "is degraded" if self.condition is Condition.DEGRADED else "has an open incident"


class _TooSlow(ServerError):
    pass


class _Examination:
    def __init__(self, fleet: Fleet, observer: Observer, backend: Backend, replica: Server) -> None:
        self._fleet, self._observer, self._backend = fleet, observer, backend
        self._replica = replica
        self._server: ModelServer
        self.model: ModelInfo | None = None

    async def cloud(self) -> str:
        self._server = await self._fleet.connect_to(self._backend, self._replica)
        spec, place = self._backend.spec_on(self._replica), self._replica.resource.location
        return (
            f"{spec.hardware} running in {place}" if spec.hardware else "external, so not managed"
        )

    async def port(self) -> str:
        await self._server.require_healthy(self._backend.seconds_to_answer)
        return "awake and healthy" if self._backend.scales_to_zero else "healthy"

    async def details(self) -> str:
        self.model = model = await self._server.describe()
        context = model.max_model_len and f"{model.max_model_len:,}-token context"
        engine = model.version and f"{'simulated ' * model.simulated}engine {model.version}"
        return ", ".join(fact for fact in (model.model, context, engine) if fact)

    async def completion(self) -> str:
        await self._server.client()  # Loading the library is not the server's time.
        core = self._fleet.core
        before = None if self._backend.scales_to_zero else await load_of(self._server)
        began = time.perf_counter()
        try:
            await self._observer.probe(self._replica, self._server)
        except NoAnswerInTime as silence:
            if before and has_progressed(before, await load_of(self._server)):
                raise _TooSlow(f"{silence.message} Tokens flow, so it is overloaded.") from None
            raise
        took = (time.perf_counter() - began) * 1000
        objective = await core.database.read(
            lambda s: objective_of(s, core.settings, self._backend)
        )
        if objective.ttft_ms and took > objective.ttft_ms:
            raise _TooSlow(
                f"took {latency(took)}, over its objective of {latency(objective.ttft_ms)}"
            )
        return f"answered in {took:,.0f} ms"

    async def tool_call(self) -> str:
        async with self._observer.own_request(self._replica):
            works = await chat.calls_tools(self._server)
        if not works:
            raise ServerError("The model answered in words instead of calling the tool.")
        return "works"


async def examine(fleet: Fleet, observer: Observer, backend: Backend) -> Checkup:
    """The layers are those of its worst replica, with a line for each if it has several."""
    # While others have the callers, a replica that an operation has drained is no fault.
    in_use = [server for server in backend.serving if server.in_traffic or not server.operation_id]
    servers = [*in_use, *backend.stand_ins] or backend.serving
    found = await asyncio.gather(*(_examine(fleet, observer, backend, each) for each in servers))
    worst = min(found, key=lambda checkup: (checkup.ok, checkup.failed_layer is None))
    if backend.replicas == 1:
        return worst
    replicas = [
        Replica(name=s.resource.name, location=s.resource.location, fault=checkup.failure())
        for s, checkup in zip(servers, found, strict=True)
    ]
    news: dict[str, object] = {"replicas": replicas}
    if worst.ok and len(backend.serving) < backend.replicas:
        detail = f"It has {len(backend.serving)} of {backend.replicas}."
        layers = [*worst.layers, Layer(name="replicas", outcome="warning", detail=detail)]
        news |= {"ok": False, "condition": Condition.DEGRADED, "layers": layers}
    if not worst.ok and any(each.ok for each in found):
        news["condition"] = Condition.DEGRADED
    return worst.model_copy(update=news)


async def _examine(fleet: Fleet, observer: Observer, backend: Backend, server: Server) -> Checkup:
    exam = _Examination(fleet, observer, backend, server)
    steps = {
        "cloud": exam.cloud,
        "port": exam.port,
        "model": exam.details,
        "completion": exam.completion,
        "tool call": exam.tool_call,
    }
    layers: list[Layer] = []
    offers: list[Button] = []
    is_slow = False
    for name, step in steps.items():
        try:
            layers.append(Layer(name=name, outcome="ok", detail=await step()))
        except _TooSlow as slowness:
            layers.append(Layer(name=name, outcome="warning", detail=slowness.message))
            is_slow = True
            break
        except Problem as problem:
            outcome = _outcome_of(problem, is_needed=step != exam.tool_call)
            layers.append(Layer(name=name, outcome=outcome, detail=problem.message))
            if outcome == "failed":
                offers = [*problem.to_message().buttons()] or _next_steps(backend)
            elif outcome == "unknown":
                offers = [cards.button("Try again", "check", backend)]
            break
    return Checkup(
        backend=backend.name,
        ok=layers[-1].outcome in ("ok", "warning") and not is_slow,
        condition=Condition.DEGRADED if is_slow else None,
        failed_layer=layers[-1].name if layers[-1].outcome == "failed" else None,
        layers=layers,
        model=exam.model,
        offers=offers,
    )


def _outcome_of(problem: Problem, is_needed: bool) -> Literal["warning", "failed", "unknown"]:
    """Trouble with Google, a proxy or our own settings says nothing about the server."""
    if isinstance(problem, ProxyFailed) or not isinstance(problem, ServerError):
        return "unknown"
    # A server without tools still serves chat.
    return "failed" if is_needed or isinstance(problem, Unreachable) else "warning"


def _next_steps(backend: Backend) -> list[Button]:
    diagnose = Button("Diagnose", "diagnose", {"backend": backend.ref}, "primary")
    return cards.possible(backend, diagnose, cards.button("Restart", "restart", backend))
