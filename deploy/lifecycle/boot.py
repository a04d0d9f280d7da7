"""Waits for an engine to serve, and tells at once when its log says that it never will."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from core.errors import Problem, Transient
from core.messages import Buttons, Note, Paragraph, Part, Preformatted, bold
from core.operations import ledger
from core.units import now, per_hour, rough_duration
from deploy import cards
from deploy.context import caution_about
from deploy.contract import NextRegion, NextZone, Order, Phase, ServerStatus, Unsupported
from deploy.google.logs import backend_filter
from deploy.lifecycle.job import Job
from deploy.lifecycle.routing import publish
from deploy.log_source import source_for
from deploy.planning.plan import DOWNLOADS_AT_EACH_START
from deploy.tunnel import uses_tunnel
from diagnosis import UNKNOWN, has_given_up
from diagnosis.logtext import entry_lines
from serving.server import ServerError, Unreachable

# Logging allows the project 60 reads a minute. At the usual pace all boots together take 15.
POLLS_PER_LOG_READ, POLLS_PER_OPERATION = 3, 2
# How long a server that says it is up may take to answer us.
POLLS_OF_GRACE = 30
CLOCK_SKEW = timedelta(minutes=1)
HEALTH_SECONDS = 5
QUOTED_LINES = 4
# In the order of a start-up. The last one seen is the current stage.
STAGES = (
    ("pulling the image", r"gemma-ops: pulling"),
    ("starting vLLM", r"non-default args|Initializing a V1 LLM engine"),
    ("loading the weights", r"Starting to load model|Loading model from|Loading safetensors"),
    ("compiling", r"Model loading took|Init model \||torch\.compile|Precompile|Capturing CUDA"),
    ("opening the port", r"init engine \(|Starting vLLM server"),
)
_EXCEPTION = re.compile(r"\w(?:Error|Exception): \S")


class BootFailed(Problem):
    code = "boot_failed"

    def __init__(
        self,
        message: str,
        *parts: Part,
        reason: str = "",
        cause: str = UNKNOWN,
        fitting_length: int | None = None,
    ) -> None:
        super().__init__(message, *parts)
        self.reason, self.cause, self.fitting_length = reason, cause, fitting_length


class Interrupted(NextZone):
    """The server stopped or vanished under us."""

    code = "interrupted"


@dataclass(frozen=True)
class Booted:
    status: ServerStatus
    warning: str | None = None


async def boot(job: Job, order: Order, since: datetime, *, in_place: bool = False) -> Booted:
    """`in_place`: the engine that this one replaces may still answer for a moment."""
    await job.show("loading the model")
    return await job.run.step(_Boot(job, order, since, in_place).wait_until_serving)


async def describe(job: Job, booted: Booted, title: str, *more: str) -> cards.Outcome:
    warnings, url = [*more, *([booted.warning] if booted.warning else [])], None
    if booted.status.generation and not (job.spec.revision or job.spec.from_bucket):
        warnings.append("The model is not pinned to a commit. To pin it, update with --revision.")
    if booted.status.spec and job.platform.downloads_at_each_start(booted.status.spec):
        warnings.append(DOWNLOADS_AT_EACH_START)
    try:
        await publish(job)
        address = job.fleet.google, job.name, job.spec, booted.status
        url = await job.run.step(job.platform.stable_url, *address)
    except Problem as problem:
        warnings.append(f"Its DNS name was not set. {problem.message}")
    backend, _ = await job.read()
    facts, *rest = cards.serving(backend, url, job.settings)
    return cards.outcome(backend, title, [facts, *job.history, *rest], url, warnings)


async def left_failed(job: Job, failure: Problem) -> Problem:
    """Keeps the hardware, which may have been hard to get, so that `update` can mend it."""
    await job.edit(lambda backend, server: backend.fail(server, job.settings.money.lease))
    backend, _ = await job.read()
    offers = cards.failure_buttons(backend)
    caution = []
    if isinstance(failure, BootFailed) and (length := failure.fitting_length):
        label = f"Set max-model-len to {length}"
        offers.insert(0, cards.button(label, "update", backend, max_model_len=length))
        caution = [Note(await job.run.read(lambda s: caution_about(s, backend, length, now())))]
    bill = [Paragraph(f"It still bills {per_hour(backend.usd_per_hour)}."), cards.lease(backend)]
    parts = [*failure.parts, *([] if backend.scales_to_zero else bill), Buttons(offers), *caution]
    return failure.reworded(failure.message, *parts)


def reason_of(problem: Problem) -> str:
    """For a backend that serves again, of which "did not come up" would mislead."""
    return problem.reason if isinstance(problem, BootFailed) else problem.message


def stage_of(lines: Sequence[str]) -> str | None:
    text = "\n".join(lines)
    return next((name for name, sign in reversed(STAGES) if re.search(sign, text)), None)


class _Boot:
    def __init__(self, job: Job, order: Order, since: datetime, in_place: bool) -> None:
        self._job, self._order, self._since = job, order, since
        self._timing = job.settings.timing
        self._old_engine_may_answer = in_place
        self._lines: list[str] = []
        self._log_fault: str | None = None
        self._next_read = now() + self._timing.poll
        self._claims_to_serve_since: datetime | None = None

    async def wait_until_serving(self) -> Booted:
        while True:
            status = await self._still_there()
            if now() >= self._next_read:
                await self._read_log(status)
            if has_given_up(self._lines):
                raise await self._failure("The engine exited while starting.")
            if status.phase is Phase.RUNNING and (booted := await self._try_server(status)):
                return booted
            if now() - self._since > self._timing.boot:
                await self._read_log(status)
                limit = rough_duration(self._timing.boot)
                raise await self._failure(f"It was not up after {limit}.")
            await self._job.pause()

    async def _still_there(self) -> ServerStatus:
        provider, resource = self._job.provider, self._order.resource
        status = await provider.find(resource)
        if status and status.phase is Phase.FAILED:
            try:
                await provider.raise_if_failed(resource)
            except (Transient, NextZone, NextRegion, Unsupported):
                raise
            except Problem as problem:
                await self._read_log(status)
                raise await self._failure(problem.message) from None
        if status is None or status.phase in (Phase.STOPPED, Phase.DELETING):
            raise Interrupted(f"{resource.location} took the server back while it was loading.")
        return status

    async def _try_server(self, status: ServerStatus) -> Booted | None:
        job, is_healthy = self._job, False
        is_vouched_for = job.platform.vouches_for(status)
        backend, server = await job.read()
        endpoint = job.fleet.connect_at(backend, status, self._order.spec)
        try:
            await endpoint.require_healthy(HEALTH_SECONDS)
            is_healthy = True
            if self._old_engine_may_answer and not is_vouched_for:
                return None
            await job.observer.probe(server, endpoint)
        except ServerError as error:
            self._old_engine_may_answer = False
            if not self._is_overdue(is_vouched_for):
                return None
            if is_healthy or not (isinstance(error, Unreachable) or is_vouched_for):
                reason = f"It started, but cannot answer. {error.message}"
                raise await self._failure(reason) from None
            needs_tunnel = status.ip and not uses_tunnel(job.settings)
            advice = " Outside its network, set [cloud] tunnel = true." if needs_tunnel else ""
            return Booted(status, f"It is up, but untested from here. {error.message}{advice}")
        return Booted(status)

    def _is_overdue(self, is_vouched_for: bool) -> bool:
        if not (is_vouched_for or any("Application startup complete" in n for n in self._lines)):
            return False
        self._claims_to_serve_since = self._claims_to_serve_since or now()
        return now() - self._claims_to_serve_since > self._timing.poll * POLLS_OF_GRACE

    async def _read_log(self, status: ServerStatus) -> None:
        job, logs, order = self._job, self._job.fleet.google.logs, self._order
        others = len(await job.run.read(ledger.running))
        polls = max(POLLS_PER_LOG_READ, POLLS_PER_OPERATION * others)
        self._next_read = now() + self._timing.poll * polls
        wanted = backend_filter(order.deployment, order.generation)
        since = self._since - CLOCK_SKEW
        if status.generation is None:
            wanted, since = job.platform.log_filter(status.resource), self._since
        try:
            entries = await logs.read(wanted, since, project=order.resource.project)
        except Problem as problem:
            self._log_fault = problem.message
            return
        shown, self._log_fault = stage_of(self._lines), None
        self._lines = [line for entry in entries for line in entry_lines(entry)]
        self._old_engine_may_answer &= not entries
        if (stage := stage_of(self._lines)) and stage != shown and not has_given_up(self._lines):
            await job.show(stage)

    async def _failure(self, reason: str) -> BootFailed:
        catalogue = await asyncio.to_thread(self._job.fleet.catalogue)
        finding = catalogue.diagnose(self._lines, source_for(self._order.spec))
        exceptions = [line for line in finding.excerpt if _EXCEPTION.search(line)]
        quoted = finding.evidence or exceptions[:QUOTED_LINES] or finding.excerpt[-QUOTED_LINES:]
        parts: list[Part] = [Preformatted("\n".join(quoted))]
        if finding.cause != UNKNOWN:
            parts.insert(0, Paragraph([bold(finding.title), f". {finding.steps[0]}"]))
        elif self._log_fault and not quoted:
            parts = [Paragraph(f"Its log could not be read. {self._log_fault}")]
        elif not quoted:
            parts = [Paragraph("It has logged nothing. `doctor` checks NAT and roles.")]
        length = finding.values.get("estimated_max_model_len", "")
        return BootFailed(
            f"{self._job.name} did not come up. {reason}",
            *parts,
            reason=reason,
            cause=finding.cause,
            fitting_length=int(length) if length.isdecimal() else None,
        )
