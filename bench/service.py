"""Runs a sweep. Each cell is a step: finished ones are kept, and a cut-off one is run again."""

import random
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from http import HTTPStatus
from time import monotonic

import msgspec
from sqlalchemy.orm import Session

from bench import store, summary
from bench.answers.store import PromptSet
from bench.files.prompts import Prompt
from bench.gauge import Gauge, scrape
from bench.load.process import generate_load
from bench.load.protocol import LoadPlan, OwnPrompt, Skipped
from bench.objective import suggested_ttft_ms
from bench.runs import BenchRun, Cell, RunState, instances_for, priced
from bench.summary import RunSummary
from bench.sweep import Sweep
from core.errors import Cancelled, Problem
from core.messages import Button, Buttons, Facts, Message, Paragraph
from core.operations.started import Started
from core.operations.tables import Operation
from core.origin import Origin
from core.redaction import redact
from core.runtime import Core
from core.units import counted, now
from core.workflows.run import AnyWorkflow, Run, Workflow
from deploy.backend import Backend
from deploy.fleet import Fleet
from deploy.lifecycle.approvals import as_shown, traffic_in_words
from deploy.objectives import learn_from_benchmark
from deploy.observer import Observer
from deploy.tokens import take_off_tokens
from deploy.traffic import Tokens
from serving.server import (
    CredentialsRefused,
    ModelServer,
    NoAnswerInTime,
    ProxyFailed,
    ServerError,
)

KIND = "bench"
WORTH_ASKING = timedelta(minutes=20)

# Slack allows 50 edits a minute for everything that the bot does.
POLLS_PER_EDIT = 4


class Benchmarks:
    def __init__(self, core: Core, fleet: Fleet, observer: Observer) -> None:
        self._core, self._fleet, self._observer = core, fleet, observer
        self.workflows: list[AnyWorkflow] = [Workflow(KIND, Sweep, self._sweep, self._on_end)]

    def begin(
        self,
        session: Session,
        ref: str | None,
        sweep: Sweep,
        prompts: PromptSet | None,
        origin: Origin,
    ) -> Started:
        backend = self._fleet.get(session, ref)
        self._core.operations.require_idle(session, backend.id)
        spec, price = backend.known_spec, backend.server.usd_per_hour
        window = spec.max_model_len if spec else None
        seconds = sweep.likely_seconds(window, [], store.newest_cells(session, backend.name))
        if spec and price and not sweep.rates:
            price *= instances_for(spec, max(sweep.concurrencies)) / spec.max_instances
        estimate = summary.estimate(seconds, price)
        warnings = []
        lease_ends_at = backend.lease_ends_at
        if lease_ends_at and lease_ends_at < now() + timedelta(seconds=seconds):
            warnings.append(Paragraph("Its lease may end first: extend it to keep the backend."))
        shown = as_shown(backend)
        if backend.protected:
            load = sweep.heaviest_in_words()
            harm = f"It adds {load}, for {estimate}. Its callers may wait, or get errors."
            question = f"{backend.name} is protected. Benchmark it?"
            use = Facts({"Traffic": traffic_in_words(backend)})
            origin.require_confirmation(question, Paragraph(harm), use, *warnings, shown=shown)
        # A script that names a long sweep means it. A thumb on a phone may not.
        elif origin.door == "slack" and seconds > WORTH_ASKING.total_seconds():
            question = f"This benchmark of {backend.name} may take {estimate}. Run it?"
            origin.require_confirmation(question, *warnings, shown=f"{shown}/long")
        started = self._core.operations.begin(
            session,
            KIND,
            sweep,
            origin,
            backend_id=backend.id,
            backend_name=backend.name,
            message=summary.opening(backend.name, sweep, estimate, warnings),
        )
        if prompts:
            session.add(store.RunPrompts(run_id=started.operation, prompts=prompts))
        return started

    async def _sweep(self, operation: Run, sweep: Sweep) -> RunSummary:
        return await Sweeper(self._fleet, self._observer, operation, sweep).run()

    def _on_end(self, session: Session, operation: Operation, outcome: Message) -> None:
        """Whatever cut it short, its run does not go on reading as running."""
        store.forget_prompts(session, operation.id)
        if store.get(session, operation.id):
            store.end(session, operation.id, "failed")


class Sweeper:
    def __init__(self, fleet: Fleet, observer: Observer, operation: Run, sweep: Sweep) -> None:
        self._observer = observer
        self._fleet, self._operation, self._sweep = fleet, operation, sweep
        self._database = fleet.core.database
        self._poll_s = fleet.core.settings.timing.poll.total_seconds()

    async def run(self) -> RunSummary:
        operation = self._operation
        served_name = await operation.step(self._begin)
        try:
            position = 0
            while await operation.step(self._measure, position, served_name):
                position += 1
        except Problem as problem:
            state: RunState = "cancelled" if isinstance(problem, Cancelled) else "failed"
            raise _with_what_was_kept(problem, await operation.step(self._end, state)) from None
        except Exception:
            await operation.step(self._end, "failed")
            raise
        run = await operation.step(self._end, "finished")
        return await RunSummary.with_files(run, operation.origin)

    async def _begin(self) -> str:
        """Refuses a backend that is down. Returns the name that requests must give the model."""
        backend, server = await self._reach()
        await self._operation.unless_cancelled(server.require_ready(backend.seconds_to_answer))
        served, load = await server.describe(), await scrape(server)
        run = BenchRun(
            run=self._operation.id,
            state="running",
            started_at=now(),
            backend=backend.name,
            kind=backend.kind,
            # Of the one replica that is measured.
            usd_per_hour=backend.server.usd_per_hour,
            model=served.model,
            server_version=served.version,
            simulated=served.simulated,
            tunnelled=self._fleet.is_tunnelled(backend),
            proxied=server.proxy is not None,
            max_model_len=served.max_model_len,
            kv_cache_tokens=load.kv_tokens if load else None,
            output_tokens=self._sweep.output_tokens,
            goodput_ttft_ms=self._sweep.goodput_ttft_ms,
            goodput_tpot_ms=self._sweep.goodput_tpot_ms,
            prompts_id=self._sweep.prompts_id,
            prompt_count=self._sweep.prompt_count,
        )
        if self._sweep.objective:
            run.objective_ttft_ms, run.objective_tpot_ms = self._sweep.objective
        if spec := backend.known_spec:
            run.spec = spec
            run.hardware = spec.hardware
            run.provisioning = backend.server.adapted(spec).provisioning
            run.max_num_seqs, run.max_instances = spec.max_num_seqs, spec.max_instances
            run.usd_per_hour = run.usd_per_hour and run.usd_per_hour / spec.max_instances
        await self._database.write(lambda session: store.add(session, run))
        return served.served_name

    async def _measure(self, position: int, served_name: str) -> bool:
        """Returns whether more cells follow."""
        await self._operation.stop_if_cancelled()
        run = await self._database.read(lambda session: store.find(session, self._operation.id))
        if len(run.cells) == position:
            cell = self._sweep.cells(run.cells)[0]
            cell.instances = instances_for(run.spec, cell.concurrency)
            cell.skipped = self._sweep.reason_to_skip(cell, run.max_model_len, run.cells)
            if not cell.skipped:
                cell = _with_derived_figures(run, await self._generate_load(run, cell, served_name))
            run = await self._database.write(lambda s: self._keep(s, position, cell))
        return run.state == "running" and bool(self._sweep.cells(run.cells[: position + 1]))

    def _keep(self, session: Session, position: int, cell: Cell) -> BenchRun:
        # The cell's tokens served nobody, and would make the real cost of a million look lower.
        means = cell.mean_prompt_tokens, cell.mean_output_tokens
        ours = Tokens(*(round((mean or 0) * cell.completed) for mean in means))
        take_off_tokens(session, self._operation.backend_id, ours)
        return store.add_cell(session, self._operation.id, position, cell)

    async def _generate_load(self, run: BenchRun, cell: Cell, served_name: str) -> Cell:
        sweep = self._sweep
        backend, server = await self._reach()
        requests = sweep.requests_for(cell, run.cells)
        own = await self._database.read(lambda session: session.get(store.RunPrompts, run.run))
        plan = LoadPlan(
            url=server.chat_url,
            proxy=server.proxy,
            model=served_name,
            headers=await server.headers(),
            concurrency=cell.concurrency,
            context=cell.context,
            requests=requests,
            request_rate=cell.request_rate,
            prompts=_sample(own.prompts.prompts, requests) if own else (),
            output_tokens=sweep.output_tokens,
            timeout_s=sweep.timeout_s,
            goodput_ttft_ms=sweep.goodput_ttft_ms,
            goodput_tpot_ms=sweep.goodput_tpot_ms,
        )
        # Behind Cloud Run's address each scrape may reach another instance.
        is_one_engine = (run.max_instances or 1) == 1
        gauge = Gauge(server, await scrape(server) if is_one_engine else None)
        known = await self._database.read(lambda session: store.newest_cells(session, run.backend))
        in_all = sweep.likely_seconds(run.max_model_len, run.cells, known)
        in_this = sweep.seconds_for(cell, run.max_model_len, run.cells, known)
        counts: deque[int] = deque(maxlen=1)  # Empty during warm-up.
        next_edit = 0.0

        async def look() -> None:
            nonlocal next_edit
            if counts:
                await gauge.sample()
            if monotonic() >= next_edit:
                next_edit = monotonic() + POLLS_PER_EDIT * self._poll_s
                finished = sum(counts)
                seconds = in_all - in_this * finished / plan.requests
                doing = (cell, finished, plan.requests)
                await self._operation.show(summary.progress(run, sweep, seconds, doing))

        load = generate_load(plan, server.headers, counts.append)
        outcome = await self._operation.unless_cancelled(load, look)
        if isinstance(outcome, Skipped):
            return cell.model_copy(update={"skipped": outcome.reason})
        measured = Cell(**cell.model_dump() | await gauge.figures() | outcome.figures)
        measured.crashed = bool(measured.failed) and (measured.crashed or await _is_down(server))
        if not backend.scales_to_zero:
            # Its tokens are about to be taken off, so no restart may lose them uncounted.
            await self._observer.look_at_traffic(backend, self._observer.glance_seconds)
        measured.first_error = measured.first_error and redact(measured.first_error)[:300]
        return measured

    async def _reach(self) -> tuple[Backend, ModelServer]:
        operation = self._operation
        backend = await self._database.read(lambda s: self._fleet.by_id(s, operation.backend_id))
        if backend is None:
            raise Problem(f"{operation.backend_name} is not in the config of the running bot.")
        return backend, await self._fleet.connect(backend)

    async def _end(self, state: RunState) -> BenchRun:
        def end(session: Session) -> BenchRun:
            run = store.end(session, self._operation.id, state)
            backend = self._fleet.by_id(session, self._operation.backend_id)
            if backend and state == "finished" and (ttft_ms := suggested_ttft_ms(run)):
                learn_from_benchmark(session, backend, run.run, ttft_ms)
            return run

        return await self._database.write(end)


def _sample(prompts: Sequence[Prompt], requests: int) -> tuple[OwnPrompt, ...]:
    """From all over the file, in its order, and the same in every run."""
    chosen = random.Random(0).sample(range(len(prompts)), min(requests, len(prompts)))
    return tuple(
        OwnPrompt(prompts[n].line, msgspec.Raw(msgspec.json.encode(prompts[n].messages)))
        for n in sorted(chosen)
    )


def _with_derived_figures(run: BenchRun, cell: Cell) -> Cell:
    if run.prompts_id and not run.cells and cell.mean_prompt_tokens:
        cell.context = max(1, round(cell.mean_prompt_tokens))
    if cell.request_rate and cell.requests:
        cell = cell.model_copy(update={"concurrency": cell.requests}).paced(cell.request_rate)
        cell.instances = instances_for(run.spec, cell.concurrency)
        cell.client_limited |= cell.was_not_offered
    return priced(cell, run.usd_per_hour)


def _with_what_was_kept(problem: Problem, run: BenchRun) -> Problem:
    if not run.measured:
        return problem
    kept = f"Run {run.run} keeps its {counted(len(run.measured), 'finished cell')}."
    show = Buttons([Button("Show them", "runs", {"run": run.run})])
    return problem.reworded(f"{problem.message} {kept}", *problem.parts, show)


async def _is_down(server: ModelServer) -> bool:
    try:
        await server.require_healthy()
    except (NoAnswerInTime, ProxyFailed, CredentialsRefused):  # None of them shows a crash.
        return False
    except ServerError as error:
        return error.status != HTTPStatus.TOO_MANY_REQUESTS
    return False
