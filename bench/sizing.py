"""Turns a rate and an objective into hardware, replicas and dollars a month, for each model."""

from collections.abc import Collection, Sequence
from math import ceil, inf
from typing import Any, Self

from pydantic import BaseModel

from bench import wording
from bench.by_model import MOST_SHOWN, for_each_model, model_key, runs_of_model
from bench.deployment import deploy_arguments, spec_of
from bench.runs import USUAL_CONTEXT, BenchRun, Cell
from bench.search import Limits, Trials
from bench.verdict import NEARLY
from bench.wording import pace, tokens
from core.messages import Bullets, Button, Buttons, Message, Note, Paragraph, Part, Tone, code
from core.results import Result
from core.settings import Settings
from core.units import dollars, latency
from deploy.planning.family import short_name
from deploy.planning.prices import HOURS_IN_A_MONTH, instance_price, stopped_price
from deploy.planning.request import MOST_REPLICAS
from deploy.platforms.registry import PLATFORMS
from deploy.spec import Provisioning

UNMEASURED = "not measured at a request rate with prompts and answers so long"


class Demand(BaseModel):
    request_rate: float
    p99_ttft_ms: float | None
    mean_tpot_ms: float | None
    # Where these are not given, they are those of the model's newest paced run.
    context: int | None = None
    output_tokens: int | None = None
    prompts_id: str | None = None
    hours_per_day: float | None = None

    @property
    def limits(self) -> Limits:
        return Limits(self.p99_ttft_ms, self.mean_tpot_ms)

    def like(self, run: BenchRun) -> Self:
        usual = min((cell.context for cell in run.measured), key=lambda c: abs(c - USUAL_CONTEXT))
        update = {
            "context": self.context or usual,
            "output_tokens": self.output_tokens or run.output_tokens,
            "prompts_id": None if self.context else run.prompts_id,
        }
        return self.model_copy(update=update)

    def cells_of(self, run: BenchRun) -> list[Cell]:
        """At its shortest prompts that are long enough."""
        if not run.is_paced or run.output_tokens < NEARLY * (self.output_tokens or 0):
            return []
        are_the_same = self.prompts_id and self.prompts_id == run.prompts_id
        least = 0 if are_the_same else NEARLY * (self.context or 0)
        return run.at_context(
            min((c.context for c in run.measured if c.context >= least), default=0)
        )

    def in_words(self) -> str:
        return f"{pace(self.request_rate)} at {wording.objective(self.limits)}"


class Sized(BaseModel):
    """One measured set-up, and what it takes to meet the demand with it."""

    backend: str | None = None
    run: str | None = None
    model: str | None = None
    simulated: bool = False
    hardware: str | None = None
    provisioning: Provisioning | None = None
    # The worst try of the highest rate that met the objective every time.
    cell: Cell | None = None
    replicas: int | None = None
    usd_per_hour: float | None = None
    usd_per_month: float | None = None
    on_demand_usd_per_month: float | None = None
    # The arguments of `deploy`. None for a server that it cannot make.
    deploy: dict[str, Any] | None = None
    is_too_many: bool = False
    # Why it cannot be sized. None if it can.
    shortfall: str | None = None

    def in_words(self) -> str:
        price = "price unknown" if self.usd_per_month is None else _monthly(self.usd_per_month)
        way = f" {self.provisioning}" if self.provisioning else ""
        return f"{self.replicas:,} × {self.hardware or self.backend}{way}, {price}"


class Sizing(Sized):
    """A model's cheapest set-up, if any meets the objective, and all that were weighed."""

    demand: Demand
    candidates: list[Sized]

    def advice(self) -> Message:
        simulated, demand = " (simulated)" * self.simulated, self.demand
        others = [
            f"{other.backend} ({other.run}): {other.shortfall or other.in_words()}"
            for other in self.candidates[:MOST_SHOWN]
            if other.run != self.run
        ]
        parts: list[Part] = [Bullets(others)] if others else []
        if self.cell is None:
            title = f"No measured backend serves {demand.in_words()}{simulated}"
            return Message(title, [*parts, *self._how_to_measure()], Tone.WARNING)
        evidence = (
            f"{self.backend} served {wording.load(self.cell)} with p99 TTFT"
            f" {latency(self.cell.p99_ttft_ms)} and TPOT {latency(self.cell.mean_tpot_ms)},"
            f" for {short_name(self.model or '')} and answers of {demand.output_tokens:,} tokens."
        )
        parts = [Paragraph(evidence), *parts, Note(" ".join(self._notes())), self._buttons()]
        return Message(f"For {demand.in_words()}: {self.in_words()}{simulated}", parts, Tone.GOOD)

    def _notes(self) -> list[str]:
        hours = self.demand.hours_per_day
        notes = [
            f"An estimate for {HOURS_IN_A_MONTH} hours, with the load spread evenly and no spare."
            if hours is None
            else f"An estimate for {hours:g} h a day, on a schedule or asleep in between (a disk,"
            " a TPU or flex-start bills all day), with the load spread evenly and no spare."
        ]
        if self.provisioning is Provisioning.SPOT:
            notes.append("Spot can be taken back on 30 s notice.")
        if self.on_demand_usd_per_month:
            notes.append(f"On-demand, for production: {_monthly(self.on_demand_usd_per_month)}.")
        if self.is_too_many:
            notes.append(f"A backend has {MOST_REPLICAS} replicas at most: see plan --export gke.")
        return notes

    def _buttons(self) -> Buttons:
        buttons = [Button("Show its run", "runs", {"run": self.run})]
        if self.deploy and self.on_demand_usd_per_month:
            lasting = {name: v for name, v in self.deploy.items() if name != "provisioning"}
            lasting["production"] = True
            buttons.insert(0, Button("Deploy for production", "deploy", lasting))
        if self.deploy:
            buttons.insert(0, Button("Deploy", "deploy", self.deploy, "primary"))
        return Buttons(buttons)

    def _how_to_measure(self) -> list[Part]:
        demand = self.demand
        unmeasured = [one.backend for one in self.candidates if one.shortfall == UNMEASURED]
        if self.candidates and not unmeasured:
            return []
        options = {
            "p99-ttft": demand.p99_ttft_ms and f"{demand.p99_ttft_ms:.0f}ms",
            "tpot": demand.mean_tpot_ms and f"{demand.mean_tpot_ms:.0f}ms",
            "context": demand.context and tokens(demand.context).replace(",", "").lower(),
            "output-tokens": demand.output_tokens,
        }
        flags = " ".join(f"--{name} {value}" for name, value in options.items() if value)
        backend = unmeasured[0] if unmeasured else "BACKEND"
        return [Paragraph(["To find its highest rate: ", code(f"bench {backend} {flags}")])]


class Sizings(Sizing, Result):
    """With one model, its answer is at the top too."""

    models: list[Sizing]

    def to_message(self) -> Message:
        if len(self.models) < 2:
            return self.advice()
        return for_each_model([(answer.model, answer.advice()) for answer in self.models])


def size(
    runs: Sequence[BenchRun],
    demand: Demand,
    settings: Settings,
    model: str | None = None,
    taken_names: Collection[str] = (),
) -> Sizings:
    """Takes runs newest first."""
    by_model: dict[str, list[BenchRun]] = {}
    for run in runs_of_model(runs, model) if model else runs:
        if run.measured:
            by_model.setdefault(model_key(run.model), []).append(run)
    answers = [_answer(own, demand, settings, taken_names) for own in by_model.values()]
    whole = Sizing(
        demand=demand,
        simulated=any(answer.simulated for answer in answers),
        candidates=[one for answer in answers for one in answer.candidates],
    )
    return Sizings(**dict(answers[0] if len(answers) == 1 else whole), models=answers)


def _answer(
    runs: Sequence[BenchRun], demand: Demand, settings: Settings, taken: Collection[str]
) -> Sizing:
    # A simulation must never win over hardware.
    if any(run.is_paced and not run.simulated for run in runs):
        runs = [run for run in runs if not run.simulated]
    if newest := next((run for run in runs if run.is_paced), None):
        demand = demand.like(newest)
    by_setup: dict[tuple[object, ...], list[BenchRun]] = {}
    for run in runs:
        by_setup.setdefault((run.backend, run.hardware, run.simulated), []).append(run)
    weighed = (
        _sized(*_evidence(own, demand), demand, settings, taken) for own in by_setup.values()
    )
    candidates = sorted(weighed, key=_rank)
    best = candidates[0]
    if best.shortfall:
        best = Sized(model=best.model, simulated=best.simulated)
    return Sizing(**dict(best), demand=demand, candidates=candidates)


def _evidence(runs: Sequence[BenchRun], demand: Demand) -> tuple[BenchRun, Cell | None]:
    """The best rate that it met with its newest settings, unless a newer run missed that rate."""
    usable = [run for run in runs if demand.cells_of(run)] or runs
    best: tuple[BenchRun, Cell | None] = usable[0], None
    missed = inf
    for run in (run for run in usable if run.spec == usable[0].spec):
        trials = Trials([c for c in demand.cells_of(run) if c.level < missed], demand.limits)
        if trials.sure and trials.sure > (best[1].level if best[1] else 0):
            best = run, max(trials.at[trials.sure], key=lambda cell: cell.p99_ttft_ms or 0)
        if trials.bad and not trials.is_the_clients(trials.bad):
            missed = trials.bad
    return best


def _sized(
    run: BenchRun, cell: Cell | None, demand: Demand, settings: Settings, taken: Collection[str]
) -> Sized:
    names = {"backend", "run", "model", "simulated", "hardware", "provisioning"}
    sized = Sized(**run.model_dump(include=names), cell=cell)
    if cell is None:
        miss = next((c for c in demand.cells_of(run) if not c.meets(*demand.limits)), None)
        sized.shortfall = wording.shortfall(miss, demand.limits) if miss else UNMEASURED
        return sized
    # On Cloud Run, what was measured may have been all of its instances.
    copies = ceil(round(demand.request_rate / cell.level, 6))
    sized.replicas = copies * (run.max_instances or 1)
    platform, spec = PLATFORMS[run.kind], spec_of(run, settings)
    can_stop = platform.meter or not platform.refusal("start")
    disks = stopped_price(spec, settings) * copies if spec else 0

    def monthly(usd_per_hour: float, way: Provisioning | None) -> float:
        can_rest = can_stop and way is not Provisioning.FLEX_START
        awake = (demand.hours_per_day or 24) / 24 if can_rest else 1
        return round(HOURS_IN_A_MONTH * (usd_per_hour * awake + disks * (1 - awake)), 2)

    each = (run.spec and spec and instance_price(spec, settings)) or run.usd_per_hour
    if each is not None:
        sized.usd_per_hour = round(each * copies * cell.instances, 4)
        sized.usd_per_month = monthly(sized.usd_per_hour, run.provisioning)
    if spec is None:
        return sized
    if spec.provisioning is not Provisioning.ON_DEMAND:
        full = instance_price(spec.on_demand, settings)
        sized.on_demand_usd_per_month = full and monthly(full * copies, Provisioning.ON_DEMAND)
    if platform.refusal("--replicas"):
        spec, copies = spec.model_copy(update={"max_instances": sized.replicas}), 1
    sized.is_too_many = copies > MOST_REPLICAS
    if not sized.is_too_many:
        sized.deploy = deploy_arguments(spec, copies, settings, taken)
    return sized


def _rank(sized: Sized) -> tuple[bool, bool, float, int]:
    price = inf if sized.usd_per_month is None else sized.usd_per_month
    return sized.shortfall is not None, sized.is_too_many, price, sized.replicas or 0


def _monthly(usd: float) -> str:
    return f"{dollars(usd) if usd < 10 else f'${usd:,.0f}'} a month"
